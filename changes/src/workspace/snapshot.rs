//! Reads a workspace on the host into stored contents. The sandbox is filled from those, so the
//! baseline is exactly what it got, even while someone goes on editing.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::{fs, io};

use parking_lot::Mutex;
use rustix::fs::Stat;
use serde::{Deserialize, Serialize};

use super::extras::children;
use super::settings::{self, user_file};
use super::{Head, Ignores, OuterRules, Stamp, Stamps};
use crate::error::{Context, Error, Remedy, Result};
use crate::git::{Git, ObjectId, Version, enclosing_repository, is_repository, raw_diff, records};
use crate::set::format::{Entry, if_there, is_executable};
use crate::set::path::{Raw, TreePath, is_within_any};
use crate::set::{Blobs, ChangeStore, Content, Found, Tree, Way};

/// Unless git tracks them, these count as ignored on the host, since they hold credentials.
const DOTENV: &str = ".env\n.env.local\n.env.*.local";

/// What becomes of the files' contents.
pub(super) enum Contents<'a> {
    Unread,
    /// They are hashed. Those of a commit, which are few, are stored here.
    Hashed(&'a Blobs),
    /// They are stored, unless a stamp says that they are what was `given` before.
    Stored {
        blobs: &'a Blobs,
        stamps: &'a Mutex<Stamps>,
        given: &'a BTreeMap<TreePath, Entry>,
    },
}

