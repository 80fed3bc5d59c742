//! What fills a disk.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// For the error of a full disk: names the three places, two levels below `root`, where `paths`
/// and all that is in them take most space. This blocks.
pub fn describe_largest(root: &Path, mut paths: Vec<PathBuf>) -> String {
    let mut sizes = BTreeMap::<PathBuf, u64>::new();
    while let Some(path) = paths.pop() {
        let Ok(found) = path.symlink_metadata() else { continue };
        if found.is_dir() {
            paths.extend(path.read_dir().into_iter().flatten().flatten().map(|it| it.path()));
        } else if let Ok(below) = path.strip_prefix(root) {
            let size = sizes.entry(below.iter().take(2).collect()).or_default();
            *size = size.saturating_add(found.len());
        }
    }
    let mut sizes = Vec::from_iter(sizes);
    sizes.sort_by_key(|(_, bytes)| Reverse(*bytes));
    let name = |(path, bytes): &(PathBuf, u64)| {
        format!("{path:?} ({:.1} MiB)", *bytes as f64 / f64::from(1 << 20))
    };
    let names: Vec<_> = sizes.iter().take(3).map(name).collect();
    format!("the largest in {} are {}", root.display(), names.join(", "))
}
