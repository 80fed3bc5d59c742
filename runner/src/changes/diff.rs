//! A change set as a git-style unified diff, made from stored contents alone.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use similar::{Algorithm, DiffTag};

use super::blobs::Blobs;
use super::format::{ChangeRecord, Entry};
use super::path::{TreePath, shown};

/// Larger files are shown as binary, which bounds memory.
const MAX_TEXT: u64 = 8 << 20;
const CONTEXT: usize = 3;
/// After this the diff of one file is still right, but no longer the shortest.
const EFFORT: Duration = Duration::from_secs(2);

pub(super) fn write(change: &ChangeRecord, blobs: &Blobs, out: &mut dyn Write) -> io::Result<()> {
    let (path, old, new) = (&change.path, change.old.as_ref(), change.new.as_ref());
    match old.zip(new) {
        // Git has no form for a file that becomes a link, or the reverse.
        Some((a, b)) if a.content().is_some() != b.content().is_some() => {
            write_file(path, old, None, blobs, out)?;
            write_file(path, None, new, blobs, out)
        }
        _ => write_file(path, old, new, blobs, out),
    }
}

fn write_file(
    path: &TreePath,
    old: Option<&Entry>,
    new: Option<&Entry>,
    blobs: &Blobs,
    out: &mut dyn Write,
) -> io::Result<()> {
    let [a, b] = [b"a/", b"b/"].map(|side| shown(&[side, path.as_bytes()].concat()));
    writeln!(out, "diff --git {a} {b}")?;
    match (old.map(mode), new.map(mode)) {
        (None, Some(mode)) => writeln!(out, "new file mode {mode}")?,
        (Some(mode), None) => writeln!(out, "deleted file mode {mode}")?,
        (Some(old), Some(new)) if old != new => writeln!(out, "old mode {old}\nnew mode {new}")?,
        _ => {}
    }
    let content = old.and_then(Entry::content);
    if content.is_some() && content == new.and_then(Entry::content) {
        return Ok(());
    }
    let a = if old.is_some() { &a } else { "/dev/null" };
    let b = if new.is_some() { &b } else { "/dev/null" };
    let (Some(old), Some(new)) = (text(old, blobs)?, text(new, blobs)?) else {
        return writeln!(out, "Binary files {a} and {b} differ");
    };
    if old == new {
        return Ok(());
    }
    // The tab tells `patch` where a name with spaces ends.
    let end = |name: &str| if name.contains(' ') { "\t" } else { "" };
    writeln!(out, "--- {a}{}\n+++ {b}{}", end(a), end(b))?;
    write_hunks(&old, &new, out)
}

fn mode(entry: &Entry) -> &'static str {
    match entry {
        Entry::File { executable: false, .. } => "100644",
        Entry::File { executable: true, .. } => "100755",
        Entry::Symlink { .. } => "120000",
    }
}

/// One side's text, or `None` if it is binary.
fn text(entry: Option<&Entry>, blobs: &Blobs) -> io::Result<Option<Vec<u8>>> {
    let mut text = Vec::new();
    match entry {
        None => {}
        Some(Entry::Symlink { target }) => text.clone_from(&target.0),
        Some(Entry::File { content, .. }) if content.size > MAX_TEXT => return Ok(None),
        Some(Entry::File { content, .. }) => blobs.read(content, &mut text)?,
    }
    // Git's own test, so that the two agree on what is text.
    Ok((!text.iter().take(8000).any(|&byte| byte == 0)).then_some(text))
}

fn write_hunks(old: &[u8], new: &[u8], out: &mut dyn Write) -> io::Result<()> {
    let [old, new] =
        [old, new].map(|text| text.split_inclusive(|&byte| byte == b'\n').collect::<Vec<_>>());
    let deadline = Some(Instant::now() + EFFORT);
    let mut lines: Vec<(u8, &[u8])> = Vec::new();
    for op in similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline) {
        let (tag, in_old, in_new) = op.as_tag_tuple();
        let sign = if tag == DiffTag::Equal { b' ' } else { b'-' };
        lines.extend(old.get(in_old).unwrap_or_default().iter().map(|&line| (sign, line)));
        if tag != DiffTag::Equal {
            lines.extend(new.get(in_new).unwrap_or_default().iter().map(|&line| (b'+', line)));
        }
    }

    let mut changed = (0..lines.len()).filter(|&at| lines[at].0 != b' ').peekable();
    let (mut done, mut old_done, mut new_done) = (0, 0, 0);
    while let Some(first) = changed.next() {
        let mut last = first;
        while let Some(next) = changed.next_if(|&next| next - last <= 2 * CONTEXT + 1) {
            last = next;
        }
        let (start, end) = (first.saturating_sub(CONTEXT), lines.len().min(last + CONTEXT + 1));
        let hunk = &lines[start..end];
        let range = |before: &mut usize, other_side: u8| {
            let count = hunk.iter().filter(|(sign, _)| *sign != other_side).count();
            let first = *before + (start - done) + usize::from(count > 0);
            *before += (start - done) + count;
            if count == 1 { first.to_string() } else { format!("{first},{count}") }
        };
        writeln!(out, "@@ -{} +{} @@", range(&mut old_done, b'+'), range(&mut new_done, b'-'))?;
        for (sign, line) in hunk {
            out.write_all(&[*sign])?;
            out.write_all(line)?;
            if !line.ends_with(b"\n") {
                out.write_all(b"\n\\ No newline at end of file\n")?;
            }
        }
        done = end;
    }
    Ok(())
}
