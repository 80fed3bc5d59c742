//! The kinds of value that settings take, read as people write them in a file or after a flag.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use secrecy::SecretString;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{Base, Parsed};

/// The longest that anything may take.
pub const MAX_TIME: Duration = Duration::from_secs(30 * 24 * 3600);

type Read<T> = dyn Fn(&Value, Base<'_>) -> Parsed<T> + Send + Sync;

/// How values of one type are read from JSON and written back.
#[derive(derive_more::Debug)]
#[debug("{name:?}")]
pub struct Kind<T> {
    pub(super) name: Option<&'static str>,
    pub(super) read: Box<Read<T>>,
    pub(super) write: Box<dyn Fn(&T) -> Value + Send + Sync>,
}

impl<T: 'static> Kind<T> {
    /// A kind that help calls `name`.
    pub fn new(
        name: &'static str,
        read: impl Fn(&Value, Base<'_>) -> Parsed<T> + Send + Sync + 'static,
        write: impl Fn(&T) -> Value + Send + Sync + 'static,
    ) -> Self {
        Self { name: Some(name), read: Box::new(read), write: Box::new(write) }
    }

    /// One that is written as its type serialises.
    pub fn plain(
        name: &'static str,
        read: impl Fn(&Value, Base<'_>) -> Parsed<T> + Send + Sync + 'static,
    ) -> Self
    where
        T: Serialize,
    {
        Self::new(name, read, |value| json!(value))
    }

    pub fn parse(&self, value: &Value, base: Base<'_>) -> Parsed<T> {
        (self.read)(value, base)
    }

    /// The same values as another type.
    pub fn convert<U: 'static>(self, to: fn(T) -> Parsed<U>, from: fn(&U) -> T) -> Kind<U> {
        let Self { name, read, write } = self;
        let read = move |value: &Value, base: Base<'_>| to(read(value, base)?);
        Kind { name, read: Box::new(read), write: Box::new(move |value| write(&from(value))) }
    }

    /// One of these, or null.
    pub fn optional(self) -> Kind<Option<T>> {
        let Self { name, read, write } = self;
        let read = move |value: &Value, base: Base<'_>| {
            (!value.is_null()).then(|| read(value, base)).transpose()
        };
        let write = move |value: &Option<T>| value.as_ref().map_or(Value::Null, &write);
        Kind { name, read: Box::new(read), write: Box::new(write) }
    }

    /// A list of these, or one alone.
    pub fn list(self) -> Kind<Vec<T>> {
        let Self { name, read, write } = self;
        let read = move |value: &Value, base: Base<'_>| {
            items(value).map(|item| read(item, base)).collect()
        };
        let write = move |all: &Vec<T>| all.iter().map(&write).collect();
        Kind { name, read: Box::new(read), write: Box::new(write) }
    }
}

/// Forms save a field that was left blank as `null` or `""`.
pub fn is_blank(value: &Value) -> bool {
    value.is_null() || value.as_str().is_some_and(|text| text.trim().is_empty())
}

/// The items of a list that are not blank. Anything else is a list of one.
pub(super) fn items(value: &Value) -> impl Iterator<Item = &Value> {
    let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    all.iter().filter(|item| !is_blank(item))
}

pub(super) fn as_text(value: &Value) -> Parsed<&str> {
    value.as_str().ok_or_else(|| "expected text, in quotes".to_owned())
}

/// A number or a flag, which may be quoted.
pub(crate) fn scalar(value: &Value) -> String {
    let text = value.as_str().map_or_else(|| value.to_string(), |it| it.trim().to_lowercase());
    text.strip_suffix(".0").unwrap_or(&text).to_owned()
}

/// Text of up to `max_bytes` that is not blank.
pub fn text(name: &'static str, max_bytes: usize) -> Kind<String> {
    Kind::plain(name, move |value, _| match as_text(value)? {
        text if text.trim().is_empty() => Err("it is blank; give a value, or leave it out".into()),
        text if text.len() > max_bytes || text.contains('\0') => {
            Err(format!("it is over {} KiB, or holds a NUL byte", max_bytes >> 10))
        }
        text => Ok(text.to_owned()),
    })
}

