//! Which changes wait for a person's word: what the host may run, and what git has no copy of.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::path::{Raw, TreePath, components, folded, parents};
use super::text_merge::merge_cleanly;
use super::{
    ChangeRecord, ChangeSet, Digest, Entry, HoldReason, Import, Repository, guard, journal,
};
use crate::error::{Context, Error, ErrorKind, Remedy, Result};
use crate::git::{Git, ObjectId, raw_diff, records};

/// A file is looked for on this many branches, the latest first.
const MAX_BRANCHES: usize = 200;
/// The history is searched for this many contents. The rest count as having no copy.
const MAX_SOUGHT: usize = 1000;

/// What an apply of `set` to the folder `root` holds.
pub(super) struct Holds<'a> {
    set: &'a ChangeSet,
    pub(super) root: &'a Path,
    pub(super) reasons: BTreeMap<TreePath, HoldReason>,
    /// The files that have work of the user's which git has no copy of, held or not.
    pub(super) uncommitted: BTreeSet<TreePath>,
}

pub(super) fn by_name(changes: &[ChangeRecord]) -> BTreeMap<TreePath, HoldReason> {
    let held = changes.iter().filter(|it| guard::is_held(&it.path, &it.new));
    held.map(|change| (change.path.clone(), HoldReason::MayRun)).collect()
}

impl<'a> Holds<'a> {
    /// Judges what `brought` may run, and what `replaced` destroys.
    pub(super) fn find(
        set: &'a ChangeSet,
        root: &'a Path,
        brought: &[ChangeRecord],
        replaced: &[ChangeRecord],
    ) -> Result<Self> {
        let mut holds = Self { set, root, reasons: by_name(brought), uncommitted: BTreeSet::new() };
        if brought.is_empty() {
            return Ok(holds);
        }
        let outer = Repository::around(root)?;
        if let Some(repository) = &outer {
            let hooks = hooks_folder(&repository.git)?;
            let hooks = brought.iter().filter(|it| meets(&root.join(&it.path), &hooks));
            holds.reasons.extend(hooks.map(|it| (it.path.clone(), HoldReason::MayRun)));
            holds.release_known(repository, brought)?;
        }
        let is_brought =
            |path: &&TreePath| brought.binary_search_by(|it| it.path.cmp(path)).is_ok();
        let unresolved = set.record.unresolved.iter().filter(is_brought);
        holds.reasons.extend(unresolved.map(|path| (path.clone(), HoldReason::Unresolved)));
        holds.find_returns(replaced)?;
        for (top, changes) in by_repository(root, replaced) {
            let nested =
                top.and_then(|top| Repository::at(&root.join(OsStr::from_bytes(top)), root));
            if let Some(repository) = nested.as_ref().or(outer.as_ref()) {
                holds.find_losses(repository, &changes)?;
            }
        }
        Ok(holds)
    }

    /// Holds what would restore a change that the user took out after another run's apply.
    pub(super) fn find_returns(&mut self, replaced: &[ChangeRecord]) -> Result<()> {
        if replaced.is_empty() {
            return Ok(());
        }
        let delivered = self.set.delivered_by_others(self.root)?.files;
        for ChangeRecord { path, old, .. } in replaced {
            if delivered.get(path).is_some_and(|it| it != old) {
                self.reasons.entry(path.clone()).or_insert(HoldReason::BringsBack);
            }
        }
        Ok(())
    }

    /// Lets a file pass that one of the user's own branches has at the same path.
    fn release_known(&mut self, repository: &Repository, changes: &[ChangeRecord]) -> Result<()> {
        let held = changes.iter().filter(|it| self.reasons.contains_key(&it.path));
        // Only the mode is new then, and that is what turns a hook on.
        let held = held.filter(|it| {
            it.old.as_ref().map(Entry::identity) != it.new.as_ref().map(Entry::identity)
        });
        let held = held.filter_map(|it| Some((&it.path, it.new.as_ref()?)));
        // A link is no safer for being known: what it leads to may be new.
        let held: Vec<_> = held.filter(|(_, new)| new.content().is_some()).collect();
        for (&(path, _), id) in held.iter().zip(repository.ids(&held, &self.set.blobs)?) {
            if is_on_own_branch(&repository.git, &repository.name(path), &id)? {
                self.reasons.remove(path);
            }
        }
        Ok(())
    }

