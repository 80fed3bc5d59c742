//! Paperclip's export drops uncommitted changes under `vendor`, `dist` and the like. They are saved
//! as a change set before the sandbox goes.

use std::error::Error;
use std::path::Path;
use std::time::Duration;

use sandlease_runner::Workspace;
use sandlease_sandbox_core::{Command, Lease, LeaseRequest, RunId};

use super::Backend;

const TIME: Duration = Duration::from_secs(120);

/// Gives what to say on the issue, if anything was dropped.
pub(super) async fn save(backend: &Backend, lease: &Lease, run: &str, to: &Path) -> Option<String> {
    let news = "Paperclip does not bring back uncommitted changes under `vendor`, `dist`, `build` \
        and the like.";
    Some(
        match change_set(backend, lease, run, to).await.map_err(|it| it.to_string()).transpose()? {
            Ok(id) => format!(
                "{news} This run's are saved. On the server, `sandlease diff {id}` shows them, and \
             `sandlease apply {id}` brings them in."
            ),
            Err(why) => {
                let (kept, name) = (lease.mark_unsaved(run).await, &lease.sandbox().name);
                let place = if kept.is_ok() { "are kept in" } else { "went with" };
                // As code, since the sandbox's own words are in it.
                let why = why.replace(['`', '\n'], " ");
                format!(
                    "{news} This run's could not be saved (`{why}`), and {place} sandbox {name}."
                )
            }
        },
    )
}

/// The patch is applied in a second sandbox, so that it comes out as any agent's work does.
async fn change_set(
    backend: &Backend,
    lease: &Lease,
    run: &str,
    to: &Path,
) -> Result<Option<RunId>, Box<dyn Error>> {
    let said = lease.output(Command::shell(include_str!("dropped.sh")).timeout(TIME)).await?;
    let mut head = said.into_stdout()?;
    let patch = head.split_off(head.iter().take_while(|it| it.is_ascii_hexdigit()).count());
    if patch.trim_ascii().is_empty() {
        return Ok(None);
    }
    let workspace = Workspace::folder(to)?.without_dependencies();
    let workspace = workspace.starting_from(String::from_utf8(head)?);
    let mut request = LeaseRequest::default().with_spec(backend.request.spec.clone());
    request.identity = lease.record().identity.with_run(format!("{run}-dropped"));
    let job = backend.runner.begin(request, &workspace).await?;
    let apply = Command::shell("git apply --whitespace=nowarn").timeout(TIME);
    let applied =
        async { job.lease().exec(apply).await?.capture(patch).await?.into_stdout() }.await;
    let report = job.finish().await?;
    Ok(applied.map(|_| Some(report.run_id))?)
}
