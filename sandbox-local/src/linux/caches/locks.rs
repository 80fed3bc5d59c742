//! Finds and reads a repository's lock files, which anyone may have written.

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use rayon::prelude::*;
use rustix::fs::{Mode, OFlags};

use super::{ECOSYSTEMS, Ecosystem};

const MAX_FOLDERS: usize = 5000;
const MAX_LOCKS: usize = 500;
const MAX_BYTES: u64 = 32 << 20;
/// The lock files in these are other projects'.
const SKIPPED: [&str; 4] = ["node_modules", "target", "vendor", "venv"];

type Row = (&'static str, Ecosystem);

pub(super) struct Lock {
    pub(super) folder: PathBuf,
    pub(super) text: String,
}

/// The nearest to `root` first. No link is followed.
pub(super) fn find(root: &Path) -> impl Iterator<Item = (Lock, Ecosystem)> {
    let (mut found, mut level, mut left) = (Vec::new(), vec![root.to_owned()], MAX_FOLDERS);
    while !level.is_empty() {
        level.truncate(left);
        left -= level.len();
        for (folders, locks) in level.par_drain(..).map(list).collect::<Vec<_>>() {
            level.extend(folders);
            found.extend(locks);
        }
    }
    found.into_iter().take(MAX_LOCKS).filter_map(|(folder, (name, ecosystem))| {
        Some((Lock { text: read(&folder.join(name))?, folder }, ecosystem))
    })
}

/// The folders to search next, and the lock files in this one.
fn list(folder: PathBuf) -> (Vec<PathBuf>, Vec<(PathBuf, Row)>) {
    let (mut folders, mut locks) = (Vec::new(), Vec::new());
    for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
        let Ok(name) = entry.file_name().into_string() else { continue };
        if entry.file_type().is_ok_and(|it| it.is_dir()) {
            let is_skipped = name.starts_with('.') || SKIPPED.contains(&&*name);
            folders.extend((!is_skipped).then(|| entry.path()));
        } else if let Some(row) = ECOSYSTEMS.iter().find(|(lock, _)| *lock == name) {
            locks.push((folder.clone(), *row));
        }
    }
    (folders, locks)
}

pub(super) fn read(path: &Path) -> Option<String> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = fs::File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
    file.metadata().ok().filter(|it| it.is_file() && it.len() <= MAX_BYTES)?;
    let mut text = String::new();
    file.take(MAX_BYTES).read_to_string(&mut text).ok().map(|_| text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_nearest_come_first_and_other_projects_are_skipped() {
        let root = tempfile::tempdir().unwrap();
        for folder in ["a/b/c", "d/e", "f", "", "vendor", "a/.hidden"] {
            fs::create_dir_all(root.path().join(folder)).unwrap();
            fs::write(root.path().join(folder).join("go.sum"), folder).unwrap();
        }
        let found: Vec<_> = find(root.path()).map(|(lock, _)| lock.text).collect();
        assert_eq!(found, ["", "f", "d/e", "a/b/c"]);
    }
}
