use crate::runner::settings::kinds::{number, secret, word};
use crate::runner::settings::{Rule, key};
use crate::sandbox::{ProxyConfig, SecretString};

sandlease_runner::declare_settings! {
    /// A boxd account, and what its machines are made of.
    BoxdConfig {
        /// The endpoint of a region, in place of the home one.
        pub url: Option<String>,
        /// Whether `BOXD_REGION` is set, which must not quietly give the home region.
        #[cfg_attr(not(feature = "boxd"), expect(dead_code))]
        pub(super) is_region_asked: bool,
        #[cfg_attr(not(feature = "boxd"), expect(dead_code))]
        pub(super) uplink: ProxyConfig,
    }
    /// The API key.
    api_key: Option<SecretString> => [key("apiKey", secret()).with([Rule::Secret])];
    /// The org, in place of the key's own.
    org: Option<String> => [key("org", word("NAME"))];
    /// The snapshot to start from, in place of the default image.
    snapshot: Option<String> => [key("snapshot", word("NAME"))];
    /// The size: 1, 2, 4 or 8. A snapshot has a size of its own.
    vcpu: Option<u32> => [key("vcpu", number(1..=u32::MAX).optional()).with([Rule::ZeroUnsets])];
}

impl BoxdConfig {
    /// The client. It makes no request.
    ///
    /// # Errors
    /// If the key is missing, the URL is malformed, or there is both a size and a snapshot.
    #[cfg(feature = "boxd")]
    pub fn client(&self) -> crate::Result<crate::boxd::Client> {
        use crate::Error;
        use crate::boxd::{Client, ClientBuilder};
        if self.is_region_asked && self.url.is_none() {
            return Err(Error::config(
                "BOXD_REGION is not used; set BOXD_BASE_URL to that region's endpoint",
            ));
        }
        if self.vcpu.is_some() && self.snapshot.is_some() {
            return Err(Error::config("a snapshot has a size of its own; remove vcpu or snapshot"));
        }
        let builder =
            Client::builder(super::required(&self.api_key, "apiKey, or BOXD_API_KEY")?.clone());
        let builder = self.url.iter().fold(builder, ClientBuilder::with_url);
        let builder = self.org.iter().fold(builder, ClientBuilder::with_org);
        let roots = Some(self.uplink.certificates()?).filter(|pem| !pem.is_empty());
        let builder = roots.into_iter().fold(builder, ClientBuilder::with_root_certificate);
        Ok(builder.build().map_err(crate::sandbox::Error::from)?)
    }
}
