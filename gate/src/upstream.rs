//! The connection from the host to an upstream.

use std::{io, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Request, Response, Uri, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use rustls::{ClientConfig, RootCertStore, crypto::aws_lc_rs};
use tokio::sync::OnceCell;

use crate::refusal::whole;
use crate::server::{Body, Failure};

const CONNECT_TIME: Duration = Duration::from_secs(30);

type Client = legacy::Client<HttpsConnector<HttpConnector>, Body>;

/// The host's connections to one server. It follows no redirect and uses no proxy.
#[derive(Debug)]
pub struct Upstream {
    url: Uri,
    /// Made on first use: reading the root certificates takes longer than starting a sandbox.
    client: OnceCell<Client>,
}

impl Upstream {
    /// For the server at `url`. It makes no connection yet.
    pub fn new(url: Uri) -> Self {
        Self { url, client: OnceCell::new() }
    }

    /// The server's URL.
    pub fn url(&self) -> &Uri {
        &self.url
    }

    /// Sends a request, and gives the body of a successful answer.
    ///
    /// # Errors
    /// If there is no answer, or it is no success, or it is over `limit` bytes.
    pub async fn fetch(&self, request: Request<String>, limit: usize) -> io::Result<Bytes> {
        let fetch = async {
            let response = self.send(request.map(whole)).await?;
            if !response.status().is_success() {
                return Err(format!("it answered {}", response.status()).into());
            }
            Ok(Limited::new(response.into_body(), limit).collect().await?.to_bytes())
        };
        fetch.await.map_err(|error: Failure| io::Error::other(describe(&*error)))
    }

    pub(crate) async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>, Failure> {
        let url = self.url.clone();
        let make = async || tokio::task::spawn_blocking(move || client(&url)).await?;
        Ok(self.client.get_or_try_init(make).await?.request(request).await?)
    }
}

fn client(upstream: &Uri) -> io::Result<Client> {
    let builder = HttpsConnectorBuilder::new();
    let builder = if upstream.scheme_str() == Some("https") {
        builder.with_provider_and_native_roots(aws_lc_rs::default_provider())?.https_only()
    } else {
        // A plain upstream must work on a machine that has no root certificates.
        let tls = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_root_certificates(RootCertStore::empty());
        builder.with_tls_config(tls.with_no_client_auth()).https_or_http()
    };
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIME));
    let connector = builder.enable_http1().wrap_connector(tcp);
    Ok(legacy::Client::builder(TokioExecutor::new()).pool_timer(TokioTimer::new()).build(connector))
}

/// Removes the headers that describe one connection, not the message.
pub(crate) fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let named: Vec<HeaderName> = headers
        .get_all(header::CONNECTION)
        .iter()
        .flat_map(|value| value.as_bytes().split(|byte| *byte == b','))
        .filter_map(|name| HeaderName::from_bytes(name.trim_ascii()).ok())
        .collect();
    let standard = [
        "connection",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ];
    for name in named.iter().map(HeaderName::as_str).chain(standard) {
        headers.remove(name);
    }
}

/// An error with its causes, since a client's own message says only that it failed.
pub(crate) fn describe(error: &(dyn std::error::Error + 'static)) -> String {
    let chain = std::iter::successors(Some(error), |error| error.source());
    chain.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
