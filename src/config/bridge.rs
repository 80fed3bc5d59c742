//! The settings of the callback bridge.

use serde::Deserialize;
use serde_json::Value;

use super::Config;
use super::json::{Object, Setting, lay};
use crate::{Error, Result, gate::Bridge, paperclip::BridgePreset, sandbox::SecretString};

/// Where the orchestrator is, and what the agent may ask of it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BridgeConfig {
    /// Whether runs get a bridge. The environment alone never switches it on.
    pub is_on: bool,
    /// The orchestrator's base URL.
    pub url: Option<String>,
    /// The run's real token, which stays on the host.
    pub token: Option<SecretString>,
    /// Whether to start from nothing, in place of Paperclip's names and routes.
    pub is_custom: bool,
    /// Paperclip's groups of routes that need a person's word.
    pub opt_in: Vec<String>,
    /// More routes, such as `POST /api/issues/*/comments`.
    pub routes: Vec<String>,
    /// More headers to let through.
    pub headers: Vec<String>,
    /// The header for the run's id.
    pub run_header: Option<String>,
    /// The agent's variable for the URL.
    pub url_variable: Option<String>,
    /// The agent's variable for its token.
    pub token_variable: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Keys {
    preset: Option<String>,
    url: Option<String>,
    token: Option<String>,
    opt_in: Option<Vec<String>>,
    routes: Option<Vec<String>>,
    headers: Option<Vec<String>>,
    run_header: Option<String>,
    url_variable: Option<String>,
    token_variable: Option<String>,
}

impl BridgeConfig {
    pub(super) fn apply(&mut self, value: Value) -> Result<()> {
        if !value.is_object() {
            let flag = bool::deserialize(Setting(value));
            self.is_on = flag.map_err(|error| Error::config(error.to_string()))?;
            return Ok(());
        }
        let json = value.to_string();
        let mut object = Object::parse(&json)?;
        let keys: Keys = object.take()?;
        object.finish()?;
        self.is_on = true;
        match keys.preset.map(|it| it.to_ascii_lowercase()).as_deref() {
            Some(preset @ ("paperclip" | "none")) => self.is_custom = preset == "none",
            Some(_) => return Err(Error::config("preset: expected paperclip or none")),
            None => {}
        }
        // Paperclip's token from the environment must not go to another orchestrator.
        if self.is_custom && (keys.url.is_none() || keys.token.is_none()) {
            return Err(Error::config("with no preset it needs its own url and token"));
        }
        lay(&mut self.url, keys.url);
        lay(&mut self.token, keys.token.map(SecretString::from));
        lay(&mut self.opt_in, keys.opt_in);
        lay(&mut self.routes, keys.routes);
        lay(&mut self.headers, keys.headers);
        lay(&mut self.run_header, keys.run_header);
        lay(&mut self.url_variable, keys.url_variable);
        lay(&mut self.token_variable, keys.token_variable);
        Ok(())
    }
}

impl Config {
    /// The callback bridge, if it is switched on.
    ///
    /// # Errors
    /// If its URL or token is missing, a setting is malformed, or `env` sets one of its variables.
    pub fn bridge(&self) -> Result<Option<Bridge>> {
        let own = &self.bridge;
        if !own.is_on {
            return Ok(None);
        }
        let Some((url, token)) = own.url.as_ref().zip(own.token.as_ref()) else {
            return Err(Error::config(
                "the bridge needs a url and a token; set them in `bridge`, or PAPERCLIP_API_URL and PAPERCLIP_API_KEY",
            ));
        };
        let mut bridge =
            if own.is_custom { Bridge::new(url, token) } else { Bridge::paperclip(url, token) }?;
        bridge = own.opt_in.iter().try_fold(bridge, |bridge, group| bridge.with_opt_in(group))?;
        bridge = own.routes.iter().try_fold(bridge, |bridge, route| bridge.with_route(route))?;
        bridge = own.headers.iter().try_fold(bridge, |bridge, name| bridge.with_header(name))?;
        bridge =
            own.run_header.iter().try_fold(bridge, |bridge, name| bridge.with_run_header(name))?;
        let [url, token] = bridge.variables().map(str::to_owned);
        let names = [
            own.url_variable.as_ref().unwrap_or(&url),
            own.token_variable.as_ref().unwrap_or(&token),
        ];
        if let Some(name) = names.into_iter().find(|name| self.env.contains_key(*name)) {
            return Err(Error::config(format!(
                "{name} is the bridge's to set; move it from `env` to `bridge`"
            )));
        }
        Ok(Some(bridge.with_variables(names[0], names[1])?))
    }
}
