//! Where calls go, and the connection there.

use std::net::IpAddr;
use std::time::Duration;

use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Matcher;
use reqwest::Url;
use tokio::sync::OnceCell;
use tonic::transport::{self, Certificate, Channel, ClientTlsConfig};

use crate::{Error, ErrorKind, Result, check};

const API_PORT: u16 = 9443;
const MAX_URL_BYTES: usize = 2048;
pub(crate) const CONNECT_TIME: Duration = Duration::from_secs(10);
pub(crate) const USER_AGENT: &str = concat!(env!("CARGO_PKG_NAME"), "/", env!("CARGO_PKG_VERSION"));
/// Far apart, so that commands whose output is not being read cannot stall the other calls.
const STREAM_WINDOW: u32 = 1 << 20;
const CONNECTION_WINDOW: u32 = 1 << 30;

/// An API endpoint that the key may be sent to: over TLS, or on loopback.
pub(crate) struct Endpoint {
    /// Always with its scheme and port, so that one endpoint has one spelling.
    pub(crate) url: String,
    /// Where a key is exchanged for a token.
    pub(crate) console: String,
    pub(crate) tls: bool,
    pub(crate) is_loopback: bool,
    channel: OnceCell<Channel>,
}

impl Endpoint {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let malformed = || {
            Error::invalid(
                "the boxd URL must be like https://host[:port], with no user, password, path or query",
            )
        };
        let text = text.trim();
        let (scheme, rest) = text.split_once("://").map_or((None, text), |(a, b)| (Some(a), b));
        let authority = rest.trim_end_matches('/');
        if text.len() > MAX_URL_BYTES || authority.contains(['/', '\\', '@', '?', '#']) {
            return Err(malformed());
        }
        let url = Url::parse(&format!("https://{authority}")).map_err(|_| malformed())?;
        let host = url.host_str().ok_or_else(malformed)?;
        // `Url` hides a stated 443, and here a missing port means another.
        let port = url.port().unwrap_or(if authority.ends_with(":443") { 443 } else { API_PORT });
        let address: Option<IpAddr> = host.trim_matches(['[', ']']).parse().ok();
        let is_loopback =
            host == "localhost" || address.is_some_and(|ip| ip.to_canonical().is_loopback());
        let tls = match scheme {
            Some("https") => true,
            Some("http") => false,
            Some(_) => return Err(malformed()),
            None => !is_loopback,
        };
        check::ensure(tls || is_loopback, || {
            format!("the boxd API key would go to {host} in plain text; use an https:// URL")
        })?;
        let url = format!("{}://{host}:{port}", if tls { "https" } else { "http" });
        // The console is on the same port only for a development server.
        let same = host == "localhost" || address.is_some() || host.starts_with("app.");
        let origin = if same { url.clone() } else { format!("https://app.{host}") };
        let console = format!("{origin}/api/v1/auth/token");
        Ok(Self { url, console, tls, is_loopback, channel: OnceCell::new() })
    }

    /// Made at first use, since it needs a runtime. It connects again by itself.
    pub(crate) async fn channel(&self, roots: &[Vec<u8>]) -> Result<Channel> {
        let made = self.channel.get_or_try_init(|| async { self.connect(roots) }).await;
        made.cloned().map_err(|error| {
            let message = format!(
                "cannot set up a connection to {}; check that root certificates are installed",
                self.url
            );
            Error::new(ErrorKind::Unavailable, message).with_source(error)
        })
    }

    fn connect(&self, roots: &[Vec<u8>]) -> Result<Channel, transport::Error> {
        // No `timeout` here: it would fail a quiet command, yet never bound a stream's body.
        let mut endpoint = transport::Endpoint::from_shared(self.url.clone())?
            .user_agent(USER_AGENT)?
            .connect_timeout(CONNECT_TIME)
            .http2_keep_alive_interval(Duration::from_secs(45))
            .keep_alive_timeout(Duration::from_secs(20))
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW);
        if self.tls {
            let added = roots.iter().map(Certificate::from_pem);
            let tls = ClientTlsConfig::new().timeout(CONNECT_TIME).ca_certificates(added);
            endpoint = match endpoint.clone().tls_config(tls.clone().with_native_roots()) {
                // A system without roots of its own can do with the added ones.
                Err(_) if !roots.is_empty() => endpoint.tls_config(tls)?,
                configured => configured?,
            };
        }
        // The same variables as for the exchange of keys, which reqwest reads itself.
        let via = Matcher::from_env().intercept(endpoint.uri()).filter(|_| !self.is_loopback);
        let Some(via) = via else { return Ok(endpoint.connect_lazy()) };
        let mut tcp = HttpConnector::new();
        tcp.set_nodelay(true);
        let tunnel = Tunnel::new(via.uri().clone(), tcp);
        let tunnel = via.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
        Ok(endpoint.connect_with_connector_lazy(tunnel))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_read_as_the_sdks_read_them() {
        for (text, url, console) in [
            ("Boxd.test", "https://boxd.test:9443", "https://app.boxd.test"),
            ("https://boxd.test:443/", "https://boxd.test:443", "https://app.boxd.test"),
            ("localhost:1", "http://localhost:1", "http://localhost:1"),
            ("https://[::1]", "https://[::1]:9443", "https://[::1]:9443"),
        ] {
            let endpoint = Endpoint::parse(text).unwrap();
            assert_eq!(endpoint.url, url);
            assert_eq!(endpoint.console, format!("{console}/api/v1/auth/token"));
        }
    }
}
