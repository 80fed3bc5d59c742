//! Forwards the requests that a route allows.

use http::{HeaderValue, Request, Response, StatusCode, Uri, Version, header};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Incoming};
use sandlease_sandbox_core::Route;
use tokio::sync::OnceCell;

use crate::{
    refusal::Refusal,
    server::Body,
    upstream::{self, Client},
};

/// Twice what the Messages API accepts.
const MAX_BODY_BYTES: usize = 64 << 20;
/// The sandbox's own are placeholders at best, and at worst another account to send data to.
const CREDENTIAL_HEADERS: [&str; 3] = ["authorization", "cookie", "x-api-key"];

type Failure = Box<dyn std::error::Error + Send + Sync>;

pub(crate) struct Forwarder {
    route: Route,
    /// Made on first use: reading the root certificates takes longer than starting a sandbox.
    client: OnceCell<Client>,
}

impl Forwarder {
    pub(crate) fn new(route: Route) -> Self {
        Self { route, client: OnceCell::new() }
    }

    pub(crate) async fn answer(&self, request: Request<Incoming>) -> Response<Body> {
        let (method, target) = (request.method(), request.uri());
        let allowed = |(allowed, path): &(_, String)| allowed == method && path == target.path();
        if target.authority().is_some() || !self.route.endpoints.iter().any(allowed) {
            tracing::debug!(%method, path = ?target.path(), "not routed");
            return Refusal::NotRouted
                .because(&format!("{method} {} is not forwarded", target.path()));
        }
        if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
            return Refusal::TooLarge.because("a request's body may be 64 MiB at most");
        }
        self.forward(request).await.unwrap_or_else(|error| {
            let host = self.route.upstream.authority().map_or("", |host| host.as_str());
            let why = format!("no answer from {host}: {}", upstream::describe(&*error));
            tracing::debug!("{why}");
            Refusal::Unreachable.because(&why)
        })
    }

    async fn forward(&self, request: Request<Incoming>) -> Result<Response<Body>, Failure> {
        let (mut head, body) = request.into_parts();
        head.uri = self.upstream_url(&head.uri)?;
        head.version = Version::HTTP_11;
        upstream::strip_hop_by_hop(&mut head.headers);
        // The client writes `Host` anew from the upstream's URL.
        for name in CREDENTIAL_HEADERS.into_iter().chain([header::HOST.as_str()]) {
            head.headers.remove(name);
        }
        head.headers.extend(self.route.credential.clone());

        let connect = async || upstream::client(&self.route.upstream);
        let client = self.client.get_or_try_init(connect).await?;
        let body = Limited::new(body, MAX_BODY_BYTES).boxed();
        let mut response = client.request(Request::from_parts(head, body)).await?;
        upstream::strip_hop_by_hop(response.headers_mut());
        response.headers_mut().remove(header::SET_COOKIE);
        if response.status() == StatusCode::UNAUTHORIZED {
            // The credential is fixed, so the client's ten retries could only waste minutes.
            response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
        }
        Ok(response.map(|body| body.map_err(Into::into).boxed()))
    }

    fn upstream_url(&self, target: &Uri) -> Result<Uri, Failure> {
        let prefix = self.route.upstream.path().trim_end_matches('/');
        let rest = target.path_and_query().map_or("/", |rest| rest.as_str());
        let mut parts = self.route.upstream.clone().into_parts();
        parts.path_and_query = Some(format!("{prefix}{rest}").parse()?);
        Ok(Uri::from_parts(parts)?)
    }
}