/// A name, an id or a URL, or none.
pub fn word(name: &'static str) -> Kind<Option<String>> {
    text(name, 4 << 10).optional()
}

/// A credential, or none.
pub fn secret() -> Kind<Option<SecretString>> {
    Kind::new("", |value, _| Ok(as_text(value)?.into()), |_| Value::Null).optional()
}

/// A list of names, which commas may separate too.
pub fn words(name: &'static str) -> Kind<Vec<String>> {
    Kind::plain(name, |value, _| {
        let texts: Option<Vec<_>> = items(value).map(Value::as_str).collect();
        let words =
            texts.ok_or("expected a list of texts")?.into_iter().flat_map(|it| it.split(','));
        Ok(words.map(str::trim).filter(|it| !it.is_empty()).map(Into::into).collect())
    })
}

pub fn switch() -> Kind<bool> {
    let read = |value: &Value, _: Base<'_>| {
        scalar(value).parse().map_err(|_| "expected true or false".to_owned())
    };
    Kind { name: None, ..Kind::plain("", read) }
}

pub fn number(range: RangeInclusive<u32>) -> Kind<u32> {
    Kind::plain("N", move |value, _| {
        let number = scalar(value).parse().ok().filter(|number| range.contains(number));
        number.ok_or(format!("expected a whole number from {} to {}", range.start(), range.end()))
    })
}

/// An amount above zero.
pub fn dollars() -> Kind<f64> {
    let read = |value: &Value, _: Base<'_>| {
        let usd = scalar(value).trim_start_matches('$').parse::<f64>().ok();
        let usd = usd.filter(|usd| usd.is_finite() && *usd > 0.0);
        usd.ok_or_else(|| "expected a number of dollars above zero".to_owned())
    };
    // JSON would turn NaN into null, which is no cap.
    Kind::new("USD", read, |usd| if usd.is_finite() { json!(usd) } else { json!(usd.to_string()) })
}

/// A size such as `512M`, `2G` or `1.5GiB`, in any letter case, where units are powers of 1,024.
pub fn parse_size(text: &str) -> Parsed<u64> {
    let bytes = parse_size::Config::new().with_binary().parse_size(text.trim()).ok();
    let bytes = bytes.filter(|bytes| (1..i64::MAX.cast_unsigned()).contains(bytes));
    bytes.ok_or_else(|| "expected a size above zero and below 8 EiB, such as 512M or 2G".into())
}

pub fn size() -> Kind<Option<u64>> {
    Kind::plain("SIZE", |value, _| parse_size(&scalar(value))).optional()
}

/// A time such as `90s`, or a number of `unit`s.
pub fn parse_time(
    text: &str,
    unit: Duration,
    range: &RangeInclusive<Duration>,
) -> Parsed<Duration> {
    let time =
        text.parse().map_or_else(|_| humantime::parse_duration(text).ok(), |n| unit.checked_mul(n));
    time.filter(|time| range.contains(time)).ok_or_else(|| {
        let unit = humantime::format_duration(unit);
        let least = if range.start().is_zero() { "" } else { "above zero and " };
        let days = range.end().as_secs() / 86_400;
        format!(
            "expected a whole number of times {unit}, or a time like 90s, 10m or 2h, {least}at \
             most {days} days"
        )
    })
}

pub fn time(unit: Duration, range: RangeInclusive<Duration>) -> Kind<Duration> {
    // In its own letter case, since `M` is a month.
    let text = |value: &Value| match value.as_str().map(str::trim) {
        Some(text) if text.ends_with(char::is_alphabetic) => text.to_owned(),
        _ => scalar(value),
    };
    let write = move |time: &Duration| match u32::try_from(time.as_nanos() / unit.as_nanos()) {
        Ok(count) if unit * count == *time => json!(count),
        _ => json!(humantime::format_duration(*time).to_string()),
    };
    Kind::new("TIME", move |value, _| parse_time(&text(value), unit, &range), write)
}

