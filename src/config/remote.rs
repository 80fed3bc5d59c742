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

/// A boxd account, and what its machines are made of.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct BoxdConfig {
    /// The endpoint of a region, in place of the home one.
    pub url: Option<String>,
    /// The API key.
    pub api_key: Option<SecretString>,
    /// The org, in place of the key's own.
    pub org: Option<String>,
    /// The snapshot to start from, in place of the default image.
    pub snapshot: Option<String>,
    /// The size: 1, 2, 4 or 8. A snapshot has a size of its own.
    pub vcpu: Option<u32>,
    /// Whether `BOXD_REGION` is set, which must not quietly give the home region.
    #[cfg_attr(not(feature = "boxd"), expect(dead_code))]
    pub(super) is_region_asked: bool,
}

#[cfg(feature = "boxd")]
impl BoxdConfig {
    /// The client. It makes no request.
    ///
    /// # Errors
    /// If the key is missing, the URL is malformed, or there is both a size and a snapshot.
    pub fn client(&self) -> Result<crate::boxd::Client> {
        use crate::boxd::{Client, ClientBuilder};
        if self.is_region_asked && self.url.is_none() {
            return Err(Error::config(
                "BOXD_REGION is not used; set BOXD_BASE_URL to that region's endpoint",
            ));
        }
        if self.vcpu.is_some() && self.snapshot.is_some() {
            return Err(Error::config("a snapshot has a size of its own; remove vcpu or snapshot"));
        }
        let builder = Client::builder(required(&self.api_key, "apiKey, or BOXD_API_KEY")?.clone());
        let builder = self.url.iter().fold(builder, ClientBuilder::with_url);
        let builder = self.org.iter().fold(builder, ClientBuilder::with_org);
        Ok(builder.build().map_err(crate::sandbox::Error::from)?)
    }
}

#[cfg(any(feature = "boxd", feature = "shoreguard"))]
fn required<'a, T>(setting: &'a Option<T>, name: &str) -> Result<&'a T> {
    setting.as_ref().ok_or_else(|| Error::config(format!("this provider needs the setting {name}")))
}

impl Config {
    pub(super) fn remote_provider(&self) -> Result<Arc<dyn SandboxProvider>> {
        self.check_remote()?;
        match self.provider {
            #[cfg(feature = "shoreguard")]
            super::Provider::ShoreGuard => {
                let (client, gateway) = self.shoreguard.client()?;
                Ok(Arc::new(crate::shoreguard::ShoreGuardProvider::new(client, gateway)))
            }
            #[cfg(feature = "boxd")]
            super::Provider::Boxd => {
                Ok(Arc::new(crate::boxd::BoxdProvider::new(self.boxd.client()?)))
            }
            other => Err(Error::unsupported(format!(
                "this build has no {other} provider; turn on sandlease's `{other}` feature"
            ))),
        }
    }
}
