//! The variables that Paperclip gives a command, without what must stay on the host.

use std::env;

use base64::{Engine, prelude::BASE64_STANDARD};
use sandlease_sandbox_core::Attachment;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{
    leases::Held,
    model,
    params::Variables,
    wire::{Answer, Fault},
};

/// The server sets this for itself, and never for an agent.
const SERVERS_MARK: &str = "PAPERCLIP_LISTEN_PORT";
const RUN: &str = "PAPERCLIP_RUN_ID";
/// The ACP engine starts a wrapper, and gives it the agent's command and variables in this.
const LAUNCH: &str = "PAPERCLIP_PROCESS_SESSION_COMMAND_B64";

#[derive(Deserialize, Serialize)]
struct Launch {
    #[serde(default)]
    env: Variables,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

/// Without incremental output, Paperclip puts the launch, key and all, in a script's text.
pub(super) fn check_arguments(args: &[String]) -> Answer<()> {
    if args.iter().any(|arg| arg.contains(&format!("{LAUNCH}='"))) {
        return Err(Fault::new(
            "this would put the agent's secrets in a command line; set its engine to `cli`",
        ));
    }
    Ok(())
}

/// The run whose agent this command is, or prepares for.
pub(super) fn run_of(env: &Variables) -> Option<String> {
    let launch =
        || serde_json::from_slice::<Launch>(&BASE64_STANDARD.decode(env.get(LAUNCH)?).ok()?).ok();
    env.get(RUN).cloned().or_else(|| launch()?.env.remove(RUN))
}

/// Makes `env` fit to enter the sandbox. The command needs the result for as long as it runs.
pub(super) async fn prepare(held: &Held, env: &mut Variables) -> Answer<Vec<Attachment>> {
    if env.contains_key(SERVERS_MARK) {
        // Paperclip looks for the agent with the server's whole environment, signing keys and all.
        let own_path = env::var("PATH").ok();
        env.retain(|name, value| name == "PATH" && own_path.as_ref() != Some(value));
    }
    let mut routes = Vec::from_iter(model::connect(held, env).await?);
    if let Some(encoded) = env.get_mut(LAUNCH) {
        let unreadable = || {
            Fault::params(format!("{LAUNCH} has an unknown form; set the agent's engine to `cli`"))
        };
        let json = BASE64_STANDARD.decode(&*encoded).map_err(|_| unreadable())?;
        let mut launch: Launch = serde_json::from_slice(&json).map_err(|_| unreadable())?;
        routes.extend(model::connect(held, &mut launch.env).await?);
        *encoded = BASE64_STANDARD.encode(serde_json::to_vec(&launch).map_err(|_| unreadable())?);
    }
    Ok(routes)
}
