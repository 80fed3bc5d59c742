use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt, stream};
use reqwest::Method;
use secrecy::{ExposeSecret, SecretString};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::http::Call;
use crate::wire::{Page, open_enum};
use crate::{Client, Error, ErrorKind, Result, check};

/// The most that the server gives. Pages go by offset, so a deletion between two hides an item.
const PAGE_SIZE: usize = 1000;
const MAX_PAGES: usize = 1000;

/// One OpenShell gateway behind a server.
#[derive(Clone, Debug)]
pub struct Gateway {
    pub(crate) client: Client,
    name: String,
}

/// A gateway as the server last saw it.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct GatewayInfo {
    /// The name it is registered under.
    pub name: String,
    /// Its address.
    #[serde(default)]
    pub endpoint: String,
    /// Whether the server can reach it.
    pub status: GatewayStatus,
    /// Its OpenShell version. Only [`Gateway::info`] gives it, while it is connected.
    pub version: Option<String>,
}

open_enum! {
    /// Whether the server can reach a gateway.
    GatewayStatus {
        /// It can.
        Connected = "connected",
        /// It once could.
        Unreachable = "unreachable",
        /// It has no connection.
        Offline = "offline",
    }
}

impl Client {
    /// The registered gateways.
    #[expect(clippy::missing_errors_doc, reason = "it adds none to those of any call")]
    pub async fn gateways(&self) -> Result<Vec<GatewayInfo>> {
        Ok(self.call(Method::GET, &["api", "gateway", "list"]).json::<Page<_>>().await?.items)
    }

    /// The handle for a gateway. It makes no request.
    pub fn gateway(&self, name: impl Into<String>) -> Gateway {
        Gateway { client: self.clone(), name: name.into() }
    }
}

impl Gateway {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its state and version. A gateway that is down is no error.
    ///
    /// # Errors
    /// `UnknownGateway` if it is not registered.
    pub async fn info(&self) -> Result<GatewayInfo> {
        let info = self.client.call(Method::GET, &["api", "gateway", &self.name, "info"]);
        let error = match info.json().await {
            Err(error) if error.kind() != ErrorKind::Unauthenticated => error,
            info => return info,
        };
        // That route answers an unknown name with a 500.
        Err(self.client.unless_unknown(error, &self.name, &self.client.gateways().await?))
    }

    pub(crate) fn call<'a>(&'a self, method: Method, path: &[&'a str]) -> Call<'a> {
        self.client.call(method, &["api", "gateways", &self.name]).under(path)
    }

    pub(crate) fn paged<T>(&self, list: &'static str) -> BoxStream<'static, Result<T>>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let next_page = move |next: Option<(Self, usize)>| async move {
            let Some((gateway, page)) = next else { return Ok(None) };
            if page == MAX_PAGES {
                let message = format!("the list of {list} does not end; check the server");
                return Err(Error::new(ErrorKind::Protocol, message));
            }
            let call = gateway.call(Method::GET, &[list]).query("limit", PAGE_SIZE);
            let Page { items } = call.query("offset", page * PAGE_SIZE).json::<Page<T>>().await?;
            let next = (items.len() >= PAGE_SIZE).then_some((gateway, page + 1));
            Ok(Some((stream::iter(items).map(Ok), next)))
        };
        stream::try_unfold(Some((self.clone(), 0)), next_page).try_flatten().boxed()
    }
}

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
