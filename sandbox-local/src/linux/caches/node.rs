//! What pnpm and Yarn need beside the folders that are copied with the workspace.

use super::{Caches, Lock};
use crate::Toolchains;

/// Each has a cache below it.
const YARN_HOMES: [&str; 3] =
    ["$YARN_GLOBAL_FOLDER", "$XDG_DATA_HOME/yarn/berry", "$HOME/.yarn/berry"];

/// Without the user's settings pnpm takes `node_modules` for stale, and would install it again.
pub(super) fn pnpm(_: &Lock, _: &Toolchains, caches: &mut Caches) {
    caches.set("pnpm_config_verify_deps_before_run", "false");
}

/// Plug'n'Play's map names each locked archive by its path from the project. Unlike `yarn.lock`,
/// it tells apart two packages of one name and version.
pub(super) fn yarn(lock: &Lock, host: &Toolchains, caches: &mut Caches) {
    let global = YARN_HOMES.iter().filter_map(|it| Some(host.expand(it)?.join("cache")));
    let known: Vec<_> = global.chain(host.expand("$YARN_CACHE_FOLDER")).collect();
    for rest in lock.text.split("\"packageLocation\": \"").skip(1) {
        let location = rest.split('"').next().unwrap_or_default();
        let Some((archive, _)) = location.split_once(".zip/") else { continue };
        let Some((folder, name)) = archive.rsplit_once('/') else { continue };
        // By the text alone, as Yarn does.
        let path = path_clean::clean(lock.folder.join(folder));
        // A cache in the project is copied with it.
        let is_apart = !path.starts_with(&lock.folder) && !lock.folder.starts_with(&path);
        if is_apart && known.contains(&path) {
            caches.file(&path, &format!("{name}.zip"), &path);
        }
    }
}
