//! What a sandbox's file system and environment hold.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};
use std::{io, thread};

use sandlease_sandbox_core::{Error, ErrorKind, Result};

use super::caches::Caches;
use super::folder::{Folder, Record};
use super::limits::Enforcer;
use super::{Node, Nodes, User, etc, fork, mounts, sys};
use crate::paths::{HOME, LIBRARIES, OURS, PROGRAMS, SYSTEM, UPPER_LAYER, WORKSPACE, WRITABLE};
use crate::{LocalBuilder, Mount};

const PATH: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];
const ENV: [(&str, &str); 5] = [
    ("HOME", HOME),
    ("USER", "agent"),
    ("LOGNAME", "agent"),
    ("SHELL", "/bin/bash"),
    ("LANG", "C.UTF-8"),
];

/// The workspace can lie neither in these nor above them.
const RESERVED: [&str; 6] = [WORKSPACE, OURS, "/dev", "/etc", "/proc", "/var/tmp"];

pub(super) type Env = Vec<(String, OsString)>;

/// What all of a provider's sandboxes share.
#[derive(Debug)]
pub(super) struct Layout {
    pub(super) settings: LocalBuilder,
    pub(super) enforcer: Enforcer,
    programs: Vec<Mount>,
}

impl Layout {
    /// `root` is the provider's folder.
    pub(super) fn new(builder: LocalBuilder, root: &Path) -> Result<Self> {
        let programs = builder.programs.iter().map(|(name, path)| program(name, path));
        let programs = programs.collect::<Result<_>>()?;
        let enforcer = Enforcer::of_this_host(builder.limits);
        Ok(Self { settings: builder.with_hidden(root), enforcer, programs })
    }

    pub(super) fn bwrap(&self) -> &Path {
        let installed = ["/usr/bin/bwrap", "/usr/local/bin/bwrap"].map(Path::new);
        let found = installed.into_iter().find(|path| path.exists());
        self.settings.bwrap.as_deref().or(found).unwrap_or(installed[0])
    }

    /// `source`, if a new sandbox's workspace can lie at that path.
    pub(super) fn host_path(&self, source: &Path) -> Option<String> {
        let source: PathBuf = source.components().collect();
        let covers = |own: &&str| Path::new(own).starts_with(&source);
        let overlaps = |own: &&str| covers(own) || source.starts_with(own);
        let is_taken = [HOME, "/tmp"].iter().any(covers)
            || SYSTEM.iter().chain(&RESERVED).any(overlaps)
            || mounts::in_the_way(&self.settings.mounts, &source).is_some();
        // Lists of paths are split at colons, and programs' answers at line ends.
        let text = source.to_str().filter(|it| !it.contains([':', '\n']))?;
        (is_plain(&source) && !is_taken).then(|| text.to_owned())
    }

