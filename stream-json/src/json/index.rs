//! Validates a line and indexes it in one pass.
//!
//! The index holds offsets, not references, so a line can own it. Values are
//! taken as `RawValue`, which neither copies nor unescapes and accepts unpaired
//! surrogates. Nothing depends on `type`, which may be the last key.

use std::fmt;
use std::ops::Range;

use bytes::{Bytes, BytesMut};
use serde::de::{self, DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;

use super::{Json, MAX_DEPTH, walk};
use crate::Error;

/// Keeps the index small whatever the line holds. Larger lines are walked.
const MAX_NODES: usize = 4096;
/// Many lines' indexes share one allocation of this size.
const ARENA_LEN: usize = 16 * 1024;
/// The root, `message`, `content` and a block.
const MAX_INDEX_DEPTH: usize = 4;

/// A [`Node`] as five `u32`s. The decoder's limit keeps offsets in range.
pub(crate) type Record = [[u8; 4]; 5];

pub(crate) fn records(index: &[u8]) -> &[Record] {
    index.as_chunks().0.as_chunks().0
}

/// One child of a container, with offsets from the container's start. Its
/// descendants follow it in the index.
pub(super) struct Node {
    pub(super) key: Range<usize>,
    pub(super) value: Range<usize>,
    pub(super) descendants: usize,
}

impl Node {
    #[inline]
    pub(super) fn read(record: &Record) -> Self {
        let field = |n: usize| u32::from_ne_bytes(record[n]) as usize;
        Self { key: field(0)..field(1), value: field(2)..field(3), descendants: field(4) }
    }

    #[inline]
    fn write(self) -> Record {
        let field = |n: usize| (n as u32).to_ne_bytes();
        let Self { key, value, descendants } = self;
        [field(key.start), field(key.end), field(value.start), field(value.end), field(descendants)]
    }
}

/// Which children of a container are indexed in turn.
#[derive(Clone, Copy)]
enum Shape {
    Line,
    Message,
    /// Every child: content blocks, or usage by model.
    Table,
    Flat,
}

impl Shape {
    #[inline]
    fn child(self, key: &str) -> Option<Self> {
        match (self, key) {
            (Self::Line, "message") => Some(Self::Message),
            (Self::Line, "modelUsage" | "model_usage_since_last_result")
            | (Self::Message, "content") => Some(Self::Table),
            (Self::Line, "request") | (Self::Message, "usage") | (Self::Table, _) => {
                Some(Self::Flat)
            }
            _ => None,
        }
    }
}

/// Holds the buffers that one decoder reuses from line to line.
#[derive(Debug, Default)]
pub(crate) struct Indexer {
    nodes: Vec<Record>,
    arena: BytesMut,
}

impl Indexer {
    /// Validates `text`, which has no space around it, and gives its index.
    pub(crate) fn index(&mut self, text: &str) -> Result<Bytes, Error> {
        self.nodes.clear();
        let mut pass = Pass { text, at: 0, nodes: &mut self.nodes };
        let mut parser = serde_json::Deserializer::from_str(text);
        let root = Value { pass: &mut pass, parent: 0, key: 0..0, shape: Some(Shape::Line) };
        if root.deserialize(&mut parser).and_then(|()| parser.end()).is_err() {
            // Valid lines can end up here too: an escape in a key, or too many nodes.
            return Json::parse(text).map(|_| Bytes::new());
        }
        let index = self.nodes.get(1..).unwrap_or_default().as_flattened().as_flattened();
        if self.arena.capacity() < index.len() {
            self.arena.reserve(index.len().max(ARENA_LEN));
        }
        self.arena.extend_from_slice(index);
        Ok(self.arena.split().freeze())
    }
}

struct Pass<'a> {
    text: &'a str,
    /// The end of the last token. serde can neither peek nor tell its position,
    /// so we follow along.
    at: usize,
    nodes: &'a mut Vec<Record>,
}

impl Pass<'_> {
    #[inline]
    fn next_token(&self) -> usize {
        walk::skip_separators(self.text.as_bytes(), self.at)
    }
}

/// The next value, to be recorded as a child of the container starting at `parent`.
struct Value<'p, 'a> {
    pass: &'p mut Pass<'a>,
    parent: usize,
    key: Range<usize>,
    shape: Option<Shape>,
}

impl<'de> DeserializeSeed<'de> for Value<'_, '_> {
    type Value = ();

    #[inline]
    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        let Self { pass, parent, key, shape } = self;
        let slot = pass.nodes.len();
        if slot == MAX_NODES {
            return Err(de::Error::custom("too many nodes"));
        }
        pass.nodes.push(Record::default());
        let start = pass.next_token();
        if let (Some(shape), Some(b'{' | b'[')) = (shape, pass.text.as_bytes().get(start)) {
            pass.at = start + 1;
            parser.deserialize_any(Container { pass, start, shape })?;
            pass.at = pass.next_token() + 1;
        } else {
            let raw = <&RawValue>::deserialize(parser)?.get().as_bytes();
            if matches!(raw, [b'{' | b'[', ..])
                && walk::nests_deeper(raw, MAX_DEPTH - MAX_INDEX_DEPTH)
            {
                return Err(de::Error::custom("may be too deep"));
            }
            pass.at = start + raw.len();
        }
        let value = start - parent..pass.at - parent;
        pass.nodes[slot] = Node { key, value, descendants: pass.nodes.len() - slot - 1 }.write();
        Ok(())
    }
}

struct Container<'p, 'a> {
    pass: &'p mut Pass<'a>,
    start: usize,
    shape: Shape,
}

impl<'de> Visitor<'de> for Container<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let Self { pass, start: parent, shape } = self;
        // Only a key without escapes can be borrowed, so its length is its length in the text.
        while let Some(name) = map.next_key::<&str>()? {
            let name_start = pass.next_token() + 1;
            pass.at = name_start + name.len() + 1;
            let key = name_start - parent..name_start - parent + name.len();
            map.next_value_seed(Value { pass, parent, key, shape: shape.child(name) })?;
        }
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<(), A::Error> {
        let Self { pass, start: parent, shape } = self;
        let shape = shape.child("");
        while seq.next_element_seed(Value { pass, parent, key: 0..0, shape })?.is_some() {}
        Ok(())
    }
}
