//! Reads a JSON object of settings as people write it. No message repeats a value.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use heck::ToLowerCamelCase;
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::kinds::{is_blank, scalar};
use super::{Base, Key, Keyed, Parsed, Rule};
use crate::{Error, Result};

/// The largest file of settings.
pub const MAX_FILE_BYTES: usize = 1 << 20;

/// Keys of Paperclip's agents and environments that only look like ours.
const NOT_OURS: [&str; 6] =
    ["budgetMonthlyCents", "companyId", "driver", "envVars", "name", "permissions"];

/// An object whose keys several types share. Each takes its own, in any letter case.
#[derive(Default, derive_more::Debug)]
#[debug("Object")]
pub struct Object {
    /// In order, as a map would drop a repeated key without a word.
    entries: Vec<(String, Box<RawValue>)>,
    /// The keys of another program's object that held this one.
    around: Vec<String>,
    /// The keys that have been asked for, each with its flag.
    known: Vec<(&'static str, String)>,
}

#[derive(Deserialize)]
struct Entries(#[serde(with = "tuple_vec_map")] Vec<(String, Box<RawValue>)>);

impl Object {
    /// Reads a JSON object of up to 1 MiB.
    pub fn parse(json: &str) -> Result<Self> {
        if json.len() > MAX_FILE_BYTES {
            let message = "a configuration is 1 MiB at most; is this the right file?";
            return Err(Error::invalid(message));
        }
        let raw = serde_json::from_str::<&RawValue>(json.trim_start_matches('\u{feff}'));
        let how = "JSON has no comments or trailing commas";
        let raw =
            raw.map_err(|error| Error::invalid(format!("not valid JSON ({error}); {how}")))?;
        let Entries(entries) = serde_json::from_str(raw.get())
            .map_err(|_| Error::invalid("expected a JSON object, in braces"))?;
        Ok(Self { entries, ..Self::default() })
    }

    /// Whether it has this key.
    pub fn has(&self, name: &str) -> bool {
        self.entries.iter().any(|it| name.eq_ignore_ascii_case(it.0.trim()))
    }

    /// Lifts the keys of the object under `name` into this one, whose other keys may then be
    /// another program's.
    pub fn unwrap(&mut self, name: &str) -> Result<()> {
        if let Some(inner) = self.take_raw(name)? {
            self.around = self.entries.iter().map(|it| it.0.clone()).collect();
            self.entries.extend(Self::parse(inner.get())?.entries);
        }
        Ok(())
    }

    fn take_raw(&mut self, name: &str) -> Result<Option<Box<RawValue>>> {
        let found = self.entries.extract_if(.., |it| name.eq_ignore_ascii_case(it.0.trim()));
        let mut found: Vec<_> = found.map(|it| it.1).collect();
        if found.len() > 1 {
            return Err(Error::invalid(format!("the key {name:?} is there twice; remove one")));
        }
        Ok(found.pop())
    }

    /// Takes one key's value, trimmed, unless it is blank.
    pub fn take(&mut self, name: &'static str) -> Result<Option<Value>> {
        self.known.push((name, String::new()));
        let value = self.take_raw(name)?.map(|raw| Value::deserialize(&*raw)).transpose();
        let value = value.map_err(|error| Error::invalid(format!("{name}: {error}")))?;
        Ok(value.map(trimmed).filter(|value| !is_blank(value)))
    }

    /// Takes the keys of `settings` and lays their values over it. Gives those that it had.
    pub fn lay<S: Keyed>(
        &mut self,
        settings: &mut S,
        base: Base<'_>,
    ) -> Result<Vec<&'static Key<S>>> {
        let mut laid = Vec::new();
        for key in S::keys() {
            self.known.push((key.name, key.flag.to_lower_camel_case()));
            let Some(mut value) = self.take(key.name)? else { continue };
            if key.is(Rule::ZeroUnsets) && scalar(&value) == "0" {
                value = key.default();
            }
            let below = key.is(Rule::Private).then(|| key.write(settings));
            key.read(settings, &value, base)?;
            if let Some(below) = below {
                key.read(settings, &super::layers::join(below, key.write(settings)), base)?;
            }
            laid.push(key);
        }
        Ok(laid)
    }

    /// Refuses a key that nothing took. Of another program's, it refuses those that look like ours.
    pub fn finish(self) -> Result<()> {
        for (name, _) in &self.entries {
            let typed: String = name.chars().take(64).collect();
            let word = typed.to_lower_camel_case().to_lowercase();
            let names = self.known.iter().flat_map(|(key, flag)| [(*key, *key), (key, flag)]);
            let names = names.map(|(key, name)| (key, name.to_lowercase()));
            // `timeoutMs` is one slip from much that is meant for `run`, which ignores it.
            let likeness = |(key, name): &(&str, String)| {
                strsim::jaro_winkler(name, &word)
                    - if *key == "timeoutMs" && word != "timeoutms" { 0.1 } else { 0.0 }
            };
            let nearest = names.max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
            let is_like_ours = nearest.as_ref().is_some_and(|it| likeness(it) > 0.87);
            if !self.around.contains(name) || (is_like_ours && !NOT_OURS.contains(&name.as_str())) {
                let nearest = nearest.unwrap_or_default().0;
                return Err(Error::invalid(format!(
                    "unknown key {typed:?}; did you mean {nearest:?}?"
                )));
            }
        }
        Ok(())
    }
}

fn trimmed(value: Value) -> Value {
    match value {
        Value::String(text) => text.trim().into(),
        Value::Array(items) => items.into_iter().map(trimmed).collect(),
        other => other,
    }
}

/// A file's text, however it is encoded.
pub fn read_file(path: &Path) -> Parsed<String> {
    read_text(File::open(path).map_err(|error| format!("cannot read it: {error}"))?, MAX_FILE_BYTES)
}

pub(crate) fn read_text(input: impl Read, max_bytes: usize) -> Parsed<String> {
    let (decoded, mut text) =
        (DecodeReaderBytesBuilder::new().strip_bom(true).build(input), String::new());
    match decoded.take(max_bytes as u64 + 1).read_to_string(&mut text) {
        Ok(bytes) if bytes <= max_bytes => Ok(text),
        Ok(_) => Err(format!("it is over {} MiB; is this the right file?", max_bytes >> 20)),
        Err(error) => Err(format!("cannot read it: {error}")),
    }
}
