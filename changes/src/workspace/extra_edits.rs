//! Finds the agent's edits to ignored files that were copied in. They never come back, and a check
//! may have passed only because of them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::SystemTime;

use sandlease_sandbox_core::{Command, Lease};
use serde::{Deserialize, Serialize};

use super::Baseline;
use super::exchange::{bytes, exchange, garbled, item};
use super::extras::{children, is_secret};
use super::relocate::{as_given, may_name_workspace};
use super::scan::digests;
use crate::error::{Result, blocking};
use crate::set::path::{Raw, TreePath, components, is_covered, is_like, name_list};
use crate::set::{ChangeRecord, Content, Digest};

/// A file's change time may lag the clock by a tick.
const NOW: &str = "date +%s.%N; sleep 0.011";
const MAX_LISTED: usize = 4_000_000;
const MAX_NAMED: usize = 1000;

/// What tools write for themselves inside a dependency folder.
const CACHES: &str = "__pycache__ *.pyc .cache .tmp .vite .vite-temp .vitest *.tsbuildinfo .lock \
    .package-lock.json .modules.yaml .pnpm-workspace-state*.json .yarn-integrity .yarn-state.yml \
    *.dist-info *.egg-info";
pub(super) const NODE_LOCKS: &str =
    "package-lock.json npm-shrinkwrap.json yarn.lock pnpm-lock.yaml bun.lock bun.lockb deno.lock";
pub(super) const PYTHON_LOCKS: &str =
    "uv.lock poetry.lock pdm.lock Pipfile.lock pylock*.toml requirements*.txt requirements/*.txt";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct ExtraEdits {
    /// The sandbox's time when the last copy, set-up or check ended.
    since: Option<String>,
    /// The host's time, in seconds, when they were copied.
    copied_at: Option<i64>,
    pub(super) own: BTreeSet<TreePath>,
    /// Those of them that came with a change to a lock file, which may have been applied since.
    locked: BTreeSet<TreePath>,
    /// What other commands deleted.
    gone: BTreeSet<TreePath>,
}

/// What has a new change time.
#[derive(Default)]
struct Touched {
    files: BTreeSet<TreePath>,
    links: BTreeMap<TreePath, Raw>,
    folders: Vec<TreePath>,
    present: BTreeSet<TreePath>,
}

impl Touched {
    fn read(input: &mut dyn BufRead) -> Result<Self> {
        let mut all = Self::default();
        for _ in 0..MAX_LISTED {
            let Some(field) = item(input)? else { return Ok(all) };
            let target = if field.starts_with(b"l") { item(input)? } else { None };
            let Some(path) = field.get(3..).and_then(TreePath::new) else { continue };
            match field[0] {
                b'c' => drop(all.present.insert(path)),
                b'd' => all.folders.push(path),
                b'l' => drop(all.links.insert(path, Raw(target.unwrap_or_default()))),
                _ => drop(all.files.insert(path)),
            }
        }
        Err(garbled("too long a list of ignored files"))
    }

    async fn list(lease: &Lease, baseline: &Baseline) -> Result<Self> {
        let since = baseline.extra_edits.since.as_deref().unwrap_or("1");
        let command = Command::shell(include_str!("extra_edits.sh"))
            .args([since, lease.sandbox().upper_layer.as_deref().unwrap_or(".")]);
        let paths = bytes(name_list(sent(baseline)));
        exchange(lease, "look at the ignored files", command, paths, Self::read).await
    }

    /// What the host had at the copy, and the sandbox has no more.
    fn deleted(&self, root: &Path, baseline: &Baseline) -> BTreeSet<TreePath> {
        let folders = self.folders.iter().filter(|it| is_covered(&baseline.extras, it.as_bytes()));
        let below = folders.flat_map(|it| children(root, it.as_bytes())).map(|it| it.0);
        let was_copied = |path: &TreePath| {
            let is_old = |time| baseline.extra_edits.copied_at.is_none_or(|at| time <= at);
            root.join(path.as_path()).symlink_metadata().is_ok_and(|it| {
                is_old(it.ctime()) && (it.is_file() || it.is_dir() || it.is_symlink())
            })
        };
        let all = sent(baseline).cloned().chain(below).filter(|it| !self.present.contains(it));
        all.filter(|it| !is_secret(it.as_bytes()) && was_copied(it)).collect()
    }
}

fn sent(baseline: &Baseline) -> impl Iterator<Item = &TreePath> {
    baseline.extras.iter().filter(|(_, stamp)| stamp.is_some()).map(|(path, _)| path)
}

impl Baseline {
    /// Has what changes from now on count as the agent's, after a copy.
    pub(super) async fn watch_extras(
        &mut self,
        lease: &Lease,
        copied: &BTreeSet<TreePath>,
    ) -> Result<()> {
        let edits = &mut self.extra_edits;
        for paths in [&mut edits.own, &mut edits.locked, &mut edits.gone] {
            paths.retain(|path| !path.ancestors().any(|it| copied.contains(it)));
        }
        edits.copied_at =
            SystemTime::UNIX_EPOCH.elapsed().ok().map(|it| it.as_secs().cast_signed());
        self.watch_from_now(lease).await
    }

