//! Puts a saved change set back into a sandbox, as that sandbox's own work.

use std::collections::BTreeSet;
use std::io::{self, Write};

use sandlease_sandbox_core::{Command, Lease};
use serde::{Deserialize, Serialize};

use super::exchange::{bytes, exchange};
use super::merge::{Merge, as_seen_in};
use super::{Baseline, Workspace};
use crate::error::{Context, Error, ErrorKind, Result, blocking};
use crate::git::{Git, ObjectId, range};
use crate::set::commits::open_pack;
use crate::set::format::{self, Entry};
use crate::set::path::{has_within, nul_ended, parents};
use crate::set::text_merge::merge_text;
use crate::set::{Blobs, ChangeSet, ChangeStore, Delivered, Lineage, diff};

const ADD_PACK: &str = "GIT_CONFIG_GLOBAL=/dev/null git index-pack --stdin --fix-thin >/dev/null";
const SET_REFS: &str = include_str!("set_refs.sh");

const TRACK_IGNORED: &str = include_str!("track_ignored.sh");

/// What a [resume](ChangeStore::resume) made of the earlier work.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Resumed {
    /// The workspace's `HEAD`, if it has one.
    #[serde(skip)]
    pub base: Option<String>,
    /// The files that now have conflict markers.
    pub conflicts: Vec<String>,
    /// Those that both changed and that cannot be merged, such as a binary or a deleted one. The
    /// user's version went in, and the agent's is only in the earlier set.
    pub unmerged: Vec<String>,
    /// Those that were applied, and that the user has changed since. The user's version went in.
    pub taken_over: Vec<String>,
    /// Whether the commits were left out, as the commit that they build on is gone.
    pub lost_commits: bool,
}

impl ChangeStore {
    /// As [`copy_in`](Self::copy_in), for a new sandbox that goes on from a saved set: it gets a
    /// three-way merge of the user's files and the agent's, so its next set holds that work too.
    ///
    /// What was applied since is the user's. The lease is marked only once all is in, so a half-made
    /// copy is never taken for work.
    ///
    /// # Errors
    /// [`Conflict`](ErrorKind::Conflict) if the host now has a folder where the set has a file, or
    /// the reverse, and otherwise as `copy_in`. Discard the sandbox after an error.
    pub async fn resume(
        &self,
        lease: &Lease,
        workspace: &Workspace,
        run_id: &str,
        set: &ChangeSet,
    ) -> Result<Resumed> {
        let mut baseline = self.fill(lease, workspace).await?;
        let (own, pool, is_clean) = (set.clone(), self.pool(), workspace.from.is_some());
        let (mut baseline, files, resumed, has_commits) = blocking(move || {
            format::create_folder(baseline.blobs.folder())?;
            let base = baseline.base().map(ToString::to_string);
            let mut resumed = Resumed { base, ..Resumed::default() };
            let (mut delivered, mut has_commits) = (Delivered::default(), false);
            if let Some(root) = baseline.root() {
                delivered = own.delivered(root)?;
                if is_clean {
                    as_seen_in(&baseline.files, root, &mut delivered);
                }
                let history = own.usable_history(root, false)?;
                (has_commits, resumed.lost_commits) = (history.0.is_some(), history.1);
            }
            let files = plan(&mut baseline, &own, delivered, &pool, &mut resumed)?;
            // What a preparation left at these paths gives way to the agent's work.
            for path in files.writes.iter().map(|(path, _)| path).chain(&files.deletions) {
                baseline.disowned.paths.remove(path.as_bytes());
            }
            Ok((baseline, files, resumed, has_commits))
        })
        .await?;
        let paths = nul_ended(files.writes.iter().map(|(path, _)| &**path));
        // If all of its files were taken, its commits could only bring them again.
        let is_taken = !set.changes().is_empty()
            && baseline.exported.is_empty()
            && resumed.unmerged.is_empty();
        files.send(lease, "put the earlier changes in", baseline.blobs.clone()).await?;
        if has_commits {
            send_commits(lease, &mut baseline, set, is_taken).await?;
        }
        let doing = "track the earlier changes";
        exchange(lease, doing, Command::shell(TRACK_IGNORED), bytes(paths), |_| Ok(())).await?;
        baseline.save(lease).await?;
        lease.mark_unsaved(run_id).await?;
        Ok(resumed)
    }
}

/// One file from the user's, the base and the agent's, and whether it is free of markers. `None` if
/// they are not all text.
fn merge_file(
    sides: [Option<&Entry>; 3],
    [given, pool]: [&Blobs; 2],
) -> Result<Option<(Entry, bool)>> {
    let [Some(ours @ Entry::File { .. }), base, Some(theirs @ Entry::File { .. })] = sides else {
        return Ok(None);
    };
    let is_executable = |it: &Entry| matches!(it, Entry::File { executable: true, .. });
    let is_own_mode = base.is_none_or(|base| is_executable(base) != is_executable(ours));
    let executable = is_executable(if is_own_mode { ours } else { theirs });
    let text = |entry| [given, pool].into_iter().find_map(|blobs| diff::text(entry, blobs).ok()?);
    let (content, is_clean) = match base.and_then(Entry::content) {
        // One side has changed only the mode.
        base if base == ours.content() || ours.content() == theirs.content() => {
            (theirs.content().cloned(), true)
        }
        base if base == theirs.content() => (ours.content().cloned(), true),
        _ => {
            let Some((ours, theirs)) = text(Some(ours)).zip(text(Some(theirs))) else {
                return Ok(None);
            };
            // Without the base, all that differs is a conflict.
            let merged = merge_text([ours, text(base).unwrap_or_default(), theirs], &[])?;
            let Some((merged, is_clean)) = merged else { return Ok(None) };
            (Some(given.put(&merged[..]).on("write in", given.folder())?), is_clean)
        }
    };
    Ok(content.map(|content| (Entry::File { content, executable }, is_clean)))
}

