//! The text in which a diff shows the agent's commits.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use super::{Commit, Quarantine, Rewrite};
use crate::error::{Context, Result};
use crate::git::Version;
use crate::set::{ChangeRecord, Entry, Raw, TreePath, diff};

/// Writes each commit whole, after the name of its branch. Filtered files are shown as working
/// content. A file's diff is left out if `changes` or an earlier commit has the very same.
pub(super) fn write(
    quarantine: &mut Quarantine,
    rewrite: &Rewrite,
    commits: &[(String, &Commit)],
    changes: &[ChangeRecord],
    out: &mut dyn Write,
) -> Result<()> {
    let raw = |version: &Option<Version>| {
        let Version { mode, id } = version.as_ref()?;
        Some(Version { mode: *mode, id: rewrite.raw.get(id).unwrap_or(id).clone() })
    };
    let sides = commits.iter().flat_map(|(_, commit)| commit.diff.values());
    quarantine
        .load(&sides.flat_map(|(old, new)| [raw(old), raw(new)]).flatten().collect::<Vec<_>>())?;
    let quarantine = &*quarantine;
    let entry = |path: &Raw, version: &Option<Version>| {
        let entry = quarantine.entry(&raw(version)?)?;
        match (&entry, version) {
            (&Entry::File { executable, .. }, Some(Version { id, .. }))
                if quarantine.filters(path) && !rewrite.raw.contains_key(id) =>
            {
                let content = quarantine.smudge(path, id, &quarantine.blobs);
                Some(content.map_or(entry, |content| Entry::File { content, executable }))
            }
            _ => Some(entry),
        }
    };

    let changes: BTreeMap<_, _> = changes.iter().map(|it| (it.path.as_bytes(), it)).collect();
    let mut written = BTreeSet::new();
    let mut write = || -> io::Result<()> {
        for (branch, commit) in commits {
            writeln!(out, "commit {} on {branch}", commit.id)?;
            let (header, message) = commit.parts();
            header.skip(1).try_for_each(|line| out.write_all(line))?;
            for line in message.trim_ascii_end().split(|&byte| byte == b'\n') {
                out.write_all(&[b"    ", line, b"\n"].concat())?;
            }
            writeln!(out)?;
            for file @ (path, (old, new)) in &commit.diff {
                if !written.insert(file) {
                    writeln!(out, "{path}: as above")?;
                    continue;
                }
                let (before, after) = (entry(path, old), entry(path, new));
                let is = |version, entry: &Option<_>, working: &Option<_>| {
                    (entry.is_some() && entry == working)
                        || quarantine.is(raw(version).as_ref(), working.as_ref())
                };
                let change = changes.get(&path.0[..]);
                if change.is_some_and(|it| is(old, &before, &it.old) && is(new, &after, &it.new)) {
                    writeln!(out, "{path}: as in the patch below")?;
                    continue;
                }
                for (side, version, shown) in [("was", old, &before), ("is", new, &after)] {
                    if let (Some(version), None) = (version, shown) {
                        let kind = if version.is_submodule() { "submodule commit" } else { "blob" };
                        writeln!(out, "{path} {side} the {kind} {}", version.id)?;
                    }
                }
                if before != after {
                    let path = TreePath::try_from(path.clone()).map_err(io::Error::other)?;
                    let change = ChangeRecord::new(path, before, after);
                    diff::write(&change, &quarantine.blobs, &mut diff::Reader::Person, out)?;
                }
            }
            writeln!(out)?;
        }
        out.flush()
    };
    write().on("write", "the commits' diff")
}
