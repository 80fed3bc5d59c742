//! All that is particular to Claude Code: finding it, its credentials, its flags and tools, and the
//! dialogue with it.

mod api;
mod cloud;
mod find;
mod launch;
mod servers;
mod stream;
mod tools;
mod variables;
mod version;

use sandlease_sandbox_core::Command;
use sandlease_stream_json::Input;

pub use self::api::Credential;
pub use self::cloud::CloudVariables;
pub(crate) use self::stream::Stream;
pub(crate) use self::tools::{check_name, tools};
pub use self::variables::{BASE_URL, CHOICES, CREDENTIALS, CUSTOM_HEADERS, ModelVariables};
pub use self::version::ClaudeVersion;
use crate::agent::{self, Agent, Dialogue, Launch};
use crate::{Error, Result, Settings};

/// It keeps each under the name of its working folder.
pub(crate) const CONVERSATIONS: &str = "${CLAUDE_CONFIG_DIR:-$HOME/.claude}/projects";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Claude {
    /// It words its requests for the kind of credential that it believes it has.
    pub(crate) is_oauth: bool,
}

impl Agent for Claude {
    fn name(&self) -> &'static str {
        agent::DEFAULT
    }

    fn check(&self, settings: &Settings, version: &str) -> Result<()> {
        if let Some(name) = settings.env.keys().find(|name| ModelVariables::includes(name)) {
            let why = "must not be in the agent's environment; give it as `ModelApi`";
            return Err(Error::invalid(format!("{name} {why}")).about("env"));
        }
        tools::check_tools(settings, ClaudeVersion::parse(version))
    }

    fn too_old(&self, version: &str) -> Option<String> {
        ClaudeVersion::parse(version)?.refusal()
    }

    fn start(&self, launch: &Launch<'_>) -> (Command, Box<dyn Dialogue>) {
        let (token, servers) = (launch.token(), servers::config(launch.settings));
        let stream = Stream {
            settings: Some(launch.settings.clone()),
            opening: format!("{token}\0{}\0{servers}\0", launch.system_prompt),
            prompt: Some(Input::User { text: launch.prompt }.to_line()),
            is_resumed: launch.resume.is_some(),
            ..Stream::default()
        };
        (self.command(launch), Box::new(stream))
    }

    fn conversations(&self) -> Option<&'static str> {
        Some(CONVERSATIONS)
    }

    fn waits_out_outages(&self) -> bool {
        true
    }
}
