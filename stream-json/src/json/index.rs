//! Validates a line and indexes it in one pass.
//!
//! The index holds offsets, not references, so a line can own it. Nothing depends on
//! `type`, which may be the last key.

use bytes::{Bytes, BytesMut};

use super::{Json, scan};
use crate::Error;

/// Keeps the index small whatever the line holds. Larger lines are walked.
const MAX_NODES: usize = 4096;
const ARENA_LEN: usize = 32 * 1024;

/// A [`Node`] as `u32`s. The decoder's limit keeps offsets in range.
pub(super) type Record = [[u8; 4]; 5];

/// The index of one line.
///
/// Siblings lie side by side, after all their descendants. So a container's part of the
/// index is all of it up to its last child, and a lookup reads nothing but siblings.
#[derive(Clone, Default)]
pub(crate) struct Index(Bytes);

impl Index {
    /// `line` must be the text that was indexed.
    #[inline]
    pub(crate) fn json<'a>(&'a self, line: &'a [u8]) -> Json<'a> {
        Json { raw: line, index: self.0.as_chunks().0.as_chunks().0 }
    }
}

/// One child of a container. Offsets count from the container's start.
#[derive(Clone, Copy)]
pub(super) struct Node {
    pub(super) key: usize,
    pub(super) key_len: usize,
    pub(super) value: usize,
    pub(super) end: usize,
    /// How many siblings come before it.
    pub(super) place: u16,
    /// The length of its own part of the index. Zero if its children were not indexed.
    pub(super) index_len: u16,
}

impl Node {
    #[inline(always)]
    pub(super) fn read(record: &Record) -> Self {
        let field = |n: usize| u32::from_ne_bytes(record[n]) as usize;
        let (place, index_len) = (field(4) as u16, (field(4) >> 16) as u16);
        Self { key: field(0), key_len: field(1), value: field(2), end: field(3), place, index_len }
    }

    #[inline(always)]
    fn write(self) -> Record {
        let field = |n: usize| (n as u32).to_ne_bytes();
        let last = usize::from(self.place) | usize::from(self.index_len) << 16;
        [field(self.key), field(self.key_len), field(self.value), field(self.end), field(last)]
    }
}

/// Which children of a container are indexed in turn.
#[derive(Clone, Copy)]
enum Shape {
    Line,
    Message,
    Partial,
    /// Every child: content blocks, or usage by model.
    Table,
    Flat,
}

impl Shape {
    #[inline(always)]
    fn child(self, key: &[u8]) -> Option<Self> {
        match (self, key) {
            (Self::Line, b"message") => Some(Self::Message),
            (Self::Line, b"modelUsage" | b"model_usage_since_last_result")
            | (Self::Message, b"content") => Some(Self::Table),
            (Self::Line, b"event") => Some(Self::Partial),
            (Self::Line, b"request")
            | (Self::Message, b"usage")
            | (Self::Partial, b"delta")
            | (Self::Table, _) => Some(Self::Flat),
            _ => None,
        }
    }
}

/// Holds the buffers that one decoder reuses from line to line.
#[derive(Debug, Default)]
pub(crate) struct Indexer {
    /// The children so far of every container that is still being read.
    open: Vec<Record>,
    /// The children of the others. Many lines' indexes share its allocation.
    closed: BytesMut,
}

impl Indexer {
    /// Validates `text`, which has no space around it, and gives its index.
    #[inline]
    pub(crate) fn index(&mut self, text: &str) -> Result<Index, Error> {
        self.open.clear();
        self.closed.clear();
        if self.closed.capacity() < ARENA_LEN / 16 {
            self.closed.reserve(ARENA_LEN);
        }
        let mut len = 0;
        if text.starts_with('{')
            && let Some([]) = self.container::<true>(text.as_bytes(), Shape::Line, 1, &mut len)
        {
            return Ok(Index(self.closed.split().freeze()));
        }
        // Valid lines can end up here too: an escape in a key, or too many nodes.
        Json::parse(text).map(|_| Index::default())
    }

    /// Reads an object or an array as [`scan`] does, and sets `len` to that of its index.
    fn container<'a, const IS_OBJECT: bool>(
        &mut self,
        text: &'a [u8],
        shape: Shape,
        depth: usize,
        len: &mut u16,
    ) -> Option<&'a [u8]> {
        let (first, at) = (self.open.len(), |rest: &[u8]| text.len() - rest.len());
        let rest = scan::children(
            text,
            if IS_OBJECT { b'}' } else { b']' },
            #[inline(always)]
            |child| {
                let (mut value, mut key_len, mut index_len) = (child, 0, 0);
                if IS_OBJECT {
                    let after_key = scan::plain_part(child)?.strip_prefix(b"\"")?;
                    (value, key_len) = (scan::colon(after_key)?, child.len() - after_key.len() - 2);
                }
                let rest = match value.first()? {
                    b'{' | b'[' => match (value.first()?, shape.child(child.get(1..=key_len)?)) {
                        (b'{', Some(shape)) => {
                            self.container::<true>(value, shape, depth + 1, &mut index_len)?
                        }
                        (_, Some(shape @ Shape::Table)) => {
                            self.container::<false>(value, shape, depth + 1, &mut index_len)?
                        }
                        _ => scan::value(value, depth)?,
                    },
                    _ => scan::value(value, depth)?,
                };
                let (key, value, end, place) =
                    (at(child) + 1, at(value), at(rest), self.place(first)?);
                self.open.push(Node { key, key_len, value, end, place, index_len }.write());
                Some(rest)
            },
        )?;
        *len = self.close(first)?;
        Some(rest)
    }

    /// The place of the next child, in the container whose children begin at `first`.
    #[inline(always)]
    fn place(&self, first: usize) -> Option<u16> {
        (self.open.len() < MAX_NODES).then_some((self.open.len() - first) as u16)
    }

    /// Ends that container, and gives the length of its index.
    #[inline(always)]
    fn close(&mut self, first: usize) -> Option<u16> {
        let children = self.open.get(first..)?;
        self.closed.extend_from_slice(children.as_flattened().as_flattened());
        let len = if children.is_empty() { 0 } else { self.closed.len() / size_of::<Record>() };
        self.open.truncate(first);
        (len <= MAX_NODES).then_some(len as u16)
    }
}
