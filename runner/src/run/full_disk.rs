//! Explains a copy that failed for lack of space.

use std::path::Path;

use sandlease_sandbox_core::describe_largest;

use crate::{Error, Workspace};

/// The host's own errors have a kind. Of `tar` and git in a sandbox there is only what they printed.
pub(super) fn is_cause_of(error: &Error) -> bool {
    use std::io::ErrorKind::{QuotaExceeded, StorageFull};
    if let Some(cause) = std::error::Error::source(error).and_then(|it| it.downcast_ref()) {
        return matches!(std::io::Error::kind(cause), StorageFull | QuotaExceeded);
    }
    let text = error.to_string().to_lowercase();
    ["no space left", "quota exceeded", "disk space"].iter().any(|clue| text.contains(clue))
}

/// What is large among the files that go in, and in the state folder. This blocks.
pub(super) fn what_is_large(workspace: &Workspace, state: Option<&Path>) -> String {
    let mut parts = Vec::new();
    if let Some(root) = workspace.root() {
        let walk = ignore::WalkBuilder::new(root).hidden(false).require_git(false).build();
        let files = walk.flatten().filter(|it| it.file_type().is_some_and(|it| it.is_file()));
        let dependencies = workspace.dependencies().unwrap_or_default();
        let paths =
            files.map(|it| it.into_path()).chain(dependencies.iter().map(|it| root.join(it)));
        parts.push(describe_largest(root, paths.collect()) + ", which git can be told to ignore");
    }
    parts.extend(state.map(|state| describe_largest(state, vec![state.to_owned()])));
    parts.join("; ")
}
