//! Applying a change set as commits on a new branch, with no working file, index or `HEAD` touched.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;

use super::apply::{Applied, ApplyOptions};
use super::change::Change;
use super::change_set::ChangeSet;
use super::commits::Import;
use super::format::{ChangeRecord, Entry, ObjectId};
use super::hold::Holds;
use super::journal::{Application, Journal};
use super::lineage::SUBJECT;
use super::path::{Raw, TreePath, one_line};
use super::plan::plan;
use super::repository::{Files, Repository};
use super::text_merge::merge_cleanly;
use super::tree::Tree;
use crate::error::{Context, Error, ErrorKind, Remedy, Result};
use crate::git::{Git, Version, object_id, records};

const MAX_NAME: usize = 200;
const MIXED: [&str; 2] = [
    "nothing was applied, because your uncommitted work would be on the branch with the agent's, in",
    "apply to the working files, or run again from a clean workspace in a new sandbox",
];

/// What paths are to hold, or `None` for nothing.
type Wanted = BTreeMap<Raw, Option<Version>>;

pub(super) fn apply(
    set: &ChangeSet,
    options: &ApplyOptions,
    root: PathBuf,
    name: &str,
    journal: Journal,
) -> Result<Applied> {
    let repository = Repository::required(&root)?;
    let git = &repository.git;
    let reference = reference(git, name)?;
    let (history, lost_commits) = set.usable_history(&root, options.skips_commits)?;
    let import = history.map(|it| Import::plan(&git.folder, set.run_id(), it)).transpose()?;
    let mut holds = Holds::find(set, &root, &set.record.changes, &[])?;
    // Merging the branch would do what an apply to the files would.
    let planned = Tree::open(&root).ok().and_then(|tree| plan(&tree, &set.record.changes).ok());
    holds.find_returns(set, &root, &planned.map(|it| it.pending).unwrap_or_default())?;
    if !options.include_held {
        holds.refuse(import.as_ref())?;
    }
    import.iter().try_for_each(|import| import.add_objects(&set.blobs))?;

    let base = if set.has_lost_its_base(&root)? { git.resolve("HEAD")? } else { base(set, git)? };
    let parent = history.and_then(|it| it.tip.as_ref()).or(base.as_ref());
    let (at_base, at_parent) = (repository.files(base.as_ref())?, repository.files(parent)?);
    let mut wanted = wanted(set, &repository, &at_base, &at_parent, history.is_some())?;
    wanted.retain(|name, blob| at_parent.get(name) != blob.as_ref());
    let tip = match parent {
        Some(parent) if wanted.is_empty() => parent.to_owned(),
        _ => commit(git, parent, &wanted, set.run_id())?,
    };

    let mut changes: Vec<_> =
        set.record.changes.iter().map(|it| Change::of(it, &holds.reasons)).collect();
    let content = |tip| git.call("rev-list -1 --format=%T%x20%P").arg(tip).run();
    let content = |tip| content(tip).map(|it| it.split(|&byte| byte == b'\n').nth(1).map(one_line));
    let delivery = set.delivery_name(&root, Some(name));
    let application = Application {
        target: Raw::of(&root),
        branches: [(name.to_owned(), tip.clone())].into(),
        delivery: Some(delivery.clone()),
        ..Application::default()
    };
    let existing = git.resolve(&reference)?;
    let was_finished = !set.store.is_partly_applied(set.run_id());
    let create = || git.update_refs(&format!("create {reference}\0{tip}\0"));
    match &existing {
        None => journal.record(application, create)?,
        Some(existing) if content(existing)? == content(&tip)? => changes.clear(),
        Some(_) => {
            let message = format!(
                "nothing was applied, because the branch {name} exists with other commits; choose another name"
            );
            return Err(Error::new(ErrorKind::Conflict, message));
        }
    }
    let already_applied = set.record.changes.len() - changes.len();
    let branch_at = (name.to_owned(), existing.clone().unwrap_or(tip));
    set.record_delivery(&delivery, &root, Some(branch_at))?;
    // A killed apply to the files stays unfinished.
    if was_finished || existing.is_some() {
        journal.finish()?;
    }
    let checked = set.is_checked(
        &root,
        Some(base.as_ref().map_or("HEAD", ObjectId::as_str)),
        &set.record.changes,
    );
    let branch = Some(name.to_owned());
    Ok(Applied { target: root, changes, already_applied, branch, checked, lost_commits })
}

