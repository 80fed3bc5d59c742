//! Finds files that the agent moved under an ignored name, so that a move never comes back as a
//! deletion alone.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use sandlease_sandbox_core::Lease;

use super::fetch::fetch;
use super::{Baseline, Ignored, Seen};
use crate::error::{Result, blocking};
use crate::set::hold::lines;
use crate::set::{Content, Entry, Raw, TreePath, components, parents};

/// With more ignored copies than this, a file is a common one, such as a licence.
const MAX_COPIES: usize = 4;
/// For comparing line by line: the most files on each side, and the size of each.
const MAX_COMPARED: (usize, u64) = (200, 1 << 20);

fn name(path: &[u8]) -> &[u8] {
    components(path).next_back().unwrap_or_default()
}

fn is_on_host(baseline: &Baseline, path: &[u8]) -> bool {
    baseline.root().is_some_and(|root| root.join(Raw(path.to_vec()).as_path()).exists())
}

/// A package's files resemble any project's, with its licence and its `index.js`.
fn is_installed(file: &Ignored) -> bool {
    parents(&file.path).any(|folder| matches!(name(folder), b"node_modules" | b"site-packages"))
}

/// Those of `ignored` that have a deleted file's content, or else its name, since it may have been
/// edited too. `added` are the new files that come back anyway. `deleted` keeps what is not found.
pub(super) fn find<'a>(
    baseline: &Baseline,
    deleted: &mut Vec<(&TreePath, &Entry)>,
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
    for (path, entry) in deleted.iter() {
        let name = name(path.as_bytes());
        if !names.contains(name) && entry.content().is_none_or(|it| !by_content.contains_key(it)) {
            by_name.entry(name).or_default().0 += 1;
        }
    }
    // An ignored folder that the host has too holds build output, unless a file just moved there.
    let targets: HashSet<_> = moved.iter().map(|file| file.part()).collect();
    for file in ignored {
        let place = || if targets.contains(file.part()) { &file.path } else { file.part() };
        if let Some((_, namesakes)) = by_name.get_mut(name(&file.path))
            && !is_on_host(baseline, place())
            && !is_installed(file)
        {
            namesakes.push(file);
        }
    }
    let common = by_name.values_mut().filter(|(lost, found)| found.len() > *lost * MAX_COPIES);
    common.for_each(|(_, namesakes)| namesakes.clear());
    deleted.retain(|(path, entry)| {
        entry.content().is_some_and(|it| !by_content.contains_key(it))
            && by_name.get(name(path.as_bytes())).is_some_and(|(_, found)| found.is_empty())
    });
    moved.extend(by_name.values().flat_map(|(_, namesakes)| namesakes));
    moved.into_iter().map(|file| file.path.clone()).collect()
}

/// Those of `ignored` that have most lines of a `deleted` file, which was moved and edited.
pub(super) async fn find_similar(
    lease: &Lease,
    baseline: &Baseline,
    deleted: &[(&TreePath, &Entry)],
    ignored: &[Ignored],
) -> Result<Vec<Vec<u8>>> {
    let ((most, largest), blobs) = (MAX_COMPARED, baseline.blobs.clone());
    let names: HashSet<_> = deleted.iter().map(|(path, _)| name(path.as_bytes())).collect();
    let deleted: Vec<_> = deleted.iter().filter_map(|(_, it)| it.content().cloned()).collect();
    let mut parts = BTreeMap::<_, Vec<_>>::new();
    let own = ignored.iter().filter(|it| !is_installed(it));
    own.for_each(|file| parts.entry(file.part()).or_default().push(file));
    // A folder with many files, or one that the host has too, holds build output. There only
    // a new file of the same name counts, unless that name is common.
    parts.retain(|part, files| {
        let is_output = files.len() > most || is_on_host(baseline, part);
        if is_output {
            files.retain(|it| names.contains(name(&it.path)) && !is_on_host(baseline, &it.path));
        }
        !is_output || files.len() <= deleted.len() * MAX_COPIES
    });
    let fits = |size: u64| {
        size <= largest
            && deleted.iter().any(|it| (it.size / 2..it.size * 2 + 4096).contains(&size))
    };
    let is_near = |file: &&Ignored| matches!(file.seen, Seen::File { size, .. } if fits(size));
    let files = parts.into_values().flatten().filter(is_near);
    let paths = files.filter_map(|file| TreePath::new(&file.path)).take(most).collect();
    let fetched = fetch(lease, paths, blobs.clone(), most as u64 * largest * 2).await?;
    blocking(move || {
        let read = |content: &Content| blobs.bytes(content).ok();
        let olds = deleted.iter().filter(|it| it.size <= largest && !fetched.is_empty());
        let olds: Vec<_> = olds.take(most).filter_map(read).collect();
        let olds: Vec<_> = olds.iter().map(|text| lines(text)).collect();
        let similar = fetched.into_iter().filter_map(|(path, entry)| {
            let text = read(entry.ok()?.content()?)?;
            let new = lines(&text);
            let has_most = |old: &HashSet<_>| old.intersection(&new).count() * 2 > old.len();
            olds.iter().any(has_most).then(|| path.as_bytes().to_vec())
        });
        Ok(similar.collect())
    })
    .await
}