impl Contents<'_> {
    fn of(&self, way: &Way, path: &TreePath, meta: &Stat) -> io::Result<Content> {
        let (blobs, stamps, given) = match self {
            Self::Unread => return Ok(Content::of(&[])),
            Self::Hashed(_) => return Content::copy(way.open(path)?, io::sink()),
            Self::Stored { blobs, stamps, given } => (blobs, stamps, given),
        };
        let stamp = Stamp::of(path.as_bytes(), meta);
        if let Some(content) = given.get(path).and_then(Entry::content)
            && stamps.lock().get(stamp) == Some(&content.sha256)
        {
            return Ok(content.clone());
        }
        let content = blobs.put_packed(way.open(path)?)?;
        stamps.lock().insert(stamp, &content.sha256);
        Ok(content)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Snapshot {
    pub(super) files: BTreeMap<TreePath, Entry>,
    /// Submodules and nested repositories. Git misses the folder of one even if it is empty.
    pub(super) folders: BTreeSet<TreePath>,
    /// What a sparse checkout leaves out, which must not look deleted to git inside.
    pub(super) sparse: Vec<TreePath>,
    pub(super) outer_rules: Vec<OuterRules>,
    /// The refs and the `HEAD` that go with the files, unless they are the repository's present ones.
    pub(super) refs: Option<(BTreeMap<Raw, ObjectId>, Head)>,
}

impl Snapshot {
    /// With a `commit`, the files are those of that, and of each nested repository's `HEAD`.
    pub(super) fn read(
        root: &Path,
        excluded: &[Raw],
        contents: &Contents<'_>,
        commit: Option<&str>,
    ) -> Result<Self> {
        let is_clean = commit.is_some();
        let (mut snapshot, mut files) = (Self::default(), Vec::new());
        let mut names = snapshot.list_root(root, excluded, is_clean)?;
        let mut repositories = vec![Raw::default()];
        let tree = Tree::open(root).on("open", root)?;
        let is_wanted = |name: &[u8]| !is_within_any(name, excluded);
        let look = |way: &Way, path: &TreePath| {
            let found = way.look_with(path, |meta| contents.of(way, path, meta));
            if_there(found).or_else(|error| Err(error).on("copy", root.join(path)))
        };
        // Each further round has the files of the repositories that the last one found.
        while !names.is_empty() {
            let wanted = names.drain(..).filter(|name| is_wanted(name));
            let paths: Vec<_> = wanted.filter_map(|name| TreePath::new(&name)).collect();
            let found = tree.visit(&paths, |path| path, look)?;
            for (path, found) in paths.into_iter().zip(found) {
                let full = || root.join(&path);
                match found {
                    Some(Found::Entry(entry)) => files.push((path, entry)),
                    Some(Found::Folder)
                        if snapshot.folders.insert(path.clone()) && is_repository(&full()) =>
                    {
                        let prefix = [path.as_bytes(), b"/"].concat();
                        let listed = list(&full(), None, is_clean)?.into_iter();
                        names.extend(listed.map(|(below, _)| [&prefix[..], &below].concat()));
                        repositories.push(Raw(prefix));
                    }
                    // Deleted, hidden behind a link, or of a type that git would not store either.
                    _ => {}
                }
            }
        }
        snapshot.files = files.into_iter().collect();
        if let Contents::Stored { blobs, .. } | Contents::Hashed(blobs) = contents
            && let Some(commit) = commit
        {
            for prefix in repositories {
                let commit = if prefix.0.is_empty() { commit } else { "HEAD" };
                snapshot.take_from(commit, root, &prefix, blobs)?;
            }
            snapshot.files.retain(|path, _| is_wanted(path.as_bytes()));
        }
        snapshot.sparse.retain(|path| !snapshot.files.contains_key(path));
        Ok(snapshot)
    }

    /// Puts the committed version in the place of each file at or below `prefix` that differs.
    fn take_from(&mut self, commit: &str, root: &Path, prefix: &Raw, blobs: &Blobs) -> Result<()> {
        let folder = root.join(prefix.as_path());
        let top = enclosing_repository(&folder).unwrap_or(&folder);
        let (git, part) = (Git::at(top), Raw::of(folder.strip_prefix(top).unwrap_or(top)));
        let diff = git.call("diff --raw -z --no-renames --no-abbrev --ignore-submodules");
        let listing = diff.args([commit, "--"]).run().map_err(|error| {
            let message = format!(
                "{} has no commit to start from; commit first, or start from its working files",
                folder.display()
            );
            Error::invalid(message).with_source(error).with_remedy(Remedy::NotClean)
        })?;
        for (name, (committed, _)) in raw_diff(&listing).flatten() {
            let below = name.as_path().strip_prefix(&part).ok().map(Raw::of);
            let path = below.and_then(|below| TreePath::new(&[&prefix.0[..], &below.0].concat()));
            let Some(path) = path else { continue };
            let entry = match committed {
                Some(Version { mode: 0o120_000, id }) => {
                    Entry::Symlink { target: Raw(git.call("cat-file blob").arg(id).run()?) }
                }
                Some(Version { mode: mode @ (0o100_644 | 0o100_755), id }) => {
                    let content = blobs.put(&git.checkout(&name, &id).run()?[..]);
                    let content = content.on("write in", blobs.folder())?;
                    Entry::File { content, executable: is_executable(mode) }
                }
                _ => {
                    self.files.remove(&path);
                    continue;
                }
            };
            self.folders.remove(&path);
            self.files.insert(path, entry);
        }
        Ok(())
    }

    /// The names to look at, from `root` down.
    fn list_root(&mut self, root: &Path, excluded: &[Raw], is_clean: bool) -> Result<Vec<Vec<u8>>> {
        let Some(top) = enclosing_repository(root) else { return walk(root, excluded) };
        let part = root.strip_prefix(top).ok().filter(|_| top != root);
        let listed = list(top, part, is_clean)?;
        let (git, mut rules) = (Git::at(top), Vec::new());
        if let Some(part) = part {
            // Whoever names a folder that its repository ignores still wants its files.
            if listed.is_empty() && git.ignores(&Path::new(".").join(part))? {
                return walk(root, excluded);
            }
            let above = root.ancestors().skip(1).take_while(|folder| folder.starts_with(top));
            rules.extend(above.map(|folder| (folder, folder.join(".gitignore"))));
        } else {
            let sparse = listed.iter().filter(|(_, is_sparse)| *is_sparse);
            self.sparse = sparse.filter_map(|(name, _)| TreePath::new(name)).collect();
        }
        rules.push((top, git.path("info/exclude")?));
        let global = git.call("config --path --get core.excludesFile").ask()?;
        let global = global.map(|line| top.join(OsStr::from_bytes(line.trim_ascii_end())));
        rules.extend(global.or_else(|| user_file("ignore")).map(|file| (top, file)));
        for (folder, file) in rules {
            if let (Ok(text), Ok(way)) = (fs::read(file), root.strip_prefix(folder)) {
                self.outer_rules.push(OuterRules { way_down: Raw::of(way), text: Raw(text) });
            }
        }
        let skipped = part.map_or(0, |part| part.as_os_str().len() + 1);
        Ok(listed.into_iter().map(|(mut it, _)| it.split_off(skipped.min(it.len()))).collect())
    }
}

/// The files that a copy of `root`, or of this commit there, would have.
pub(crate) fn files_of(
    store: &ChangeStore,
    root: &Path,
    commit: Option<&str>,
) -> Result<BTreeMap<TreePath, Entry>> {
    let scratch = tempfile::tempdir_in(store.folder()).on("write in", store.folder())?;
    let contents = &Contents::Hashed(&Blobs::create(scratch.path())?);
    Ok(Snapshot::read(root, &store.excluded_below(root)?, contents, commit)?.files)
}

/// Tracked and unignored paths, each with whether a sparse checkout leaves it out. A repository
/// within this one is listed as its folder.
fn list(top: &Path, part: Option<&Path>, is_clean: bool) -> Result<Vec<(Vec<u8>, bool)>> {
    let others = ["--others", "--exclude-standard"].map(String::from).into_iter();
    let others = others.chain(DOTENV.lines().map(|it| format!("-x{it}"))).filter(|_| !is_clean);
    let part = part.map(|part| OsString::from_iter([":(literal)".as_ref(), part.as_os_str()]));
    let output =
        Git::at(top).call("ls-files -z -t --cached").args(others).arg("--").args(part).run()?;
    let listed = records(&output, 0).filter_map(|record| {
        let (tag, name) = record.split_at_checked(2)?;
        Some((name.strip_suffix(b"/").unwrap_or(name).to_vec(), tag == b"S "))
    });
    Ok(listed.collect())
}

/// The same for a folder that git does not know, by its `.gitignore` files.
fn walk(root: &Path, excluded: &[Raw]) -> Result<Vec<Vec<u8>>> {
    let mut ignores =
        Ignores::new(&[OuterRules { way_down: Raw::default(), text: Raw::of(DOTENV) }]);
    let (mut folders, mut names) = (vec![Raw::default()], Vec::new());
    while let Some(folder) = folders.pop() {
        let (full, rules) = (root.join(&folder), folder.as_path().join(".gitignore"));
        ignores.add(&Raw::of(&rules).0, settings::rules([Some(root.join(rules))])?);
        // What cannot be listed must not pass for empty.
        full.read_dir().on("list", &full)?;
        for (path, is_folder) in children(root, &folder.0) {
            let name = path.as_bytes();
            if !is_within_any(name, excluded) && !ignores.ignores(name, is_folder) {
                let is_entered = is_folder && !is_repository(&root.join(&path));
                if is_entered { folders.push(Raw(name.into())) } else { names.push(name.into()) }
            }
        }
    }
    Ok(names)
}
