//! The connection from the host to an upstream.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderName, Request, Response, StatusCode, Uri, header};
use http_body_util::BodyExt;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use reqwest::{Certificate, Client, Proxy, redirect};
use sandlease_sandbox_core::ProxyConfig;
use tokio::sync::OnceCell;

use crate::refusal::whole;
use crate::route::held;
use crate::server::{Body, Failure};

const CONNECT_TIME: Duration = Duration::from_secs(10);

/// The host's connections to one server. It follows no redirect.
#[derive(Debug)]
pub struct Upstream {
    url: Uri,
    uplink: ProxyConfig,
    /// Made on first use: reading the root certificates takes longer than starting a sandbox.
    client: OnceCell<Client>,
}

impl Upstream {
    /// For the server at `url`, reached by way of `uplink`. It makes no connection yet.
    pub fn new(url: Uri, uplink: ProxyConfig) -> Self {
        Self { url, uplink, client: OnceCell::new() }
    }

    /// The server's URL.
    pub fn url(&self) -> &Uri {
        &self.url
    }

    /// Whether it is reached through the uplink's proxy.
    ///
    /// # Errors
    /// If that proxy's URL is malformed.
    pub fn has_proxy(&self) -> io::Result<bool> {
        Ok(proxy_for(&self.uplink, &self.url)?.is_some())
    }

    /// Checks that the server answers at all. It sends no credential.
    ///
    /// # Errors
    /// The cause, such as an unknown name, a bad certificate or a proxy that refuses.
    pub async fn reach(&self) -> io::Result<()> {
        let ask = async { self.send(Request::head(&self.url).body(whole(""))?).await.map(drop) };
        let asked = tokio::time::timeout(CONNECT_TIME * 2, ask).await?;
        asked.map_err(|error| io::Error::other(describe(&*error)))
    }

    /// Sends a request, and gives the body of a successful answer.
    ///
    /// # Errors
    /// If there is no answer, or it is no success, or it is over `limit` bytes.
    pub async fn fetch(&self, request: Request<String>, limit: usize) -> io::Result<Bytes> {
        let request = request.map(whole);
        let fetch = async {
            let response = self.send(request).await?;
            if !response.status().is_success() {
                return Err(format!("it answered {}", response.status()).into());
            }
            held(response.into_body(), limit).await
        };
        fetch.await.map_err(|error: Failure| io::Error::other(describe(&*error)))
    }

    pub(crate) async fn send(&self, request: Request<Body>) -> Result<Response<Body>, Failure> {
        let request = reqwest::Request::try_from(request.map(reqwest::Body::wrap))?;
        let make = async || {
            let (url, uplink) = (self.url.clone(), self.uplink.clone());
            tokio::task::spawn_blocking(move || client(&url, &uplink)).await?
        };
        let client = self.client.get_or_try_init(make).await?;
        let sent = client.execute(request).await;
        let response = Response::from(sent.map_err(reqwest::Error::without_url)?);
        if response.status() == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            return Err("the proxy wants a user and a password; check those in HTTP_PROXY".into());
        }
        Ok(response.map(|body: reqwest::Body| body.map_err(Into::into).boxed()))
    }
}

fn client(url: &Uri, uplink: &ProxyConfig) -> Result<Client, Failure> {
    let builder = Client::builder().no_proxy().redirect(redirect::Policy::none()).http1_only();
    let mut builder = match url.scheme_str() {
        Some("https") => builder
            .tls_certs_merge(Certificate::from_pem_bundle(uplink.certificates()?.as_bytes())?),
        // A plain upstream must work on a machine that has no root certificates.
        _ => builder.tls_certs_only([]),
    };
    if let Some(via) = proxy_for(uplink, url)? {
        let proxy = Proxy::all(via.uri().to_string())?;
        builder = builder
            .proxy(via.basic_auth().cloned().into_iter().fold(proxy, Proxy::custom_http_auth));
    }
    Ok(builder.connect_timeout(CONNECT_TIME).build()?)
}

/// The company's proxy for this URL. This machine's own usual names never go through one.
pub(crate) fn proxy_for(uplink: &ProxyConfig, url: &Uri) -> io::Result<Option<Intercept>> {
    let matcher = Matcher::builder().http(&uplink.http_proxy).https(&uplink.https_proxy);
    let matcher = matcher.no(format!("localhost,127.0.0.1,::1,{}", uplink.no_proxy));
    Ok(matcher.build_strict().map_err(io::Error::other)?.intercept(url))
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
    // Many errors repeat their cause.
    let add =
        |all: String, it: String| if all.contains(&it) { all } else { format!("{all}: {it}") };
    chain.map(ToString::to_string).reduce(add).unwrap_or_default()
}