    /// The file system, parents first, and the variables for a start of this stopped sandbox.
    pub(super) fn plan(
        &self,
        folder: &Folder,
        record: &Record,
        user: User,
    ) -> Result<(Nodes, Env)> {
        let LocalBuilder { toolchains, mounts, certificates, .. } = &self.settings;
        let (source, workspace) = (record.source.clone(), PathBuf::from(record.workspace()));
        if let Some(mount) = mounts::in_the_way(mounts, &workspace) {
            let why = "this sandbox's workspace is there; mount it elsewhere, or use a new sandbox";
            return Err(mounts::refusal(mount, why));
        }
        // Each takes milliseconds of looking around.
        let (tools, settings) = thread::scope(|scope| {
            let settings = thread::Builder::new().spawn_scoped(scope, etc::nodes);
            let tools = toolchains.plan(source.as_deref(), &workspace);
            (tools, settings.ok().and_then(|it| it.join().ok()).unwrap_or_else(etc::nodes))
        });
        for folder in tools.path.iter().filter(|it| it.exists() && !user.can_read(it)) {
            let folder = folder.display();
            tracing::warn!(
                "only root can read {folder}, so the agent lacks its programs; use `chmod -R o+rX` on that toolchain"
            );
        }
        let mut nodes = self.system();
        let lower = folder.lower_of(record);
        for (part, at) in [("home", HOME), ("tmp", "/tmp")] {
            nodes.push((at.into(), folder.writable(lower.as_ref(), part, user)?));
        }
        let folders = tools.path.iter().filter(|it| !it.starts_with(&workspace)).cloned();
        nodes.extend(lower.as_ref().and_then(|_| fork::git(folders.chain(PATH.map(Into::into)))));
        let upper = Node::ReadOnly(folder.path.join("workspace"));
        nodes.extend(lower.as_ref().map(|_| (UPPER_LAYER.into(), upper)));
        nodes.push(("/var/tmp".into(), Node::Link("/tmp".into())));
        nodes.extend(tools.mounts.into_iter().map(|(host, at)| (at, Node::shown(host))));
        nodes.extend(tools.hidden.into_iter().map(|at| (at, Node::Hidden)));
        nodes.extend(tools.links.into_iter().map(|(target, at)| (at, Node::Link(target))));
        nodes.extend(tools.files.into_iter().map(|(at, content)| (at, Node::File(content))));
        let caches = source.as_ref().map(|it| Caches::find(toolchains, it)).unwrap_or_default();
        let shelves = caches.shelve(&folder.path, user).map_err(|error| folder.error(error))?;
        nodes.extend(caches.nodes.into_iter().chain(shelves));
        nodes.extend(settings.into_iter().chain(etc::jvm_proxies(tools.jdks.into_iter())));
        let programs = self.programs.iter().cloned();
        nodes.extend(programs.map(|Mount { host, inside }| (inside, Node::ReadOnly(host))));
        let (bundle, trust) = etc::trust(certificates).unzip();
        nodes.extend(bundle);
        // What the caller mounts replaces all that we would have put there.
        nodes.retain(|(at, _)| !mounts.iter().any(|mount| at.starts_with(&mount.inside)));
        let mounts = mounts::nodes(mounts, self.bwrap(), &folder.path);
        nodes.extend(mounts.map_err(|error| folder.error(error))?);
        nodes.retain(|(at, _)| !at.starts_with(WORKSPACE) && !at.starts_with(&workspace));
        nodes.push((WORKSPACE.into(), Node::Link(workspace.clone())));
        nodes.push((workspace.clone(), folder.writable(lower.as_ref(), "workspace", user)?));
        // An editable install names the host's path, even if the workspace lies elsewhere.
        if let Some(source) = source.filter(|source| is_free(source, &nodes)) {
            nodes.push((source, Node::Link(workspace)));
        }
        // Of two at one path, the later stays.
        nodes.reverse();
        nodes.sort_by(|a, b| a.0.cmp(&b.0));
        nodes.dedup_by(|a, b| a.0 == b.0);
        for (inside, node) in &nodes {
            clear_way(folder, user, inside, node, lower.is_some())
                .map_err(|error| folder.error(error))?;
        }

        let mut path = vec![PathBuf::from(PROGRAMS)];
        for folder in tools.path.into_iter().chain(PATH.map(Into::into)) {
            path.extend(Some(folder).filter(|folder| !path.contains(folder)));
        }
        let path: Vec<_> = path.into_iter().map(PathBuf::into_os_string).collect();
        let mut env = Vec::from(ENV.map(|(name, value)| (name.to_owned(), value.into())));
        env.push(("PATH".to_owned(), path.join(":".as_ref())));
        env.extend(tools.env.into_iter().chain(caches.env).chain(trust.into_iter().flatten()));
        Ok((nodes, env))
    }

    /// Differs once a sandbox for `source` would get other programs or mounts.
    pub(super) fn fingerprint(&self, source: Option<&Path>) -> String {
        let workspace = source.and_then(|it| self.host_path(it)).unwrap_or(WORKSPACE.into());
        let tools = self.settings.toolchains.plan(source, workspace.as_ref());
        // A package manager replaces programs by renaming, which moves their folder's time.
        let folders = tools.path.iter().map(AsRef::as_ref).chain(PATH.map(Path::new));
        let folders = folders.filter(|it| !it.starts_with(&workspace));
        let stamp =
            |it: &Path| Some((it.canonicalize().ok()?, it.metadata().ok()?.modified().ok()?));
        let folders: Vec<_> = folders.filter_map(stamp).collect();
        format!("{:?}", (workspace, folders, tools.env, &self.settings.mounts))
    }

