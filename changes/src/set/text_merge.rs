//! Three-way merges of text, by `git merge-file`.

use std::fs;

use crate::error::{Context, Result};
use crate::git::Git;

/// They tell our conflict markers from a file that is about such markers.
const LABELS: [&str; 3] = ["the user's version", "what both began with", "the agent's version"];

/// Merges ours, the base and theirs. It says whether that was clean, or the text has markers.
pub(crate) fn merge_text(sides: [Vec<u8>; 3], flags: &[&str]) -> Result<Option<(Vec<u8>, bool)>> {
    let folder = tempfile::tempdir().on("write in", std::env::temp_dir())?;
    let labels = LABELS.iter().flat_map(|label| ["-L", label]);
    let mut merge = Git::at(folder.path()).call("merge-file").args(flags).args(labels);
    for (name, side) in ["ours", "base", "theirs"].into_iter().zip(sides) {
        fs::write(folder.path().join(name), side).on("write in", folder.path())?;
        merge = merge.arg(folder.path().join(name));
    }
    // Its status is the number of conflicts, or else a failure that leaves the file as it was.
    let is_clean = merge.run().is_ok();
    let text = fs::read(folder.path().join("ours")).on("read in", folder.path())?;
    Ok((is_clean || has_markers(&text)).then_some((text, is_clean)))
}

/// The same, or `None` without `sides` or if their edits clash.
pub(super) fn merge_cleanly(
    sides: Option<[Vec<u8>; 3]>,
    flags: &[&str],
) -> Result<Option<Vec<u8>>> {
    let merged = sides.map_or(Ok(None), |sides| merge_text(sides, flags))?;
    Ok(merged.and_then(|(text, is_clean)| is_clean.then_some(text)))
}

pub(crate) fn has_markers(text: &[u8]) -> bool {
    let markers = [("<<<<<<<", LABELS[0]), (">>>>>>>", LABELS[2])];
    let is_there = |(mark, label)| memchr::memmem::find(text, format!("{mark} {label}").as_bytes());
    markers.into_iter().filter_map(is_there).any(|at| at == 0 || text[at - 1] == b'\n')
}
