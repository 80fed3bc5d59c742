//! Borrowed JSON.
//!
//! `scan` validates a line once, and on the way `index` notes where the
//! members that events read begin and end. Everything else is found on demand
//! by `walk`. The index is only a cache: both give the same answers.

mod index;
mod scan;
mod text;
mod walk;

use std::borrow::Cow;

use serde::de::{DeserializeOwned, IgnoredAny};

pub(crate) use index::{Index, Indexer};
pub use text::{SharedText, Text};

use crate::{Error, ErrorKind};
use index::{Node, Record};

/// Far beyond what tools produce, and within what a recursive reader survives.
pub(crate) const MAX_DEPTH: usize = 1024;

/// A valid JSON value, borrowed from its line and not yet decoded.
///
/// Every accessor gives nothing when the value has another type.
///
/// ```
/// use sandlease_stream_json::Json;
///
/// let input = Json::parse(r#"{"command": "ls\t-l", "timeout": 5}"#)?;
/// assert_eq!(input.get("command").and_then(Json::as_text).unwrap(), "ls\t-l");
/// assert_eq!(input.get("timeout").and_then(Json::as_u64), Some(5));
/// # Ok::<(), sandlease_stream_json::Error>(())
/// ```
#[derive(Clone, Copy, derive_more::Debug, derive_more::Display)]
#[debug("{}", self.raw())]
#[display("{}", self.raw())]
pub struct Json<'a> {
    /// Valid UTF-8 and valid JSON, with no space around it.
    raw: &'a [u8],
    /// The line's index, up to this value's last child.
    index: &'a [Record],
}

impl<'a> Json<'a> {
    pub(crate) const NULL: Self = Self { raw: b"null", index: &[] };

    fn unindexed(raw: &'a [u8]) -> Self {
        Self { raw, index: &[] }
    }

    /// Validates JSON text of your own.
    ///
    /// # Errors
    /// If `text` is not one JSON value, or nests more than 1,024 deep.
    pub fn parse(text: &'a str) -> Result<Self, Error> {
        let raw = text.trim_matches([' ', '\t', '\r', '\n']).as_bytes();
        if let Some([]) = scan::value(raw, 0) {
            return Ok(Self::unindexed(raw));
        }
        // serde_json says where and why. It has no limit on the depth of what it skips.
        Err(match serde_json::from_str::<IgnoredAny>(text) {
            Ok(_) => Error::new(ErrorKind::TooDeep),
            Err(source) => Error::new(ErrorKind::NotJson).with_source(source),
        })
    }

    /// The value's JSON text, as it was written.
    pub fn raw(self) -> &'a str {
        str::from_utf8(self.raw).unwrap_or_default()
    }

    /// An object's member. Of repeated keys the last counts, as in JavaScript.
    // Inlined so that a literal key is compared as a few integers.
    #[inline(always)]
    pub fn get(self, key: &str) -> Option<Self> {
        let nodes = self.nodes();
        if nodes.is_empty() || !self.is_object() {
            return self.get_by_walking(key);
        }
        // Indexed keys have no escapes, so their bytes can be compared.
        // A plain loop: an iterator's search is not inlined with its key.
        let mut earlier = nodes;
        loop {
            let (last, rest) = earlier.split_last()?;
            let node = Node::read(last);
            if node.key_len == key.len() && self.raw.get(node.key..)?.starts_with(key.as_bytes()) {
                return self.indexed_value(node);
            }
            earlier = rest;
        }
    }

    #[inline(never)]
    fn get_by_walking(self, key: &str) -> Option<Self> {
        self.members().filter(|(name, _)| *name == key).last().map(|(_, value)| value)
    }

    /// An object's keys and values, in order.
    pub fn members(self) -> impl Iterator<Item = (Text<'a>, Self)> + Clone + use<'a> {
        self.children(b'{')
    }

    /// An array's items, in order.
    pub fn items(self) -> impl Iterator<Item = Self> + Clone + use<'a> {
        self.children(b'[').map(|(_, item)| item)
    }

    /// A string, still escaped.
    #[inline]
    pub fn as_text(self) -> Option<Text<'a>> {
        self.raw.strip_prefix(b"\"")?.strip_suffix(b"\"").map(Text::new)
    }

    /// A boolean.
    pub fn as_bool(self) -> Option<bool> {
        match self.raw {
            b"true" => Some(true),
            b"false" => Some(false),
            _ => None,
        }
    }

    /// A number written as a whole number from zero up.
    #[inline]
    pub fn as_u64(self) -> Option<u64> {
        self.raw.iter().try_fold(0_u64, |number, &byte| {
            number.checked_mul(10)?.checked_add(char::from(byte).to_digit(10)?.into())
        })
    }

    /// A finite number.
    pub fn as_f64(self) -> Option<f64> {
        self.raw().parse().ok().filter(|number: &f64| number.is_finite())
    }

    /// Whether this is `null`.
    pub fn is_null(self) -> bool {
        self.raw == b"null"
    }

    /// Decodes the value into a type of yours. Unpaired surrogates become U+FFFD.
    ///
    /// # Errors
    /// If the value does not fit `T`, or nests beyond serde_json's limit of 127.
    pub fn deserialize<T: DeserializeOwned>(self) -> Result<T, Error> {
        let text: Cow<'_, str> = text::replace_surrogates(self.raw());
        serde_json::from_str(&text)
            .map_err(|source| Error::new(ErrorKind::Mismatch).with_source(source))
    }

    #[inline]
    pub(crate) fn is_object(self) -> bool {
        self.raw.starts_with(b"{")
    }

    #[inline(always)]
    pub(crate) fn text(self, key: &str) -> Option<Text<'a>> {
        self.get(key)?.as_text()
    }

    #[inline(always)]
    fn nodes(self) -> &'a [Record] {
        let len = self.index.last().map_or(0, |last| usize::from(Node::read(last).place) + 1);
        self.index.get(self.index.len().saturating_sub(len)..).unwrap_or_default()
    }

    #[inline(always)]
    fn indexed_value(self, node: Node) -> Option<Self> {
        let index = self.index.get(..node.index_len.into())?;
        Some(Self { raw: self.raw.get(node.value..node.end)?, index })
    }

    #[inline]
    fn children(self, opener: u8) -> Children<'a> {
        let at = if self.raw.first() == Some(&opener) { 0 } else { usize::MAX };
        Children { parent: self, at }
    }
}

/// A container's children. An array's have empty keys.
#[derive(Clone)]
struct Children<'a> {
    parent: Json<'a>,
    /// A position in the parent's index if it has one, else in its text.
    at: usize,
}

impl<'a> Iterator for Children<'a> {
    type Item = (Text<'a>, Json<'a>);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let raw = self.parent.raw;
        if self.parent.index.is_empty() {
            let (key, value, rest) = walk::child(raw.get(self.at..)?, self.parent.is_object())?;
            self.at = raw.len() - rest.len();
            return Some((Text::new(key), Json::unindexed(value)));
        }
        let node = Node::read(self.parent.nodes().get(self.at)?);
        self.at += 1;
        let key = Text::new(raw.get(node.key..node.key + node.key_len)?);
        Some((key, self.parent.indexed_value(node)?))
    }
}
