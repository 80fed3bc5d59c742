//! Reads a workspace on the host into stored contents. The sandbox is filled from those, so the
//! baseline is exactly what it got, even while someone goes on editing.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;

use super::git::{Git, records};
use super::ignores::OuterRules;
use super::{enclosing_repository, is_repository};
use crate::changes::blobs::{Blobs, Content};
use crate::changes::format::Entry;
use crate::changes::path::{Raw, TreePath, is_git_name, is_within};
use crate::changes::tree::{Found, Tree};
use crate::error::{Context, Result};

#[derive(Default)]
pub(super) struct Snapshot {
    pub(super) files: BTreeMap<TreePath, Entry>,
    /// Submodules and nested repositories. Git misses the folder of one even if it is empty.
    pub(super) folders: BTreeSet<TreePath>,
    /// What a sparse checkout leaves out, which must not look deleted to git inside.
    pub(super) sparse: Vec<TreePath>,
    pub(super) outer_rules: Vec<OuterRules>,
}

impl Snapshot {
    /// `has_most` says that `blobs` are likely to hold a file already.
    pub(super) fn take(
        root: &Path,
        excluded: &[Raw],
        blobs: &Blobs,
        has_most: bool,
    ) -> Result<Self> {
        Self::read(root, excluded, |mut file| {
            if has_most {
                let content = Content::copy(&file, io::sink())?;
                if blobs.contains(&content) {
                    return Ok(content);
                }
                file.rewind()?;
            }
            blobs.put(file)
        })
    }

    /// `store` names the content of each file.
    pub(super) fn read(
        root: &Path,
        excluded: &[Raw],
        store: impl Fn(File) -> io::Result<Content>,
    ) -> Result<Self> {
        let mut snapshot = Self::default();
        let mut paths = snapshot.list_root(root, excluded)?;
        let tree = Tree::open(root).on("open", root)?;
        while let Some(full) = paths.pop() {
            let relative = full.strip_prefix(root).ok().map(|path| path.as_os_str().as_bytes());
            let Some(path) = relative.and_then(TreePath::new) else { continue };
            if excluded.iter().any(|folder| is_within(path.as_bytes(), &folder.0)) {
                continue;
            }
            match tree.look_with(&path, &store).on("copy", &full)? {
                Found::Entry(entry) => drop(snapshot.files.insert(path, entry)),
                Found::Folder if snapshot.folders.insert(path) && is_repository(&full) => {
                    paths.extend(list_repository(&full, None)?.into_iter().map(|it| it.path));
                }
                // Deleted, hidden behind a link, or of a type that git would not store either.
                _ => {}
            }
        }
        snapshot.sparse.retain(|path| !snapshot.files.contains_key(path));
        Ok(snapshot)
    }

    fn list_root(&mut self, root: &Path, excluded: &[Raw]) -> Result<Vec<PathBuf>> {
        let Some(top) = enclosing_repository(root) else { return walk(root, excluded) };
        let part = root.strip_prefix(top).ok().filter(|_| top != root);
        let listed = list_repository(top, part)?;
        if let Some(part) = part {
            // Whoever names a folder that its repository ignores still wants its files.
            let ask = ["check-ignore".into(), "--quiet".into(), Path::new(".").join(part)];
            if listed.is_empty() && Git::at(top).ask(&ask)?.is_some() {
                return walk(root, excluded);
            }
            for folder in root.ancestors().skip(1).take_while(|folder| folder.starts_with(top)) {
                if let (Ok(text), Ok(way)) =
                    (fs::read(folder.join(".gitignore")), root.strip_prefix(folder))
                {
                    self.outer_rules.push(OuterRules { way_down: way.into(), text: Raw(text) });
                }
            }
        } else {
            let sparse = listed.iter().filter(|it| it.sparse);
            let sparse = sparse.filter_map(|it| it.path.strip_prefix(root).ok());
            self.sparse =
                sparse.filter_map(|it| TreePath::new(it.as_os_str().as_bytes())).collect();
        }
        Ok(listed.into_iter().map(|it| it.path).collect())
    }
}

struct Listed {
    path: PathBuf,
    sparse: bool,
}

/// Tracked and unignored paths. A repository within this one is listed as its folder.
fn list_repository(top: &Path, part: Option<&Path>) -> Result<Vec<Listed>> {
    let args = ["ls-files", "-z", "-t", "--cached", "--others", "--exclude-standard", "--"];
    let mut args = Vec::from(args.map(OsString::from));
    args.extend(part.map(|part| [":(literal)".as_ref(), part.as_os_str()].into_iter().collect()));
    let output = Git::at(top).run(&args)?;
    let listed = records(&output, 0).filter_map(|record| {
        let (tag, path) = record.split_at_checked(2)?;
        let path = Raw(path.strip_suffix(b"/").unwrap_or(path).to_vec());
        Some(Listed { path: top.join(path.as_path()), sparse: tag == b"S " })
    });
    Ok(listed.collect())
}

/// The same for a folder that git does not know, by its `.gitignore` files.
fn walk(root: &Path, excluded: &[Raw]) -> Result<Vec<PathBuf>> {
    let excluded: Vec<_> = excluded.iter().map(|path| root.join(path.as_path())).collect();
    let (found_repository, repositories) = mpsc::channel();
    let mut walk = ignore::WalkBuilder::new(root);
    walk.standard_filters(false).git_ignore(true).require_git(false).filter_entry(move |entry| {
        if is_git_name(entry.file_name().as_bytes()) || excluded.iter().any(|it| it == entry.path())
        {
            return false;
        }
        let nested = entry.file_type().is_some_and(|it| it.is_dir()) && is_repository(entry.path());
        if nested {
            let _ = found_repository.send(entry.path().to_owned());
        }
        !nested
    });
    let mut paths = Vec::new();
    for entry in walk.build() {
        let entry = entry.map_err(io::Error::other).on("list", root)?;
        if entry.file_type().is_some_and(|it| !it.is_dir()) {
            paths.push(entry.into_path());
        }
    }
    paths.extend(repositories.try_iter());
    Ok(paths)
}
