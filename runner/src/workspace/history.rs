//! Brings the repository in a sandbox up to the host's history. Only objects and refs go in: the
//! repository is made inside, so the host's config, remotes' addresses and hooks cannot follow.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::Path;

use sandlease_sandbox_core::{Command, Lease};
use serde::{Deserialize, Serialize};

use super::baseline::Baseline;
use super::copy_in::{another_workspace, part};
use super::exchange::exchange;
use super::git::{Git, id_lines, records};
use super::listing::name_list;
use super::repository::Repository;
use super::snapshot::Snapshot;
use super::{blocking, is_repository};
use crate::changes::ChangeStore;
use crate::changes::format::ObjectId;
use crate::changes::path::{Raw, parents};
use crate::error::{Context, Result};

const BRANCHES: &[u8] = b"refs/heads/";
/// Where a host's branch goes when the agent's own is in its place.
const BESIDE: &[u8] = b"refs/host/";

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Head {
    /// `None` when detached.
    pub(super) branch: Option<Raw>,
    /// `None` before the first commit.
    pub(super) id: Option<ObjectId>,
}

/// What a sandbox was given of the history.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Given {
    /// Commits that these do not lead to are the agent's.
    pub(super) tips: BTreeSet<ObjectId>,
    refs: BTreeMap<Raw, ObjectId>,
    /// The host's `HEAD` when the sandbox's last followed it.
    head: Option<Head>,
    shallow: BTreeSet<ObjectId>,
    #[serde(default)]
    base: Option<ObjectId>,
}

impl Given {
    /// Whether the repository inside was set up to the end.
    pub(super) fn is_complete(&self) -> bool {
        self.head.is_some()
    }

    /// The host's `HEAD` at the last copy.
    pub(super) fn base(&self) -> Option<ObjectId> {
        self.base.clone().or_else(|| self.head.as_ref()?.id.clone())
    }

    /// Whether the repository at `root` is certainly not the one that this came from.
    pub(super) fn is_foreign_to(&self, root: &Path) -> Result<bool> {
        let git = Git::at(root);
        // Two shallow clones of one repository need not share a commit.
        Ok(!self.tips.is_empty()
            && git.existing(&self.tips)?.is_empty()
            && git.shallow()?.is_empty())
    }
}

/// Plans the update, unless the workspace has no history. Save `baseline` before [`send`].
pub(super) async fn plan(
    store: &ChangeStore,
    lease: &Lease,
    baseline: &mut Baseline,
    host: &Snapshot,
    may_hold_files: bool,
) -> Result<Option<Update>> {
    let given = baseline.git.take().unwrap_or_default();
    let Some(root) = baseline.root().filter(|root| is_repository(root)).map(Path::to_owned) else {
        return Ok(None);
    };
    let inside = if may_hold_files { Repository::read(lease).await? } else { None };
    let (store, id, sparse) = (store.clone(), lease.id().to_owned(), name_list(&host.sparse));
    let update = blocking(move || {
        if given.is_foreign_to(&root)? {
            let held = format!("the repository that was earlier at {}", root.display());
            return Err(another_workspace(&id, &held));
        }
        let update = Update::plan(&root, &given, inside.as_ref(), store.scratch(&id)?.path())?;
        Ok(Update { sparse, ..update })
    })
    .await?;
    baseline.git = Some(update.during.clone());
    Ok(Some(update))
}

/// Carries the update out, once the files are in. Save `baseline` afterwards.
pub(super) async fn send(
    lease: &Lease,
    update: Option<Update>,
    baseline: &mut Baseline,
) -> Result<()> {
    let Some(mut git) = update else { return Ok(()) };
    let head = git.new_head.as_ref();
    let branch = head.and_then(|head| head.branch.as_ref());
    let command = Command::shell(include_str!("history.sh"))
        .arg(if git.start_over { "new" } else { "keep" })
        .arg(&git.object_format)
        .arg(branch.map_or(OsStr::new(""), |branch| branch.as_path().as_os_str()))
        .arg(head.and_then(|head| head.id.as_ref()).map_or("", |id| id.as_str()));
    let after = git.after.clone();
    let mut write = move |out: &mut dyn Write| {
        part(out, git.shallow.as_bytes())?;
        writeln!(out, "{}", git.pack.metadata()?.len())?;
        git.pack.rewind()?;
        io::copy(&mut git.pack, out)?;
        part(out, &git.deletions)?;
        part(out, &git.updates)?;
        part(out, &git.sparse)
    };
    let feed = move |out: &mut dyn Write| write(out).on("send", "the history");
    exchange(lease, "copy the history in", command, feed, |_| Ok(())).await?;
    baseline.git = Some(after);
    Ok(())
}

/// What `history.sh` does to the repository inside.
pub(super) struct Update {
    pub(super) start_over: bool,
    pub(super) object_format: String,
    pub(super) shallow: String,
    pub(super) pack: File,
    sparse: Vec<u8>,
    /// Two inputs of `git update-ref --stdin`: one transaction cannot replace `a` by `a/b`.
    pub(super) deletions: Vec<u8>,
    pub(super) updates: Vec<u8>,
    pub(super) new_head: Option<Head>,
    /// The baseline's record while the update is under way, and once it is done.
    pub(super) during: Given,
    pub(super) after: Given,
}

