//! A change set as a git-style unified diff, made from stored contents alone.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::read::ZlibEncoder;
use similar::udiff::UnifiedHunkHeader;
use similar::{Algorithm, ChangeTag, DiffOp, DiffTag};

use super::format::{ChangeRecord, Entry, spool};
use super::path::{TreePath, shown};
use super::{Blobs, Change, ChangeSet, Commit, Hash, Repository, Sink};
use crate::error::{Context, Error, Result};
use crate::git::Git;

/// Larger files count as binary, which bounds memory.
const MAX_TEXT: u64 = 64 << 20;
const MAX_LINES: usize = 2_000_000;
/// A reviewer gets this many bytes of deleted text. After that, long stretches are only counted.
const DELETED_TO_REVIEW: usize = 256 << 10;
/// More than any model can read at once.
const MAX_REVIEWED: usize = 4 << 20;
const LONG_STRETCH: usize = 50;
const CONTEXT: usize = 3;
/// After this the diff of one file is still right, but no longer the shortest.
const EFFORT: Duration = Duration::from_secs(2);
const BASE_85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
const BYTES_PER_LINE: u64 = 52;

/// Whom a diff is for.
pub(crate) enum Reader {
    /// `git apply`, in a repository with this hash.
    Git(Hash),
    Person,
    /// A model, with room for so many more bytes of deleted text.
    Reviewer(usize),
}

/// Writes what a reviewer needs, and returns the files whose new content it cannot be shown.
fn write_for_review(set: &ChangeSet, out: &mut dyn Write) -> io::Result<Vec<PathBuf>> {
    let (changes, blobs) = (&set.record.changes, &set.blobs);
    let mut deleted = HashMap::<_, Vec<_>>::new();
    for change in changes.iter().filter(|it| it.new.is_none()) {
        if let Some(old @ Entry::File { content, .. }) = &change.old {
            deleted.entry(&content.sha256).or_default().push((&change.path, old));
        }
    }
    let (mut reader, mut renamed) = (Reader::Reviewer(DELETED_TO_REVIEW), BTreeSet::new());
    let mut unreadable = Vec::new();
    for change in changes {
        let (path, Some(new)) = (&change.path, &change.new) else { continue };
        let content = new.content().filter(|_| change.old.is_none());
        if let Some((from, old)) = content.and_then(|it| deleted.get_mut(&it.sha256)?.pop()) {
            write_header([from, path], [Some(old), Some(new)], out)?;
            writeln!(out, "similarity index 100%\nrename from {from}\nrename to {path}")?;
            renamed.insert(from);
        } else if !write(change, blobs, &mut reader, out)? {
            unreadable.push(path.as_path().to_owned());
        }
    }
    for change in changes.iter().filter(|it| it.new.is_none() && !renamed.contains(&it.path)) {
        write(change, blobs, &mut reader, out)?;
    }
    Ok(unreadable)
}

/// Writes one change, and says whether what is new in it is text.
pub(crate) fn write(
    change: &ChangeRecord,
    blobs: &Blobs,
    reader: &mut Reader,
    out: &mut dyn Write,
) -> io::Result<bool> {
    let (path, mut old, new) = (&change.path, change.old.as_ref(), change.new.as_ref());
    // Git has no form for a file that becomes a link, or the reverse.
    if let Some(old) = old.take_if(|old| new.is_some_and(|it| it.mode() >> 12 != old.mode() >> 12))
    {
        write(&ChangeRecord::new(path.clone(), Some(old.clone()), None), blobs, reader, out)?;
    }
    let [a, b] = write_header([path, path], [old, new], out)?;
    let content = old.and_then(Entry::content);
    if let (Reader::Reviewer(room), Some(content), None) = (&*reader, content, new)
        && content.size > *room as u64
    {
        return writeln!(out, "\\ {} deleted bytes are not shown", content.size).map(|()| true);
    }
    if content.is_some() && content == new.and_then(Entry::content) {
        return Ok(true);
    }
    let a = if old.is_some() { &a } else { "/dev/null" };
    let b = if new.is_some() { &b } else { "/dev/null" };
    let (Some(old), Some(new)) = (text(old, blobs)?, text(new, blobs)?) else {
        match reader {
            Reader::Git(hash) => write_binary([old, new], *hash, blobs, out)?,
            _ => writeln!(out, "Binary files {a} and {b} differ")?,
        }
        return Ok(false);
    };
    if old == new {
        return Ok(true);
    }
    // The tab tells `patch` where a name with spaces ends.
    let end = |name: &str| if name.contains(' ') { "\t" } else { "" };
    writeln!(out, "--- {a}{}\n+++ {b}{}", end(a), end(b))?;
    write_hunks(&old, &new, reader, out).map(|()| true)
}

