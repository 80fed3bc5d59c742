//! The paths that the caller asked to show.

use std::os::unix::fs::FileTypeExt;
use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use sandlease_sandbox_core::{Error, ErrorKind, Result};

use super::User;
use super::bwrap::{Node, Nodes, can_overlay};
use crate::Mount;
use crate::paths::{HOME, PROGRAMS, SYSTEM, WORKSPACE};

const MAX_MOUNTS: usize = 100;

/// The mounts with their real paths. `root` is the provider's folder, which may not exist yet.
pub(super) fn check(mounts: &[Mount], root: &Path) -> Result<Vec<Mount>> {
    if mounts.len() > MAX_MOUNTS {
        let message = format!("a sandbox takes {MAX_MOUNTS} mounts at most; mount a parent folder");
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    let root = std::path::absolute(root).unwrap_or_else(|_| root.to_owned());
    let real = |made: &Path| Some(made.canonicalize().ok()?.join(root.strip_prefix(made).ok()?));
    let root = &root.ancestors().find_map(real).unwrap_or_default();
    let check = |mount: &Mount| {
        let (Mount { host, inside }, refuse) = (mount, |why: &str| refusal(mount, why));
        let real = host.canonicalize().map_err(|it| refuse(&format!("{it}; check the path")))?;
        let covers = |path: &&str| Path::new(path).starts_with(inside);
        let is_in = |path: &&str| inside.starts_with(path);
        Err(refuse(if root.starts_with(&real) || real.starts_with(root) {
            "it holds sandlease's state; mount a folder further down"
        } else if !real.is_dir() && !real.is_file() {
            "it is neither a file nor a folder"
        } else if User::of_this_process().is_ok_and(|user| !user.can_read(&real)) {
            "the agent is not root, and could not read it; open it with `chmod -R o+rX`"
        } else if !inside.is_absolute() || inside.components().any(|it| it == Component::ParentDir)
        {
            "the path inside must start with / and have no `..`"
        } else if covers(&WORKSPACE) || is_in(&WORKSPACE) {
            "it would cover the workspace; mount it elsewhere, or have it copied in"
        } else if [HOME, PROGRAMS, "/tmp", "/usr", "/etc", "/var/tmp"].iter().any(covers)
            || ["/proc", "/dev", "/var/tmp"].iter().any(is_in)
        {
            "it would cover the sandbox's own folders; give it another path inside"
        } else if SYSTEM.iter().any(is_in) && !inside.exists() {
            "the system's folders are read-only; give it another path inside, as under /opt"
        } else {
            return Ok(Mount::new(real, inside.components().collect::<PathBuf>()));
        }))
    };
    mounts.iter().map(check).collect()
}

pub(super) fn refusal(Mount { host, inside }: &Mount, why: &str) -> Error {
    let message = format!("cannot mount {} at {}: {why}", host.display(), inside.display());
    Error::new(ErrorKind::InvalidInput, message)
}

/// A mount that lies in the workspace, or above it with no folder for it to stand on.
pub(super) fn in_the_way<'a>(mounts: &'a [Mount], workspace: &Path) -> Option<&'a Mount> {
    let is_folder = |path: PathBuf| path.is_dir() && path.canonicalize().is_ok_and(|it| it == path);
    mounts.iter().find(|Mount { host, inside }| {
        inside.starts_with(workspace)
            || workspace.strip_prefix(inside).is_ok_and(|rest| !is_folder(host.join(rest)))
    })
}

/// A socket takes connections through a read-only mount, and a FIFO takes writes. An overlay
/// stops both; where none can be had, those that are there now are covered.
pub(super) fn nodes(mounts: &[Mount], bwrap: &Path, folder: &Path) -> io::Result<Nodes> {
    let mut nodes = Vec::new();
    for Mount { host, inside } in mounts {
        let empty = folder.join("empty");
        fs::create_dir_all(&empty)?;
        if host.is_dir() && can_overlay(bwrap, &empty, &[&"--overlay-src", host, &"--ro-overlay"]) {
            nodes.push((inside.clone(), Node::Overlay { host: host.clone(), empty }));
            continue;
        }
        nodes.push((inside.clone(), Node::ReadOnly(host.clone())));
        let mut folders = vec![PathBuf::new()];
        while let Some(below) = folders.pop() {
            for entry in fs::read_dir(host.join(&below)).into_iter().flatten() {
                let entry = entry?;
                let (kind, path) = (entry.file_type()?, below.join(entry.file_name()));
                if kind.is_dir() {
                    folders.push(path);
                } else if kind.is_socket() || kind.is_fifo() {
                    nodes.push((inside.join(path), Node::ReadOnly("/dev/null".into())));
                }
            }
        }
    }
    Ok(nodes)
}