    /// The same after another command, whose changes are not the agent's. Gives the extras that it
    /// wrote in.
    pub(super) async fn disown_extras(&mut self, lease: &Lease) -> Result<BTreeSet<TreePath>> {
        let Some(root) = self.root().filter(|_| !self.extras.is_empty()) else {
            return Ok(BTreeSet::new());
        };
        let touched = Touched::list(lease, self).await?;
        let gone = touched.deleted(root, self);
        self.extra_edits.gone.extend(&gone - &self.extra_edits.own);
        self.watch_from_now(lease).await?;
        let paths = touched.files.into_iter().chain(touched.folders).chain(gone);
        let extra = |path: TreePath| path.ancestors().find_map(|it| self.extras.get_key_value(it));
        Ok(paths.filter_map(extra).map(|it| it.0.clone()).collect())
    }

    pub(super) async fn watch_from_now(&mut self, lease: &Lease) -> Result<()> {
        if !self.extras.is_empty() {
            let said = lease.output(Command::shell(NOW)).await?.into_stdout()?;
            let time = String::from_utf8_lossy(&said).trim().to_owned();
            time.parse::<f64>().map_err(|_| garbled("no time"))?;
            self.extra_edits.since = Some(time);
        }
        Ok(())
    }

    /// Brings the list of the agent's edits up to date.
    pub(super) async fn find_extra_edits(&mut self, lease: &Lease) -> Result<()> {
        let Some(root) = self.root().filter(|_| !self.extras.is_empty()).map(Path::to_owned) else {
            self.extra_edits.own.clear();
            return Ok(());
        };
        let touched = Touched::list(lease, self).await?;
        let mut edited = &touched.deleted(&root, self) - &self.extra_edits.gone;
        let earlier = std::mem::take(&mut self.extra_edits.own);
        let is_file = |it: &TreePath| root.join(it).symlink_metadata().is_ok_and(|it| it.is_file());
        let (mut files, others): (BTreeSet<_>, BTreeSet<_>) =
            earlier.into_iter().partition(is_file);
        edited.extend(others.into_iter().filter(|path| !touched.present.contains(path)));
        for (path, target) in touched.links {
            // An absolute one was rewritten on its way in.
            let given = fs::read_link(root.join(path.as_path())).ok().filter(|it| it.is_relative());
            if is_file(&path) || given.is_some_and(|given| given != target.as_path()) {
                edited.insert(path);
            }
        }
        let counts = |path: &TreePath| {
            is_covered(&self.extras, path.as_bytes())
                && !components(path.as_bytes()).any(|name| is_like(name, CACHES))
        };
        files.extend(touched.files.into_iter().filter(is_file));
        files.retain(counts);
        edited.retain(counts);
        if !files.is_empty() {
            let inside = digests(lease, files.clone()).await?;
            let place = lease.sandbox().workspace.clone();
            let differs = move |path: &TreePath| {
                let is_same = |it| was_given(&root, path, place.as_bytes(), it).unwrap_or(true);
                !inside.get(path).is_some_and(is_same)
            };
            edited.append(&mut blocking(|| Ok(files.into_iter().filter(differs).collect())).await?);
        }
        self.extra_edits.own = edited.into_iter().take(MAX_NAMED).collect();
        Ok(())
    }

    /// Whether the agent edited an installed package, and no lock file of its kind says so.
    pub(super) fn has_unlocked_edits(&mut self, changes: &[ChangeRecord]) -> bool {
        let ExtraEdits { own, locked, .. } = &self.extra_edits;
        let changed = || {
            let ignored = own.iter().filter(|it| self.extras.contains_key(*it));
            changes.iter().map(|it| &it.path).chain(ignored)
        };
        let lacks_lock = |extra: &TreePath| {
            // Node's lock file lies beside its folder, or at the top of the packages.
            let governs = |lock: &&TreePath| {
                lock.as_path().parent().is_some_and(|it| extra.as_path().starts_with(it))
            };
            let is_virtualenv =
                self.root().is_some_and(|it| it.join(extra.as_path()).join("pyvenv.cfg").exists());
            match extra.name() == "node_modules" {
                true => !changed().filter(governs).any(|it| is_like(it.as_bytes(), NODE_LOCKS)),
                false => is_virtualenv && !changed().any(|it| is_like(it.as_bytes(), PYTHON_LOCKS)),
            }
        };
        let new = own - locked;
        let holds = |extra: &TreePath, path: &TreePath| path.as_path().starts_with(extra.as_path());
        let edited = self.extras.keys().filter(|extra| new.iter().any(|it| holds(extra, it)));
        let unlocked: Vec<_> = edited.filter(|extra| lacks_lock(extra)).collect();
        let is_unlocked = |path: &&TreePath| {
            new.contains(*path) && unlocked.iter().any(|extra| holds(extra, path))
        };
        self.extra_edits.locked = own.iter().filter(|it| !is_unlocked(it)).cloned().collect();
        !unlocked.is_empty()
    }
}

/// Whether `inside` is the content that the host's file went in with.
fn was_given(root: &Path, path: &TreePath, place: &[u8], inside: &Digest) -> io::Result<bool> {
    let file = root.join(path.as_path());
    let content = Content::copy(File::open(&file)?, io::sink())?;
    if content.sha256 == *inside || !may_name_workspace(path.as_bytes(), content.size) {
        return Ok(content.sha256 == *inside);
    }
    let moved = as_given(path.as_bytes(), &fs::read(file)?, &Raw::of(root).0, place);
    Ok(moved.is_some_and(|text| Digest::of(&text) == *inside))
}