fn write_header(
    [from, to]: [&TreePath; 2],
    [old, new]: [Option<&Entry>; 2],
    out: &mut dyn Write,
) -> io::Result<[String; 2]> {
    let [a, b] =
        [(b"a/", from), (b"b/", to)].map(|(side, path)| shown(&[side, path.as_bytes()].concat()));
    writeln!(out, "diff --git {a} {b}")?;
    match (old.map(Entry::mode), new.map(Entry::mode)) {
        (None, Some(mode)) => writeln!(out, "new file mode {mode:o}")?,
        (Some(mode), None) => writeln!(out, "deleted file mode {mode:o}")?,
        (Some(old), Some(new)) if old != new => {
            writeln!(out, "old mode {old:o}\nnew mode {new:o}")?
        }
        _ => {}
    }
    Ok([a, b])
}

/// One side's text, or `None` if it is binary.
pub(crate) fn text(entry: Option<&Entry>, blobs: &Blobs) -> io::Result<Option<Vec<u8>>> {
    let text = match entry {
        None => Vec::new(),
        Some(Entry::Symlink { target }) => target.0.clone(),
        Some(Entry::File { content, .. }) if content.size > MAX_TEXT => return Ok(None),
        Some(Entry::File { content, .. }) => blobs.bytes(content)?,
    };
    // Git's own test, so that the two agree on what is text.
    let is_text = !text.iter().take(8000).any(|&byte| byte == 0);
    Ok((is_text && memchr::memchr_iter(b'\n', &text).count() <= MAX_LINES).then_some(text))
}

fn write_hunks(old: &[u8], new: &[u8], reader: &mut Reader, out: &mut dyn Write) -> io::Result<()> {
    let [old, new] =
        [old, new].map(|text| text.split_inclusive(|&byte| byte == b'\n').collect::<Vec<_>>());
    let deadline = Some(Instant::now() + EFFORT);
    let ops = similar::capture_diff_slices_deadline(Algorithm::Myers, &old, &new, deadline);
    // Counted here: the position on the side that an edit lacks is not to be relied on.
    let mut at = [0, 0];
    let ops = ops.into_iter().map(|op| {
        let ([old_index, new_index], old_len, new_len) =
            (at, op.old_range().len(), op.new_range().len());
        at = [old_index + old_len, new_index + new_len];
        match op.tag() {
            DiffTag::Equal => DiffOp::Equal { old_index, new_index, len: old_len },
            _ => DiffOp::Replace { old_index, old_len, new_index, new_len },
        }
    });
    for hunk in similar::group_diff_ops(ops.collect(), CONTEXT) {
        writeln!(out, "{}", UnifiedHunkHeader::new(&hunk))?;
        let lines = hunk.iter().flat_map(|op| op.iter_changes(&old, &new));
        let hunk: Vec<_> = lines.map(|line| (line.tag(), line.value())).collect();
        for stretch in hunk.chunk_by(|a, b| a.0 == b.0) {
            if let (Reader::Reviewer(room), [(ChangeTag::Delete, _), ..]) = (&mut *reader, stretch)
            {
                let size = stretch.iter().map(|(_, line)| line.len()).sum();
                if size > *room && stretch.len() > LONG_STRETCH {
                    writeln!(out, "\\ {} deleted lines are not shown", stretch.len())?;
                    continue;
                }
                *room = room.saturating_sub(size);
            }
            for (sign, line) in stretch {
                write!(out, "{sign}")?;
                out.write_all(line)?;
                if !line.ends_with(b"\n") {
                    out.write_all(b"\n\\ No newline at end of file\n")?;
                }
            }
        }
    }
    Ok(())
}

/// Git's binary patch: both sides whole, compressed, in lines of base 85.
fn write_binary(
    sides: [Option<&Entry>; 2],
    hash: Hash,
    blobs: &Blobs,
    out: &mut dyn Write,
) -> io::Result<()> {
    // This also finds a damaged content.
    let [old, new] = sides.map(|side| side.map(|it| hash.of(it, blobs)).transpose());
    let null = "0".repeat(if matches!(hash, Hash::Sha1) { 40 } else { 64 });
    let [old, new] = [old?, new?].map(|id| id.map_or(null.clone(), |id| id.0));
    writeln!(out, "index {old}..{new}\nGIT binary patch")?;
    // The old side is for `git apply --reverse`.
    for content in sides.into_iter().rev().map(|side| side.and_then(Entry::content)) {
        writeln!(out, "literal {}", content.map_or(0, |it| it.size))?;
        let plain = content.map_or_else(|| Ok(Box::new(io::empty()) as _), |it| blobs.open(it))?;
        let mut zlib = BufReader::new(ZlibEncoder::new(plain, Compression::fast()));
        let mut line = Vec::new();
        while zlib.by_ref().take(BYTES_PER_LINE).read_to_end(&mut line)? > 0 {
            // A letter gives the length: `A` is 1, and `z` is 52.
            let mut text = vec![BASE_85[9 + line.len()]];
            for group in line.chunks(4) {
                let word =
                    u32::from_be_bytes(std::array::from_fn(|at| *group.get(at).unwrap_or(&0)));
                text.extend((0..5).rev().map(|at| BASE_85[(word / 85u32.pow(at) % 85) as usize]));
            }
            text.push(b'\n');
            out.write_all(&text)?;
            line.clear();
        }
        writeln!(out)?;
    }
    Ok(())
}

