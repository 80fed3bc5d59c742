//! Applying a change set as commits on a branch, with no working file, index or `HEAD` touched.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::PathBuf;

use super::hold::Holds;
use super::plan::plan;
use super::text_merge::merge_cleanly;
use super::{
    Application, Applied, ApplyOptions, Change, ChangeRecord, ChangeSet, Entry, Import, Journal,
    RUN_TRAILER, Raw, Repository, SUBJECT, Tree, one_line, parents,
};
use crate::Workspace;
use crate::error::{Context, Error, ErrorKind, Remedy, Result};
use crate::git::{Files, Git, ObjectId, Version, object_id, records};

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
    holds.find_returns(&planned.map(|it| it.0).unwrap_or_default())?;
    if !options.include_held {
        holds.refuse(import.as_ref())?;
    }
    import.iter().try_for_each(|import| import.add_objects(&set.blobs))?;

    let base = if set.has_lost_its_base(&root)? { git.resolve("HEAD")? } else { base(set, git)? };
    let parent = history.and_then(|it| it.tip.as_ref()).or(base.as_ref());
    let (at_base, at_parent) = (git.files(base.as_ref())?, git.files(parent)?);
    let mut wanted = wanted(set, &repository, &at_base, &at_parent, history.is_some())?;
    wanted.retain(|name, blob| at_parent.get(name) != blob.as_ref());
    let at = base.as_ref().map_or("HEAD", ObjectId::as_str);
    let checked = set.is_checked(&root, Some(at), &set.record.changes);
    let tip = match parent {
        // The agent's commit is never the tip, as it could say anything of the check.
        Some(parent) if wanted.is_empty() && history.is_none() => parent.to_owned(),
        _ => commit(git, parent, &wanted, &message(set, options, checked)?)?,
    };

    let content =
        |id| git.call("rev-parse").args([format!("{id}^{{tree}}"), format!("{id}^@")]).run();
    let refuse = |why| {
        let message = format!("nothing was applied, because the branch {name} {why}");
        Err(Error::new(ErrorKind::Conflict, message))
    };
    let existing = git.resolve(&reference)?;
    let command = match &existing {
        None => Some(format!("create {reference}\0{tip}\0")),
        Some(at) if *at == tip || content(at)? == content(&tip)? => None,
        Some(_) if !options.follows_up => {
            return refuse("exists with other commits; choose another name");
        }
        Some(_) if existing != base => {
            return refuse("has moved since the run began; choose another name");
        }
        Some(_) if git.is_checked_out(&reference)? => {
            return refuse("is checked out; switch to another, and apply again");
        }
        Some(at) => Some(format!("update {reference}\0{tip}\0{at}\0")),
    };
    let changes = set.record.changes.iter().filter(|_| command.is_some());
    let changes: Vec<_> = changes.map(|it| Change::of(it, &holds.reasons)).collect();
    let (already_applied, branch) =
        (set.record.changes.len() - changes.len(), Some(name.to_owned()));
    if !options.is_dry_run {
        let application = Application {
            target: Raw::of(&root),
            branches: [(name.to_owned(), tip.clone())].into(),
            followed: existing.clone(),
            delivery: Some(set.delivery_name(&root, Some(name))),
            ..Application::default()
        };
        let was_finished = !set.store.is_partly_applied(set.run_id());
        if let Some(command) = &command {
            journal.record(application, || git.update_refs(command))?;
        }
        let at = existing.filter(|_| command.is_none()).unwrap_or(tip);
        set.record_delivery(&root, Some((name.to_owned(), at)))?;
        // A killed apply to the files stays unfinished.
        if was_finished || command.is_none() {
            journal.finish()?;
        }
    }
    Ok(Applied { target: root, changes, already_applied, branch, checked, lost_commits })
}

/// The caller's message or else the run's id, and then the trailers.
fn message(set: &ChangeSet, options: &ApplyOptions, checked: Option<bool>) -> Result<String> {
    let run = one_line(set.run_id().as_bytes());
    let text =
        options.message.clone().unwrap_or_else(|| format!("{:.72}", SUBJECT.to_owned() + &run));
    if text.trim().is_empty() || text.contains('\0') {
        return Err(Error::invalid("the message is blank or not text; give another"));
    }
    let check = match (checked, set.record.checked) {
        (Some(true), _) => "passed",
        (_, Some(true)) => "passed on other files",
        (_, Some(false)) => "not passed",
        (_, None) => "none",
    };
    Ok(format!("{}\n\n{RUN_TRAILER}{run}\nSandlease-Check: {check}\n", text.trim()))
}