/// Plans the writes, and makes `baseline` what it would be had this sandbox done the work.
fn plan(
    baseline: &mut Baseline,
    set: &ChangeSet,
    delivered: Delivered,
    pool: &Blobs,
    resumed: &mut Resumed,
) -> Result<Merge> {
    let given = &baseline.blobs;
    let (mut files, mut remaining) = (Merge::default(), (*baseline.files).clone());
    baseline.lineage = Lineage { merged: Default::default(), ..set.lineage() };
    baseline.lineage.known.extend(delivered.ids);
    for (path, versions) in set.versions() {
        let host = baseline.files.get(&path).cloned();
        let (Some(old), Some(new)) = (versions.first(), versions.last()) else { continue };
        let delivered = delivered.files.get(&path);
        let base = delivered.or(versions.iter().find(|it| **it == host)).unwrap_or(old);
        if host == *new || base == new {
            let is_taken_over = host != *new && delivered.is_some();
            resumed.taken_over.extend(is_taken_over.then(|| path.to_string()));
            continue;
        }
        for content in [base, new].into_iter().flatten().filter_map(Entry::content) {
            let adopted = given.adopt(&set.blobs, content).on("write in", given.folder());
            // The base serves only the merge.
            if Some(content) == new.as_ref().and_then(Entry::content) {
                adopted?;
            }
        }
        let later = versions.iter().rposition(|it| it == base).map_or(1, |at| at + 1);
        let mut own = versions[later..].to_vec();
        let written = if host == *base {
            new.clone()
        } else if let Some((merged, is_clean)) =
            merge_file([&host, base, new].map(Option::as_ref), [given, pool])?
        {
            resumed.conflicts.extend((!is_clean).then(|| path.to_string()));
            let unmerged = std::mem::replace(&mut own, vec![Some(merged.clone())]);
            baseline.lineage.merged.insert(path.clone(), unmerged);
            Some(merged)
        } else {
            resumed.unmerged.push(path.to_string());
            continue;
        };
        if written == host {
            baseline.lineage.merged.remove(&path);
            continue;
        } else if set.record.unresolved.contains(&path)
            && !resumed.conflicts.contains(&path.to_string())
        {
            resumed.conflicts.push(path.to_string());
        }
        baseline.exported.insert(path.clone(), own);
        remaining.remove(&path);
        match written {
            Some(entry) => files.writes.push((path, entry)),
            None => drop(files.deletions.insert(path)),
        }
    }
    baseline.had_conflicts = !resumed.conflicts.is_empty();
    let paths = files.writes.iter().map(|(path, _)| path).chain(&files.deletions);
    let written: BTreeSet<_> = files.writes.iter().map(|(path, _)| path).collect();
    let blocked = paths.filter(|path| {
        let is_below_a_file = parents(path.as_bytes()).any(|it| remaining.contains_key(it));
        has_within(&remaining, path.as_bytes()) || (is_below_a_file && written.contains(path))
    });
    let what = "the run cannot go on, because a file and a folder now clash at these paths";
    Error::refuse(ErrorKind::Conflict, [what, "move yours aside, and try again"], blocked)?;
    Ok(files)
}

/// Sends the commits that the host has not taken, and puts `HEAD` and the branches on them.
async fn send_commits(
    lease: &Lease,
    baseline: &mut Baseline,
    set: &ChangeSet,
    is_taken: bool,
) -> Result<()> {
    let root = baseline.root().map(ToOwned::to_owned);
    let (Some(root), Some(given), Some(history)) = (root, &mut baseline.git, &set.record.history)
    else {
        return Ok(());
    };
    let (base, known) = (set.record.base.clone(), given.tips.clone());
    let (bundle, own) = (set.blobs.path(&history.bundle), history.clone());
    let (packs, taken) = blocking(move || {
        let git = Git::at(&root);
        // The host may have rewritten the commit that they build on.
        let older = git.pack(&range(&base, &known), bundle.parent().unwrap_or(&root))?;
        let is_taken = |id: &ObjectId| {
            let branch = git.call("for-each-ref refs/heads --count=1 --contains").arg(id).run();
            branch.is_ok_and(|branch| !branch.is_empty())
        };
        let tips = own.tip.into_iter().chain(own.branches.into_iter().map(|it| it.tip));
        let taken: BTreeSet<_> = tips.filter(is_taken).collect();
        Ok(([older, open_pack(&bundle).on("read", &bundle)?], taken))
    })
    .await?;
    given.tips.extend(set.record.base.clone());
    let doing = "put the earlier commits in";
    for mut pack in packs {
        let feed =
            move |out: &mut dyn Write| io::copy(&mut pack, out).map(drop).on("send", "a pack");
        exchange(lease, doing, Command::shell(ADD_PACK), feed, |_| Ok(())).await?;
    }
    let head = history.tip.as_ref().filter(|tip| !is_taken && !taken.contains(tip));
    let branches = history.branches.iter().filter(|it| !taken.contains(&it.tip));
    let command = Command::shell(SET_REFS)
        .arg(head.map_or("", |tip| tip.as_str()))
        .arg(set.record.base.as_ref().map_or("", |base| base.as_str()))
        .args(branches.flat_map(|it| [it.name.as_str(), it.tip.as_str()]));
    exchange(lease, doing, command, |_| Ok(()), |_| Ok(())).await
}
