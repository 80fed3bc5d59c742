//! Validates a line and indexes it in one pass.
//!
//! The index holds offsets, not references, so a line can own it. Only keys are
//! read: a borrowed key gives its own position, and a value ends where the next
//! child starts. Values are skipped, which copies nothing, accepts unpaired
//! surrogates, and is nearly twice as fast as taking them as `RawValue`. Nothing
//! depends on `type`, which may be the last key.

use std::fmt;

use bytes::{Bytes, BytesMut};
use serde::Deserializer;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};

use super::{Json, MAX_DEPTH, check_depth, walk};
use crate::Error;

/// Keeps the index small whatever the line holds. Larger lines are walked.
const MAX_NODES: usize = 4096;
/// Many lines' indexes share one allocation of this size.
const ARENA_LEN: usize = 16 * 1024;

/// A [`Node`] as three `u32`s. The decoder's limit keeps offsets in range.
pub(super) type Record = [[u8; 4]; 3];

/// The index of one line.
#[derive(Clone, Default)]
pub(crate) struct Index {
    records: Bytes,
    members: Span,
}

impl Index {
    /// `line` must be the text that was indexed.
    #[inline]
    pub(crate) fn json<'a>(&'a self, line: &'a [u8]) -> Json<'a> {
        Json { raw: line, index: self.records.as_chunks().0.as_chunks().0, children: self.members }
    }
}

/// One child of a container. Siblings lie side by side, after all their
/// descendants, so that a lookup reads nothing else.
#[derive(Clone, Copy)]
pub(super) struct Node {
    /// From the container's start to the key's opening quote, or to the item.
    pub(super) start: usize,
    pub(super) key_len: usize,
    pub(super) children: Span,
}

/// Where a container's children are in the index. Empty if they were not indexed.
#[derive(Clone, Copy, Default)]
pub(super) struct Span {
    pub(super) from: u16,
    pub(super) to: u16,
}

impl Node {
    #[inline]
    pub(super) fn read(record: &Record) -> Self {
        let field = |n: usize| u32::from_ne_bytes(record[n]);
        let children = Span { from: field(2) as u16, to: (field(2) >> 16) as u16 };
        Self { start: field(0) as usize, key_len: field(1) as usize, children }
    }

    #[inline]
    fn write(self) -> Record {
        let children = u32::from(self.children.from) | u32::from(self.children.to) << 16;
        [self.start as u32, self.key_len as u32, children].map(u32::to_ne_bytes)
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
    fn child(self, key: &str) -> Option<Self> {
        match (self, key) {
            (Self::Line, "message") => Some(Self::Message),
            (Self::Line, "modelUsage" | "model_usage_since_last_result")
            | (Self::Message, "content") => Some(Self::Table),
            (Self::Line, "event") => Some(Self::Partial),
            (Self::Line, "request")
            | (Self::Message, "usage")
            | (Self::Partial, "delta")
            | (Self::Table, _) => Some(Self::Flat),
            _ => None,
        }
    }
}

/// Holds the buffers that one decoder reuses from line to line.
#[derive(Debug, Default)]
pub(crate) struct Indexer {
    open: Vec<Record>,
    closed: Vec<Record>,
    arena: BytesMut,
}

impl Indexer {
    /// Validates `text`, which has no space around it, and gives its index.
    pub(crate) fn index(&mut self, text: &str) -> Result<Index, Error> {
        self.open.clear();
        self.closed.clear();
        let mut parser = serde_json::Deserializer::from_str(text);
        let mut pass =
            Pass { text: text.as_bytes(), open: &mut self.open, closed: &mut self.closed };
        let root = Object { pass: &mut pass, shape: Shape::Line }.deserialize(&mut parser);
        let Ok((_, members)) = root.and_then(|root| parser.end().map(|()| root)) else {
            // Valid lines can end up here too: an escape in a key, or too many nodes.
            return Json::parse(text).map(|_| Index::default());
        };
        if text.len() > 2 * MAX_DEPTH && self.longest_member(members, text) > 2 * MAX_DEPTH {
            check_depth(text)?;
        }
        let records = self.closed.as_flattened().as_flattened();
        if self.arena.capacity() < records.len() {
            self.arena.reserve(records.len().max(ARENA_LEN));
        }
        self.arena.extend_from_slice(records);
        Ok(Index { records: self.arena.split().freeze(), members })
    }

