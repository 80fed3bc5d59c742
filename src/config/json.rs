//! Reads a configuration's JSON as people write it. No message repeats a value: it may be a key.

use std::fmt;

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::{Value, value::RawValue};

use crate::{Error, Result};

/// An object's entries in order. A map would drop a repeated key without a word.
pub(super) struct Object<'a>(pub(super) Vec<(String, &'a RawValue)>);

impl<'a> Object<'a> {
    pub(super) fn parse(json: &'a str) -> Result<Self> {
        let raw: &RawValue = serde_json::from_str(json).map_err(|error| {
            Error::config(format!(
                "not valid JSON ({error}); JSON has no comments or trailing commas"
            ))
        })?;
        let object: Self = serde_json::from_str(raw.get())
            .map_err(|_| Error::config("expected a JSON object, in braces"))?;
        Ok(object)
    }

    pub(super) fn get(&self, key: &str) -> Option<&'a str> {
        self.0.iter().find(|(name, _)| name.eq_ignore_ascii_case(key)).map(|(_, raw)| raw.get())
    }
}

impl<'de> Deserialize<'de> for Object<'de> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        struct Entries;

        impl<'de> Visitor<'de> for Entries {
            type Value = Object<'de>;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object")
            }

            fn visit_map<M: MapAccess<'de>>(self, mut map: M) -> Result<Self::Value, M::Error> {
                let entries = std::iter::from_fn(|| map.next_entry().transpose());
                entries.collect::<Result<_, _>>().map(Object)
            }
        }

        from.deserialize_map(Entries)
    }
}

/// One key's value.
pub(super) struct Setting(pub(super) Value);

impl Setting {
    /// Forms save a field that was left blank as `null` or `""`.
    pub(super) fn is_blank(&self) -> bool {
        self.0.is_null() || self.0.as_str().is_some_and(|text| text.trim().is_empty())
    }

    pub(super) fn text(&self) -> Result<String> {
        let text = self.0.as_str().ok_or_else(|| Error::config("expected text, in quotes"))?;
        Ok(text.trim().to_owned())
    }

    fn scalar<T: std::str::FromStr>(&self) -> Option<T> {
        let text = self.text().unwrap_or_else(|_| self.0.to_string());
        text.strip_suffix(".0").unwrap_or(&text).to_ascii_lowercase().parse().ok()
    }

    pub(super) fn flag(&self) -> Result<bool> {
        self.scalar().ok_or_else(|| Error::config("expected true or false"))
    }

    /// Paperclip writes 0 for a limit that is not set.
    pub(super) fn limit(&self, max: u32) -> Result<Option<u32>> {
        let number = self.scalar().filter(|number| *number <= max);
        let number =
            number.ok_or_else(|| Error::config(format!("expected a whole number up to {max}")))?;
        Ok((number > 0).then_some(number))
    }

    /// As with other limits, 0 is none.
    pub(super) fn size(&self) -> Result<Option<u64>> {
        let text: String = self.scalar().unwrap_or_default();
        (text != "0").then(|| super::parse_size(&text)).transpose()
    }

    /// A list, or one path, which may hold commas.
    pub(super) fn paths(&self) -> Result<Vec<String>> {
        self.text().map(|path| vec![path]).or_else(|_| self.list())
    }

    /// A list, or text with commas.
    pub(super) fn list(&self) -> Result<Vec<String>> {
        let items: Option<Vec<&str>> = match &self.0 {
            Value::String(text) => Some(text.split(',').collect()),
            Value::Array(items) => items.iter().map(Value::as_str).collect(),
            _ => None,
        };
        let items = items.ok_or_else(|| Error::config("expected a list of texts"))?;
        Ok(items.into_iter().map(str::trim).filter(|it| !it.is_empty()).map(Into::into).collect())
    }

    /// Values are texts, numbers, flags, or Paperclip's `{"type": "plain", "value": …}`.
    pub(super) fn variables(&self) -> Result<Vec<(String, String)>> {
        let object = self.0.as_object().ok_or_else(|| Error::config("expected an object"))?;
        let variable = |(name, value): (&String, &Value)| match if value["type"] == "plain" {
            &value["value"]
        } else {
            value
        } {
            Value::String(text) => Ok((name.clone(), text.clone())),
            plain @ (Value::Number(_) | Value::Bool(_)) => Ok((name.clone(), plain.to_string())),
            _ => Err(Error::config(format!(
                "{name:?} must be text; a reference to a secret has to be resolved first"
            ))),
        };
        object.iter().map(variable).collect()
    }
}