    fn find_losses(&mut self, repository: &Repository, changes: &Replaced<'_>) -> Result<()> {
        let (set, blobs) = (self.set, &self.set.blobs);
        let head = repository.git.files(repository.git.resolve("HEAD")?)?;
        let olds: Vec<_> = changes.iter().map(|(change, old)| (&change.path, *old)).collect();
        let mut dirty = Vec::new();
        for (&(change, old), id) in changes.iter().zip(repository.ids(&olds, blobs)?) {
            let committed = head.get(&repository.name(&change.path));
            // Git leaves alone the line endings that a file was committed with.
            let exact = || repository.hash.of(old, blobs).on("read", &change.path);
            if !matches!(committed, Some(it) if it.id == id || it.id == exact()?) {
                dirty.push((change, old, id, committed));
            }
        }
        if dirty.is_empty() {
            return Ok(());
        }
        let mut copies = copies(&repository.git, dirty.iter().map(|it| &it.2))?;
        copies.extend(head.values().map(|blob| blob.id.clone()));
        let applied = journal::put_by_applies(set, self.root);
        let arriving = set.record.changes.iter().filter_map(|it| Some(it.new.as_ref()?.identity()));
        let arriving: HashSet<_> = arriving.collect();
        for (change, old, id, committed) in dirty {
            let path = &change.path;
            if copies.contains(&id) || applied.get(path).is_some_and(|it| it.contains(old)) {
                continue;
            }
            self.uncommitted.insert(path.clone());
            if arriving.contains(old.identity()) {
                continue;
            }
            let new =
                change.new.as_ref().filter(|it| it.content().is_some() == old.content().is_some());
            let read = |entry: &Entry| {
                let content = entry.content().filter(|it| it.size <= MAX_COMPARED);
                content.map_or(Ok(Vec::new()), |it| blobs.bytes(it)).on("read", path)
            };
            let reason = match (new, committed) {
                (None, _) => HoldReason::DeletesUncommitted,
                (Some(new), Some(committed)) => {
                    // `new` with the user's edit, wherever the agent left those lines as committed.
                    let texts = repository.texts(path, committed, [old, new], blobs)?;
                    let sides = texts.map(|[committed, old, new]| [new, committed, old]);
                    let merged = merge_cleanly(sides, &["--ours"])?;
                    let is_reverted = match merged.zip(new.content()) {
                        Some((merged, new)) => Digest::of(&merged) != new.sha256,
                        None => repository.ids(&[(path, new)], blobs)?.contains(&committed.id),
                    };
                    // A merge cannot tell where the agent edited the very next line.
                    let blob = repository.git.call("cat-file blob").arg(&committed.id);
                    let text = || blob.run().unwrap_or_default();
                    if !is_reverted && !is_taken_out(&text(), &read(old)?, &read(new)?) {
                        continue;
                    }
                    HoldReason::RevertsUncommitted
                }
                (Some(new), None) if is_replaced(&read(old)?, &read(new)?) => {
                    HoldReason::DeletesUncommitted
                }
                (Some(_), None) => continue,
            };
            self.reasons.insert(path.clone(), reason);
        }
        Ok(())
    }

    /// An error that names every held path and its reason, if there is one.
    pub(super) fn refuse(&self, commits: Option<&Import<'_>>) -> Result<()> {
        let in_commits = commits.iter().flat_map(|it| &it.held);
        let mut held: BTreeMap<_, _> =
            in_commits.map(|it| (it.as_path(), HoldReason::MayRun)).collect();
        held.extend(self.reasons.iter().map(|(path, reason)| (path.as_path(), *reason)));
        if held.is_empty() {
            return Ok(());
        }
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        held.iter().for_each(|(&path, reason)| groups.entry(reason).or_default().push(path.into()));
        let groups =
            groups.iter().map(|(reason, paths)| format!("{reason}: {}", Error::list(paths)));
        let message = format!(
            "nothing was applied, because the change {}; review them, then include the held changes",
            groups.collect::<Vec<_>>().join("; and ")
        );
        Err(Error::new(ErrorKind::Held, message)
            .with_remedy(Remedy::IncludeHeld)
            .with_paths(held.into_keys().map(Into::into).collect()))
    }
}

/// Of a file of some length, not one line is left.
fn is_replaced(old: &[u8], new: &[u8]) -> bool {
    let old = lines(old);
    old.len() >= 5 && !new.is_empty() && old.is_disjoint(&lines(new))
}