fn reference(git: &Git, name: &str) -> Result<String> {
    let reference = format!("refs/heads/{name}");
    let is_plain = name.len() <= MAX_NAME && !name.starts_with('-') && !name.contains('\0');
    let why = if !is_plain
        || matches!(name, "HEAD" | "@")
        || git.call("check-ref-format").arg(&reference).ask()?.is_none()
    {
        format!("is no branch name of up to {MAX_NAME} bytes")
    } else if git.head_branch()?.is_some_and(|it| it.0 == reference.as_bytes())
        && git.resolve("HEAD")?.is_none()
    {
        "is checked out".to_owned()
    } else {
        return Ok(reference);
    };
    Err(Error::new(ErrorKind::InvalidInput, format!("{name:?} {why}; choose another name")))
}

fn base(set: &ChangeSet, git: &Git) -> Result<Option<ObjectId>> {
    let commit = |id: &ObjectId| git.resolve(&format!("{id}^{{commit}}"));
    let first = set.record.history.as_ref().and_then(|history| history.commits.first());
    match (&set.record.base, first) {
        (Some(base), _) => commit(base)?.map(Some).ok_or_else(|| {
            let message =
                format!("this repository lacks the run's base, {base}; fetch it and apply again");
            Error::new(ErrorKind::Conflict, message)
        }),
        (None, Some(first)) if commit(&first.id)?.is_some() => {
            git.resolve(&format!("{}^", first.id))
        }
        (None, _) => git.resolve("HEAD"),
    }
}

/// The base with the agent's edits alone, at every path that it changed or committed.
fn wanted(
    set: &ChangeSet,
    repository: &Repository,
    base: &Files,
    parent: &Files,
    has_commits: bool,
) -> Result<Wanted> {
    let (changes, blobs) = (&set.record.changes, &set.blobs);
    let is_moved = set.has_lost_its_base(&repository.git.folder)?;
    let olds: Vec<_> = changes.iter().filter_map(|it| Some((&it.path, it.old.as_ref()?))).collect();
    let mut dirty = BTreeMap::new();
    for (&(path, old), id) in olds.iter().zip(repository.ids(&olds, blobs)?) {
        if base.get(&repository.name(path)).is_none_or(|it| it.id != id) {
            dirty.insert(path, old);
        }
    }
    let users = dirty.values().filter(|it| it.content().is_none_or(|it| it.size > 0));
    let users: HashSet<_> = users.map(|it| it.identity()).collect();

    let (mut wanted, mut mixed, mut news) = (Wanted::new(), BTreeSet::new(), Vec::new());
    for change in changes {
        let (path, name) = (&change.path, repository.name(&change.path));
        let new = match (&change.new, dirty.get(path), base.get(&name)) {
            // On a base that is not the run's own, it may have edits that the agent never saw.
            (None, Some(_), Some(_)) if is_moved => None,
            (None, ..) => {
                wanted.insert(name, None);
                continue;
            }
            (Some(_), None, Some(_)) if is_moved && change.old.is_none() => None,
            // The user's file under another name.
            (Some(new), None, _) => Some(new.clone()).filter(|it| !users.contains(it.identity())),
            (Some(new), Some(old), Some(committed)) => {
                if new.identity() == old.identity()
                    || repository.ids(&[(path, new)], blobs)?.contains(&committed.id)
                {
                    let mode = new_mode(change, Some(committed));
                    wanted.insert(name, Some(Version { mode, ..committed.clone() }));
                    continue;
                }
                // The committed file with only the agent's edit.
                let merged =
                    merge_cleanly(repository.texts(path, committed, [old, new], blobs)?, &[])?;
                let content = merged.map(|it| blobs.put(&it[..])).transpose().on("merge", path)?;
                content.map(|content| Entry::File { content, executable: false })
            }
            (Some(_), Some(_), None) => None,
        };
        match new {
            Some(new) => news.push((path, new, new_mode(change, base.get(&name)))),
            None => _ = mixed.insert(name),
        }
    }
    let files: Vec<_> = news.iter().map(|(path, new, _)| (*path, new)).collect();
    for (&(path, _, mode), id) in news.iter().zip(repository.objects(&files, blobs, Some("-w"))?) {
        wanted.insert(repository.name(path), Some(Version { mode, id }));
    }

    // The agent's commits stay as they are, so they must have none of the user's work.
    let dirty: BTreeSet<_> = dirty.into_keys().map(|path| repository.name(path)).collect();
    let committed = base.keys().chain(parent.keys()).filter(|it| base.get(*it) != parent.get(*it));
    let mut status = None;
    let mut is_uncommitted = |name: &Raw| -> Result<bool> {
        let paths = status.take().map_or_else(|| uncommitted(&repository.git), Ok)?;
        Ok(status.insert(paths).contains(&name.0[..]))
    };
    for name in committed.collect::<BTreeSet<_>>() {
        let is_submodule = |files: &Files| files.get(name).is_some_and(Version::is_submodule);
        let is_users = match wanted.get(name) {
            Some(blob) => dirty.contains(name) && blob.as_ref() != parent.get(name),
            None if is_submodule(base) || is_submodule(parent) => false,
            // The file is as it went in: the agent put it back, or committed what it found.
            None => {
                wanted.insert(name.clone(), base.get(name).cloned());
                is_uncommitted(name)?
            }
        };
        mixed.extend(is_users.then(|| name.clone()));
    }
    // Also what a later commit takes out again.
    let commits = set.record.history.iter().filter(|_| has_commits).flat_map(|it| &it.commits);
    let files = commits.filter(|it| it.branch.is_none()).flat_map(|it| &it.files);
    let names = files.filter(|it| it.blob.is_some()).map(|it| &it.path);
    for name in names.filter(|name| base.get(*name) == parent.get(*name)) {
        let is_users = !wanted.contains_key(name) && is_uncommitted(name)?;
        mixed.extend((is_users || dirty.contains(name)).then(|| name.clone()));
    }
    let refused = Error::refuse(ErrorKind::Conflict, MIXED, mixed);
    refused.map(|()| wanted).map_err(|error| error.with_remedy(Remedy::NoBranch))
}