    fn system(&self) -> Nodes {
        let mut nodes = Nodes::new();
        for inside in SYSTEM.map(PathBuf::from) {
            let Ok(host) = inside.canonicalize() else { continue };
            let is_link = host != inside && host.starts_with("/usr") && inside != Path::new("/usr");
            nodes.push((inside, if is_link { Node::Link(host) } else { Node::ReadOnly(host) }));
        }
        let is_system = |path: &Path| SYSTEM.iter().any(|system| path.starts_with(system));
        // Service accounts have homes such as `/usr/sbin`, which are not private.
        let is_on_path = |folder: &Path| PATH.iter().any(|bin| Path::new(bin).starts_with(folder));
        let hidden = self.settings.hidden.iter().filter_map(|folder| folder.canonicalize().ok());
        let hidden = hidden.filter(|it| is_system(it) && !is_on_path(it));
        nodes.extend(hidden.map(|it| (it, Node::Hidden)));
        // Our own executable is the first process, and cannot start without its libraries.
        for library in sys::loaded_libraries().into_iter().filter(|path| !is_system(path)) {
            let inside = Path::new(LIBRARIES).join(library.file_name().unwrap_or_default());
            nodes.push((inside, Node::ReadOnly(library)));
        }
        nodes
    }
}

/// Makes the way to a path in the home or `/tmp` of real folders that the agent owns.
/// Bubblewrap would follow a link that an earlier holder left there, onto the host. In an overlay
/// the path itself is filled too, which hides what the snapshot has there.
fn clear_way(
    folder: &Folder,
    user: User,
    inside: &Path,
    node: &Node,
    is_overlay: bool,
) -> io::Result<()> {
    let below =
        |(name, at): &(&str, &str)| Some((folder.path.join(name), inside.strip_prefix(at).ok()?));
    let Some((mut path, rest)) = WRITABLE.iter().find_map(below) else { return Ok(()) };
    let is_folder = match node {
        Node::ReadOnly(host) | Node::Writable(host) | Node::Overlay { host, .. } => host.is_dir(),
        Node::Fork { .. } | Node::Hidden | Node::Scratch => true,
        Node::Link(_) | Node::File(_) => false,
    };
    let mut names = rest.iter().peekable();
    while let Some(name) = names.next() {
        path.push(name);
        let wants_folder = is_folder || names.peek().is_some();
        match fs::symlink_metadata(&path) {
            Ok(found) if found.is_dir() && wants_folder => {
                let mode = found.permissions().mode() | 0o700;
                fs::set_permissions(&path, Permissions::from_mode(mode))?;
                continue;
            }
            Ok(found) if found.is_dir() => fs::remove_dir_all(&path)?,
            Ok(_) => fs::remove_file(&path)?,
            Err(_) => {}
        }
        if wants_folder {
            user.create_folder(&path)?;
        } else if is_overlay {
            match node {
                Node::Link(target) => symlink(target, &path)?,
                _ => fs::write(&path, "")?,
            }
        }
    }
    Ok(())
}

/// Whether a link can stand at `path` without hiding anything or lying in a mount.
fn is_free(path: &Path, nodes: &Nodes) -> bool {
    let mut taken = nodes.iter().map(|(at, _)| at.as_path()).chain(RESERVED.map(Path::new));
    let overlaps =
        |at: &Path| at.starts_with(path) || (path.starts_with(at) && at != Path::new("/tmp"));
    is_plain(path) && !taken.any(overlaps)
}

fn is_plain(path: &Path) -> bool {
    path.is_absolute() && path.components().all(|it| it != Component::ParentDir)
}

fn program(name: &str, path: &Path) -> Result<Mount> {
    let invalid = |message| Error::new(ErrorKind::InvalidInput, message);
    if Path::new(name).file_name() != Some(name.as_ref()) {
        return Err(invalid(format!("a program's name must be a plain file name, not {name:?}")));
    }
    let is_executable = |path: &PathBuf| {
        fs::metadata(path).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    let host = path.canonicalize().ok().filter(is_executable).ok_or_else(|| {
        invalid(format!("{} is not an executable file; give the path of {name}", path.display()))
    })?;
    Ok(Mount::new(host, Path::new(PROGRAMS).join(name)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LocalProvider;

    #[test]
    fn a_private_folder_under_usr_is_hidden_but_a_service_accounts_home_is_not() {
        let builder =
            LocalProvider::builder("/state").with_hidden("/usr/share").with_hidden("/usr/bin");
        let mut nodes = Layout::new(builder, Path::new("/state")).unwrap().system();
        nodes.retain(|(_, node)| matches!(node, Node::Hidden));
        assert_eq!(nodes.iter().map(|(at, _)| at).collect::<Vec<_>>(), [Path::new("/usr/share")]);
    }

    #[test]
    fn a_program_name_cannot_be_a_path() {
        for name in ["../../workspace/x", "a/b", "..", ""] {
            assert!(program(name, Path::new("/bin/sh")).is_err(), "{name}");
        }
    }
}
