//! One setting's key and flag, and how its value is read and written.

use std::path::Path;

use heck::ToKebabCase;
use serde_json::Value;

use super::kinds::Kind;
use crate::{Error, Result};

/// Where relative paths and `~/` start from.
#[derive(Clone, Copy, Debug, Default)]
pub struct Base<'a> {
    /// A file's folder. By default, the current one.
    pub folder: Option<&'a Path>,
    /// The user's home.
    pub home: Option<&'a Path>,
}

/// A value, or what was expected in its place. It never repeats the value, which may be a secret.
pub type Parsed<T> = std::result::Result<T, String>;

type Read<S> = dyn Fn(&mut S, &Value, Base<'_>) -> Parsed<()> + Send + Sync;

/// What sets a key apart from the usual one, which is for agents, replaces the layer below, and is
/// carried over by a resume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Rule {
    /// It is for commands as well.
    Sandbox,
    /// It is for commands alone.
    Command,
    /// Its flag may be repeated.
    List,
    /// Its flag may be repeated, and adds to the layers below.
    Adds,
    /// It belongs to one call, so no resume carries it over.
    OneCall,
    /// It shapes the provider, so a task cannot change it.
    Deployment,
    /// Its values are kept apart from the record, which has their names.
    Private,
    /// It is never shown or stored.
    Secret,
    /// An empty value clears it outside a resume too.
    MayBeEmpty,
    /// In a file, 0 means unset, as Paperclip writes it.
    ZeroUnsets,
}

/// A key of the settings `S`.
#[derive(derive_more::Debug, derive_setters::Setters)]
#[setters(generate = false)]
pub struct Key<S> {
    /// Its name in a file.
    pub name: &'static str,
    /// Its flag, without the dashes. By default it is its name in kebab case.
    #[setters(generate, into)]
    pub flag: String,
    /// What the flag takes. A switch has none.
    #[setters(generate, strip_option, rename = "takes")]
    pub value_name: Option<&'static str>,
    /// What it means.
    pub help: String,
    rules: Vec<Rule>,
    #[debug(skip)]
    read: Box<Read<S>>,
    #[debug(skip)]
    write: Box<dyn Fn(&S) -> Value + Send + Sync>,
}

/// A key whose value is of this kind.
pub fn key<T: 'static>(name: &'static str, kind: Kind<T>) -> Key<T> {
    let Kind { name: value_name, read, write } = kind;
    let read = move |field: &mut T, value: &Value, base: Base<'_>| {
        read(value, base).map(|value| *field = value)
    };
    Key { value_name, ..Key::new(name, read, write) }
}

impl<T: 'static> Key<T> {
    /// A switch that reads over what its field already holds.
    pub fn new(
        name: &'static str,
        read: impl Fn(&mut T, &Value, Base<'_>) -> Parsed<()> + Send + Sync + 'static,
        write: impl Fn(&T) -> Value + Send + Sync + 'static,
    ) -> Self {
        let (read, write) = (Box::new(read), Box::new(write));
        let flag = name.to_kebab_case();
        Self { name, flag, value_name: None, help: String::new(), rules: Vec::new(), read, write }
    }

    /// Says what it means, unless that has been said.
    #[must_use]
    pub fn help(self, help: &str) -> Self {
        let help = if self.help.is_empty() { help.trim() } else { &self.help };
        Self { help: help.trim_end_matches('.').to_owned(), ..self }
    }

    /// Gives it these rules.
    #[must_use]
    pub fn with<const N: usize>(mut self, rules: [Rule; N]) -> Self {
        self.rules.extend(rules);
        self
    }

    /// The same key, for the field of `S` that these two give.
    pub fn of<S: 'static>(self, get: fn(&S) -> &T, get_mut: fn(&mut S) -> &mut T) -> Key<S> {
        let Self { name, flag, value_name, help, rules, read, write } = self;
        let read: Box<Read<S>> = Box::new(move |all, value, base| read(get_mut(all), value, base));
        let write = Box::new(move |all: &S| write(get(all)));
        Key { name, flag, value_name, help, rules, read, write }
    }
}

impl<S> Key<S> {
    /// Whether it has this rule.
    pub fn is(&self, rule: Rule) -> bool {
        self.rules.contains(&rule)
    }

    pub(crate) fn read(&self, settings: &mut S, value: &Value, base: Base<'_>) -> Result<()> {
        (self.read)(settings, value, base).map_err(|why| self.refusal(why))
    }

    pub(crate) fn refusal(&self, why: impl std::fmt::Display) -> Error {
        Error::invalid(format!("{}: {why}", self.name)).about(self.name)
    }

    /// Its whole value, with any secret in it.
    pub(crate) fn write(&self, settings: &S) -> Value {
        (self.write)(settings)
    }

    /// Its value as it may be shown and stored.
    pub(crate) fn show(&self, settings: &S) -> Value {
        match self.write(settings) {
            Value::Object(all) if self.is(Rule::Private) => all.keys().cloned().collect(),
            value => value,
        }
    }

    pub(crate) fn default(&self) -> Value
    where
        S: Default,
    {
        self.write(&S::default())
    }
}

/// A struct that [`declare_settings`](crate::declare_settings) has made.
pub trait Keyed: Default + 'static {
    /// Its keys.
    fn keys() -> &'static [Key<Self>];

    /// Its values under their keys, with no secret, and only the names of private ones.
    fn describe(&self) -> serde_json::Map<String, Value> {
        let shown = Self::keys().iter().filter(|key| !key.is(Rule::Secret));
        shown.map(|key| (key.name.to_owned(), key.show(self))).collect()
    }
}

/// Declares a struct of settings. Each field has its doc, which is also its flag's help, its type,
/// any default, its keys, and any setter of `Task`. Fields with no key go in the braces.
#[macro_export]
#[doc(hidden)]
macro_rules! declare_settings {
    (
        $(#[$meta:meta])* $name:ident { $($other:tt)* }
        $(
            $(#[doc = $doc:literal])+
            $field:ident: $type:ty $(= $default:expr)? => [$($key:expr),+ $(,)?]
            $(, $setter:ident($($argument:tt)*) = $value:expr)?;
        )*
    ) => {
        $(#[$meta])*
        #[derive(Clone, Debug, smart_default::SmartDefault)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[doc = $doc])+ $(#[default($default)])? pub $field: $type,)*
            $($other)*
        }

        impl $crate::settings::Keyed for $name {
            fn keys() -> &'static [$crate::settings::Key<Self>] {
                static KEYS: std::sync::OnceLock<Vec<$crate::settings::Key<$name>>> =
                    std::sync::OnceLock::new();
                KEYS.get_or_init(|| {
                    let mut keys = Vec::new();
                    $(keys.extend([$($key),+].map(|key| {
                        let key = key.help(concat!($($doc),+));
                        key.of(|all: &Self| &all.$field, |all| &mut all.$field)
                    }));)*
                    keys
                })
            }
        }
    };
}
