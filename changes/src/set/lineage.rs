//! Which of a line of runs' work has reached the host, so that what the user did to it since stands.
//!
//! Runs that resume one another, or share a sandbox, have one lineage. Each apply of one of their
//! sets leaves a delivery under `deliveries/<lineage>/`, which outlives that set.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::format::{self, Entry, children, remove};
use super::{ChangeSet, ChangeStore, Digest, Journal, Raw, Repository, TreePath};
use crate::Result;
use crate::git::{Git, ObjectId, id_lines, ids, raw_diff, records};

/// How long a delivery outlives its set.
const KEPT_FOR: Duration = Duration::from_secs(90 * 24 * 3600);

/// For each path, the versions that it has had, oldest first.
pub(crate) type Versions = BTreeMap<TreePath, Vec<Option<Entry>>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Lineage {
    /// The id of its first lease. A set from before there were lineages has none.
    pub(crate) id: Option<String>,
    /// The deliveries that this work has taken into account.
    pub(crate) known: BTreeSet<String>,
    /// The agent's versions that a resume merged into others.
    pub(crate) merged: Versions,
}

#[derive(Serialize, Deserialize)]
struct Delivery {
    /// These sort as their times do.
    id: String,
    target: Raw,
    /// Of a branch, which counts once it is merged.
    commit: Option<ObjectId>,
    branch: Option<String>,
    /// The last of each is what was delivered, and holds the others.
    files: Versions,
}

/// What has reached the host.
#[derive(Default)]
pub(crate) struct Delivered {
    /// For each path, the latest of the versions in question that has.
    pub(crate) files: BTreeMap<TreePath, Option<Entry>>,
    pub(crate) ids: Vec<String>,
}

impl ChangeStore {
    /// Which of these versions `root` has had since it was at the commit `base`. The first of each
    /// path is the host's own.
    pub(crate) fn delivered(
        &self,
        lineage: &Lineage,
        (root, base): (&Path, Option<&ObjectId>),
        versions: &Versions,
        wanted: impl Fn(&Path) -> bool,
    ) -> Result<Delivered> {
        let mut found = Delivered::default();
        if versions.is_empty() {
            return Ok(found);
        }
        let files = lineage.id.as_ref().map(|id| children(&self.place("deliveries", id)));
        let files = files.transpose()?.into_iter().flatten().filter(|file| wanted(file));
        let mut all: Vec<Delivery> = files.filter_map(|file| format::read(&file).ok()?).collect();
        all.retain(|it| it.target.as_path() == root && !lineage.known.contains(&it.id));
        all.sort_by(|a, b| a.id.cmp(&b.id));
        let repository = Repository::around(root)?;
        if let Some((repository, base)) = repository.as_ref().zip(base) {
            found.files = self.committed(repository, base, versions)?;
        }
        let has_arrived = |Delivery { commit, branch, .. }: &Delivery| {
            commit.as_ref().is_none_or(|commit| {
                repository.as_ref().is_some_and(|it| it.git.has_merged(commit, branch.as_deref()))
            })
        };
        for delivery in all.into_iter().filter(has_arrived) {
            for (path, theirs) in delivery.files {
                let ours = versions.get(&path).map_or(&[][..], Vec::as_slice);
                let latest = theirs.into_iter().rfind(|version| ours.contains(version));
                found.files.extend(latest.map(|version| (path, version)));
            }
            found.ids.push(delivery.id);
        }
        Ok(found)
    }