/// A path as JSON: text, or its bytes if it is not UTF-8.
pub fn path_to_json(path: impl AsRef<Path>) -> Value {
    let path = path.as_ref();
    path.to_str().map_or_else(|| json!(path.as_os_str()), Into::into)
}

pub(crate) fn path_from_json(value: &Value) -> Parsed<PathBuf> {
    let path = value.as_str().map(Into::into).or_else(|| OsString::deserialize(value).ok());
    let path = path.filter(|path| !path.is_empty());
    path.map(Into::into).ok_or_else(|| "expected a path, in quotes".into())
}

impl Base<'_> {
    /// No shell expands the `~` in a file, or in `--flag=~/path`.
    pub(super) fn resolve(self, path: &Path) -> Parsed<PathBuf> {
        let path = match (path.strip_prefix("~"), self.home) {
            (Ok(below), Some(home)) => home.join(below),
            _ => self.folder.unwrap_or(Path::new("")).join(path),
        };
        std::path::absolute(path).map_err(|error| format!("cannot find its folder: {error}"))
    }
}

/// A path of this machine, or none.
pub fn path(name: &'static str) -> Kind<Option<PathBuf>> {
    host_path(name).optional()
}

pub(super) fn host_path(name: &'static str) -> Kind<PathBuf> {
    let read = |value: &Value, base: Base<'_>| base.resolve(&path_from_json(value)?);
    Kind::new(name, read, |path| path_to_json(path))
}

/// An object, or a list of `KEY=VALUE`. Values are texts, numbers, flags, or Paperclip's
/// `{"type": "plain", "value": …}`.
pub fn pairs(name: &'static str) -> Kind<BTreeMap<String, String>> {
    fn plain(value: &Value) -> &Value {
        if value["type"] == "plain" { &value["value"] } else { value }
    }
    let member = |(key, value): (&String, &Value)| match plain(value) {
        Value::String(text) => Ok((key.clone(), text.clone())),
        value @ (Value::Number(_) | Value::Bool(_)) => Ok((key.clone(), value.to_string())),
        _ => Err(format!("{key:?} must be text; a reference to a secret has to be resolved first")),
    };
    let pair = move |item: &Value| {
        let pair = item.as_str().and_then(|it| it.split_once('='));
        let pair = pair.map(|(key, value)| (key.trim().to_owned(), value.to_owned()));
        pair.ok_or_else(|| format!("write each as {name}"))
    };
    Kind::plain(name, move |value, _| match value.as_object() {
        Some(all) => all.iter().map(member).collect(),
        None => items(value).map(pair).collect(),
    })
}

/// An object of up to `max_bytes`, its text, or the path of a file that holds it.
pub fn object(max_bytes: usize) -> Kind<Value> {
    let parse = |json: &str| {
        serde_json::from_str(json).map_err(|error| format!("not valid JSON ({error})"))
    };
    Kind::plain("FILE|JSON", move |given, base| {
        let value: Value = match given.as_str().map(str::trim) {
            Some(json) if json.starts_with(['{', '[']) => parse(json)?,
            Some(path) => {
                let path = base.resolve(Path::new(path))?;
                let read = super::read_file(&path).and_then(|json| parse(&json));
                read.map_err(|why| format!("{}: {why}", path.display()))?
            }
            None => given.clone(),
        };
        if !value.is_object() {
            Err("expected a JSON object, or the path of a file with one".into())
        } else if value.to_string().len() > max_bytes {
            Err(format!("it is over {} KiB", max_bytes >> 10))
        } else {
            Ok(value)
        }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        for text in ["512M", "512m", " 512 MB", "512mib", "0.5G", "524288K", "536870912"] {
            assert_eq!(parse_size(text).unwrap(), 512 << 20, "{text}");
        }
        for text in ["", "0", "-1G", "G", "2X", "2Gi2", "inf", "NaN", "1e30", "99999999T", "2é"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
