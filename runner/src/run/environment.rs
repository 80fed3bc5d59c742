//! The caller's variables on a command.

use std::collections::BTreeMap;
use std::ffi::OsString;

use sandlease_sandbox_core::Command;

/// Only the sandbox knows its own `PATH`, so the caller's is put in its place from inside.
const SET_PATH: &str = r#"wanted=$1; shift
export SANDLEASE_CLAUDE="$(command -v claude)"
for needed in "$SANDLEASE_CLAUDE" "$(command -v bash)"; do
    [ -z "$needed" ] || (PATH=$wanted; command -v "${needed##*/}" > /dev/null) ||
        wanted=${wanted:+$wanted:}${needed%/*}
done
export PATH="$wanted"
exec "$@""#;

/// A command with these variables, of which the last of a name counts. A `PATH` that leaves out
/// the sandbox's `claude` or `bash` gets that program's folder at its end.
pub fn command_with_env(
    program: impl Into<OsString>,
    variables: impl IntoIterator<Item = (impl Into<String>, impl Into<OsString>)>,
) -> Command {
    let variables = variables.into_iter().map(|(name, value)| (name.into(), value.into()));
    let (program, mut env) = (program.into(), variables.collect::<BTreeMap<String, OsString>>());
    match env.remove("PATH").filter(|_| !program.is_empty()) {
        Some(path) => Command::shell(SET_PATH).arg(path).arg(program).envs(env),
        None => Command::new(program).envs(env),
    }
}
