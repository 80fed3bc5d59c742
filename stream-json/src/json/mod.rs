//! Borrowed JSON.
//!
//! `scan` validates a line once, and on the way `index` notes its keys and brackets.
//! A value with no index is read by `walk`. The index is only a cache: both give the same answers.

mod block;
mod index;
mod scan;
mod text;
mod walk;

use fearless_simd::{Level, dispatch};
use serde::de::{DeserializeOwned, IgnoredAny};

pub(crate) use index::Index;
pub(crate) use scan::scan;
pub use text::{SharedText, Text};
pub(crate) use walk::Walk;

use crate::{Error, ErrorKind};
use index::Node;

/// Far beyond what tools produce, and within what a recursive reader survives.
pub(crate) const MAX_DEPTH: usize = 1024;

/// A valid JSON value, borrowed from its line and not yet decoded.
///
/// Every accessor gives nothing when the value has another type.
#[derive(Clone, Copy, derive_more::Debug, derive_more::Display)]
#[debug("{}", self.raw())]
#[display("{}", self.raw())]
pub struct Json<'a> {
    /// Valid UTF-8 and valid JSON, with no space around it.
    raw: &'a [u8],
    /// Its place in the line's index, if it is a container that has one.
    node: Node<'a>,
}

impl<'a> Json<'a> {
    #[inline(always)]
    pub(crate) fn unindexed(raw: &'a [u8]) -> Self {
        Self { raw, node: Node::default() }
    }

    /// Validates JSON text of your own.
    ///
    /// # Errors
    /// If `text` is not one JSON value, or nests more than 1,024 deep.
    pub fn parse(text: &'a str) -> Result<Self, Error> {
        validate(text.as_bytes()).map(|_| Self::unindexed(text.trim_ascii().as_bytes()))
    }

    /// The value's JSON text, as it was written.
    pub fn raw(self) -> &'a str {
        str::from_utf8(self.raw).unwrap_or_default()
    }

    /// An object's member. Of repeated keys the last counts, as in JavaScript.
    // Inlined so that a literal key is hashed by the compiler, and compared as a few integers.
    #[inline(always)]
    pub fn get(self, key: &str) -> Option<Self> {
        if self.node.can_find(key) {
            self.node.find(self.raw, key.as_bytes())
        } else {
            self.get_by_walking(key)
        }
    }

    #[cold]
    fn get_by_walking(self, key: &str) -> Option<Self> {
        self.members().filter(|(name, _)| *name == key).last().map(|(_, value)| value)
    }

    /// An object's keys and values, in order.
    pub fn members(self) -> impl Iterator<Item = (Text<'a>, Self)> + Clone + use<'a> {
        self.children(b'{')
    }

    /// An array's items, in order.
    #[inline]
    pub fn items(self) -> impl Iterator<Item = Self> + Clone + use<'a> {
        self.children(b'[').map(|(_, item)| item)
    }

    /// A string, still escaped.
    #[inline]
    pub fn as_text(self) -> Option<Text<'a>> {
        self.raw.strip_prefix(b"\"")?.strip_suffix(b"\"").map(|escaped| Text { escaped })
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
        serde_json::from_str(&text::replace_surrogates(self.raw()))
            .map_err(|source| Error::caused(ErrorKind::Mismatch, source))
    }

    #[inline]
    pub(crate) fn is_object(self) -> bool {
        self.raw.starts_with(b"{")
    }

    #[inline(always)]
    pub(crate) fn text(self, key: &str) -> Option<Text<'a>> {
        self.get(key)?.as_text()
    }

    /// The keys and values in a container that starts with `opener`. An array's keys are empty.
    #[inline]
    fn children(self, opener: u8) -> impl Iterator<Item = (Text<'a>, Self)> + Clone + use<'a> {
        let mut rest = self.raw.strip_prefix(&[opener]).unwrap_or_default();
        let mut cursor = self.node;
        std::iter::from_fn(
            #[inline(always)]
            move || {
                let (key, text) = match rest.trim_ascii_start() {
                    [] | [b']' | b'}'] => return None,
                    member if opener == b'{' => {
                        let key = walk::until(member, b':')?;
                        (key.get(1..key.len() - 1)?, walk::after_colon(&member[key.len()..])?)
                    }
                    item => (&[][..], item),
                };
                let indexed = cursor.step(text, opener == b'{');
                let value = indexed.or_else(|| walk::until(text, b',').map(Self::unindexed))?;
                rest = text.get(value.raw.len()..)?.trim_ascii_start().get(1..)?;
                Some((Text { escaped: key }, value))
            },
        )
    }
}

/// The index of `text`, which must be UTF-8.
pub(crate) fn validate(text: &[u8]) -> Result<Index, Error> {
    let scanned = dispatch!(Level::new(), simd => scan::<false>(simd, text));
    if let Some((_, index)) = scanned.filter(|(len, _)| *len == text.len()) {
        return Ok(index);
    }
    // serde_json says where and why, or accepts what has no index. It has no limit on depth.
    match serde_json::from_slice::<IgnoredAny>(text) {
        Ok(_) if walk::is_deeper(text.trim_ascii(), MAX_DEPTH) => {
            Err(Error::new(ErrorKind::TooDeep))
        }
        Ok(_) => Ok(Index::default()),
        Err(source) => Err(Error::caused(ErrorKind::NotJson, source)),
    }
}