    /// Those that a commit since `base` has, as after a squash, a rebase or `git am`.
    fn committed(
        &self,
        repository: &Repository,
        base: &ObjectId,
        versions: &Versions,
    ) -> Result<BTreeMap<TreePath, Option<Entry>>> {
        let log = repository.git.call("log --format= --raw -z --no-abbrev --no-renames");
        // The base may be gone.
        let log = log.args([MAX_COMMITS, &format!("{base}..HEAD"), "--"]).run().unwrap_or_default();
        let mut blobs = BTreeMap::<_, Vec<_>>::new();
        for (name, (_, new)) in raw_diff(&log).flatten() {
            blobs.entry(name).or_default().push(new.map(|it| it.id));
        }
        let (pool, mut found) = (self.pool(), BTreeMap::new());
        let touched =
            versions.iter().filter(|(path, _)| blobs.contains_key(&repository.name(path)));
        let theirs = touched.flat_map(|(path, all)| all.iter().skip(1).map(move |it| (path, it)));
        let is_stored = |entry: &Entry| entry.content().is_none_or(|it| pool.contains(it));
        let theirs: Vec<_> = theirs.filter(|(_, it)| it.as_ref().is_none_or(is_stored)).collect();
        let files: Vec<_> =
            theirs.iter().filter_map(|(path, it)| Some((*path, it.as_ref()?))).collect();
        let mut ids = repository.ids(&files, &pool)?.into_iter();
        for (path, version) in theirs {
            let id = version.as_ref().and_then(|_| ids.next());
            if blobs[&repository.name(path)].contains(&id) {
                found.insert(path.clone(), version.clone());
            }
        }
        Ok(found)
    }

    /// Removes old deliveries whose sets are gone.
    pub(crate) fn tidy_deliveries(&self) -> Result<()> {
        for lineage in children(&self.folder().join("deliveries"))? {
            for file in children(&lineage)? {
                let age = || file.metadata().ok()?.modified().ok()?.elapsed().ok();
                let run = self.folder().join("runs").join(file.file_stem().unwrap_or_default());
                if age() > Some(KEPT_FOR) && !run.exists() {
                    remove(&file)?;
                }
            }
            let _ = std::fs::remove_dir(lineage);
        }
        Ok(())
    }
}

impl ChangeSet {
    pub(crate) fn lineage(&self) -> Lineage {
        let id = self.record.lineage.id.clone().unwrap_or_else(|| format!("run {}", self.run_id()));
        Lineage { id: Some(id), ..self.record.lineage.clone() }
    }

    /// For each path: the host's version, and then each of the agent's.
    pub(crate) fn versions(&self) -> Versions {
        let all = self.record.changes.iter().chain(&self.record.undone).map(|change| {
            let merged = self.record.lineage.merged.get(&change.path).into_iter().flatten();
            let all = [&change.old].into_iter().chain(merged).chain(&change.earlier);
            (change.path.clone(), all.chain([&change.new]).cloned().collect())
        });
        all.collect()
    }

    /// The name of its delivery to this folder, or to this branch there.
    pub(super) fn delivery_name(&self, root: &Path, branch: Option<&str>) -> String {
        let place = [root.as_os_str().as_encoded_bytes(), branch.unwrap_or_default().as_bytes()];
        let [run, place] = [self.run_id().as_bytes(), &place.join(&0)].map(Digest::of);
        format!("{}.{}", run.as_str(), place.as_str())
    }

    pub(super) fn delivery_file(&self, name: &str) -> PathBuf {
        self.store.place("deliveries", &self.lineage().id.unwrap_or_default()).join(name)
    }

    pub(super) fn record_delivery(
        &self,
        root: &Path,
        branch_at: Option<(String, ObjectId)>,
    ) -> Result<()> {
        let (branch, commit) = branch_at.unzip();
        let file = self.delivery_file(&self.delivery_name(root, branch.as_deref()));
        let mut files = self.versions();
        // One that is there may be known by its id. A branch may have been made anew.
        if files.is_empty() || (file.exists() && commit.is_none()) {
            return Ok(());
        }
        files.values_mut().for_each(|all| drop(all.remove(0)));
        let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let delivery =
            Delivery { id: format!("{time:024}"), target: Raw::of(root), commit, branch, files };
        format::create_folder(file.parent().unwrap_or(&file))?;
        format::write(&file, &delivery)
    }

    /// What of it has reached `root`, by its own applies or by those of its lineage.
    pub(crate) fn delivered(&self, root: &Path) -> Result<Delivered> {
        let place = (root, self.record.base.as_ref());
        let mut found = self.store.delivered(&self.lineage(), place, &self.versions(), |_| true)?;
        // An earlier release left only the journal.
        if self.record.lineage.id.is_none() {
            let applies = Journal::open(self)?.record.applies.into_iter();
            let applies = applies.filter(|it| it.target.as_path() == root && it.delivery.is_none());
            found.files.extend(applies.flat_map(|it| it.files).map(|(path, it)| (path, it.new)));
        }
        Ok(found)
    }

