//! Shows the part of Nix's store that the programs on `PATH` need. The rest is other projects'.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::planner::Planner;

/// Each takes a mount, and bubblewrap takes 9,000 arguments in all.
const MAX_PATHS: usize = 1500;

impl Planner<'_> {
    pub(super) fn add_nix_closure(&mut self) {
        let store = self.host.expand("$NIX_STORE_DIR").unwrap_or_else(|| "/nix/store".into());
        let reals = self.folders.iter().filter_map(|folder| folder.canonicalize().ok());
        let roots: BTreeSet<_> = reals.filter(|folder| folder.starts_with(&store)).collect();
        let Some(program) = self.which("nix-store").filter(|_| !roots.is_empty()) else { return };
        let asked = Command::new(program).args(["--query", "--requisites"]).args(roots).output();
        let said = asked.map(|it| it.stdout).unwrap_or_default();
        let said = String::from_utf8_lossy(&said);
        let is_in_store = |path: &&Path| path.parent() == Some(&store);
        let closure: Vec<PathBuf> =
            said.lines().map(Path::new).filter(is_in_store).map(Into::into).collect();
        if closure.is_empty() || closure.len() > MAX_PATHS {
            return tracing::warn!(
                "the sandbox lacks Nix's programs: nix-store named {} paths, and 1 to {MAX_PATHS} \
                 can show; mount {}",
                closure.len(),
                store.display()
            );
        }
        // One may be a link, which could lead anywhere.
        let stays = |path: &&PathBuf| path.canonicalize().is_ok_and(|it| it.starts_with(&store));
        closure.iter().filter(stays).for_each(|path| self.show(path));
    }
}
