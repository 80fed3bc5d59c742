//! The flags of a run's settings, made from their declarations.

use std::{ffi::OsString, marker::PhantomData};

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use sandlease::{
    Config,
    runner::{
        Settings,
        settings::{Key, Keyed, Rule, kinds::path_to_json},
    },
};
use serde_json::Value;

use crate::{args::Global, config, failure::Failure};

/// Which settings a command has flags for.
pub(crate) trait Scope {
    /// The keys whose flags are there only to be refused with a reason.
    const HIDDEN: &[&str] = &[];

    fn has(key: &Key<Settings>) -> bool;
}

pub(crate) struct ForRun;
pub(crate) struct ForBatch;
pub(crate) struct ForExec;
pub(crate) struct ForReview;
pub(crate) struct ForProbe;

impl Scope for ForRun {
    fn has(key: &Key<Settings>) -> bool {
        !key.is(Rule::Command)
    }
}

impl Scope for ForBatch {
    const HIDDEN: &[&str] = &["apply", "patch", "runId", "reuse", "reuseStrategy", "resume"];

    fn has(key: &Key<Settings>) -> bool {
        ForRun::has(key)
    }
}

impl Scope for ForExec {
    fn has(key: &Key<Settings>) -> bool {
        key.is(Rule::Sandbox) || key.is(Rule::Command)
    }
}

impl Scope for ForReview {
    fn has(key: &Key<Settings>) -> bool {
        ["budget", "claude"].contains(&key.name)
    }
}

impl Scope for ForProbe {
    fn has(key: &Key<Settings>) -> bool {
        // It keeps no sandbox, and has no changes to deliver.
        (key.is(Rule::Sandbox) && !key.is(Rule::OneCall)) || key.name == "claude"
    }
}

/// The flags that were given, by their keys.
pub(crate) struct Flags<S>(Vec<(&'static str, Value)>, PhantomData<S>);

/// Every command has `--provider`.
fn keys<S: Scope>() -> impl Iterator<Item = &'static Key<Settings>> {
    Settings::keys().iter().filter(|key| S::has(key) && key.name != "provider")
}

fn is_list(key: &Key<Settings>) -> bool {
    key.is(Rule::List) || key.is(Rule::Adds)
}

/// The flag for a key, if it has one.
pub(crate) fn flag(key: &str) -> Option<String> {
    Settings::keys().iter().find(|it| it.name == key).map(|key| format!("--{}", key.flag))
}

impl<S: Scope> Args for Flags<S> {
    fn augment_args(command: Command) -> Command {
        command.args(keys::<S>().map(|key| {
            let arg = Arg::new(key.name).long(key.flag.as_str()).help(key.help.as_str());
            let arg = arg.value_parser(value_parser!(OsString)).hide(S::HIDDEN.contains(&key.name));
            let arg = arg.action(if is_list(key) { ArgAction::Append } else { ArgAction::Set });
            let is_for_agent = !ForExec::has(key);
            let arg = arg.help_heading((!is_for_agent).then_some("Sandbox options"));
            match key.value_name {
                Some(name) => {
                    arg.value_name(name).allow_hyphen_values(["TEXT", "DIR"].contains(&name))
                }
                None => {
                    let arg = arg.num_args(0..=1).require_equals(true).value_name("false");
                    arg.default_missing_value("true")
                }
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<S: Scope> FromArgMatches for Flags<S> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = keys::<S>().filter_map(|key| {
            let mut values = matches.get_many::<OsString>(key.name)?.map(|value| {
                // After a flag it is seconds, whatever the key's unit.
                let is_bare_time = key.value_name == Some("TIME")
                    && value.as_encoded_bytes().last().is_some_and(u8::is_ascii_digit);
                path_to_json(
                    [value.as_os_str(), if is_bare_time { "s" } else { "" }.as_ref()]
                        .into_iter()
                        .collect::<OsString>(),
                )
            });
            Some((key.name, if is_list(key) { values.collect() } else { values.next()? }))
        });
        Ok(Self(given.collect(), PhantomData))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl<S> Flags<S> {
    pub(crate) fn has(&self, key: &str) -> bool {
        self.0.iter().any(|it| it.0 == key)
    }

    /// The environment and the file, with these over them.
    pub(crate) fn config(&self, global: &Global) -> Result<Config, Failure> {
        let set = |config: Config, (key, value): &(&str, Value)| {
            config.with_setting(key, value.clone()).map_err(|error| {
                let message = error.to_string().replacen(key, &flag(key).unwrap_or_default(), 1);
                Failure::usage(message)
            })
        };
        let config = self.0.iter().try_fold(config::load(global)?, set)?;
        let needs_prepare =
            ["prepareAllow", "prepareEnv", "prepareKey"].into_iter().find(|it| self.has(it));
        match needs_prepare
            .and_then(flag)
            .filter(|_| config.prepare.is_none() && config.resume.is_none())
        {
            Some(flag) => Err(Failure::usage(format!("{flag} needs --prepare"))),
            None => Ok(config),
        }
    }
}
