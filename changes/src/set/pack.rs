//! Small contents in one file, since a file for each would cost as much as a copy of the workspace.
//!
//! After a line with the format's version, each record is a SHA-256 in hex, a little-endian 64-bit
//! size and the bytes. Records are only ever added.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::{Content, Digest};

const MAGIC: &[u8; 17] = b"sandlease pack 1\n";
const HEADER: usize = 64 + 8;

#[derive(Debug)]
pub(super) struct Pack {
    file: File,
    /// Where each content's bytes start.
    offsets: HashMap<Digest, u64>,
    end: u64,
}

impl Pack {
    /// A record that a crash cut short is written over.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        let (length, mut offsets) = (file.metadata()?.len(), HashMap::new());
        let (mut reader, mut magic, mut end) = (BufReader::new(&file), [0; 17], MAGIC.len() as u64);
        if reader.read_exact(&mut magic).is_err() || magic != *MAGIC {
            file.set_len(0)?;
            file.write_all_at(MAGIC, 0)?;
        }
        let (mut digest, mut size) = ([0; 64], [0; 8]);
        while reader.read_exact(&mut digest).and_then(|()| reader.read_exact(&mut size)).is_ok()
            && let (Some(digest), size) = (Digest::parse(&digest), u64::from_le_bytes(size))
            && let start = end + HEADER as u64
            && size <= length.saturating_sub(start)
        {
            offsets.insert(digest, start);
            end = start + size;
            reader.seek_relative(size as i64)?;
        }
        Ok(Self { file, offsets, end })
    }

    pub(super) fn get(&self, content: &Content) -> Option<Vec<u8>> {
        let offset = *self.offsets.get(&content.sha256).filter(|_| content.size <= self.end)?;
        let mut bytes = vec![0; content.size as usize];
        self.file.read_exact_at(&mut bytes, offset).ok().map(|()| bytes)
    }

    pub(super) fn put(&mut self, bytes: &[u8]) -> io::Result<Content> {
        let content = Content::of(bytes);
        if self.get(&content).as_deref() != Some(bytes) {
            let record = [content.sha256.as_str().as_bytes(), &content.size.to_le_bytes(), bytes];
            self.file.write_all_at(&record.concat(), self.end)?;
            self.offsets.insert(content.sha256.clone(), self.end + HEADER as u64);
            self.end += (HEADER + bytes.len()) as u64;
        }
        Ok(content)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pack_that_was_cut_anywhere_keeps_its_whole_records_and_takes_more() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("pack");
        let mut pack = Pack::open(&path).unwrap();
        let [one, two] = [b"one", b"two"].map(|bytes| pack.put(bytes).unwrap());
        let whole = std::fs::read(&path).unwrap();
        for cut in 0..whole.len() {
            std::fs::write(&path, &whole[..cut]).unwrap();
            let more = Pack::open(&path).unwrap().put(b"more").unwrap();
            let pack = Pack::open(&path).unwrap();
            assert_eq!(pack.get(&one).is_some(), cut >= MAGIC.len() + HEADER + 3);
            assert_eq!((pack.get(&two), pack.get(&more)), (None, Some(b"more".to_vec())));
        }
    }
}
