//! Finds files that the agent moved under an ignored name, so that a move never comes back as a
//! deletion alone.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::baseline::Baseline;
use super::listing::{Ignored, Seen};
use crate::changes::blobs::Content;
use crate::changes::format::Entry;
use crate::changes::path::{Raw, TreePath, components, parents};

/// With more ignored copies than this, a file is a common one, such as a licence.
const MAX_COPIES: usize = 4;

fn name(path: &[u8]) -> &[u8] {
    components(path).next_back().unwrap_or_default()
}

/// The sizes at which a new file may be one of the `deleted`.
pub(super) fn sizes(deleted: &[(&TreePath, &Entry)]) -> HashSet<u64> {
    deleted
        .iter()
        .filter_map(|(_, entry)| Some(entry.content()?.size))
        .filter(|it| *it > 0)
        .collect()
}

/// Those of `ignored` that have a deleted file's content, or else its name, since it may have been
/// edited too. `added` are the new files that come back anyway.
pub(super) fn find<'a>(
    baseline: &Baseline,
    mut deleted: Vec<(&TreePath, &Entry)>,
    added: impl Iterator<Item = (&'a Vec<u8>, &'a Seen)>,
    ignored: &[Ignored],
) -> BTreeSet<Vec<u8>> {
    let (names, contents): (HashSet<_>, HashSet<_>) =
        added.map(|(path, seen)| (name(path), seen.content())).unzip();
    deleted.retain(|(_, entry)| {
        entry.content().is_none_or(|it| !contents.contains(&Some(it.clone())))
    });

    let mut by_content = HashMap::<Content, (usize, Vec<&Ignored>)>::new();
    for content in deleted.iter().filter_map(|(_, entry)| entry.content()).filter(|it| it.size > 0)
    {
        by_content.entry(content.clone()).or_default().0 += 1;
    }
    for file in ignored {
        let same = file.seen.content().and_then(|content| by_content.get_mut(&content));
        same.into_iter().for_each(|(_, copies)| copies.push(file));
    }
    by_content.retain(|_, (lost, copies)| (1..=*lost * MAX_COPIES).contains(&copies.len()));
    let mut moved: Vec<_> = by_content.values().flat_map(|(_, copies)| copies).copied().collect();

    let mut by_name = HashMap::<&[u8], (usize, Vec<&Ignored>)>::new();
    for (path, entry) in &deleted {
        let name = name(path.as_bytes());
        if !names.contains(name) && entry.content().is_none_or(|it| !by_content.contains_key(it)) {
            by_name.entry(name).or_default().0 += 1;
        }
    }
    // An ignored folder that the host has too holds build output, unless a file just moved there.
    let targets: HashSet<_> = moved.iter().map(|file| file.part()).collect();
    let is_on_host = |path: &[u8]| {
        baseline.root().is_some_and(|root| root.join(Raw(path.to_vec()).as_path()).exists())
    };
    for file in ignored {
        if let Some((_, namesakes)) = by_name.get_mut(name(&file.path))
            && !is_on_host(if targets.contains(file.part()) { &file.path } else { file.part() })
            && !parents(&file.path).any(|folder| name(folder) == b"node_modules")
        {
            namesakes.push(file);
        }
    }
    by_name.retain(|_, (lost, namesakes)| namesakes.len() <= *lost * MAX_COPIES);
    moved.extend(by_name.into_values().flat_map(|(_, namesakes)| namesakes));
    moved.into_iter().map(|file| file.path.clone()).collect()
}
