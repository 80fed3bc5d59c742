use std::sync::Arc;
use std::time::Duration;

use reqwest::Certificate;
use secrecy::{ExposeSecret, SecretString};
use tokio::sync::Mutex;

use crate::auth::{Auth, Bearer};
use crate::{Endpoint, Error, Result, check};

const DEFAULT_URL: &str = "https://boxd.sh:9443";
const MAX_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
const MAX_PEM_BYTES: usize = 1 << 20;

/// A boxd account in one region. Clones share their connection and their token.
///
/// The connection lives on the Tokio runtime of the first call.
#[derive(Clone, derive_more::Debug)]
#[debug("Client {{ url: {:?}, org: {:?}, .. }}", self.url(), self.org())]
pub struct Client {
    pub(crate) settings: Arc<Settings>,
    pub(crate) endpoint: Arc<Endpoint>,
}

pub(crate) struct Settings {
    pub(crate) key: Bearer,
    /// The endpoint for what concerns the whole account.
    pub(crate) home: Arc<Endpoint>,
    /// Held through an exchange, so that all callers share one.
    pub(crate) auth: Mutex<Auth>,
    pub(crate) org: String,
    pub(crate) roots: Vec<Vec<u8>>,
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
    key: SecretString,
    /// The API's endpoint. The default is `https://boxd.sh:9443`. A missing port means 9443, and
    /// a missing scheme means TLS except on loopback.
    #[setters(into)]
    url: String,
    /// The org to act in, which must be the key's. The default, or an empty name, is that one.
    #[setters(into)]
    org: String,
    #[setters(skip)]
    roots: Vec<Vec<u8>>,
    /// How long one request may take, up to a day. The default is 60 seconds. It never applies to
    /// a command, which has [its own](crate::Exec::with_timeout).
    timeout: Duration,
    /// How often a request is repeated at most. The default is 2.
    retries: u32,
}

impl ClientBuilder {
    /// Trusts these PEM certificates, up to 1 MiB, as well as the system's roots.
    pub fn with_root_certificate(mut self, pem: impl Into<Vec<u8>>) -> Self {
        self.roots.push(pem.into());
        self
    }

    /// Makes the client. It does no I/O and needs no runtime. The proxy variables apply, except to
    /// loopback.
    ///
    /// # Errors
    /// `InvalidInput` for a malformed setting, or a URL that would send the key off this computer
    /// in plain text. The message repeats neither the URL nor the key.
    pub fn build(self) -> Result<Client> {
        let Self { key, url, org, roots, timeout, retries } = self;
        let endpoint = Arc::new(Endpoint::parse(&url)?);
        let org = org.trim().to_owned();
        if !org.is_empty() {
            check::reference("the boxd org", &org)?;
        }
        check::ensure(!timeout.is_zero() && timeout <= MAX_TIMEOUT, || {
            "the timeout of a request must be above zero and a day at most".to_owned()
        })?;
        let is_pem = |pem: &[u8]| Certificate::from_pem_bundle(pem).is_ok_and(|it| !it.is_empty());
        check::ensure(roots.iter().all(|pem| pem.len() <= MAX_PEM_BYTES && is_pem(pem)), || {
            "a root certificate must be PEM text of 1 MiB at most".to_owned()
        })?;
        let key = Bearer::new(key.expose_secret().trim(), 0).ok_or_else(|| {
            Error::invalid("the boxd API key is empty or malformed; copy it again")
        })?;
        let (home, auth) = (endpoint.clone(), Mutex::default());
        let settings = Settings { key, home, auth, org, roots, timeout, retries };
        Ok(Client { settings: Arc::new(settings), endpoint })
    }
}

impl Client {
    /// Starts from an API key (`bxd_…`).
    pub fn builder(key: SecretString) -> ClientBuilder {
        ClientBuilder {
            key,
            url: DEFAULT_URL.to_owned(),
            org: String::new(),
            roots: Vec::new(),
            timeout: Duration::from_secs(60),
            retries: 2,
        }
    }

    /// The endpoint of this client's region, with its scheme and port.
    pub fn url(&self) -> &str {
        &self.endpoint.url
    }

    /// The org that it acts in, if one was named.
    pub fn org(&self) -> Option<&str> {
        Some(self.settings.org.as_str()).filter(|org| !org.is_empty())
    }

    pub(crate) fn at_home(&self) -> Self {
        Self { settings: self.settings.clone(), endpoint: self.settings.home.clone() }
    }
}
