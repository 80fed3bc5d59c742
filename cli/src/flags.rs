//! The flags of a run's settings, made from their declarations.

use std::ffi::OsString;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};
use sandlease::Config;
use sandlease::runner::Settings;
use sandlease::runner::agent::BUILT_IN;
use sandlease::runner::settings::kinds::path_to_json;
use sandlease::runner::settings::{Key, Keyed, Rule};
use serde_json::Value;

use crate::failure::Failure;
use crate::{Global, config};

/// The keys whose flags `batch` has only to refuse them with a reason.
const NOT_FOR_BATCH: [&str; 6] = ["apply", "patch", "runId", "reuse", "reuseStrategy", "resume"];

/// The flags that were given, by their keys.
pub(crate) struct Flags(Vec<(&'static str, Value)>);

fn has_flag(command: &str, key: &Key<Settings>) -> bool {
    match command {
        // It is a global option.
        _ if key.name == "provider" => false,
        "exec" => key.is(Rule::Sandbox) || key.is(Rule::Command),
        "review" => key.name == "budget" || BUILT_IN.contains(&key.name),
        "probe" if key.name == "harness" || BUILT_IN.contains(&key.name) => true,
        // It keeps no sandbox, and has no changes to deliver.
        "probe" => key.is(Rule::Sandbox) && !key.is(Rule::OneCall),
        _ => !key.is(Rule::Command),
    }
}

fn is_list(key: &Key<Settings>) -> bool {
    key.is(Rule::List) || key.is(Rule::Adds)
}

pub(crate) fn flag(key: &str) -> Option<String> {
    Settings::keys().iter().find(|it| it.name == key).map(|key| format!("--{}", key.flag))
}

impl Args for Flags {
    fn augment_args(command: Command) -> Command {
        let name = command.get_name().to_owned();
        command.args(Settings::keys().iter().filter(|key| has_flag(&name, key)).map(|key| {
            let arg = Arg::new(key.name).long(key.flag.as_str()).help(key.help.as_str());
            let is_hidden = name == "batch" && NOT_FOR_BATCH.contains(&key.name);
            let arg = arg.value_parser(value_parser!(OsString)).hide(is_hidden);
            let arg = arg.action(if is_list(key) { ArgAction::Append } else { ArgAction::Set });
            let arg = arg.help_heading(has_flag("exec", key).then_some("Sandbox options"));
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

impl FromArgMatches for Flags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let given = Settings::keys().iter().filter_map(|key| {
            // This fails if the command has no such flag, or an argument of its own by that name.
            let mut values = matches.try_get_many::<OsString>(key.name).ok()??.map(|value| {
                // After a flag it is seconds, whatever the key's unit.
                let is_bare_time = key.value_name == Some("TIME")
                    && value.as_encoded_bytes().last().is_some_and(u8::is_ascii_digit);
                let unit = if is_bare_time { "s" } else { "" };
                path_to_json(OsString::from_iter([value.as_os_str(), unit.as_ref()]))
            });
            Some((key.name, if is_list(key) { values.collect() } else { values.next()? }))
        });
        Ok(Self(given.collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|flags| *self = flags)
    }
}

impl Flags {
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
