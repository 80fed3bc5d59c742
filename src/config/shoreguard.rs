use crate::runner::settings::kinds::{secret, switch, word, words};
use crate::runner::settings::{Rule, key};
use crate::sandbox::{ProxyConfig, SecretString};

sandlease_runner::declare_settings! {
    /// Where a ShoreGuard server is, and what its sandboxes are made of.
    ShoreGuardConfig {
        #[cfg_attr(not(feature = "shoreguard"), expect(dead_code))]
        pub(super) uplink: ProxyConfig,
    }
    /// The server's base URL.
    url: Option<String> => [key("shoreguardUrl", word("URL"))];
    /// A key with the operator role.
    api_key: Option<SecretString> => [key("shoreguardApiKey", secret()).with([Rule::Secret])];
    /// The gateway's name on that server.
    gateway: Option<String> => [key("gateway", word("NAME"))];
    /// The image, in place of the gateway's default.
    image: Option<String> => [key("sandboxImage", word("NAME"))];
    /// The OpenShell providers whose credentials a sandbox gets.
    providers: Vec<String> => [key("providers", words("NAME"))];
    /// Whether a sandbox needs a GPU.
    gpu: bool => [key("gpu", switch())];
}

impl ShoreGuardConfig {
    /// The client and the gateway's name. It makes no request.
    ///
    /// # Errors
    /// If the URL, the key or the gateway is missing or malformed.
    #[cfg(feature = "shoreguard")]
    pub fn client(&self) -> crate::Result<(crate::shoreguard::Client, &str)> {
        let url = super::required(&self.url, "shoreguardUrl, or SHOREGUARD_URL")?;
        let key = super::required(&self.api_key, "shoreguardApiKey, or SHOREGUARD_API_KEY")?;
        let gateway = super::required(&self.gateway, "gateway")?;
        let client = crate::shoreguard::Client::builder(url, key.clone());
        let client = client.with_root_certificate(self.uplink.certificates()?).build();
        Ok((client.map_err(crate::sandbox::Error::from)?, gateway))
    }
}
