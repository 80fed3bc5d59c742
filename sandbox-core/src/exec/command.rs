use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fmt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::{Error, Result, Sandbox};

/// Linux refuses a single argument or `NAME=value` of 128 KiB with its terminator.
const MAX_ITEM_BYTES: usize = 128 * 1024 - 1;
const MAX_TOTAL_BYTES: usize = 1024 * 1024;

/// A program to run in a sandbox. No shell reads its arguments or variables.
///
/// It starts in the workspace, with only the provider's `PATH`, `HOME` and the like in its
/// environment. `Debug` shows the names of variables, never their values.
#[derive(Clone, derive_more::Debug, derive_setters::Setters)]
#[setters(generate = false)]
#[must_use]
pub struct Command {
    argv: Vec<OsString>,
    #[debug("{:?}", env.keys())]
    env: BTreeMap<String, OsString>,
    /// Starts in this folder. A relative path is taken from the workspace.
    #[setters(generate, into, strip_option)]
    cwd: Option<PathBuf>,
    /// Kills the command's process group after this long.
    #[setters(generate)]
    timeout: Duration,
}

impl Command {
    /// How long a command may run unless it is told otherwise.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3600);

    /// A command that runs `program`, looked up on the sandbox's `PATH`.
    pub fn new(program: impl Into<OsString>) -> Self {
        let (argv, timeout) = (vec![program.into()], Self::DEFAULT_TIMEOUT);
        Self { argv, env: BTreeMap::new(), cwd: None, timeout }
    }

    /// A command that runs `script` in `sh`. Further arguments are `$1`, `$2` and so on, which
    /// is how to hand it text safely.
    pub fn shell(script: impl Into<OsString>) -> Self {
        Self::new("sh").arg("-c").arg(script).arg("sh")
    }

    /// Writes the `size` bytes of its input to `path`, whole or not at all.
    pub(crate) fn upload(sandbox: &Sandbox, path: &Path, size: usize) -> Self {
        let path = Path::new(&sandbox.workspace).join(path);
        Self::shell(include_str!("upload.sh")).arg(path).arg(size.to_string())
    }

    /// Adds an argument.
    pub fn arg(mut self, arg: impl Into<OsString>) -> Self {
        self.argv.push(arg.into());
        self
    }

    /// Adds arguments.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.argv.extend(args.into_iter().map(Into::into));
        self
    }

    /// Sets a variable.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<OsString>) -> Self {
        self.env.insert(name.into(), value.into());
        self
    }

    /// Sets variables.
    pub fn envs(
        mut self,
        variables: impl IntoIterator<Item = (impl Into<String>, impl Into<OsString>)>,
    ) -> Self {
        self.env.extend(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
        self
    }

    /// The program.
    pub fn get_program(&self) -> &OsStr {
        &self.argv[0]
    }

    /// The arguments after the program.
    pub fn get_args(&self) -> &[OsString] {
        &self.argv[1..]
    }

    /// The variables that were set.
    pub fn get_env(&self) -> &BTreeMap<String, OsString> {
        &self.env
    }

    /// The folder to start in, given the sandbox's workspace.
    pub fn get_cwd(&self, workspace: &str) -> PathBuf {
        self.cwd.as_ref().map_or_else(|| workspace.into(), |cwd| Path::new(workspace).join(cwd))
    }

    /// The time limit.
    pub fn get_timeout(&self) -> Duration {
        self.timeout
    }

    /// For a process that starts it in a sandbox, as NUL-ended fields: the folder, each variable's
    /// name and value, an empty field, then argv. Shared with our other crates.
    #[doc(hidden)]
    pub fn encode(&self, workspace: &str) -> Vec<u8> {
        let cwd = self.get_cwd(workspace);
        let env = self.env.iter().flat_map(|(name, value)| [name.as_ref(), value.as_os_str()]);
        let fields = [cwd.as_os_str()].into_iter().chain(env).chain([OsStr::new("")]);
        let fields = fields.chain(self.argv.iter().map(AsRef::as_ref));
        fields.flat_map(|field| field.as_encoded_bytes().iter().copied().chain([0])).collect()
    }

    /// Refuses what no process could be started with. Every provider's `exec` calls this first.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an empty program, a zero timeout, a
    /// NUL byte, a variable name that is no shell identifier, one argument or variable of
    /// 128 KiB, or more than 1 MiB in all.
    pub fn check(&self) -> Result<()> {
        if self.get_program().is_empty() {
            return Err(Error::invalid("the command is empty; name a program"));
        }
        if self.timeout.is_zero() {
            return Err(Error::invalid("the timeout is zero; give the command some time"));
        }
        let mut total = 0;
        for (index, arg) in self.argv.iter().enumerate() {
            total += check_item(format_args!("argument {index}"), arg, 0)?;
        }
        for (name, value) in &self.env {
            check_variable_name(name)?;
            total += check_item(format_args!("the variable {name}"), value, name.len() + 1)?;
        }
        if let Some(cwd) = &self.cwd {
            total += check_item(format_args!("the folder's path"), cwd.as_os_str(), 0)?;
        }
        if total > MAX_TOTAL_BYTES {
            return Err(Error::invalid(
                "the arguments and variables come to over 1 MiB; send large input on stdin",
            ));
        }
        Ok(())
    }

    /// Sets the variables that the command does not set itself.
    pub fn with_default_env(mut self, defaults: &BTreeMap<String, String>) -> Self {
        for (name, value) in defaults {
            self.env.entry(name.clone()).or_insert_with(|| value.into());
        }
        self
    }
}

fn check_item(what: fmt::Arguments<'_>, text: &OsStr, overhead: usize) -> Result<usize> {
    let size = text.len() + overhead;
    if size > MAX_ITEM_BYTES {
        return Err(Error::invalid(format!("{what} is 128 KiB or more; send it on stdin")));
    }
    if text.as_encoded_bytes().contains(&0) {
        return Err(Error::invalid(format!("{what} holds a NUL byte; send it on stdin")));
    }
    Ok(size + 1)
}

fn check_variable_name(name: &str) -> Result<()> {
    let valid = name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if valid {
        return Ok(());
    }
    // `NAME=value` given as a name must not bring its value into a message.
    let shown: String = name.chars().take_while(|c| *c != '=').take(64).collect();
    Err(Error::invalid(format!(
        "the variable name starting {shown:?} is not valid; use letters, digits and `_`, \
         and no digit first"
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_of_variables_stay_out_of_debug_and_errors() {
        let command = Command::new("env").env("KEY", "hunter2").env("OTHER=hunter2", "");
        assert!(!command.check().unwrap_err().to_string().contains("hunter2"));
        assert!(!format!("{:?}", Command::new("env").env("KEY", "hunter2")).contains("hunter2"));
    }

    #[test]
    fn limits_hold_at_their_edges() {
        let with = |count, size| Command::new("true").args(vec!["x".repeat(size); count]).check();
        assert!(with(7, MAX_ITEM_BYTES).is_ok());
        assert!(with(1, MAX_ITEM_BYTES + 1).is_err());
        assert!(with(9, MAX_ITEM_BYTES).is_err());
    }
}
