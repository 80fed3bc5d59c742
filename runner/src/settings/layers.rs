//! What lies over a file's settings: those of a stored or resumed run, and then the caller's own.

use std::collections::{BTreeMap, BTreeSet};

use sandlease_sandbox_core::{LeaseRequest, Limits};
use serde_json::{Map, Value, json};

use super::kinds::is_blank;
use super::{Base, Key, Keyed, Rule, Settings};
use crate::{Error, Result};

/// Settings as a record has them: those that are set, under the file's keys, with no secret.
pub type Stored = Map<String, Value>;

/// Which of the settings are the caller's own, and which were inherited.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("{own:?} {:?}", added.keys())]
pub struct Layers {
    own: BTreeSet<&'static str>,
    /// What the caller has added to a list or an object.
    added: BTreeMap<&'static str, Value>,
    inherited: Stored,
    /// Those that a file states, if only as their defaults.
    stated: BTreeSet<&'static str>,
    /// The variables that have left `env` to say where the model is.
    taken: BTreeSet<String>,
    /// The run whose settings have been laid under the caller's.
    pub(crate) resumed: Option<String>,
}

impl Layers {
    /// Has a resume ask for this variable, whose value is not stored.
    pub(crate) fn needs(&mut self, variable: String) {
        self.taken.insert(variable);
    }

    /// Has this key's present value beat a resumed run's.
    pub fn replaces(&mut self, name: &'static str) {
        self.own.insert(name);
    }

    /// Has this key stored, whatever its value.
    pub fn states(&mut self, name: &'static str) {
        self.stated.insert(name);
    }

    pub(crate) fn adds(&mut self, name: &'static str, more: Value) {
        let added = self.added.entry(name).or_default();
        *added = join(added.take(), more);
    }

    pub(crate) fn is_own(&self, name: &str) -> bool {
        self.own.contains(name)
    }
}

impl Settings {
    /// Sets a key as its flag does. It beats a file and a resumed run, though lists of hosts,
    /// paths and variables add to theirs. In a resume, an empty value clears it.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an unknown key or a bad value. An empty one
    /// is otherwise bad, as it may be a shell's variable that was not set.
    pub fn set(&mut self, name: &str, value: &Value, base: Base<'_>) -> Result<()> {
        let key = Self::keys().iter().find(|key| key.name.eq_ignore_ascii_case(name));
        let key = key.ok_or_else(|| Error::invalid(format!("unknown key {name:?}")))?;
        if key.is(Rule::Adds) {
            let all = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            return all.iter().try_for_each(|item| self.add(key, item, base));
        }
        let value = if is_blank(value) && self.may_clear(key) { &key.default() } else { value };
        key.read(self, value, base)?;
        self.layers.replaces(key.name);
        Ok(())
    }

    fn may_clear(&self, key: &Key<Self>) -> bool {
        self.resume.is_some() || !self.layers.inherited.is_empty() || key.is(Rule::MayBeEmpty)
    }

    fn add(&mut self, key: &Key<Self>, item: &Value, base: Base<'_>) -> Result<()> {
        if is_blank(item) && !self.may_clear(key) {
            return Err(key.refusal("it is blank; give a value, or leave it out"));
        } else if is_blank(item) {
            self.layers.replaces(key.name);
            return key.read(self, &key.default(), base);
        }
        let mut alone = Self::default();
        key.read(&mut alone, item, base)?;
        self.layers.adds(key.name, key.write(&alone));
        key.read(self, &join(key.write(self), key.write(&alone)), base)
    }

    /// Those that came from a stored or resumed run.
    pub fn inherited(&self) -> &Stored {
        &self.layers.inherited
    }

    /// Takes a variable out of every layer.
    pub fn take_variable(&mut self, name: &str) -> Option<secrecy::SecretString> {
        if let Some(Value::Object(added)) = self.layers.added.get_mut("env") {
            added.remove(name);
        }
        // Without these, a resume would send the work somewhere else.
        if self.env.contains_key(name) && (name.ends_with("_URL") || name.ends_with("_HEADERS")) {
            self.layers.needs(name.to_owned());
        }
        self.env.remove(name)
    }

    /// A key's value as it is stored.
    fn stored_value(&self, key: &Key<Self>) -> Value {
        match key.name {
            "env" => join(key.show(self), json!(self.layers.taken)),
            "bridge" if self.bridge.has_own_settings() => withheld(),
            _ => key.show(self),
        }
    }

    /// Holds values that were set as fields to the same limits as a file's.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), naming the key.
    pub fn normalize(&mut self) -> Result<()> {
        // The caller's word beats the cap of a file or a resumed run.
        if self.no_cap && self.layers.is_own("noCap") && !self.layers.is_own("maxBudgetUsd") {
            self.max_budget_usd = None;
        }
        Self::keys().iter().try_for_each(|key| key.read(self, &key.write(self), Base::default()))
    }

