//! Where things are inside a sandbox.

/// The workspace, or a link to it.
pub(crate) const WORKSPACE: &str = "/workspace";
pub(crate) const HOME: &str = "/home/agent";
pub(crate) const OURS: &str = "/opt/sandlease";
pub(crate) const PROGRAMS: &str = "/opt/sandlease/bin";
pub(crate) const LIBRARIES: &str = "/opt/sandlease/lib";
/// What a fork has written to its workspace.
pub(crate) const UPPER_LAYER: &str = "/opt/sandlease/upper";
pub(crate) const SYSTEM: [&str; 6] = ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64"];
/// The folders that the agent can write, by their names in a sandbox's folder.
pub(crate) const WRITABLE: [(&str, &str); 3] =
    [("workspace", WORKSPACE), ("home", HOME), ("tmp", "/tmp")];
