//! Measures a sandbox from the host. `root` is the way into its file system.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::linux::caches::shelves::SHELVES;

/// An empty file takes an inode, and a disk can run out of those too.
pub(super) const MIN_FILE_BYTES: u64 = 4096;

#[derive(Clone, Copy, Debug)]
pub(super) struct Space {
    pub(super) bytes: u64,
    /// `None` where they are made as needed.
    inodes: Option<u64>,
}

impl Space {
    pub(super) fn of(path: &Path) -> io::Result<Self> {
        let disk = rustix::fs::statvfs(path)?;
        let inodes = (disk.f_files > 0).then_some(disk.f_favail);
        Ok(Self { bytes: disk.f_bavail * disk.f_frsize, inodes })
    }

    /// In bytes, or less if inodes would run out first at ext4's usual 16 KiB for each.
    pub(super) fn left(self) -> u64 {
        self.inodes.map_or(self.bytes, |inodes| self.bytes.min(inodes.saturating_mul(16 << 10)))
    }

    /// What was taken since `earlier`, by anyone.
    pub(super) fn taken_since(self, earlier: Self) -> u64 {
        let inodes = earlier.inodes.unwrap_or(0).saturating_sub(self.inodes.unwrap_or(0));
        earlier.bytes.saturating_sub(self.bytes) + inodes * MIN_FILE_BYTES
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn processes(root: &Path) -> impl Iterator<Item = PathBuf> {
    let all = entries(&root.join("proc"));
    all.filter(|it| it.file_name().as_encoded_bytes()[0].is_ascii_digit()).map(|it| it.path())
}

/// The sum of these fields of a file of `NAME: NUMBER` lines.
fn sum(text: &[u8], names: &[&str]) -> u64 {
    let text = String::from_utf8_lossy(text);
    let fields = text.lines().filter_map(|line| line.split_once(':'));
    let wanted = fields.filter(|(name, _)| names.contains(name));
    wanted.filter_map(|(_, value)| value.split_whitespace().next()?.parse::<u64>().ok()).sum()
}

/// Its threads, and the bytes of its memory that are no cache of a file, or `u64::MAX` past
/// `limit`. Shared pages are told apart only then, since that is slow.
pub(super) fn threads_and_memory(root: &Path, limit: u64) -> (u64, u64) {
    const OWN: [&str; 3] = ["RssAnon", "VmSwap", "RssShmem"];
    const SHARE: [&str; 3] = ["Pss_Anon", "SwapPss", "Pss_Shmem"];
    let all: Vec<_> =
        processes(root).filter_map(|it| Some((fs::read(it.join("status")).ok()?, it))).collect();
    let in_files = rustix::fs::statvfs(root.join("dev/shm"))
        .map_or(0, |it| (it.f_blocks - it.f_bfree) * it.f_frsize);
    let memory = |is_exact: bool| {
        let (mut private, mut shared) = (0, 0);
        for (status, process) in &all {
            let exact = is_exact.then(|| fs::read(process.join("smaps_rollup")));
            let (text, names) = match &exact {
                Some(Ok(text)) => (text, SHARE),
                Some(Err(error)) if error.kind() != io::ErrorKind::PermissionDenied => continue,
                _ => (status, OWN),
            };
            private += sum(text, &names[..2]) << 10;
            shared += sum(text, &names[2..]) << 10;
        }
        private + in_files.max(shared)
    };
    let threads = all.iter().map(|(status, _)| sum(status, &["Threads"])).sum();
    // Shares shift while processes start and end, so one exact reading is no proof.
    let mut readings = [false, true, true].into_iter().map(memory);
    (threads, readings.find(|bytes| *bytes <= limit).unwrap_or(u64::MAX))
}

/// The bytes that its folder takes. With a `root`, files that are deleted but still open count.
pub(in crate::linux) fn disk(folder: &Path, root: Option<&Path>) -> u64 {
    let (mut total, mut seen) = (0, HashSet::new());
    let mut count = |file: &fs::Metadata| {
        if file.nlink() == 1 || file.is_dir() || seen.insert(file.ino()) {
            total += MIN_FILE_BYTES.max(file.blocks() * 512);
        }
    };
    // The host's packages are not the agent's doing.
    let shelves = folder.join(SHELVES);
    let mut folders = vec![folder.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in entries(&folder).filter(|_| folder != shelves) {
            let Ok(file) = entry.metadata() else { continue };
            count(&file);
            folders.extend(file.is_dir().then(|| entry.path()));
        }
    }
    let device = folder.metadata().map(|it| it.dev()).ok();
    let open = root.into_iter().flat_map(processes).flat_map(|it| entries(&it.join("fd")));
    let open = open.filter_map(|it| it.path().metadata().ok());
    open.filter(|file| file.nlink() == 0 && Some(file.dev()) == device).for_each(|it| count(&it));
    total
}
