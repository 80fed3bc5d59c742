//! Paperclip's export drops changes under `vendor`, `dist` and the like. They leave the sandbox as
//! a patch, which then becomes a change set.

use std::error::Error;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use sandlease_runner::{Workspace, quoted};
use sandlease_sandbox_core::{Command, Execution, Identity, Lease, LeaseRequest};
use tokio::fs::{self, File};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader, copy};

use super::Backend;

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const TIME: Duration = Duration::from_secs(240);
/// With the index, so that a file that git ignores comes back too.
const APPLY: &str = "exec 2> /dev/null; git update-index -q --refresh > /dev/null && set -- --index
    git apply --whitespace=nowarn $1";
/// As for a change set.
const MAX_BYTES: u64 = 2 << 30;
/// A commit's id and a line end.
const MAX_BASE_BYTES: u64 = 65;

/// Gives what to say on the issue, if anything was dropped.
pub(super) async fn save(
    backend: &Arc<Backend>,
    lease: &Lease,
    run: &str,
    to: PathBuf,
) -> Option<String> {
    let news =
        "Paperclip does not bring back changes under `vendor`, `dist`, `build` and the like.";
    let (id, folder) = (format!("{run}-dropped"), backend.runner.change_store().folder());
    let patch = folder.join(format!("{}.patch", id.replace('/', "-")));
    let base = match take(lease, &patch).await {
        Ok(base) => base?,
        Err(why) => {
            let _ = (fs::remove_file(&patch).await, lease.mark_unsaved(run).await);
            // As code, since the sandbox's own words are in it.
            let why = why.to_string().replace(['`', '\n'], " ");
            return Some(format!(
                "{news} This run's could not be saved: `{why}`. Until Paperclip reuses or deletes \
                 its sandbox, `sandlease diff {run}` on the server fetches its files."
            ));
        }
    };
    let said = format!(
        "{news} This run's are saved. On the server, `sandlease diff {id}` shows them, and \
         `sandlease apply {id}` brings them in. If there is no such run, use `git apply {}`.",
        quoted(&patch.to_string_lossy())
    );
    let (backend, identity) = (backend.clone(), lease.record().identity.with_run(id));
    // Paperclip reuses a sandbox only if its release is quick.
    tokio::spawn(async move {
        if let Err(error) = make_set(&backend, identity, &to, base, &patch).await {
            tracing::warn!(%error, "{} stays a patch", patch.display());
        }
    });
    Some(said)
}

/// Gives the commit that the patch is for, which is empty outside a repository.
async fn take(lease: &Lease, patch: &Path) -> Result<Option<String>> {
    let command = Command::shell(include_str!("dropped.sh")).timeout(TIME);
    let Execution { stdout, process, .. } = lease.exec(command).await?;
    let (mut output, mut base) = (BufReader::new(stdout), String::new());
    (&mut output).take(MAX_BASE_BYTES).read_line(&mut base).await?;
    let is_empty = output.fill_buf().await?.is_empty();
    if !is_empty {
        let mut file = File::create(patch).await?;
        if copy(&mut output.take(MAX_BYTES), &mut file).await? == MAX_BYTES {
            return Err("they are over 2 GiB".into());
        }
        file.sync_all().await?;
    }
    match process.wait().await {
        ending if ending.is_success() => Ok((!is_empty).then(|| base.trim().to_owned())),
        ending => Err(format!("git {ending}").into()),
    }
}

/// In a second sandbox, so that it comes out as any agent's work does.
async fn make_set(
    backend: &Backend,
    identity: Identity,
    to: &Path,
    base: String,
    patch: &Path,
) -> Result<()> {
    let workspace = Workspace::folder(to)?.without_dependencies();
    let workspace = if base.is_empty() { workspace } else { workspace.starting_from(base) };
    let mut request = LeaseRequest::default().with_spec(backend.request.spec.clone());
    request.identity = identity;
    let job = backend.runner.begin(request, &workspace).await?;
    let apply = async {
        let command = Command::shell(APPLY).timeout(TIME);
        let Execution { mut stdin, process, .. } = job.lease().exec(command).await?;
        copy(&mut File::open(patch).await?, &mut stdin).await?;
        drop(stdin);
        Result::Ok(process.wait().await.is_success())
    };
    let applied = apply.await;
    let report = job.finish().await?;
    if applied.unwrap_or(false) && report.outcome.is_success() {
        return Ok(fs::remove_file(patch).await?);
    }
    backend.runner.records().remove(&report.run_id)?;
    Err("it does not fit the workspace".into())
}