impl Update {
    pub(super) fn plan(
        root: &Path,
        before: &Given,
        inside: Option<&Repository>,
        scratch: &Path,
    ) -> Result<Self> {
        let git = Git::at(root);
        let format = "--format=%(objectname) %(refname)";
        let refs = ["for-each-ref", format, "refs/heads", "refs/tags", "refs/remotes"];
        let refs = parse_refs(&git.run(&refs)?);
        let branch = git.ask(&["symbolic-ref", "--quiet", "HEAD"])?;
        let id = git.ask(&["rev-parse", "--quiet", "--verify", "HEAD"])?;
        let head = Head {
            branch: branch.map(|name| Raw(name.trim_ascii().to_vec())),
            id: id.and_then(|id| ObjectId::parse(&id)),
        };
        let shallow = git.shallow()?;

        let no_refs = BTreeMap::new();
        let inside_refs = inside.map_or(&no_refs, |inside| &inside.refs);
        let inside_head = inside.and_then(|inside| inside.head.id.as_ref());
        let inside_tips: BTreeSet<_> = inside_refs.values().chain(inside_head).collect();
        let on_host = git.existing(inside_tips.iter().copied().chain(&before.tips))?;
        // A commit is the agent's unapplied work unless the host has it, or once had.
        let is_work = |id: &ObjectId| !on_host.contains(id) && !before.tips.contains(id);
        let has_work = |name: &Raw| inside_refs.get(name).is_some_and(is_work);
        let follows = inside.is_none()
            || (before.head.as_ref() != Some(&head)
                && !inside_head.is_some_and(is_work)
                && !head.branch.as_ref().is_some_and(has_work));
        let in_use = inside.and_then(|inside| inside.head.branch.as_ref()).filter(|_| !follows);
        let stays = |name: &Raw| has_work(name) || in_use == Some(name);
        let (deletions, updates) = plan_refs(&refs, &before.refs, inside_refs, stays);

        let wanted: BTreeSet<_> = refs.values().chain(&head.id).cloned().collect();
        // When the cut of a shallow clone moves, having a commit no longer means having its past.
        let whole = inside.is_none() || shallow != before.shallow;
        let present = inside_tips.into_iter().filter(|id| !whole && on_host.contains(id));
        let present: BTreeSet<_> = present.cloned().collect();
        let mut pack = tempfile::tempfile_in(scratch).on("write in", scratch)?;
        if !wanted.is_subset(&present) {
            let range = id_lines("", &wanted) + &id_lines("^", &present);
            let args = ["pack-objects", "--quiet", "--revs", "--stdout", "--delta-base-offset"];
            let args = [&args[..], &["--missing=allow-promisor"]].concat();
            git.feed_into(&args, range.as_bytes(), &mut pack)?;
        }

        let still_there = before.tips.intersection(&on_host).cloned();
        let tips: BTreeSet<_> = wanted.into_iter().chain(still_there).collect();
        let last_head = before.head.clone().filter(|_| !follows);
        Ok(Self {
            start_over: inside.is_none(),
            object_format: git.object_format()?,
            shallow: if whole { id_lines("", &shallow) } else { String::new() },
            pack,
            sparse: Vec::new(),
            deletions,
            updates,
            new_head: follows.then(|| head.clone()),
            during: Given { tips: tips.clone(), head: last_head.clone(), ..before.clone() },
            after: Given {
                tips,
                refs,
                base: head.id.clone(),
                head: if follows { Some(head) } else { last_head },
                shallow,
            },
        })
    }
}

/// Makes the refs inside match the host's, except for those that `stay`.
fn plan_refs(
    host: &BTreeMap<Raw, ObjectId>,
    given: &BTreeMap<Raw, ObjectId>,
    inside: &BTreeMap<Raw, ObjectId>,
    stays: impl Fn(&Raw) -> bool,
) -> (Vec<u8>, Vec<u8>) {
    let (mut deletions, mut updates) = (Vec::new(), Vec::new());
    let mut kept = BTreeSet::new();
    for (name, id) in inside {
        let dropped = !host.contains_key(name) && given.get(name) == Some(id) && !stays(name);
        if dropped || name.0.starts_with(BESIDE) {
            deletions.extend([b"delete ", &name.0[..], b"\n"].concat());
        } else {
            kept.insert(name.0.as_slice());
        }
    }
    let folders: BTreeSet<_> = kept.iter().flat_map(|name| parents(name)).collect();
    for (name, id) in host.iter().filter(|(name, id)| inside.get(*name) != Some(id)) {
        let clashes = folders.contains(&name.0[..]) || parents(&name.0).any(|it| kept.contains(it));
        let name = match name.0.strip_prefix(BRANCHES) {
            _ if !clashes && !stays(name) => name.0.clone(),
            Some(branch) => [BESIDE, branch].concat(),
            None => continue,
        };
        updates.extend([b"update ", &name[..], b" ", id.as_str().as_bytes(), b"\n"].concat());
    }
    (deletions, updates)
}

/// Lines of an id and a name.
pub(super) fn parse_refs(lines: &[u8]) -> BTreeMap<Raw, ObjectId> {
    let parse = |line: &[u8]| {
        let space = line.iter().position(|&byte| byte == b' ')?;
        Some((Raw(line[space + 1..].to_vec()), ObjectId::parse(&line[..space])?))
    };
    records(lines, b'\n').filter_map(parse).collect()
}
