//! The callback bridge that the settings describe.

use super::Config;
use crate::gate::Bridge;
use crate::sandbox::SecretString;
use crate::{Error, Result};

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
        let mut bridge = match own.is_custom {
            true if own.opt_in.is_empty() => Bridge::new(url, token)?,
            true => {
                return Err(Error::config("bridge: optIn is for Paperclip's preset; use routes"));
            }
            false => preset(url, token, &own.opt_in)?,
        };
        bridge = own.routes.iter().try_fold(bridge, |bridge, route| bridge.with_route(route))?;
        bridge = own.headers.iter().try_fold(bridge, |bridge, name| bridge.with_header(name))?;
        bridge =
            own.run_header.iter().try_fold(bridge, |bridge, name| bridge.with_run_header(name))?;
        let [url, token] = bridge.variables().map(str::to_owned);
        let url = own.url_variable.as_ref().unwrap_or(&url);
        let token = own.token_variable.as_ref().unwrap_or(&token);
        if let Some(name) = [url, token].into_iter().find(|name| self.env.contains_key(*name)) {
            return Err(Error::config(format!(
                "{name} is the bridge's to set; move it from `env` to `bridge`"
            )));
        }
        Ok(Some(bridge.with_variables(url, token)?))
    }
}

#[cfg(feature = "paperclip")]
fn preset(url: &str, token: &SecretString, opt_in: &[String]) -> Result<Bridge> {
    use crate::paperclip::BridgePreset;
    Ok(opt_in.iter().try_fold(Bridge::paperclip(url, token)?, |it, group| it.with_opt_in(group))?)
}

#[cfg(not(feature = "paperclip"))]
fn preset(_: &str, _: &SecretString, _: &[String]) -> Result<Bridge> {
    Err(Error::unsupported(
        "this build has no bridge to Paperclip; turn on the `paperclip` feature",
    ))
}
