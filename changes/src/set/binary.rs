//! Git's binary patch: both sides whole, compressed, in lines of base 85.

use std::io::{self, Write};

use flate2::Compression;
use flate2::write::ZlibEncoder;

use super::blobs::Blobs;
use super::format::Entry;
use super::object::Hash;

const DIGITS: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
const BYTES_PER_LINE: usize = 52;

pub(super) fn write(
    old: Option<&Entry>,
    new: Option<&Entry>,
    hash: Hash,
    blobs: &Blobs,
    out: &mut dyn Write,
) -> io::Result<()> {
    let id = |side: Option<&Entry>| side.map_or_else(|| Ok(hash.null()), |it| hash.of(it, blobs));
    writeln!(out, "index {}..{}\nGIT binary patch", id(old)?, id(new)?)?;
    // The old side is for `git apply --reverse`.
    for content in [new, old].map(|side| side.and_then(Entry::content)) {
        writeln!(out, "literal {}", content.map_or(0, |it| it.size))?;
        let mut zlib = ZlibEncoder::new(Lines { out, line: Vec::new() }, Compression::fast());
        content.iter().try_for_each(|content| blobs.read(content, &mut zlib))?;
        zlib.finish()?.end_line()?;
        writeln!(out)?;
    }
    Ok(())
}

struct Lines<'a> {
    out: &'a mut dyn Write,
    line: Vec<u8>,
}

impl Lines<'_> {
    fn end_line(&mut self) -> io::Result<()> {
        let Some(last) = self.line.len().checked_sub(1) else { return Ok(()) };
        // A letter gives the length: `A` is 1, and `z` is 52.
        let mut text = vec![DIGITS[10 + last]];
        for group in self.line.chunks(4) {
            let word = u32::from_be_bytes(std::array::from_fn(|at| *group.get(at).unwrap_or(&0)));
            text.extend((0..5).rev().map(|place| DIGITS[(word / 85u32.pow(place) % 85) as usize]));
        }
        text.push(b'\n');
        self.line.clear();
        self.out.write_all(&text)
    }
}

impl Write for Lines<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let taken = bytes.len().min(BYTES_PER_LINE - self.line.len());
        self.line.extend_from_slice(&bytes[..taken]);
        if self.line.len() == BYTES_PER_LINE {
            self.end_line()?;
        }
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}
