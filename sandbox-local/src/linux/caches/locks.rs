//! Finds and reads a repository's lock files, which anyone may have written.

use std::collections::VecDeque;
use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};

use super::{ECOSYSTEMS, Ecosystem};

const MAX_FOLDERS: usize = 5000;
const MAX_LOCKS: usize = 500;
const MAX_BYTES: u64 = 32 << 20;
/// The lock files in these are other projects'.
const SKIPPED: [&str; 4] = ["node_modules", "target", "vendor", "venv"];

pub(super) struct Lock {
    pub(super) folder: PathBuf,
    pub(super) text: String,
}

/// The nearest to `root` first. No link is followed.
pub(super) fn find(root: &Path) -> impl Iterator<Item = (Lock, Ecosystem)> {
    let mut found = Vec::new();
    let mut folders = VecDeque::from([root.to_owned()]);
    for _ in 0..MAX_FOLDERS {
        let Some(folder) = folders.pop_front() else { break };
        for entry in fs::read_dir(&folder).into_iter().flatten().flatten() {
            let Ok(name) = entry.file_name().into_string() else { continue };
            if entry.file_type().is_ok_and(|it| it.is_dir()) {
                let is_skipped = name.starts_with('.') || SKIPPED.contains(&&*name);
                folders.extend((!is_skipped).then(|| entry.path()));
            } else if let Some(row) = ECOSYSTEMS.iter().find(|(lock, _)| *lock == name) {
                found.push((folder.clone(), row));
            }
        }
    }
    found.into_iter().take(MAX_LOCKS).filter_map(|(folder, (name, ecosystem))| {
        Some((Lock { text: read(&folder.join(name))?, folder }, *ecosystem))
    })
}

pub(super) fn read(path: &Path) -> Option<String> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = fs::File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
    file.metadata().ok().filter(|it| it.is_file() && it.len() <= MAX_BYTES)?;
    let mut text = String::new();
    file.take(MAX_BYTES).read_to_string(&mut text).ok().map(|_| text)
}
