//! Shows thousands of files with a few mounts.
//!
//! A mount or a folder on disk for each package is too slow. So files are hard-linked into flat
//! folders, the shelves, which are mounted read-only: nothing inside has a writable way to them.
//! Where a tool needs a deep tree, the first process makes one of symbolic links, in memory.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::Path;
use std::{fs, io};

use super::{Caches, names};
use crate::linux::{Node, Nodes, User};

/// In a sandbox's folder.
pub(in crate::linux) const SHELVES: &str = "shelves";
/// What is shown below this may lie at any depth. Elsewhere each folder costs a mount.
pub(super) const TREE: &str = "/opt/sandlease/caches";
/// The shelf that holds the tree's files.
const FOLDED: &str = "/opt/sandlease/shelf";
/// Stands for `/` in their names.
pub(super) const SLASH: char = '\\';

impl Caches {
    /// Brings the shelves of a stopped sandbox up to date.
    pub(in crate::linux) fn shelve(&self, sandbox: &Path, user: User) -> io::Result<Nodes> {
        let mut shelves: BTreeMap<_, Vec<_>> = BTreeMap::new();
        let mut hasher = DefaultHasher::new();
        for (inside, host) in &self.files {
            let Some((mount, name)) = place(Path::new(inside)) else { continue };
            let Some(file) = host.symlink_metadata().ok().filter(|it| it.is_file()) else {
                continue;
            };
            (inside, file.ino(), file.len(), file.modified().ok()).hash(&mut hasher);
            let is_readable = user == User::Caller || file.mode() & 0o004 != 0;
            shelves.entry(mount).or_default().push((host, name, is_readable));
        }
        // A sandbox starts again to hand over its changes, mostly with the same packages.
        let root = sandbox.join(SHELVES);
        let stamp = root.join(format!("filled-{:x}", hasher.finish()));
        let is_stale = !stamp.exists();
        if is_stale && root.exists() {
            fs::remove_dir_all(&root)?;
        }
        let mut nodes = Vec::new();
        for (number, (mount, files)) in shelves.into_iter().enumerate() {
            let shelf = root.join(number.to_string());
            if is_stale {
                fs::create_dir_all(&root).and_then(|()| user.create_folder(&shelf))?;
                files.iter().for_each(|(host, name, open)| put(host, &shelf.join(name), *open));
            }
            nodes.extend((mount == Path::new(FOLDED)).then(|| (TREE.into(), Node::Scratch)));
            nodes.push((mount.to_owned(), Node::ReadOnly(shelf)));
        }
        if nodes.is_empty() { Ok(nodes) } else { fs::write(stamp, "").map(|()| nodes) }
    }
}

/// Where a file's shelf is mounted, and its name there.
fn place(inside: &Path) -> Option<(&Path, String)> {
    match inside.strip_prefix(TREE) {
        Ok(below) => Some((Path::new(FOLDED), below.to_str()?.replace('/', &SLASH.to_string()))),
        Err(_) => Some((inside.parent()?, inside.file_name()?.to_str()?.to_owned())),
    }
}

fn put(host: &Path, path: &Path, is_readable: bool) {
    let copy = || {
        // A file that is there already may be the host's own, by a hard link.
        let mut copy = fs::File::create_new(path)?;
        io::copy(&mut fs::File::open(host)?, &mut copy)?;
        copy.set_permissions(fs::Permissions::from_mode(0o644))
    };
    let is_linked = is_readable && fs::hard_link(host, path).is_ok();
    if !is_linked && let Err(error) = copy() {
        tracing::warn!("the sandbox lacks {}: {error}", host.display());
    }
}

/// Makes the tree, inside. A package that is left out is one to download.
pub(in crate::linux) fn unfold() {
    for name in names(Path::new(FOLDED)) {
        let link = Path::new(TREE).join(name.replace(SLASH, "/"));
        let make = || symlink(Path::new(FOLDED).join(&name), &link);
        if make().is_err() && link.parent().is_some_and(|it| fs::create_dir_all(it).is_ok()) {
            let _ = make();
        }
    }
}
