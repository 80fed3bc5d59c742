//! Forwards the requests that a route allows.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

use bytes::Bytes;
use http::request::Parts;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri, Version, header,
};
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Incoming};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use sandlease_sandbox_core::{Bounds, HostRule, Route, random_id};
use sandlease_stream_json::FailureKind;
use secrecy::ExposeSecret;
use sha2::{Digest, Sha256};
use tokio::net::TcpStream;
use tokio::time::timeout;

use crate::meter::Endpoint;
use crate::refusal::{Refusal, WasSent, whole, without_retry};
use crate::server::{Answer, Body, Failure};
use crate::upstream::{self, Upstream};
use crate::{Cloud, Meter};

/// Twice what the Messages API accepts.
const MAX_STREAMED_BYTES: usize = 64 << 20;
/// How often a call whose reply was lost may be repeated, if none has ever come.
const FIRST_RETRIES: u32 = 2;
pub(crate) const MAX_ERROR_BYTES: usize = 1 << 20;
/// The sandbox's own are the run's token at best, and at worst another account to send data to.
const CREDENTIAL_HEADERS: [&str; 3] = ["authorization", "cookie", "x-api-key"];
/// A route with a token answers this itself, with 204 if its upstream takes connections.
pub(crate) const CHECK_PATH: &str = "/.sandlease/check";
const CHECK_TIME: Duration = Duration::from_secs(10);

pub(crate) struct Forwarder {
    route: Route,
    cloud: Option<Cloud>,
    token: Option<String>,
    upstream: Upstream,
    has_answered: AtomicBool,
    lost_replies: AtomicU32,
}

impl Forwarder {
    pub(crate) fn new(route: Route) -> sandlease_sandbox_core::Result<Self> {
        let token = match (&route.token, &route.token_variable) {
            (Some(token), _) => Some(token.expose_secret().to_owned()),
            (None, Some(_)) => Some([random_id()?, random_id()?, random_id()?].concat()),
            (None, None) => None,
        };
        let cloud = route.extensions.get::<Cloud>().cloned();
        if cloud.is_some() || route.extensions.get::<Meter>().is_some() {
            route.vouch_for_guard();
        }
        let upstream = Upstream::new(route.upstream.clone(), route.uplink.clone());
        let (has_answered, lost_replies) = Default::default();
        Ok(Self { route, cloud, token, upstream, has_answered, lost_replies })
    }

    /// The variable for the sandbox's token, and the token.
    pub(crate) fn token(&self) -> Option<(String, String)> {
        self.route.token_variable.clone().zip(self.token.clone())
    }

    fn bears_the_token(&self, headers: &HeaderMap) -> bool {
        // Hashes are compared, so that the time taken says nothing of the token.
        let has = |name, wanted: String| {
            headers.get(name).is_some_and(|it| Sha256::digest(it) == Sha256::digest(wanted))
        };
        self.token.as_ref().is_none_or(|token| {
            has("authorization", format!("Bearer {token}")) || has("x-api-key", token.clone())
        })
    }

    fn allows(&self, method: &Method, path: &str) -> bool {
        let is_barred = |it: &(Method, String)| {
            it.0 == method && path_matches(&it.1.to_lowercase(), &path.to_lowercase())
        };
        self.route.endpoints.iter().any(|it| it.0 == method && path_matches(&it.1, path))
            && !self.route.denied.iter().any(is_barred)
    }

    async fn check(&self) -> Response<Body> {
        let upstream = HostRule::for_upstream(&self.route.upstream).to_string();
        let reach = async {
            match upstream::proxy_for(&self.route.uplink, &self.route.upstream)? {
                Some(_) => self.upstream.reach().await,
                None => timeout(CHECK_TIME, TcpStream::connect(upstream)).await?.map(drop),
            }
        };
        match reach.await {
            Ok(()) => {
                let mut response = Response::new(whole(""));
                *response.status_mut() = StatusCode::NO_CONTENT;
                response
            }
            Err(error) => self.unreachable(&error),
        }
    }