    /// With its key. Each level of nesting takes two bytes of it.
    fn longest_member(&self, members: Span, text: &str) -> usize {
        let starts = self.closed.iter().skip(members.from.into()).map(|r| Node::read(r).start);
        let step = |(longest, last): (usize, usize), at: usize| (longest.max(at - last), at);
        starts.chain([text.len()]).fold((0, 0), step).0
    }
}

struct Pass<'a> {
    text: &'a [u8],
    /// The children so far of every container that is still being read.
    open: &'a mut Vec<Record>,
    closed: &'a mut Vec<Record>,
}

impl Pass<'_> {
    #[inline]
    fn add<E: de::Error>(&mut self, node: Node) -> Result<(), E> {
        if self.open.len() == MAX_NODES {
            return Err(E::custom("too many nodes"));
        }
        self.open.push(node.write());
        Ok(())
    }

    /// Ends the container whose children begin at `first`.
    #[inline]
    fn close<E: de::Error>(&mut self, first: usize) -> Result<Span, E> {
        let from = self.closed.len();
        self.closed.extend_from_slice(self.open.get(first..).unwrap_or_default());
        self.open.truncate(first);
        if self.closed.len() > MAX_NODES {
            return Err(E::custom("too many nodes"));
        }
        Ok(Span { from: from as u16, to: self.closed.len() as u16 })
    }
}

/// Indexes an object. Gives its position, unless it is empty, and its members.
struct Object<'p, 'a> {
    pass: &'p mut Pass<'a>,
    shape: Shape,
}

impl<'de> DeserializeSeed<'de> for Object<'_, '_> {
    type Value = (Option<usize>, Span);

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Self::Value, D::Error> {
        parser.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Object<'_, '_> {
    type Value = (Option<usize>, Span);

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let Self { pass, shape } = self;
        let text = pass.text;
        let first = pass.open.len();
        let mut start = None;
        // A `&str` can only be a slice of `text`: a key with an escape is an error.
        while let Some(key) = map.next_key::<&str>()? {
            let quote = key.as_ptr().addr() - text.as_ptr().addr() - 1;
            let start = *start.get_or_insert_with(|| text[..quote].trim_ascii_end().len() - 1);
            let node = Node { start: quote - start, key_len: key.len(), children: Span::default() };
            // serde cannot peek at a value's type, so look in the text.
            let colon = quote + key.len() + 2;
            let is_scalar = matches!(text.get(colon..colon + 2), Some([b':', next]) if !matches!(next, b'{' | b'[' | ..=b' '));
            let shape = if is_scalar { None } else { shape.child(key) };
            let Some(shape) = shape else {
                pass.add(node)?;
                map.next_value::<IgnoredAny>()?;
                continue;
            };
            let value = walk::skip_separators(text, colon);
            let children = match (shape, text.get(value)) {
                (_, Some(b'{')) => map.next_value_seed(Object { pass, shape })?.1,
                (Shape::Table, Some(b'[')) => {
                    map.next_value_seed(Objects { pass, start: value })?
                }
                _ => map.next_value().map(|IgnoredAny| Span::default())?,
            };
            pass.add(Node { children, ..node })?;
        }
        Ok((start, pass.close(first)?))
    }
}

/// Indexes an array of objects that are not empty. Other items have no key to be found by.
struct Objects<'p, 'a> {
    pass: &'p mut Pass<'a>,
    start: usize,
}

impl<'de> DeserializeSeed<'de> for Objects<'_, '_> {
    type Value = Span;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Span, D::Error> {
        parser.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Objects<'_, '_> {
    type Value = Span;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of objects")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Span, A::Error> {
        let Self { pass, start } = self;
        let first = pass.open.len();
        while let Some((item, children)) =
            seq.next_element_seed(Object { pass, shape: Shape::Flat })?
        {
            let item = item.ok_or_else(|| de::Error::custom("an empty object"))?;
            pass.add(Node { start: item - start, key_len: 0, children })?;
        }
        pass.close(first)
    }
}
