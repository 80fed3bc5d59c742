//! Brings the repository in a sandbox up to the host's. It is made inside, so the host's remotes'
//! addresses, credentials and hooks cannot follow.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use sandlease_sandbox_core::{Command, Lease};
use tar::EntryType;

use super::archive::header;
use super::baseline::{Baseline, RepoBaseline, another_workspace};
use super::exchange::{bytes, exchange};
use super::filter_shim::{self, Pair};
use super::repository::{Head, Repository, read_refs};
use super::settings::{Settings, rules};
use super::{Rewrite, Snapshot};
use crate::error::{Context, Result, blocking};
use crate::git::{ObjectId, id_lines, ids, is_repository, range};
use crate::set::{Blobs, ChangeStore, Digest, Raw, TreePath, name_list, parents};

/// Git tries each rule on each file. Paths past these are still taken out of commits.
const MAX_EXCLUDED: usize = 2000;
const BRANCHES: &[u8] = b"refs/heads/";
/// Where a host's branch goes when the agent's own is in its place.
const BESIDE: &[u8] = b"refs/host/";

/// Plans the update, unless the workspace has no history. Save `baseline` before [`send`].
pub(super) async fn plan(
    store: &ChangeStore,
    lease: &Lease,
    baseline: &mut Baseline,
    host: &Snapshot,
    may_hold_files: bool,
) -> Result<Option<Update>> {
    let mut given = baseline.git.take().unwrap_or_default();
    // A preparation's or a set-up's commit is no work that HEAD must wait for.
    given.tips.extend(baseline.disowned.head.clone().filter(|_| !given.tips.is_empty()));
    let Some(root) = baseline.root().filter(|root| is_repository(root)).map(Path::to_owned) else {
        return Ok(None);
    };
    let attributes = host.files.keys().filter(|path| filter_shim::is_attributes(path.as_bytes()));
    let attributes: Vec<_> = attributes.cloned().collect();
    let settings = blocking(move || {
        let settings = Settings::read(&root)?;
        Ok((filter_shim::is_needed(&settings, &attributes)?, settings))
    });
    let inside = if may_hold_files { Repository::read(lease, "unlock").await? } else { None };
    let (is_filtered, settings) = settings.await?;
    let files = host.files.iter().take_while(|_| is_filtered);
    let files = files.filter_map(|(path, entry)| Some((path.clone(), entry.content()?.clone())));
    let (files, sparse): (BTreeMap<_, _>, _) = (files.collect(), name_list(&host.sparse));
    let (store, id, refs) = (store.clone(), lease.id().to_owned(), host.refs.clone());
    let update = blocking(move || {
        let refs = refs.map_or_else(|| read_refs(&settings.git), Ok)?;
        let mut update = Update::plan(&store, &id, &settings, refs, &given, inside.as_ref())?;
        update.after.is_unfiltered = !is_filtered;
        if is_filtered {
            update.pairs = filter_shim::pairs(&settings, &files)?;
            update.pairs.retain(|path, pair| update.after.pairs.get(path) != Some(pair));
            update.after.pairs.extend(update.pairs.clone());
        }
        if update.moves_head {
            update.parts.push(("in/sparse", sparse));
        }
        Ok(update)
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
    let Some(mut update) = update else { return Ok(()) };
    let mut after = std::mem::take(&mut update.after);
    update.settings.push(("in/exclude", excludes(baseline)));
    update.parts.retain(|(_, text)| !text.is_empty());
    let texts: Vec<_> = update.settings.iter().map(|(_, text)| &text[..]).collect();
    let digest = Some(Digest::of(&texts.join(&0)));
    if std::mem::replace(&mut after.settings, digest) != after.settings {
        update.parts.append(&mut update.settings);
    }
    if update.moves_head
        || update.pack.is_some()
        || !update.parts.is_empty()
        || !update.pairs.is_empty()
    {
        let (command, blobs) = (update.command.clone(), baseline.blobs.clone());
        let feed = move |out: &mut dyn Write| update.write(out, &blobs).on("send", "the history");
        exchange(lease, "copy the history in", command, feed, |_| Ok(())).await?;
    }
    baseline.git = Some(after);
    Ok(())
}

/// Keeps `git add` in the sandbox from taking the files that a set-up has just made.
pub(super) async fn exclude_disowned(lease: &Lease, baseline: &mut Baseline) -> Result<()> {
    let Some(given) = baseline.git.as_mut().filter(|_| !baseline.disowned.paths.is_empty()) else {
        return Ok(());
    };
    given.settings = None;
    let rules = excludes(baseline);
    let command =
        Command::shell("if [ -f .git/info/exclude ]; then cat >.git/info/exclude; fi || :");
    exchange(lease, "ignore the set-up's files", command, bytes(rules), |_| Ok(())).await
}

/// The sandbox's `info/exclude`.
fn excludes(baseline: &Baseline) -> Vec<u8> {
    let made =
        baseline.disowned.paths.iter().filter(|(_, it)| it.own.is_none()).map(|it| &it.0.0[..]);
    let paths = baseline.extras.keys().map(TreePath::as_bytes).chain(made.take(MAX_EXCLUDED));
    let outer = baseline.outer_rules.iter().rev();
    let mut rules: Vec<_> = outer.flat_map(|it| it.text.0.iter().chain(b"\n")).copied().collect();
    for path in paths {
        rules.push(b'/');
        for &byte in path {
            match byte {
                // No rule can hold a line break.
                b'\n' | b'\r' => rules.push(b'?'),
                b'*' | b'?' | b'[' | b'\\' | b' ' => rules.extend([b'\\', byte]),
                _ => rules.push(byte),
            }
        }
        rules.push(b'\n');
    }
    rules
}

/// What `history.sh` does to the repository inside.
pub(super) struct Update {
    command: Command,
    moves_head: bool,
    /// The objects that it lacks.
    pack: Option<File>,
    /// Files for the script, by name.
    parts: Vec<(&'static str, Vec<u8>)>,
    /// More of them, which are sent together if any has changed.
    settings: Vec<(&'static str, Vec<u8>)>,
    pairs: BTreeMap<TreePath, Pair>,
    /// The baseline's record while the update is under way, and once it is done.
    during: RepoBaseline,
    after: RepoBaseline,
}

impl Update {
    fn plan(
        store: &ChangeStore,
        lease_id: &str,
        settings: &Settings,
        (refs, head): (BTreeMap<Raw, ObjectId>, Head),
        before: &RepoBaseline,
        inside: Option<&Repository>,
    ) -> Result<Self> {
        let git = &settings.git;
        let shallow = rules([Some(settings.common.join("shallow"))])?;
        let shallow: BTreeSet<_> = ids(&shallow).collect();
        let wanted: BTreeSet<_> = refs.values().chain(&head.id).cloned().collect();

        let no_refs = BTreeMap::new();
        let inside_refs = inside.map_or(&no_refs, |inside| &inside.refs);
        let inside_head = inside.and_then(|inside| inside.head.id.as_ref());
        let inside_tips: BTreeSet<_> = inside_refs.values().chain(inside_head).collect();
        let rewritten = Rewrite::load(&store.lease_folder(lease_id)).ids;
        let unsure = inside_tips.iter().copied().chain(&before.tips).chain(rewritten.values());
        let mut on_host = git.existing(unsure.filter(|id| !wanted.contains(id)))?;
        on_host.extend(wanted.iter().cloned());
        // Two shallow clones of one repository need not share a commit.
        if !before.tips.is_empty() && before.tips.is_disjoint(&on_host) && shallow.is_empty() {
            let held = format!("the repository that was earlier at {}", git.folder.display());
            return Err(another_workspace(lease_id, &held));
        }
        // A commit is the agent's unapplied work unless the host has it, or once had.
        let is_work = |id: &ObjectId| {
            let mut forms = [id].into_iter().chain(rewritten.get(id));
            !forms.any(|id| on_host.contains(id) || before.tips.contains(id))
        };
        let has_work = |name: &Raw| inside_refs.get(name).is_some_and(is_work);
        let follows = inside.is_none()
            || (before.head.as_ref() != Some(&head)
                && !inside_head.is_some_and(is_work)
                && !head.branch.as_ref().is_some_and(has_work));
        let in_use = inside.and_then(|inside| inside.head.branch.as_ref()).filter(|_| !follows);
        let stays = |name: &Raw| has_work(name) || in_use == Some(name);
        let mut parts = if inside.is_some() {
            // Two transactions, since one cannot replace `a` by `a/b`.
            let (deletions, updates) = plan_refs(&refs, &before.refs, inside_refs, stays);
            vec![("in/deletions", deletions), ("in/updates", updates)]
        } else {
            let line = |(Raw(name), id): (&Raw, &ObjectId)| {
                [id.as_str().as_bytes(), b" ", name, b"\n"].concat()
            };
            vec![("in/packed-refs", refs.iter().flat_map(line).collect())]
        };

        // When the cut of a shallow clone moves, having a commit no longer means having its past.
        let whole = inside.is_none() || shallow != before.shallow;
        parts.extend(whole.then(|| ("in/shallow", id_lines("", &shallow).into_bytes())));
        let present = inside_tips.into_iter().filter(|id| !whole && on_host.contains(id));
        let (present, scratch) = (present.cloned().collect(), store.scratch(lease_id)?);
        let pack = || git.pack(&range(&wanted, &present), scratch.path());
        let pack = (!wanted.is_subset(&present)).then(pack).transpose()?;

        let still_there = before.tips.intersection(&on_host).cloned();
        let tips = wanted.into_iter().chain(still_there).collect();
        let kept = if inside.is_some() { before.clone() } else { RepoBaseline::default() };
        let during = RepoBaseline { tips, head: kept.head.clone().filter(|_| !follows), ..kept };
        let branch = head.branch.as_ref().filter(|_| follows);
        Ok(Self {
            command: Command::shell(include_str!("history.sh"))
                .args([if inside.is_none() { "new" } else { "keep" }, &settings.object_format])
                .arg(branch.map_or(OsStr::new(""), |branch| branch.as_path().as_os_str()))
                .arg(head.id.as_ref().filter(|_| follows).map_or("", |id| id.as_str())),
            moves_head: follows,
            pack,
            parts,
            settings: vec![
                ("in/config", settings.conversions().into_bytes()),
                ("in/filters", filter_shim::config(settings).into_bytes()),
                ("in/attributes", settings.own_attributes()?),
                ("attributes", settings.global_attributes()?),
                (filter_shim::INSTALLED_NAME, include_bytes!("filter_shim.pl").into()),
            ],
            pairs: BTreeMap::new(),
            after: RepoBaseline {
                refs,
                base: head.id.clone(),
                head: if follows { Some(head) } else { during.head.clone() },
                shallow,
                ..during.clone()
            },
            during,
        })
    }

    fn write(mut self, out: &mut dyn Write, blobs: &Blobs) -> io::Result<()> {
        let mut archive = tar::Builder::new(out);
        let mut add = |path: &Path, size, data: &mut dyn io::Read| {
            archive.append_data(&mut header(EntryType::Regular, 0o644, size, 0), path, data)
        };
        if let Some(pack) = self.pack {
            let size = pack.metadata()?.len();
            add(Path::new("in/pack"), size, &mut io::BufReader::with_capacity(1 << 20, pack))?;
        }
        for Pair { content, .. } in self.pairs.values() {
            let path = Path::new("content").join(content.sha256.as_str());
            add(&path, content.size, &mut blobs.open(content)?)?;
        }
        let pairs = self.pairs.iter().flat_map(|(path, pair)| pair.record(path)).collect();
        self.parts.extend([("in/pairs", pairs), ("in/end", Vec::new())]);
        for (name, text) in &self.parts {
            add(Path::new(name), text.len() as u64, &mut text.as_slice())?;
        }
        archive.finish()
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