    /// What of it other runs have delivered to `root`.
    pub(super) fn delivered_by_others(&self, root: &Path) -> Result<Delivered> {
        let own = Digest::of(self.run_id().as_bytes());
        let is_others = |file: &Path| file.file_stem().is_none_or(|it| it != own.as_str());
        self.store.delivered(&self.lineage(), (root, None), &self.versions(), is_others)
    }
}

const MAX_COMMITS: &str = "--max-count=2000";
/// A run's id follows each: the subject of an apply's commit that has no other, and its trailer.
pub(super) const SUBJECT: &str = "Apply the changes of run ";
pub(super) const RUN_TRAILER: &str = "Sandlease-Run: ";

pub(crate) fn names_a_run(line: &str) -> bool {
    line.starts_with(SUBJECT) || line.starts_with(RUN_TRAILER)
}

/// Whether the user has merged a branch that an apply made, in any of the ways that people do.
impl Git {
    /// Whether the checked-out branch has taken `made`, or what the user made of it on `branch`.
    fn has_merged(&self, made: &ObjectId, branch: Option<&str>) -> bool {
        let history = self.reflog(branch.map(|name| Raw::of(format!("refs/heads/{name}"))));
        // A later branch of the same name is another one.
        let now = history.first().filter(|now| *now != made && history.contains(made));
        let mut tips = [made].into_iter().chain(now);
        // Git fails for a commit that has been pruned, and so was never merged as it is.
        let is_taken =
            |tip| self.has_had(tip).unwrap_or(false) || self.has_same_patch(tip).unwrap_or(false);
        tips.any(is_taken) || self.is_named_by_a_commit(made).unwrap_or(false)
    }

    /// Where a branch has been, latest first.
    fn reflog(&self, branch: Option<Raw>) -> Vec<ObjectId> {
        let walk = self.call("rev-list -g").arg(MAX_COMMITS);
        let log = branch.and_then(|name| walk.arg(name.as_path()).arg("--").run().ok());
        ids(&log.unwrap_or_default()).collect()
    }

    /// Also if the user has reset it away since.
    fn has_had(&self, tip: &ObjectId) -> Result<bool> {
        let known = id_lines("^", &self.reflog(self.head_branch()?));
        Ok(self.call("rev-list -1").arg(tip).args(["^HEAD", "--stdin"]).feed(known)?.is_empty())
    }

    /// After a squash, one commit has its whole patch. After a rebase, each has a twin.
    fn has_same_patch(&self, tip: &ObjectId) -> Result<bool> {
        const PLAIN: &str = "-p -U0 --no-renames --no-ext-diff --no-textconv --no-color --";
        let ids = |command, range: String| -> Result<BTreeSet<ObjectId>> {
            let patches = self.call(command).arg(range).args(PLAIN.split(' ')).run()?;
            let lines = self.call("patch-id --stable").feed(patches)?;
            let id = |line| ObjectId::parse(records(line, b' ').next()?);
            Ok(records(&lines, b'\n').filter_map(id).collect())
        };
        let log = |range| ids("log --format=commit%x20%H --max-count=200", range);
        let ours = log(format!("{tip}..HEAD"))?;
        let is_in_ours = |theirs: BTreeSet<_>| !theirs.is_empty() && theirs.is_subset(&ours);
        Ok(!ours.is_empty()
            && (is_in_ours(ids("diff", format!("HEAD...{tip}"))?)
                || is_in_ours(log(format!("HEAD..{tip}"))?)))
    }

    /// An amended commit keeps its message, and a squashed one's is listed in the body.
    fn is_named_by_a_commit(&self, made: &ObjectId) -> Result<bool> {
        let log = |args: [&str; 3]| {
            let text = self.call("log").args(args).arg("--").run();
            text.map(|it| String::from_utf8_lossy(&it).trim().to_owned())
        };
        let own = log(["-1", "--format=%B", made.as_str()])?;
        let later = log(["--format=%B", MAX_COMMITS, &format!("{made}..HEAD")])?;
        let own: Vec<_> = own.lines().filter(|line| names_a_run(line)).collect();
        let names = |line: &str| {
            let line = line.trim_start_matches([' ', '*']);
            own.contains(&line.rsplit_once(" (#").map_or(line, |it| it.0))
        };
        Ok(later.lines().any(names))
    }
}