/// The committed mode, unless the agent changed it.
fn new_mode(change: &ChangeRecord, committed: Option<&Version>) -> u32 {
    let [old, new] = [&change.old, &change.new].map(|it| it.as_ref().map_or(0, Entry::mode));
    committed.map(|it| it.mode).filter(|mode| old == new && mode >> 9 == new >> 9).unwrap_or(new)
}

fn uncommitted(git: &Git) -> Result<BTreeSet<TreePath>> {
    let status = git.call("status --porcelain -z -uall --no-renames").run()?;
    Ok(records(&status, 0).filter_map(|line| TreePath::new(line.get(3..)?)).collect())
}

/// Makes one commit in the user's name. `fast-import` needs no index, and runs no hook.
fn commit(git: &Git, parent: Option<&ObjectId>, wanted: &Wanted, run_id: &str) -> Result<ObjectId> {
    let who = |role| {
        git.call("var").arg(role).run().map(|it| one_line(&it)).map_err(|error| {
            let message = "nothing was applied, because git does not know who you are; \
                set user.name and user.email with `git config`, and apply again";
            Error::new(ErrorKind::InvalidInput, message).with_source(error)
        })
    };
    let message = format!("{SUBJECT}{}\n", one_line(run_id.as_bytes()));
    let mut script = format!(
        "commit refs/sandlease/draft\nmark :1\nauthor {}\ncommitter {}\ndata {}\n{message}",
        who("GIT_AUTHOR_IDENT")?,
        who("GIT_COMMITTER_IDENT")?,
        message.len()
    );
    script.extend(parent.map(|parent| format!("from {parent}\n")));
    let quoted = |name: &Raw| match name.to_string() {
        name if name.starts_with('"') => name,
        name => format!("\"{name}\""),
    };
    // Deletions first, for a folder that becomes a file.
    for (name, _) in wanted.iter().filter(|(_, blob)| blob.is_none()) {
        script += &format!("D {}\n", quoted(name));
    }
    for (name, blob) in wanted {
        script
            .extend(blob.iter().map(|it| format!("M {:o} {} {}\n", it.mode, it.id, quoted(name))));
    }
    // After the reset, the draft's ref is never written.
    script += "\nget-mark :1\nreset refs/sandlease/draft\n\n";
    object_id(&git.call("fast-import --quiet").feed(script)?)
}
