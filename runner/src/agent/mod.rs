//! What a run needs of a coding agent, and how one is driven.
//!
//! An [`Agent`] starts a program, and its [`Dialogue`] turns that program's output into
//! stream-json. The outcome, the guards, the transcript and the display all read those lines.

mod api;
pub(crate) mod conversation;
mod find;
mod launch;
pub mod lines;
mod process;

use std::fmt::Debug;
use std::time::Duration;

use sandlease_sandbox_core::Command;
use sandlease_stream_json::{FailureKind, Line};
use tokio::sync::mpsc;

pub use self::api::ModelApi;
pub use self::find::Search;
pub(crate) use self::find::is_native;
pub(crate) use self::launch::end_leftovers;
pub use self::launch::{Launch, version_command};
pub(crate) use self::process::{CANCELLED, Ended, drive, too_slow};
use crate::{Error, Result, RunResult, Settings};

/// The agent of a task that names none, and of a record from before there were others.
pub(crate) const DEFAULT: &str = "claude";
/// The names of the agents that come with sandlease.
pub const BUILT_IN: [&str; 2] = [DEFAULT, "codex"];

/// One coding agent. Give it to a task with [`ModelApi::with_agent`].
pub trait Agent: Debug + Send + Sync + 'static {
    /// Its name in `harness`, in lower case, which is also that of its program in a sandbox.
    fn name(&self) -> &'static str;

    /// Is asked before there is a sandbox, with an empty `version`, and again with what the
    /// program there says to `--version`.
    ///
    /// # Errors
    /// For a setting that it cannot honour. [`Settings::refuse`] makes those.
    fn check(&self, settings: &Settings, version: &str) -> Result<()>;

    /// A script, as for [`Launch::command`], that prints its version and fails if it cannot work.
    fn version_script(&self) -> &'static str {
        r#"exec "$agent" --version"#
    }

    /// Why a program that says this to `--version` is too old, if it is.
    fn too_old(&self, _version: &str) -> Option<String> {
        None
    }

    /// The command for one turn, made with [`Launch::command`], and what talks to it.
    fn start(&self, launch: &Launch<'_>) -> (Command, Box<dyn Dialogue>);

    /// The folder, as a shell's word, below which it keeps each conversation in a file named
    /// `ID.jsonl` or `…UUID.jsonl`. An agent with none is told its earlier prompts instead.
    fn conversations(&self) -> Option<&'static str> {
        None
    }

    /// Whether it waits for a busy API by itself. If not, it is started again after a pause.
    fn waits_out_outages(&self) -> bool {
        false
    }
}

/// The exchange with one process of an agent.
pub trait Dialogue: Send {
    /// Writes what the process reads first.
    fn begin(&mut self, control: &mut Control);

    /// Takes a line of its output, and gives the stream-json that stands for it, if any does.
    /// [`lines`] makes those. The process succeeds only with a successful result.
    fn read(&mut self, line: Line, control: &mut Control) -> Option<Line>;

    /// Gives it a message in the middle of its turn. After `false`, it is interrupted and started
    /// again with that message.
    fn tell(&mut self, _text: &str, _control: &mut Control) -> bool {
        false
    }

    /// Corrects the outcome that its lines gave. `stderr` is the last 4 KiB.
    fn finish(&mut self, outcome: RunResult, _stderr: &str) -> RunResult {
        outcome
    }
}

/// What a [`Dialogue`] can do to its process. The default has no process.
#[derive(Debug, Default)]
pub struct Control {
    stdin: Option<mpsc::Sender<(Duration, String)>>,
    stop: Option<(FailureKind, String)>,
    /// Whether it has work that may outlast a result, and so is not to be ended at one.
    pub is_busy: bool,
}

impl Control {
    /// Writes to its stdin.
    pub fn write(&mut self, text: String) {
        self.write_after(Duration::ZERO, text);
    }

    pub(crate) fn write_after(&mut self, delay: Duration, text: String) {
        let _ = self.stdin.as_ref().map(|stdin| stdin.try_send((delay, text)));
    }

    /// Closes its stdin, as its result otherwise does.
    pub fn close(&mut self) {
        self.stdin = None;
    }

    /// Interrupts it, and fails the run.
    pub fn stop(&mut self, kind: FailureKind, why: impl Into<String>) {
        self.stop.get_or_insert((kind, why.into()));
    }
}

/// The agent of this name that comes with sandlease, or else the default one.
///
/// # Errors
/// [`InvalidInput`](crate::ErrorKind::InvalidInput) if this build has none of that name.
pub fn built_in(name: Option<&str>) -> Result<&'static dyn Agent> {
    match name.unwrap_or(DEFAULT) {
        DEFAULT => Ok(&crate::claude::Claude { is_oauth: false }),
        #[cfg(feature = "codex")]
        "codex" => Ok(&crate::codex::Codex),
        other => {
            let step = "use claude, or codex in a build with the feature of that name";
            Err(Error::invalid(format!("there is no harness {other:?}; {step}")).about("harness"))
        }
    }
}

/// Reads the saved output of any agent that is built in.
pub fn saved() -> Box<dyn Dialogue> {
    #[cfg(feature = "codex")]
    return Box::new(crate::codex::Stream::default());
    #[cfg(not(feature = "codex"))]
    Box::new(crate::claude::Stream::default())
}

/// The parts of `[HARNESS:]MODEL`. A model's own name may hold a colon, so a harness is one that
/// is built in or among `others`.
pub fn harness_and_model<'a>(text: &'a str, others: &[&'a str]) -> (Option<&'a str>, &'a str) {
    let (start, rest) = text.split_once(':').unwrap_or((text, ""));
    let harness = BUILT_IN.iter().chain(others).find(|it| it.eq_ignore_ascii_case(start.trim()));
    (harness.copied(), harness.map_or(text, |_| rest.trim()))
}

pub(crate) fn is_api_variable(name: &str) -> bool {
    crate::claude::ModelVariables::includes(name)
        || ["OPENAI_API_KEY", "OPENAI_BASE_URL"].contains(&name)
}

/// A reviewer that stays the same when the builder is no longer `builder`.
pub(crate) fn pinned_reviewer(text: &str, builder: &str) -> String {
    let (harness, model) = harness_and_model(text, &[builder]);
    format!("{}:{model}", harness.unwrap_or(builder))
}

impl Settings {
    /// Refuses the first of these keys that is set, as one that `agent` cannot honour.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), naming that key.
    pub fn refuse(&self, agent: &str, keys: &[&str]) -> Result<()> {
        use crate::settings::Keyed;
        let mut named = Self::keys().iter().filter(|key| keys.contains(&key.name));
        let why = format!(
            "{agent} cannot honour this; use another harness, or leave it out. In a resume, \
             `default` clears tools, and an empty value any other"
        );
        named
            .find(|key| key.write(self) != key.default())
            .map_or(Ok(()), |key| Err(key.refusal(why)))
    }
}
