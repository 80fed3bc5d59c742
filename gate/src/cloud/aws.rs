//! AWS's credential chain and signature.

use std::time::SystemTime;

use aws_config::Region;
use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::meta::credentials::CredentialsProviderChain;
use aws_config::meta::region::ProvideRegion;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use futures::FutureExt;
use http::request::Parts;

use super::signer::{Fetched, Login, Signer};
use crate::server::Failure;

impl Signer {
    /// Signs for Bedrock as `AWS_PROFILE`, or else with the keys among `variables`, or else by AWS's
    /// own chain. That is Claude Code's order.
    pub fn aws(region: &str, variables: impl Fn(&str) -> Option<String>) -> Self {
        let (region, profile) = (Region::new(region.to_owned()), variables("AWS_PROFILE"));
        let keys = variables("AWS_ACCESS_KEY_ID").zip(variables("AWS_SECRET_ACCESS_KEY"));
        let token = variables("AWS_SESSION_TOKEN");
        let keys = keys.map(|(id, secret)| Credentials::new(id, secret, token, None, "variables"));
        Self::new(move || Box::pin(fetch(region.clone(), profile.clone(), keys.clone())))
    }

    /// The region of this profile in AWS's files.
    pub fn aws_region(profile: &str) -> Option<String> {
        let provider = ProfileFileRegionProvider::builder().profile_name(profile).build();
        // It only reads a file, and so never waits.
        Some(tokio::task::unconstrained(provider.region()).now_or_never()??.to_string())
    }
}

/// A new chain each time, as one reads its files once, and other tools renew those.
async fn fetch(region: Region, profile: Option<String>, keys: Option<Credentials>) -> Fetched {
    let rest = DefaultCredentialsChain::builder().region(region.clone());
    let keys = match (profile, keys) {
        (Some(profile), _) => {
            let config = ProviderConfig::default().with_region(Some(region.clone()));
            let own = ProfileFileCredentialsProvider::builder().configure(&config);
            let chain =
                CredentialsProviderChain::first_try("profile", own.profile_name(&profile).build());
            chain
                .or_else("rest", rest.profile_name(&profile).build().await)
                .provide_credentials()
                .await?
        }
        (None, Some(keys)) => keys,
        (None, None) => rest.build().await.provide_credentials().await?,
    };
    let end = keys.expiry();
    Ok((Box::new((keys, region)), end))
}

impl Login for (Credentials, Region) {
    fn sign(&self, head: &mut Parts, body: &[u8]) -> Result<(), Failure> {
        let url = head.uri.to_string();
        let is_runtime = url.contains("/model/") || url.contains("bedrock-runtime");
        let service = if is_runtime { "bedrock" } else { "bedrock-mantle" };
        let (identity, region) = (self.0.clone().into(), self.1.as_ref());
        let params = SigningParams::builder().identity(&identity).region(region).name(service);
        let params = params.time(SystemTime::now()).settings(SigningSettings::default()).build()?;
        // AWS wants these signed. A proxy may change the others.
        let own = head.headers.iter().filter(|(name, _)| name.as_str().starts_with("x-amz"));
        let own = own.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let request = SignableRequest::new("POST", url, own, SignableBody::Bytes(body))?;
        for header in sign(request, &params.into())?.into_parts().0.into_parts().0 {
            head.headers.insert(header.name(), header.value().parse()?);
        }
        Ok(())
    }
}
