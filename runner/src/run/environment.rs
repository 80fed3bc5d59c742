//! Commands as a shell gets them.

use std::collections::BTreeMap;
use std::ffi::OsString;

use sandlease_sandbox_core::Command;

/// A command with these variables, of which the last of a name counts. A `PATH` that leaves out
/// the sandbox's agents or its `bash` gets that program's folder at its end.
pub fn command_with_env(
    program: impl Into<OsString>,
    variables: impl IntoIterator<Item = (impl Into<String>, impl Into<OsString>)>,
) -> Command {
    let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
    let (program, mut env) = (program.into(), variables.collect::<BTreeMap<String, OsString>>());
    match env.remove("PATH").filter(|_| !program.is_empty()) {
        Some(path) => Command::shell(include_str!("set_path.sh")).arg(path).arg(program).envs(env),
        None => Command::new(program).envs(env),
    }
}

/// A word as it must be typed in a shell.
pub fn quoted(word: &str) -> String {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_./:".contains(&byte);
    match !word.is_empty() && word.bytes().all(is_plain) {
        true => word.to_owned(),
        false => format!("'{}'", word.replace('\'', r"'\''")),
    }
}
