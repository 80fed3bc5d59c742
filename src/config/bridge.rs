//! The settings of the callback bridge.

use super::{Config, json::Setting};
use crate::{Error, Result, gate::Bridge, sandbox::SecretString};

const KEYS: [&str; 9] = [
    "preset",
    "url",
    "token",
    "optIn",
    "routes",
    "headers",
    "runHeader",
    "urlVariable",
    "tokenVariable",
];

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

impl BridgeConfig {
    pub(super) fn set(&mut self, setting: &Setting) -> Result<()> {
        let Some(object) = setting.0.as_object() else {
            self.is_on = setting.flag()?;
            return Ok(());
        };
        self.is_on = true;
        for (name, value) in object {
            let (key, setting) =
                (super::file::known_key(name, KEYS.into_iter())?, Setting(value.clone()));
            if !setting.is_blank() {
                self.set_one(key, &setting).map_err(|error| error.within(key))?;
            }
        }
        // Paperclip's token from the environment must not go to another orchestrator.
        let has = |key: &str| {
            object.iter().any(|(name, it)| {
                name.trim().eq_ignore_ascii_case(key) && !Setting(it.clone()).is_blank()
            })
        };
        if self.is_custom && !(has("url") && has("token")) {
            return Err(Error::config("with no preset it needs its own url and token"));
        }
        Ok(())
    }

    fn set_one(&mut self, key: &str, setting: &Setting) -> Result<()> {
        match key {
            "preset" => match setting.text()?.to_ascii_lowercase().as_str() {
                preset @ ("paperclip" | "none") => self.is_custom = preset == "none",
                _ => return Err(Error::config("expected paperclip or none")),
            },
            "url" => self.url = Some(setting.text()?),
            "token" => self.token = Some(setting.text()?.into()),
            "optIn" => self.opt_in = setting.list()?,
            "routes" => self.routes = setting.list()?,
            "headers" => self.headers = setting.list()?,
            "runHeader" => self.run_header = Some(setting.text()?),
            "urlVariable" => self.url_variable = Some(setting.text()?),
            _ => self.token_variable = Some(setting.text()?),
        }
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
