//! Reads a configuration's JSON as people write it. No message repeats a value: it may be a key.

use std::{fmt, str::FromStr};

use serde::{
    Deserialize, Deserializer,
    de::{
        DeserializeOwned, Error as _, IntoDeserializer, MapAccess, Visitor, value::MapDeserializer,
    },
    forward_to_deserialize_any,
};
use serde_json::{Error as Invalid, Value, value::RawValue};

use crate::{Error, Result};

/// An object whose keys several types share. Each takes its own, in any letter case.
#[derive(Default)]
pub(super) struct Object<'a> {
    /// In order, as a map would drop a repeated key without a word.
    entries: Vec<(String, &'a RawValue)>,
    /// The keys of the types that have taken theirs.
    known: Vec<&'static str>,
}

impl<'a> Object<'a> {
    pub(super) fn parse(json: &'a str) -> Result<Self> {
        let raw: &RawValue = serde_json::from_str(json).map_err(|error| {
            Error::config(format!(
                "not valid JSON ({error}); JSON has no comments or trailing commas"
            ))
        })?;
        raw.deserialize_map(Self::default())
            .map_err(|_| Error::config("expected a JSON object, in braces"))
    }

    pub(super) fn get(&self, key: &str) -> Option<&'a str> {
        self.entries.iter().find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|it| it.1.get())
    }

    /// Takes the keys of the struct `T`.
    pub(super) fn take<T: DeserializeOwned>(&mut self) -> Result<T> {
        serde_path_to_error::deserialize(self).map_err(|error| Error::config(error.to_string()))
    }

    /// The keys of the struct `T`.
    pub(super) fn keys<T: DeserializeOwned>() -> Vec<&'static str> {
        let mut empty = Self::default();
        drop(empty.take::<T>());
        empty.known
    }

    /// Refuses a key that no type took.
    pub(super) fn finish(self) -> Result<()> {
        let Some((name, _)) = self.entries.first() else { return Ok(()) };
        let name: String = name.chars().take(64).collect();
        let likeness = |key: &str| strsim::jaro_winkler(&key.to_lowercase(), &name.to_lowercase());
        let nearest = self.known.into_iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let nearest = nearest.unwrap_or_default();
        Err(Error::config(format!("unknown key {name:?}; did you mean {nearest:?}?")))
    }
}

impl<'de> Visitor<'de> for Object<'de> {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self, M::Error> {
        let entries = std::iter::from_fn(|| map.next_entry().transpose());
        Ok(Self { entries: entries.collect::<Result<_, _>>()?, ..self })
    }
}

impl<'de> Deserializer<'de> for &mut Object<'_> {
    type Error = Invalid;

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _: &'static str,
        keys: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Invalid> {
        self.known.extend(keys);
        let mut settings = Vec::new();
        for &key in keys {
            let mut found = self.entries.extract_if(.., |it| key.eq_ignore_ascii_case(it.0.trim()));
            let Some((_, raw)) = found.next() else { continue };
            if found.next().is_some() {
                return Err(Invalid::custom(format!("the key {key:?} is there twice; remove one")));
            }
            let value = Value::deserialize(raw);
            settings.push((key, value.map_err(|it| Invalid::custom(format!("{key}: {it}")))?));
        }
        let settings = settings.into_iter().filter(|(_, value)| !is_blank(value));
        visitor.visit_map(MapDeserializer::new(settings.map(|(key, it)| (key, Setting(it)))))
    }

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Invalid> {
        self.deserialize_struct("", &[], visitor)
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
        unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
    }
}

/// Forms save a field that was left blank as `null` or `""`.
pub(super) fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_str().is_some_and(|text| text.trim().is_empty())
}

/// One key's value. Text is trimmed, a number or a flag may be quoted, and a list may be text
/// with commas.
pub(super) struct Setting(pub(super) Value);

impl Setting {
    fn scalar<T: FromStr>(&self, expected: &str) -> Result<T, Invalid> {
        let text = self.0.as_str().map_or_else(|| self.0.to_string(), |it| it.trim().to_owned());
        let parsed = text.strip_suffix(".0").unwrap_or(&text).to_ascii_lowercase().parse();
        parsed.map_err(|_| Invalid::custom(format!("expected {expected}")))
    }
}

impl IntoDeserializer<'_, Invalid> for Setting {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de> Deserializer<'de> for Setting {
    type Error = Invalid;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Invalid> {
        self.0.deserialize_any(visitor)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Invalid> {
        visitor.visit_some(self)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Invalid> {
        let text = self.0.as_str().ok_or_else(|| Invalid::custom("expected text, in quotes"))?;
        visitor.visit_str(text.trim())
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Invalid> {
        visitor.visit_bool(self.scalar("true or false")?)
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Invalid> {
        visitor.visit_u32(self.scalar(&format!("a whole number up to {}", u32::MAX))?)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Invalid> {
        let items: Option<Vec<&str>> = match &self.0 {
            Value::String(text) => Some(text.split(',').collect()),
            Value::Array(items) => items.iter().map(Value::as_str).collect(),
            _ => None,
        };
        let items = items.ok_or_else(|| Invalid::custom("expected a list of texts"))?;
        Value::from_iter(items.into_iter().map(str::trim).filter(|it| !it.is_empty()))
            .deserialize_seq(visitor)
    }

    forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u64 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct
        tuple tuple_struct map struct enum identifier ignored_any
    }
}

pub(super) fn at_most<'de, const MAX: u32, D: Deserializer<'de>>(
    from: D,
) -> Result<Option<u32>, D::Error> {
    let number = u32::deserialize(from).ok().filter(|number| *number <= MAX);
    number.map(Some).ok_or_else(|| D::Error::custom(format!("expected a whole number up to {MAX}")))
}

pub(super) fn size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    let text: String = Setting(Value::deserialize(from)?).scalar("").unwrap_or_default();
    if text == "0" { Ok(0) } else { super::parse_size(&text) }.map(Some).map_err(D::Error::custom)
}

/// A list, or one path, which may hold commas.
pub(super) fn paths<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Vec<String>>, D::Error> {
    let value = Value::deserialize(from)?;
    let list = if value.is_string() { vec![value].into() } else { value };
    Option::deserialize(Setting(list)).map_err(D::Error::custom)
}

/// Lays a key's value over a setting, if it has one.
pub(super) fn lay<T: From<U>, U>(setting: &mut T, value: Option<U>) {
    if let Some(value) = value {
        *setting = value.into();
    }
}

/// Likewise for a limit, where 0 is none, as Paperclip writes it.
pub(super) fn lay_limit<T: Copy + Into<u64>>(setting: &mut Option<T>, value: Option<T>) {
    *setting = value.or(*setting).filter(|limit| (*limit).into() > 0);
}
