//! Names the work in a sandbox's repository: `HEAD`, and whatever `HEAD` does not lead to.

use std::collections::{BTreeMap, BTreeSet};

use super::{Baseline, Commit, Quarantine, Repository};
use crate::git::{ObjectId, records};
use crate::set::path::{Raw, is_like};
use crate::{Error, ErrorKind, Result};

/// Refs that git keeps for itself, or that mirror another repository. Stashes are listed apart.
const NOT_WORK: &str = "bisect host notes original prefetch remotes replace rewritten stash";
const MAX_STASHES: usize = 100;

pub(super) struct Tip {
    /// The end of its branch's name, or `None` for `HEAD`.
    pub(super) name: Option<String>,
    pub(super) id: ObjectId,
    is_stash: bool,
}

/// The tips that `baseline` does not know, `HEAD` first.
pub(super) fn unknown(inside: &Repository, baseline: &Baseline) -> Vec<Tip> {
    let refs = inside.refs.iter().filter_map(|(name, id)| {
        let mut parts = name.0.splitn(3, |&byte| byte == b'/').skip(1);
        let kind = parts.next().filter(|kind| !is_like(kind, NOT_WORK))?;
        Some((Some(parts.next().unwrap_or(kind)), id, false))
    });
    let other_tips = inside.other_tips.iter();
    let other_tips = other_tips
        .filter_map(|(Raw(name), id)| Some((Some(&name[..]), id.as_ref()?, name == b"stash")));
    let plain = |name: &[u8]| {
        let plain = |&byte: &u8| {
            if byte.is_ascii_alphanumeric() || byte == b'_' { byte.into() } else { '-' }
        };
        name.iter().take(40).map(plain).collect()
    };
    let all = inside.head.id.iter().map(|id| (None, id, false)).chain(refs).chain(other_tips);
    all.filter(|(_, id, _)| !baseline.is_known(id))
        .map(|(name, id, is_stash)| Tip { name: name.map(plain), id: id.clone(), is_stash })
        .collect()
}

/// Turns tags into their commits, and stashes into ordinary commits.
pub(super) fn resolve(
    quarantine: &mut Quarantine,
    baseline: &Baseline,
    tips: &mut [Tip],
) -> Result<()> {
    let ids: String = tips.iter().map(|tip| format!("{}^{{}}\n", tip.id)).collect();
    let format = "--batch-check=%(objecttype) %(objectname)";
    let found = quarantine.git.call("cat-file").arg(format).feed(ids)?;
    if tips.iter().filter(|tip| tip.is_stash).count() > MAX_STASHES {
        let message = format!("there are more than {MAX_STASHES} stashes");
        return Err(Error::new(ErrorKind::TooLarge, message));
    }
    for (tip, line) in tips.iter_mut().zip(records(&found, b'\n')) {
        let Some(id) = line.strip_prefix(b"commit ").and_then(ObjectId::parse) else {
            let message = format!("{} is no whole commit", tip.name.as_deref().unwrap_or("HEAD"));
            return Err(Error::new(ErrorKind::Sandbox, message));
        };
        tip.id = if tip.is_stash { flatten(quarantine, baseline, id)? } else { id };
    }
    Ok(())
}

/// A stash is a merge of `HEAD`, the index and the untracked files. This makes it one commit with
/// all the files, on top of the index only if that has a version of its own. Of a stash that holds
/// nothing but the user's uncommitted work, only `HEAD` is left.
fn flatten(quarantine: &mut Quarantine, baseline: &Baseline, id: ObjectId) -> Result<ObjectId> {
    let commits = quarantine.commits([&id])?;
    let Some(stash @ Commit { parents, merged, .. }) = commits.last() else { return Ok(id) };
    let ([head, index, ..], [unstaged, ..]) = (&parents[..], &merged[..]) else { return Ok(id) };
    let untracked = commits.iter().filter(|it| Some(&it.id) == parents.get(2));
    let untracked = untracked.flat_map(|it| &it.diff);
    let keeps_index = unstaged
        .iter()
        .any(|(path, (staged, _))| stash.diff.get(path).is_none_or(|(old, _)| old != staged));
    let files = stash.diff.iter().chain(untracked);
    let files: BTreeMap<_, _> = files.map(|(path, (_, new))| (path.clone(), new.clone())).collect();
    quarantine.load(files.values().flatten())?;
    let is_users = |(path, new): (&Raw, &Option<_>)| {
        quarantine.is(new.as_ref(), baseline.files.get(&path.0[..]))
            || baseline.disowned.paths.get(path).is_some_and(|it| {
                quarantine.is(new.as_ref(), it.left.as_ref().and_then(|it| it.entry()).as_ref())
            })
    };
    if !keeps_index && files.iter().all(is_users) {
        return Ok(head.clone());
    }
    quarantine.amend(stash, &files, std::slice::from_ref(if keeps_index { index } else { head }))
}

/// Keeps the tips that lead to a commit which no earlier one does, makes their names differ, and
/// gives the branch of each commit.
pub(super) fn assign<'a>(
    tips: &mut Vec<Tip>,
    commits: &'a [Commit],
) -> BTreeMap<&'a ObjectId, Option<String>> {
    let mut left: BTreeMap<_, _> = commits.iter().map(|it| (&it.id, &it.parents)).collect();
    let (mut branches, mut names) = (BTreeMap::new(), BTreeSet::new());
    tips.retain_mut(|tip| {
        if !left.contains_key(&tip.id) {
            return false;
        }
        if let Some(name) = &mut tip.name {
            let (stem, mut count) = (name.clone(), 1);
            // Some file systems take two names that differ in case for one.
            while !names.insert(name.to_ascii_lowercase()) {
                count += 1;
                *name = format!("{stem}-{count}");
            }
        }
        let mut next = vec![&tip.id];
        while let Some(id) = next.pop() {
            if let Some((id, parents)) = left.remove_entry(id) {
                branches.insert(id, tip.name.clone());
                next.extend(parents);
            }
        }
        true
    });
    branches
}
