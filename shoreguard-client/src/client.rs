use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use reqwest::{Method, Url, redirect};
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::wire::open_enum;
use crate::{Error, ErrorKind, Result, check};

/// The server closes an idle connection after 5 seconds, and a write that met that is lost.
const IDLE_TIME: Duration = Duration::from_secs(2);
const CONNECT_TIME: Duration = Duration::from_secs(10);
const MAX_URL_BYTES: usize = 2048;
const MAX_KEY_BYTES: usize = 1024;

/// A ShoreGuard server and the key to it. Clones share their connections.
#[derive(Clone, derive_more::Debug)]
#[debug("Client {{ url: {:?}, .. }}", self.url())]
pub struct Client(pub(crate) Arc<Settings>);

pub(crate) struct Settings {
    pub(crate) http: reqwest::Client,
    pub(crate) url: Url,
    pub(crate) key: SecretString,
    pub(crate) timeout: Duration,
    pub(crate) retries: u32,
}

/// Sets up a [`Client`].
#[derive(Clone, derive_setters::Setters, derive_more::Debug)]
// The URL is unchecked so far, and may hold a password.
#[debug("ClientBuilder {{ .. }}")]
#[setters(prefix = "with_")]
#[must_use]
pub struct ClientBuilder {
    #[setters(skip)]
    url: String,
    #[setters(skip)]
    key: SecretString,
    #[setters(skip)]
    roots: Vec<u8>,
    /// How long one request may take, long polls aside. The default is 60 seconds.
    timeout: Duration,
    /// How often a request is repeated at most. The default is 4. Unless it is 0, a 429 does not
    /// count, and is waited out for up to 3 minutes.
    retries: u32,
}

/// The server's view of itself.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Health {
    /// `ready`, even while its gateways are down.
    pub status: String,
    /// Its own checks, by name.
    #[serde(default)]
    pub checks: BTreeMap<String, Value>,
}

open_enum! {
    /// What a key may do.
    Role {
        /// Reads.
        Viewer = "viewer",
        /// Also creates, runs commands, deletes and approves.
        Operator = "operator",
        /// Also manages gateways and webhooks.
        Admin = "admin",
    }
}

impl ClientBuilder {
    /// Trusts these PEM certificates as well as the system's roots.
    pub fn with_root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.roots.extend(pem.into().into_iter().chain([b'\n']));
        self
    }

    /// Makes the client, and no connection yet. The proxy variables apply, except to loopback.
    ///
    /// # Errors
    /// `InvalidInput` for a malformed URL or key. The message repeats neither.
    pub fn build(self) -> Result<Client> {
        let url = Url::parse(self.url.trim()).ok().filter(is_base_url).ok_or_else(|| {
            Error::invalid(
                "the ShoreGuard URL must be like https://host[:port][/path], with no user, \
                 password or query",
            )
        })?;
        let key = self.key.expose_secret().trim();
        let plain = key.bytes().all(|byte| byte.is_ascii_graphic());
        check::ensure(plain && (1..=MAX_KEY_BYTES).contains(&key.len()), || {
            "the ShoreGuard API key is empty or malformed; copy it again".to_owned()
        })?;

        let roots = reqwest::Certificate::from_pem_bundle(&self.roots)
            .map_err(|_| Error::invalid("a root certificate must be PEM text"))?;
        let mut http = reqwest::Client::builder()
            .tls_certs_merge(roots)
            .user_agent(concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .http1_only()
            .connect_timeout(CONNECT_TIME)
            .pool_idle_timeout(IDLE_TIME);
        if is_loopback(&url) {
            http = http.no_proxy();
            if url.scheme() == "http" {
                // Nothing here uses TLS, so a machine without root certificates will do.
                http = http.tls_certs_only([]);
            }
        }
        let http = http.build().map_err(|error| {
            let message = "cannot set up TLS; check that root certificates are installed";
            Error::new(ErrorKind::Unavailable, message).with_source(error)
        })?;
        let Self { timeout, retries, .. } = self;
        Ok(Client(Arc::new(Settings { http, url, key: key.into(), timeout, retries })))
    }
}

fn is_base_url(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
        && url.as_str().len() <= MAX_URL_BYTES
        && url.username().is_empty()
        && url.password().or(url.query()).or(url.fragment()).is_none()
}

fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
    host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.to_canonical().is_loopback())
}

impl Client {
    /// Starts from the server's base URL and an API key (`sg_…`).
    pub fn builder(url: impl Into<String>, key: SecretString) -> ClientBuilder {
        ClientBuilder {
            url: url.into(),
            key,
            roots: Vec::new(),
            timeout: Duration::from_secs(60),
            retries: 4,
        }
    }

    /// The base URL, with no slash at the end.
    pub fn url(&self) -> &str {
        self.0.url.as_str().trim_end_matches('/')
    }

    /// The server's readiness. It needs no valid key.
    ///
    /// # Errors
    /// `Unavailable` if the server is not ready.
    pub async fn health(&self) -> Result<Health> {
        self.call(Method::GET, &["readyz"]).json().await
    }

    /// The server's version, such as `0.40.0`. It needs no valid key.
    #[expect(clippy::missing_errors_doc, reason = "it adds none to those of any call")]
    pub async fn version(&self) -> Result<String> {
        self.call(Method::GET, &["version"]).field("version").await
    }

    /// The role of our key.
    ///
    /// # Errors
    /// `Unauthenticated` if the server does not know the key.
    pub async fn role(&self) -> Result<Role> {
        #[derive(Deserialize)]
        struct Reply {
            authenticated: bool,
            role: Option<Role>,
        }
        let reply: Reply = self.call(Method::GET, &["api", "auth", "check"]).json().await?;
        reply.role.filter(|_| reply.authenticated).ok_or_else(|| {
            let message = "ShoreGuard does not accept the API key; check the key";
            Error::new(ErrorKind::Unauthenticated, message)
        })
    }
}