/// The lines that the user added are gone, and those that they removed are back.
fn is_taken_out(committed: &[u8], old: &[u8], new: &[u8]) -> bool {
    let [committed, old, new] = [committed, old, new].map(lines);
    let (added, removed) = (&old - &committed, &committed - &old);
    let is_back =
        if removed.is_empty() { new.len() <= committed.len() } else { removed.is_subset(&new) };
    !old.is_empty() && old != committed && added.is_disjoint(&new) && is_back
}

/// The lines that are not blank, without the space around them.
pub(crate) fn lines(text: &[u8]) -> HashSet<&[u8]> {
    text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii).filter(|it| !it.is_empty()).collect()
}

/// Larger files are not compared line by line.
const MAX_COMPARED: u64 = 8 << 20;

type Replaced<'a> = Vec<(&'a ChangeRecord, &'a Entry)>;

/// The changes that replace something, by the submodule or nested repository that they lie in.
fn by_repository<'a>(
    root: &Path,
    changes: &'a [ChangeRecord],
) -> BTreeMap<Option<&'a [u8]>, Replaced<'a>> {
    let (mut is_top, mut groups) = (HashMap::new(), BTreeMap::<_, Vec<_>>::new());
    for change in changes {
        let Some(old) = &change.old else { continue };
        let top = parents(change.path.as_bytes()).rev().find(|folder| {
            let look = || root.join(OsStr::from_bytes(folder)).join(".git").exists();
            *is_top.entry(*folder).or_insert_with(look)
        });
        groups.entry(top).or_default().push((change, old));
    }
    groups
}

/// Object ids that the index or a ref keeps alive, with those of `ids` that one does.
fn copies<'a>(git: &Git, ids: impl Iterator<Item = &'a ObjectId>) -> Result<HashSet<ObjectId>> {
    let staged = |record| ObjectId::parse(records(record, b' ').nth(1)?);
    let index = git.call("ls-files -sz").run()?;
    let mut copies: HashSet<_> = records(&index, 0).filter_map(staged).collect();
    // To be stored is not enough: git prunes what nothing leads to.
    let stored = git.existing(ids.filter(|id| !copies.contains(*id)))?;
    if !stored.is_empty() {
        let sought = stored.iter().take(MAX_SOUGHT).map(|id| format!("--find-object={id}"));
        let search = git.call("diff-tree --stdin -r -m -z --root --no-commit-id").args(sought);
        let found = search.feed(git.call("rev-list --all").run()?)?;
        copies.extend(raw_diff(&found).flatten().filter_map(|(_, (_, new))| Some(new?.id)));
    }
    Ok(copies)
}

/// Whether a branch that is not ours has the blob `id` at the path `name`.
pub(super) fn is_on_own_branch(git: &Git, Raw(name): &Raw, id: &ObjectId) -> Result<bool> {
    if name.iter().any(u8::is_ascii_control) {
        return Ok(false);
    }
    let all =
        git.call("for-each-ref --sort=-committerdate --format=%(refname) refs/heads").run()?;
    let own = records(&all, b'\n').filter(|it| !it.starts_with(b"refs/heads/sandlease/"));
    let asked = own.take(MAX_BRANCHES).flat_map(|it| [it, b":", name, b"\n"].concat());
    Ok(git.find(asked.collect::<Vec<_>>())?.contains(id))
}

/// The folder that `core.hooksPath` names, if any: as it is written, and where links take it.
pub(super) fn hooks_folder(git: &Git) -> Result<Vec<PathBuf>> {
    let values = git.call("config -z --type=path --get-all core.hooksPath").run()?;
    // The last is our own, which keeps hooks from running.
    let values: Vec<_> = records(&values, 0).collect();
    let [.., value, _] = values[..] else { return Ok(Vec::new()) };
    let folder = path_clean::clean(git.folder.join(OsStr::from_bytes(value)));
    Ok(folder.canonicalize().into_iter().chain([folder]).collect())
}

/// Whether `path` lies in one of `folders`, or on the way to one, where a link could supply it.
pub(super) fn meets(path: &Path, folders: &[PathBuf]) -> bool {
    folders.iter().any(|folder| {
        let [a, b] = [path, folder].map(|it| components(it.as_os_str().as_bytes()).map(folded));
        a.zip(b).all(|(a, b)| a == b)
    })
}
