//! The downloads in Go's module cache have the layout of a module proxy.

use std::path::Path;

use super::{Caches, Lock, TREE};
use crate::Toolchains;

/// Go's default, for a module that the host lacks.
const NEXT_PROXIES: &str = "https://proxy.golang.org,direct";

pub(super) fn modules(lock: &Lock, host: &Toolchains, caches: &mut Caches) {
    let Some(cache) = host.expand("$GOMODCACHE/cache/download") else { return };
    let inside = Path::new(TREE).join("go");
    for line in lock.text.lines() {
        let mut words = line.split_whitespace().map(escape);
        let (Some(module), Some(version)) = (words.next(), words.next()) else { continue };
        let (version, endings) = match version.strip_suffix("/go.mod") {
            Some(version) => (version, ["mod", "info"].as_slice()),
            None => (version.as_str(), ["zip"].as_slice()),
        };
        for ending in endings {
            caches.file(&cache, &format!("{module}/@v/{version}.{ending}"), &inside);
        }
    }
    caches.set("GOPROXY", format!("file://{},{NEXT_PROXIES}", inside.display()));
}

/// Go writes `A` as `!a`, for file systems that ignore case.
fn escape(name: &str) -> String {
    let mark = |letter: char| letter.is_ascii_uppercase().then_some('!');
    name.chars().flat_map(|it| mark(it).into_iter().chain([it.to_ascii_lowercase()])).collect()
}
