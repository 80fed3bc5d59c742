use secrecy::SecretString;
use serde_json::Value;

use super::kinds::{Kind, scalar, secret, switch, word, words};
use super::{Base, Key, Object, Parsed, key};

crate::declare_settings! {
    /// Where the orchestrator is, and what the agent may ask of it.
    BridgeConfig {
        /// Whether runs get a bridge. The environment alone never switches it on.
        pub is_on: bool,
        is_from_object: bool,
    }
    /// The orchestrator's base URL.
    url: Option<String> => [key("url", word("URL"))];
    /// The run's real token, which stays on the host.
    token: Option<SecretString> => [key("token", secret())];
    /// Whether to start from nothing, in place of Paperclip's names and routes.
    is_custom: bool => [key("preset", Kind::plain("NAME", preset))];
    /// Paperclip's groups of routes that need a person's word.
    opt_in: Vec<String> => [key("optIn", words("GROUP"))];
    /// More routes, such as `POST /api/issues/*/comments`.
    routes: Vec<String> => [key("routes", words("ROUTE"))];
    /// More headers to let through.
    headers: Vec<String> => [key("headers", words("NAME"))];
    /// The header for the run's id.
    run_header: Option<String> => [key("runHeader", word("NAME"))];
    /// The agent's variable for the URL.
    url_variable: Option<String> => [key("urlVariable", word("NAME"))];
    /// The agent's variable for its token.
    token_variable: Option<String> => [key("tokenVariable", word("NAME"))];
}

impl BridgeConfig {
    /// Whether it is another than the one that `true` gives.
    pub(super) fn has_own_settings(&self) -> bool {
        self.is_on && (self.is_from_object || self.is_custom)
    }
}

fn preset(value: &Value, _: Base<'_>) -> Parsed<bool> {
    match scalar(value).as_str() {
        preset @ ("paperclip" | "none") => Ok(preset == "none"),
        _ => Err("expected paperclip or none".into()),
    }
}

/// True, false, or an object. Only whether it is on is written, since the rest goes with its token.
pub(super) fn bridge() -> Key<BridgeConfig> {
    let read = |bridge: &mut BridgeConfig, value: &Value, base: Base<'_>| {
        if !value.is_object() {
            return switch().parse(value, base).map(|is_on| bridge.is_on = is_on);
        }
        let laid = Object::parse(&value.to_string()).and_then(|mut object| {
            let laid = object.lay(bridge, base)?;
            object.finish().map(|()| laid)
        });
        let laid = laid.map_err(|error| error.to_string())?;
        // Paperclip's token from the environment must not go to another orchestrator.
        let has = |name| laid.iter().any(|key| key.name == name);
        if bridge.is_custom && !(has("url") && has("token")) {
            return Err("with no preset it needs its own url and token".into());
        }
        (bridge.is_on, bridge.is_from_object) = (true, !laid.is_empty());
        Ok(())
    };
    Key::new("bridge", read, |bridge| bridge.is_on.into())
}
