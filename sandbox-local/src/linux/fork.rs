//! Snapshots, and their forks: overlays where the system has them, and else copies.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use sandlease_sandbox_core::Result;

use super::bwrap::{Node, can_overlay, work_folder};
use super::error::succeed;
use super::folder::{FORKED, Folder};
use super::{User, limits};
use crate::paths::PROGRAMS;

/// Its presence in a snapshot says that a trial made an overlay there.
const OVERLAYS: &str = "overlays";

/// A `git` whose `mv` works in an overlay, given the folders of the sandbox's `PATH`.
pub(super) fn git(mut path: impl Iterator<Item = PathBuf>) -> Option<(PathBuf, Node)> {
    let real = path.find(|folder| folder.join("git").is_file())?.join("git");
    let real = real.to_str()?.replace('\'', r"'\''");
    let script = format!("{}exec '{real}' \"$@\"\n", include_str!("fork_git.sh"));
    Some((Path::new(PROGRAMS).join("git"), Node::File(script.into_bytes())))
}

impl Folder {
    pub(super) fn freeze(&self, bwrap: &Path) -> Result<u64> {
        let freeze = || -> io::Result<_> {
            self.remove_parts(&FORKED)?;
            let (lower, upper) = (self.path.join("trial-lower"), self.path.join("trial"));
            let work = work_folder(&upper);
            [&lower, &upper, &work].into_iter().try_for_each(fs::create_dir)?;
            if can_overlay(bwrap, &lower, &[&"--overlay", &upper, &work]) {
                File::create(self.path.join(OVERLAYS))?;
            }
            // A file that a power cut emptied would look like each later agent's edit.
            rustix::fs::syncfs(File::open(&self.path)?)?;
            Ok(limits::disk(&self.path, None))
        };
        freeze().map_err(|error| self.error(error))
    }

    pub(super) fn takes_overlays(&self) -> bool {
        self.path.join(OVERLAYS).exists()
    }

    /// Fills a new sandbox that is no overlay.
    pub(super) fn copy_from(&self, snapshot: &Self) -> Result<()> {
        let mut copy = Command::new("/bin/cp");
        copy.env_clear().args(["--archive", "--reflink=auto", "--target-directory"]);
        copy.arg(&self.path).args(FORKED.map(|part| snapshot.path.join(part)));
        succeed(&mut copy).map_err(|error| self.error(error))
    }

    /// What shows one of the folders that the agent can write.
    pub(super) fn writable(&self, lower: Option<&PathBuf>, part: &str, user: User) -> Result<Node> {
        let upper = self.path.join(part);
        let Some(lower) = lower.filter(|_| FORKED.contains(&part)).map(|it| it.join(part)) else {
            return Ok(Node::Writable(upper));
        };
        let ready = fs::create_dir_all(work_folder(&upper)).and_then(|()| user.take_over(&lower));
        ready.map(|()| Node::Fork { lower, upper }).map_err(|error| self.error(error))
    }
}