impl ChangeSet {
    /// Writes the changes as a patch that `git apply` accepts, binary files too.
    ///
    /// The lines are the agent's own bytes: escape control characters before a terminal gets them.
    ///
    /// # Errors
    /// [`Storage`](crate::ErrorKind::Storage) if a stored file is damaged or `out` fails. The
    /// source is the [`std::io::Error`].
    pub fn write_diff(&self, out: impl Write) -> Result<()> {
        self.write_diff_of(|_| true, out)
    }

    /// As [`write_diff`](Self::write_diff), with only the changes that are `wanted`.
    ///
    /// # Errors
    /// The same.
    pub fn write_diff_of(&self, wanted: impl Fn(&Change) -> bool, out: impl Write) -> Result<()> {
        let hash = match &self.record.base {
            Some(base) if base.as_str().len() == 64 => Hash::Sha256,
            Some(_) => Hash::Sha1,
            None => {
                let repository = self.workspace().and_then(|root| Repository::around(root).ok()?);
                repository.map_or(Hash::Sha1, |it| it.hash)
            }
        };
        self.write_for(Reader::Git(hash), wanted, out)
    }

    /// As [`write_diff`](Self::write_diff), for a person: it only says that a binary file differs.
    ///
    /// # Errors
    /// The same.
    pub fn write_text_diff(&self, out: impl Write) -> Result<()> {
        self.write_for(Reader::Person, |_| true, out)
    }

    /// The lines added and removed in each file, as `git diff --stat` shows them.
    ///
    /// # Errors
    /// The same, and [`Git`](crate::ErrorKind::Git) if that fails.
    pub fn stat(&self) -> Result<String> {
        if self.changes.is_empty() {
            return Ok(String::new());
        }
        let folder = self.blobs.folder();
        let patch = spool(folder, |file| self.write_text_diff(file))?;
        let stat = Git::at(folder).call("apply --stat --summary").feed_file(patch)?;
        Ok(String::from_utf8_lossy(&stat).into_owned())
    }

    /// A diff in which a reviewer sees every change.
    ///
    /// # Errors
    /// The same, also past 4 MiB, and [`InvalidInput`](crate::ErrorKind::InvalidInput) if a binary file
    /// cannot be shown.
    pub fn diff_for_review(&self) -> Result<Vec<u8>> {
        let mut diff = Vec::new();
        let mut out = Sink(|bytes: &[u8]| match diff.len() + bytes.len() {
            ..=MAX_REVIEWED => diff.write_all(bytes),
            _ => Err(io::Error::other("it is over the 4 MiB that a reviewer can be given")),
        });
        let paths = write_for_review(self, &mut out).on("write", "the diff")?;
        // One NUL byte makes a script binary, and nobody can approve what they cannot read.
        if paths.is_empty() {
            return Ok(diff);
        }
        Err(Error::invalid(format!("a reviewer cannot read binary files: {}", Error::list(&paths))))
    }

    fn write_for(
        &self,
        mut reader: Reader,
        wanted: impl Fn(&Change) -> bool,
        out: impl Write,
    ) -> Result<()> {
        let mut out = BufWriter::new(out);
        write_preamble(self, &mut out).on("write", "the diff")?;
        for (change, _) in self.record.changes.iter().zip(&self.changes).filter(|it| wanted(it.1)) {
            write(change, &self.blobs, &mut reader, &mut out)
                .on("write the diff of", &change.path)?;
        }
        out.flush().on("write", "the diff")
    }
}

/// Writes what else an apply does, with each line behind `# `, which `git apply` passes over.
fn write_preamble(set: &ChangeSet, out: &mut dyn Write) -> io::Result<()> {
    for ChangeRecord { path, .. } in &set.record.undone {
        writeln!(out, "# an earlier run's change to {path} is taken back, if you applied it")?;
    }
    let Some(preamble) = set.record.history.as_ref().and_then(|it| it.preamble.as_ref()) else {
        return set.commits.iter().try_for_each(|Commit { id, branch, subject, .. }| {
            writeln!(out, "# commit {id} on {branch}, whose content was not recorded: {subject}")
        });
    };
    let mut is_in_line = false;
    let commented = Sink(|bytes: &[u8]| {
        bytes.split_inclusive(|&byte| byte == b'\n').try_for_each(|line| {
            let was_in_line = std::mem::replace(&mut is_in_line, !line.ends_with(b"\n"));
            out.write_all(if was_in_line { b"" } else { b"# " }).and_then(|()| out.write_all(line))
        })
    });
    set.blobs.read(preamble, commented)
}