    /// Takes what the caller has changed in a task's request as the caller's own settings.
    pub(crate) fn absorb(&mut self, request: &LeaseRequest) {
        let before = self.clone();
        self.exchange(&mut request.clone());
        self.image = request.spec.image.clone().or(self.image.take());
        if request.spec.limits != Limits::default() {
            self.limits = request.spec.limits;
        }
        for key in Self::keys() {
            let (old, new) = (key.write(&before), key.write(self));
            if old != new && key.is(Rule::Adds) && join(old.clone(), new.clone()) == new {
                self.layers.adds(key.name, new);
            } else if old != new {
                self.layers.replaces(key.name);
            }
        }
    }

    /// Those that are set. A list that starts with `""` replaces the file's.
    pub(crate) fn stored(&self) -> Stored {
        let stored = |key: &Key<Self>| {
            let (mut value, is_own) = (self.stored_value(key), self.layers.is_own(key.name));
            let replaces = is_own && key.is(Rule::Adds);
            if let Some(list) = value.as_array_mut().filter(|it| replaces && !it.is_empty()) {
                list.insert(0, "".into());
            }
            let is_stated = self.layers.stated.contains(key.name) && !key.is(Rule::Adds);
            let is_set = is_own || is_stated || self.layers.inherited.contains_key(key.name);
            (is_set || value != key.show(&Self::default())).then(|| (key.name.to_owned(), value))
        };
        Self::keys().iter().filter_map(stored).collect()
    }

    /// The values whose names alone are stored.
    pub(crate) fn private(&self) -> Stored {
        let keys = Self::keys().iter().filter(|key| key.is(Rule::Private));
        let set = keys.filter(|key| key.write(self) != key.default());
        set.map(|key| (key.name.to_owned(), key.write(self))).collect()
    }

    /// Lays the `wanted` ones of stored settings over the file's, and under the caller's own.
    pub(crate) fn inherit(
        &mut self,
        stored: &Stored,
        private: &Stored,
        wanted: impl Fn(&Key<Self>) -> bool,
    ) -> Result<()> {
        if let Some(name) = stored.keys().find(|it| Self::keys().iter().all(|key| key.name != *it))
        {
            let message = format!("the stored setting {name:?} is unknown; upgrade sandlease");
            return Err(Error::invalid(message));
        }
        for key in Self::keys().iter().filter(|key| wanted(key)) {
            let is_own = self.layers.is_own(key.name);
            let Some(shown) = stored.get(key.name).filter(|_| !is_own) else { continue };
            self.layers.inherited.insert(key.name.to_owned(), shown.clone());
            let mut value = match key.is(Rule::Private) {
                true => private.get(key.name).cloned().unwrap_or_default(),
                false if *shown == withheld() => continue,
                false => shown.clone(),
            };
            if key.is(Rule::Adds) {
                let replaces = shown[0] == "" || [json!([]), json!({})].contains(shown);
                let below = if replaces { key.default() } else { key.write(self) };
                let added = self.layers.added.get(key.name).cloned().unwrap_or_default();
                value = join(join(below, value), added);
                if replaces {
                    self.layers.replaces(key.name);
                }
            }
            key.read(self, &value, Base::default())?;
        }
        Ok(())
    }

    /// Refuses to go on without an inherited setting whose value was not stored.
    pub(crate) fn check_whole(&self) -> Result<()> {
        for key in Self::keys() {
            let Some(had) = self.layers.inherited.get(key.name) else { continue };
            let has = self.stored_value(key);
            let lacks = |name: &&Value| has.as_array().is_some_and(|has| !has.contains(name));
            let names: Vec<_> = super::kinds::items(had).filter(lacks).collect();
            if *had == withheld() && has != *had && !self.layers.is_own(key.name) {
                let why = "it was a closure or held a token, so it is not stored; give it again";
                return Err(key.refusal(why));
            } else if key.is(Rule::Private) && !names.is_empty() {
                let why = format!("the values of {} are not stored; give them again", json!(names));
                return Err(key.refusal(why));
            }
        }
        Ok(())
    }
}

/// What is stored for a set-up or a check that is no command, and for a bridge with its own token.
pub(crate) fn withheld() -> Value {
    json!({"stored": false})
}

/// Lists gain the items that they lack. Of the members of objects, the later one counts.
pub(super) fn join(below: Value, above: Value) -> Value {
    match (below, above) {
        (Value::Array(mut all), Value::Array(more)) => {
            let known: std::collections::HashSet<_> = all.iter().cloned().collect();
            all.extend(more.into_iter().filter(|item| !known.contains(item)));
            all.into()
        }
        (Value::Object(mut all), Value::Object(more)) => {
            all.extend(more);
            all.into()
        }
        (below, Value::Null) => below,
        (_, above) => above,
    }
}
