use futures::stream::BoxStream;
use reqwest::Method;
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::json;

use crate::{Gateway, Result, check};

/// An OpenShell provider: a credential that the gateway keeps. A sandbox that it is attached to
/// sees a placeholder, which its proxy swaps for the credential.
#[derive(Clone, Debug, Deserialize)]
#[non_exhaustive]
pub struct CredentialProvider {
    /// Its name.
    pub name: String,
    /// Its type, such as `claude` or `github`, which decides the credential's variable.
    #[serde(default, rename = "type")]
    pub kind: String,
}

impl Gateway {
    /// All its providers, fetched a thousand at a time.
    pub fn providers(&self) -> BoxStream<'static, Result<CredentialProvider>> {
        self.paged("providers")
    }

    /// One provider.
    ///
    /// # Errors
    /// `NotFound` if there is none of this name.
    pub async fn provider(&self, name: &str) -> Result<CredentialProvider> {
        self.call(Method::GET, &["providers", name]).json().await
    }

    /// Stores a key of up to 512 characters as a provider of the type `kind`.
    ///
    /// # Errors
    /// `Conflict` if the name is taken.
    pub async fn create_provider(
        &self,
        name: &str,
        kind: &str,
        key: &SecretString,
    ) -> Result<CredentialProvider> {
        check::segment(name)?;
        check::at_most("characters in the key", key.expose_secret().chars().count(), 512)?;
        let body = json!({"name": name, "type": kind, "api_key": key.expose_secret()});
        self.call(Method::POST, &["providers"]).body(&body).json().await
    }

    /// Deletes a provider.
    ///
    /// # Errors
    /// If the gateway refuses, as it may while a sandbox has the provider attached.
    pub async fn delete_provider(&self, name: &str) -> Result<()> {
        self.call(Method::DELETE, &["providers", name]).send().await.map(drop)
    }
}