impl Workspace {
    /// Refuses now what would keep an apply from making each of these branches, whose names are
    /// valid if the longest is. This blocks.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if one is taken or is no name, if this is no
    /// repository, or if git does not know who the user is.
    pub fn check_new_branches(&self, names: &[String]) -> Result<()> {
        let Some(Repository { git, .. }) =
            self.root().map(Repository::around).transpose()?.flatten()
        else {
            return Err(Error::invalid("branches need a git repository; start in one"));
        };
        identities(&git)?;
        names.iter().max_by_key(|name| name.len()).map(|name| reference(&git, name)).transpose()?;
        let taken = git.call("for-each-ref --format=%(refname:lstrip=2) refs/heads").run()?;
        // Some file systems take two that differ in case for one.
        let taken = String::from_utf8_lossy(&taken).to_lowercase();
        let taken: HashSet<_> = taken.lines().map(str::as_bytes).collect();
        let folders: HashSet<_> = taken.iter().flat_map(|name| parents(name)).collect();
        let is_taken = |name: &[u8]| {
            folders.contains(name) || parents(name).chain([name]).any(|it| taken.contains(it))
        };
        let Some(name) = names.iter().find(|name| is_taken(name.to_lowercase().as_bytes())) else {
            return Ok(());
        };
        let advice = "delete that, or choose another prefix";
        Err(Error::invalid(format!("a branch is in the way of {name}; {advice}")))
    }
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
    Err(Error::invalid(format!("{name:?} {why}; choose another name")))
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
    let mut unchanged = Vec::new();
    for name in committed.collect::<BTreeSet<_>>() {
        let is_submodule = |files: &Files| files.get(name).is_some_and(Version::is_submodule);
        match wanted.get(name) {
            Some(blob) if dirty.contains(name) && blob.as_ref() != parent.get(name) => {
                _ = mixed.insert(name.clone())
            }
            // The file is as it went in: the agent put it back, or committed what it found.
            None if !is_submodule(base) && !is_submodule(parent) => {
                wanted.insert(name.clone(), base.get(name).cloned());
                unchanged.push(name);
            }
            _ => {}
        }
    }
    // Also what a later commit takes out again.
    let commits = set.record.history.iter().filter(|_| has_commits).flat_map(|it| &it.commits);
    let files = commits.filter(|it| it.branch.is_none()).flat_map(|it| &it.files);
    let names = files.filter(|it| it.blob.is_some()).map(|it| &it.path);
    for name in names.filter(|name| base.get(*name) == parent.get(*name)) {
        mixed.extend(dirty.get(name).cloned());
        unchanged.extend((!wanted.contains_key(name)).then_some(name));
    }
    if !unchanged.is_empty() {
        let status = repository.git.call("status --porcelain -z -uall --no-renames").run()?;
        let uncommitted: HashSet<_> = records(&status, 0).filter_map(|it| it.get(3..)).collect();
        mixed.extend(unchanged.into_iter().filter(|it| uncommitted.contains(&it.0[..])).cloned());
    }
    let refused = Error::refuse(ErrorKind::Conflict, MIXED, mixed);
    refused.map(|()| wanted).map_err(|error| error.with_remedy(Remedy::NoBranch))
}

/// The committed mode, unless the agent changed it.
fn new_mode(change: &ChangeRecord, committed: Option<&Version>) -> u32 {
    let [old, new] = [&change.old, &change.new].map(|it| it.as_ref().map_or(0, Entry::mode));
    committed.map(|it| it.mode).filter(|mode| old == new && mode >> 9 == new >> 9).unwrap_or(new)
}

/// The user as an author and as a committer.
fn identities(git: &Git) -> Result<(String, String)> {
    let who = |role| {
        git.call("var").arg(role).run().map(|it| one_line(&it)).map_err(|error| {
            let message = "no commit can be made, because git does not know who you are; \
                set user.name and user.email with `git config`, and try again";
            Error::invalid(message).with_source(error)
        })
    };
    Ok((who("GIT_AUTHOR_IDENT")?, who("GIT_COMMITTER_IDENT")?))
}

/// Makes one commit in the user's name. `fast-import` needs no index, and runs no hook.
fn commit(
    git: &Git,
    parent: Option<&ObjectId>,
    wanted: &Wanted,
    message: &str,
) -> Result<ObjectId> {
    let ((author, committer), size) = (identities(git)?, message.len());
    let mut script = format!(
        "commit refs/sandlease/draft\nmark :1\nauthor {author}\ncommitter {committer}\ndata {size}\n{message}"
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
