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

use super::{Json, check_depth, walk};
use crate::Error;

/// Keeps the index small whatever the line holds. Larger lines are walked.
const MAX_NODES: usize = 4096;
/// Many lines' indexes share one allocation of this size.
const ARENA_LEN: usize = 16 * 1024;

/// A [`Node`] as three `u32`s. The decoder's limit keeps offsets in range.
pub(crate) type Record = [[u8; 4]; 3];

pub(crate) fn records(index: &[u8]) -> &[Record] {
    index.as_chunks().0.as_chunks().0
}

/// One child of a container. Its descendants follow it in the index.
pub(super) struct Node {
    /// From the container's start to the key's opening quote, or to the item.
    pub(super) start: usize,
    pub(super) key_len: usize,
    pub(super) descendants: usize,
}

impl Node {
    #[inline]
    pub(super) fn read(record: &Record) -> Self {
        let field = |n: usize| u32::from_ne_bytes(record[n]) as usize;
        Self { start: field(0), key_len: field(1), descendants: field(2) }
    }

    #[inline]
    fn write(self) -> Record {
        let field = |n: usize| (n as u32).to_ne_bytes();
        [field(self.start), field(self.key_len), field(self.descendants)]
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
        let mut parser = serde_json::Deserializer::from_str(text);
        let mut pass = Pass { text: text.as_bytes(), nodes: &mut self.nodes };
        let root = Object { pass: &mut pass, shape: Shape::Line };
        if root.deserialize(&mut parser).and_then(|_| parser.end()).is_err() {
            // Valid lines can end up here too: an escape in a key, or too many nodes.
            return Json::parse(text).map(|_| Bytes::new());
        }
        check_depth(text)?;
        let index = self.nodes.as_flattened().as_flattened();
        if self.arena.capacity() < index.len() {
            self.arena.reserve(index.len().max(ARENA_LEN));
        }
        self.arena.extend_from_slice(index);
        Ok(self.arena.split().freeze())
    }
}

struct Pass<'a> {
    text: &'a [u8],
    nodes: &'a mut Vec<Record>,
}

impl Pass<'_> {
    /// Keeps a child's place ahead of its descendants.
    #[inline]
    fn open<E: de::Error>(&mut self) -> Result<usize, E> {
        if self.nodes.len() == MAX_NODES {
            return Err(E::custom("too many nodes"));
        }
        self.nodes.push(Record::default());
        Ok(self.nodes.len() - 1)
    }

    #[inline]
    fn close(&mut self, slot: usize, start: usize, key_len: usize) {
        self.nodes[slot] =
            Node { start, key_len, descendants: self.nodes.len() - slot - 1 }.write();
    }
}

/// Indexes an object, and gives its position unless it is empty.
struct Object<'p, 'a> {
    pass: &'p mut Pass<'a>,
    shape: Shape,
}

impl<'de> DeserializeSeed<'de> for Object<'_, '_> {
    type Value = Option<usize>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Self::Value, D::Error> {
        parser.deserialize_map(self)
    }
}

impl<'de> Visitor<'de> for Object<'_, '_> {
    type Value = Option<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let Self { pass, shape } = self;
        let text = pass.text;
        let mut start = None;
        // A `&str` can only be a slice of `text`: a key with an escape is an error.
        while let Some(key) = map.next_key::<&str>()? {
            let quote = key.as_ptr().addr() - text.as_ptr().addr() - 1;
            let start = *start.get_or_insert_with(|| text[..quote].trim_ascii_end().len() - 1);
            let slot = pass.open()?;
            // serde cannot peek at a value's type, so look in the text.
            let value = || walk::skip_separators(text, quote + key.len() + 2);
            match shape.child(key).map(|shape| (shape, text.get(value()))) {
                Some((shape, Some(b'{'))) => _ = map.next_value_seed(Object { pass, shape })?,
                Some((Shape::Table, Some(b'['))) => {
                    map.next_value_seed(Objects { pass, start: value() })?;
                }
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
            pass.close(slot, quote - start, key.len());
        }
        Ok(start)
    }
}

/// Indexes an array of objects that are not empty. Other items have no key to be found by.
struct Objects<'p, 'a> {
    pass: &'p mut Pass<'a>,
    start: usize,
}

impl<'de> DeserializeSeed<'de> for Objects<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Objects<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an array of objects")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<(), A::Error> {
        let Self { pass, start } = self;
        loop {
            let slot = pass.open()?;
            let Some(item) = seq.next_element_seed(Object { pass, shape: Shape::Flat })? else {
                pass.nodes.truncate(slot);
                return Ok(());
            };
            let item = item.ok_or_else(|| de::Error::custom("an empty object"))?;
            pass.close(slot, item - start, 0);
        }
    }
}
