//! The settings of remote providers.

use std::sync::Arc;

use super::Config;
use crate::{
    Error, Result,
    sandbox::{SandboxProvider, SecretString},
};

/// Where a ShoreGuard server is, and what its sandboxes are made of.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ShoreGuardConfig {
    /// The server's base URL.
    pub url: Option<String>,
    /// A key with the operator role.
    pub api_key: Option<SecretString>,
    /// The gateway's name on that server.
    pub gateway: Option<String>,
    /// The image, in place of the gateway's default.
    pub image: Option<String>,
    /// The OpenShell providers whose credentials a sandbox gets.
    pub providers: Vec<String>,
    /// Whether a sandbox needs a GPU.
    pub gpu: bool,
}

#[cfg(feature = "shoreguard")]
impl ShoreGuardConfig {
    /// The client and the gateway's name. It makes no request.
    ///
    /// # Errors
    /// If the URL, the key or the gateway is missing or malformed.
    pub fn client(&self) -> Result<(crate::shoreguard::Client, &str)> {
        let url = required(&self.url, "shoreguardUrl, or SHOREGUARD_URL")?;
        let key = required(&self.api_key, "shoreguardApiKey, or SHOREGUARD_API_KEY")?;
        let gateway = required(&self.gateway, "gateway")?;
        let client = crate::shoreguard::Client::builder(url, key.clone()).build();
        Ok((client.map_err(crate::sandbox::Error::from)?, gateway))
    }
}

#[cfg(feature = "shoreguard")]
fn required<'a, T>(setting: &'a Option<T>, name: &str) -> Result<&'a T> {
    setting.as_ref().ok_or_else(|| Error::config(format!("this provider needs the setting {name}")))
}

impl Config {
    pub(super) fn remote_provider(&self) -> Result<Arc<dyn SandboxProvider>> {
        match self.provider {
            #[cfg(feature = "shoreguard")]
            super::Provider::ShoreGuard => {
                let (client, gateway) = self.shoreguard.client()?;
                Ok(Arc::new(crate::shoreguard::ShoreGuardProvider::new(client, gateway)))
            }
            other => Err(Error::unsupported(format!(
                "this build has no {other} provider; turn on sandlease's `{other}` feature"
            ))),
        }
    }
}