    fn unreachable(&self, error: &(dyn std::error::Error + 'static)) -> Response<Body> {
        let host = self.route.upstream.authority().map_or("", |host| host.as_str());
        let why = format!("no answer from {host}: {}", upstream::describe(error));
        tracing::debug!("{why}");
        let mut refusal = Refusal::UNREACHABLE.because(&why);
        let mut may_pass = self.has_answered.load(Relaxed);
        if error.downcast_ref().is_some_and(|it: &reqwest::Error| !it.is_connect()) {
            refusal.extensions_mut().insert(WasSent);
            may_pass |= self.lost_replies.fetch_add(1, Relaxed) < FIRST_RETRIES;
        }
        // An outage passes, but a way that has never worked is set up wrong.
        if may_pass { refusal } else { without_retry(refusal) }
    }

    /// Holds both bodies whole, so that a request that is cut short is never sent in part.
    async fn exchange(&self, head: Parts, body: Incoming, bounds: Bounds) -> Response<Body> {
        let Bounds { max_bytes: limit, timeout: time } = bounds;
        let Ok(Ok(body)) = timeout(time * 4, held(body, limit)).await else {
            return too_large(limit);
        };
        let is_read = head.method.is_safe();
        let exchange = async {
            let (head, body) = self.forward(head, whole(body)).await?.into_parts();
            let body = held(body, limit).await?;
            Ok::<_, Failure>(Response::from_parts(head, whole(body)))
        };
        let was_not_sent =
            |error: &Failure| error.downcast_ref().is_some_and(reqwest::Error::is_connect);
        match timeout(time, exchange).await.unwrap_or_else(|late| Err(late.into())) {
            Ok(response) => response,
            Err(error) if is_read || was_not_sent(&error) => self.unreachable(&*error),
            Err(_) => Refusal::INDETERMINATE
                .because("the write was sent and may have happened; look before you send it again"),
        }
    }

    async fn forward(&self, mut head: Parts, body: Body) -> Result<Response<Body>, Failure> {
        let passed = self.route.passed_headers.as_ref();
        head.version = Version::HTTP_11;
        upstream::strip_hop_by_hop(&mut head.headers);
        keep_only(&mut head.headers, passed.map(|(inward, _)| inward));
        // The client writes `Host` anew from the upstream's URL.
        for name in CREDENTIAL_HEADERS.into_iter().chain([header::HOST.as_str()]) {
            head.headers.remove(name);
        }
        for (name, value) in self.route.added_headers.clone() {
            head.headers.insert(name, value);
        }

        let mut response = match &self.cloud {
            Some(cloud) => {
                // A signature covers the body.
                let body = held(body, MAX_STREAMED_BYTES).await?;
                let answer = cloud.send(&self.upstream, head, body).await?;
                answer.unwrap_or_else(|why| {
                    without_retry(Refusal::NO_LOGIN.because(why.lines().next().unwrap_or_default()))
                })
            }
            None => self.upstream.send(Request::from_parts(head, body)).await?,
        };
        self.has_answered.store(true, Relaxed);
        upstream::strip_hop_by_hop(response.headers_mut());
        keep_only(response.headers_mut(), passed.map(|(_, outward)| outward));
        response.headers_mut().remove(header::SET_COOKIE);
        // The credential is fixed, so it would be refused again.
        let is_final = response.status() == StatusCode::UNAUTHORIZED;
        Ok(if is_final { without_retry(response) } else { response })
    }

    fn upstream_url(&self, path: &str, query: Option<&str>) -> Option<Uri> {
        let (base, query) = match &self.cloud {
            Some(cloud) => (cloud.upstream(path)?, None),
            None => (&self.route.upstream, query),
        };
        let prefix = base.path().trim_end_matches('/');
        let query = query.map(|query| format!("?{query}")).unwrap_or_default();
        let mut parts = base.clone().into_parts();
        parts.path_and_query = Some(format!("{prefix}{path}{query}").parse().ok()?);
        Uri::from_parts(parts).ok()
    }
}

impl Answer for Arc<Forwarder> {
    async fn answer(&self, request: Request<Incoming>) -> Response<Body> {
        let (mut head, body) = request.into_parts();
        if !self.bears_the_token(&head.headers) {
            return without_retry(Refusal::BAD_TOKEN.because(&match &self.route.token_variable {
                Some(variable) => format!("send `Authorization: Bearer ${variable}`"),
                None => "this address takes only the agent's own token for this run".to_owned(),
            }));
        }
        if self.token.is_some() && head.uri == CHECK_PATH {
            return self.check().await;
        }
        let path = normalise(head.uri.path()).filter(|_| head.uri.authority().is_none());
        let path = path.filter(|path| self.allows(&head.method, path));
        let url = path.as_ref().and_then(|path| self.upstream_url(path, head.uri.query()));
        let Some((path, url)) = path.zip(url) else {
            let why = format!("{} {} is not forwarded", head.method, head.uri.path());
            tracing::debug!(?why);
            let step = "name the model as the cloud does, in your project and region";
            return match &self.cloud {
                Some(_) => without_retry(Refusal::NO_MODEL.because(&format!("{why}; {step}"))),
                None => Refusal::NOT_ROUTED.because(&why),
            };
        };
        head.uri = url;
        let limit = self.route.bounds.map_or(MAX_STREAMED_BYTES, |bounds| bounds.max_bytes);
        if body.size_hint().lower() > limit as u64 {
            return too_large(limit);
        }
        if let Some(meter) = self.route.extensions.get::<Meter>() {
            match meter.endpoint(&head.method, &path, head.uri.path()) {
                Endpoint::Metered => return metered(self, meter, head, body, limit).await,
                Endpoint::Free => {}
                Endpoint::Refused => {
                    let why = format!(
                        "the meter cannot count {} {path}; if it costs nothing, declare it free",
                        head.method
                    );
                    return Refusal::NOT_ROUTED.because(&why);
                }
            }
        }
        if let Some(bounds) = self.route.bounds {
            return self.exchange(head, body, bounds).await;
        }
        let forwarded = self.forward(head, Limited::new(body, limit).boxed()).await;
        forwarded.unwrap_or_else(|error| self.unreachable(&*error))
    }
}

async fn metered(
    forwarder: &Arc<Forwarder>,
    meter: &Meter,
    mut head: Parts,
    body: Incoming,
    limit: usize,
) -> Response<Body> {
    // Its worst case has to be known before any of it is sent.
    let Ok(body) = held(body, limit).await else { return too_large(limit) };
    head.headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
    let (this, url, sent) = (forwarder.clone(), head.uri.clone(), whole(body.clone()));
    let send = async move {
        let answer = async { mark_if_final(this.forward(head, sent).await?).await };
        answer.await.unwrap_or_else(|error| this.unreachable(&*error))
    };
    meter.call(url.path(), &body, send).await
}

/// Some gateways answer 429 when their budget is spent, and an agent would wait that out all night.
async fn mark_if_final(response: Response<Body>) -> Result<Response<Body>, Failure> {
    if response.status() != StatusCode::TOO_MANY_REQUESTS {
        return Ok(response);
    }
    let (head, body) = response.into_parts();
    let body = held(body, MAX_ERROR_BYTES).await?;
    let is_final = FailureKind::of_spent_account(&String::from_utf8_lossy(&body)).is_some();
    let response = Response::from_parts(head, whole(body));
    Ok(if is_final { without_retry(response) } else { response })
}

/// `*` stands for any text within one segment, but never for an encoded slash.
pub(crate) fn path_matches(pattern: &str, path: &str) -> bool {
    let slashes = |text: &str| ["/", "%2F"].map(|slash| text.matches(slash).count());
    let mut pieces = pattern.split('*');
    let rest = pieces.next().and_then(|first| path.strip_prefix(first));
    let Some(last) = pieces.next_back() else { return rest == Some("") };
    let rest = rest.and_then(|rest| rest.strip_suffix(last));
    let rest = pieces.fold(rest, |rest, piece| Some(rest?.split_once(piece)?.1));
    rest.is_some() && slashes(pattern) == slashes(path)
}

pub(crate) fn held(
    body: impl hyper::body::Body<Data = Bytes, Error: Into<Failure>> + Send + Sync + 'static,
    limit: usize,
) -> impl Future<Output = Result<Bytes, Failure>> + Send {
    let body: Body = Limited::new(body, limit).boxed();
    async { Ok(body.collect().await?.to_bytes()) }
}

fn too_large(limit: usize) -> Response<Body> {
    Refusal::TOO_LARGE
        .because(&format!("a request's body must arrive whole, in {limit} bytes at most"))
}

fn keep_only(headers: &mut HeaderMap, names: Option<&Vec<HeaderName>>) {
    if let Some(names) = names {
        let kept = headers.iter().filter(|(name, _)| names.contains(name));
        *headers = kept.map(|(name, value)| (name.clone(), value.clone())).collect();
    }
}

/// The one spelling of a path, which is both matched and sent. `None` if an upstream could still
/// read it as another path, but for an encoded slash, which only a pattern with one matches.
fn normalise(path: &str) -> Option<String> {
    const ENCODED: &AsciiSet = &NON_ALPHANUMERIC
        .remove(b'-')
        .remove(b'.')
        .remove(b'_')
        .remove(b'~')
        .remove(b':')
        .remove(b'@');
    let mut segments = Vec::new();
    for segment in path.strip_prefix('/')?.split('/') {
        let segment = percent_decode_str(segment).decode_utf8().ok()?;
        match &*segment {
            "" | "." => {}
            ".." => drop(segments.pop()?),
            text if text.contains(|it: char| it.is_control() || "\\%;".contains(it)) => {
                return None;
            }
            text => segments.push(utf8_percent_encode(text, ENCODED).to_string()),
        }
    }
    Some(format!("/{}", segments.join("/")))
}
