//! Space that the store holds back, since even removing a lease takes a write.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

const SIZE: u64 = 1 << 20;
/// Enough for any one write.
const ROOM: u64 = 128 << 10;

/// Whether a new lease would live on the ballast, which is for ending the old ones.
pub(super) fn is_disk_full(folder: &Path) -> bool {
    free_bytes(folder).is_some_and(|free| free < 2 * ROOM)
}

/// Gives up enough of the ballast for one write, or takes it back once there is plenty of space.
pub(super) fn make_room(folder: &Path) -> io::Result<()> {
    let Some(free) = free_bytes(folder) else { return Ok(()) };
    let path = folder.join("ballast");
    let size = path.metadata().map_or(0, |it| it.len());
    let open = || File::options().create(true).truncate(false).write(true).open(&path);
    if free < ROOM {
        open()?.set_len(size.saturating_sub(ROOM - free))?;
    } else if size < SIZE && free > 2 * SIZE {
        // Zeros would take no space where the file system compresses.
        let mut noise = vec![0; SIZE as usize];
        getrandom::fill(&mut noise).map_err(|error| io::Error::other(error.to_string()))?;
        open()?.write_all(&noise)?;
    }
    Ok(())
}

fn free_bytes(folder: &Path) -> Option<u64> {
    let disk = rustix::fs::statvfs(folder).ok().filter(|disk| disk.f_blocks > 0)?;
    let blocks = if rustix::process::geteuid().is_root() { disk.f_bfree } else { disk.f_bavail };
    Some(blocks.saturating_mul(disk.f_frsize))
}
