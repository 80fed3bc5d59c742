//! One request: its URL, its retries, and what its refusal means.

use std::error::Error as _;
use std::time::{Duration, SystemTime};

use backon::{BackoffBuilder, ExponentialBuilder};
use reqwest::header::{CONTENT_TYPE, RETRY_AFTER};
use reqwest::{Method, Response, Url};
use secrecy::ExposeSecret;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{Client, Error, ErrorKind, GatewayInfo, Result, check, wire};

const MAX_REQUEST_BYTES: usize = 10 << 20;
const MAX_REPLY_BYTES: usize = 32 << 20;
const MAX_QUOTE_CHARS: usize = 500;
/// How long the pauses of one call may add up to. It outlasts the server's default lock-out.
const RETRY_TIME: Duration = Duration::from_secs(180);
/// Jitter up to doubles each pause, so that callers who failed together part ways.
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(125))
    .with_max_delay(Duration::from_secs(4))
    .without_max_times()
    .with_jitter();

pub(crate) struct Call<'a> {
    client: &'a Client,
    method: Method,
    path: Vec<&'a str>,
    query: Vec<(&'static str, String)>,
    body: Option<Vec<u8>>,
    idempotency_key: Option<String>,
    held_for: Duration,
}

impl<'a> Call<'a> {
    pub(crate) fn under(mut self, path: &[&'a str]) -> Self {
        self.path.extend(path);
        self
    }

    pub(crate) fn query(mut self, key: &'static str, value: impl ToString) -> Self {
        self.query.push((key, value.to_string()));
        self
    }

    pub(crate) fn body(self, body: &Value) -> Self {
        Self { body: Some(body.to_string().into_bytes()), ..self }
    }

    /// Starts an operation, once however often the request is repeated, and gives its id. The
    /// server's keys are global and it never compares requests, so each call gets its own.
    pub(crate) async fn start(self) -> Result<String> {
        let mut key = [0; 16];
        getrandom::fill(&mut key).map_err(|error| {
            Error::new(ErrorKind::Unavailable, format!("no random numbers here: {error}"))
        })?;
        Self { idempotency_key: Some(hex::encode(key)), ..self }.field("operation_id").await
    }

    /// Allows for a server that holds its answer back this long.
    pub(crate) fn held_for(self, held_for: Duration) -> Self {
        Self { held_for, ..self }
    }

    pub(crate) async fn json<T: DeserializeOwned>(self) -> Result<T> {
        wire::parse(&self.send().await?, &self.what())
    }

    pub(crate) async fn field<T: DeserializeOwned>(self, name: &str) -> Result<T> {
        let (what, reply) = (self.what(), self.json::<Value>().await?);
        wire::decode(reply[name].clone(), &what)
    }

    pub(crate) async fn send(&self) -> Result<Vec<u8>> {
        let url = self.url()?;
        let size = self.body.as_ref().map_or(0, Vec::len);
        check::at_most("bytes in a request", size, MAX_REQUEST_BYTES)?;
        let repeatable = self.method == Method::GET || self.idempotency_key.is_some();
        let (mut retries, mut waited, mut uncertain) = (0, Duration::ZERO, None);
        let mut pauses = PAUSES.build();
        loop {
            let mut error = match self.attempt(&url).await {
                Ok(body) => return Ok(body),
                Err(error) => error,
            };
            if retries == 0 {
                error = self.tell_gateways_apart(error).await;
            }
            let pause = pauses.next().unwrap_or_default();
            let pause = pause.saturating_add(error.retry_after().unwrap_or_default());
            waited = waited.saturating_add(pause);
            let limited = error.kind() == ErrorKind::RateLimited;
            // Whether the server certainly did not act on the request.
            let cause = error.source().and_then(|it| it.downcast_ref());
            let harmless = limited || cause.is_some_and(reqwest::Error::is_connect);
            let may_repeat = limited || error.is_transient() && (harmless || repeatable);
            if !may_repeat || retries >= self.client.0.retries || waited > RETRY_TIME {
                // A refusal says that nothing was done, which an earlier try may have.
                return Err(uncertain.filter(|_| !error.is_transient()).unwrap_or(error));
            }
            tracing::debug!(%error, ?pause, "trying again");
            if !harmless && self.method != Method::GET {
                uncertain = Some(error);
            }
            tokio::time::sleep(pause).await;
            // Other callers may take each opening of the rate limit, so only the time counts.
            retries += u32::from(!limited);
        }
    }

    pub(crate) fn url(&self) -> Result<Url> {
        self.path.iter().try_for_each(|segment| check::segment(segment))?;
        let mut url = self.client.0.url.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(&self.path);
        }
        if !self.query.is_empty() {
            url.query_pairs_mut().extend_pairs(&self.query);
        }
        Ok(url)
    }

    pub(crate) fn what(&self) -> String {
        format!("{} /{}", self.method, self.path.join("/"))
    }

    async fn attempt(&self, url: &Url) -> Result<Vec<u8>> {
        let settings = &self.client.0;
        let mut request = settings
            .http
            .request(self.method.clone(), url.clone())
            .bearer_auth(settings.key.expose_secret())
            .timeout(settings.timeout.saturating_add(self.held_for));
        if let Some(key) = &self.idempotency_key {
            request = request.header("Idempotency-Key", key);
        }
        if let Some(body) = &self.body {
            request = request.header(CONTENT_TYPE, "application/json").body(body.clone());
        }
        let response = request.send().await.map_err(|error| self.broken(error))?;
        if !response.status().is_success() {
            return Err(self.refusal(response).await);
        }
        self.read(response).await
    }

    async fn read(&self, mut response: Response) -> Result<Vec<u8>> {
        let mut body = Vec::new();
        while let Some(chunk) = response.chunk().await.map_err(|error| self.broken(error))? {
            if body.len() + chunk.len() > MAX_REPLY_BYTES {
                let message = format!("the reply to {} is over 32 MiB; ask for less", self.what());
                return Err(Error::new(ErrorKind::Protocol, message));
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body)
    }

    pub(crate) fn broken(&self, error: reqwest::Error) -> Error {
        let (url, what) = (self.client.url(), self.what());
        let message = if error.is_connect() {
            format!("cannot connect to ShoreGuard at {url}; check the URL and that it is running")
        } else {
            format!("ShoreGuard at {url} gave no whole answer to {what}; try again")
        };
        // A socket's URL holds the key.
        Error::new(ErrorKind::Unavailable, message).with_source(error.without_url())
    }

    pub(crate) async fn refusal(&self, response: Response) -> Error {
        use ErrorKind::*;
        let header = |name: &str| response.headers().get(name)?.to_str().ok().map(str::to_owned);
        let (status, request_id) = (response.status(), header("x-request-id"));
        let retry_after = header(RETRY_AFTER.as_str()).as_deref().and_then(parse_retry_after);
        let body = self.read(response).await.unwrap_or_default();
        let problem: Value = serde_json::from_slice(&body).unwrap_or_default();
        let (kind, advice) = match (status.as_u16(), problem["code"].as_str()) {
            (400 | 413 | 422, _) => (InvalidInput, "correct the request"),
            (401, _) => (Unauthenticated, "it does not accept the API key, so check the key"),
            (403, _) => (Forbidden, "use an API key with a higher role"),
            (404, Some("NOT_FOUND")) => (NotFound, "check the name"),
            (409, _) => (Conflict, "look at its present state"),
            (423, _) => (Pinned, "unpin the sandbox's policy first"),
            (429, _) => (RateLimited, "wait, or raise the server's rate limits"),
            (503, Some("GATEWAY_NOT_CONNECTED")) => (GatewayDown, "check that it is running"),
            (408 | 500.., _) => (Unavailable, "try again, or see the server's log"),
            (300..400, _) => (Protocol, "redirects are not followed, so use the final URL"),
            _ => (Protocol, "check the URL and the server's version"),
        };
        let detail = match self.client.quote(&detail(&problem)) {
            detail if detail.is_empty() => detail,
            detail => format!(" ({detail})"),
        };
        let (what, status) = (self.what(), status.as_u16());
        let message = format!("ShoreGuard answered {what} with {status}{detail}; {advice}");
        let request_id = request_id.as_deref().or(problem["request_id"].as_str());
        Error::new(kind, message)
            .with_reply(request_id.map(|id| self.client.quote(id)), retry_after)
    }

    /// The server gives one answer for a gateway that is down and one it never heard of.
    async fn tell_gateways_apart(&self, error: Error) -> Error {
        let ["api", "gateways", name, ..] = self.path[..] else { return error };
        if error.kind() != ErrorKind::GatewayDown {
            return error;
        }
        let list = self.client.call(Method::GET, &["api", "gateway", "list"]);
        let Ok(url) = list.url() else { return error };
        let Ok(body) = list.attempt(&url).await else { return error };
        let Ok(wire::Page { items }) = wire::parse(&body, "") else { return error };
        self.client.unless_unknown(error, name, &items)
    }
}

impl Client {
    pub(crate) fn call<'a>(&'a self, method: Method, path: &[&'a str]) -> Call<'a> {
        let (query, body, idempotency_key, held_for) = Default::default();
        Call { client: self, method, path: path.to_vec(), query, body, idempotency_key, held_for }
    }

    /// The server's words, fit for a message: short, on one line and without our key.
    pub(crate) fn quote(&self, text: &str) -> String {
        let text = text.replace(self.0.key.expose_secret(), "[key]");
        text.chars().take(MAX_QUOTE_CHARS).map(|c| if c.is_control() { ' ' } else { c }).collect()
    }

    /// `error`, unless its cause is that the gateway is not among those `known`.
    pub(crate) fn unless_unknown(&self, error: Error, name: &str, known: &[GatewayInfo]) -> Error {
        let names: Vec<_> = known.iter().map(|gateway| gateway.name.as_str()).collect();
        let message = match self.quote(&names.join(", ")).as_str() {
            _ if names.contains(&name) => return error,
            "" => format!("ShoreGuard has no gateway {name:?}, nor any other; register one"),
            names => format!("ShoreGuard has no gateway {name:?}; use one of: {names}"),
        };
        error.context(ErrorKind::UnknownGateway, message)
    }
}

/// Leaves out each fault's `input`, in which a 422 repeats the request with its secrets.
fn detail(problem: &Value) -> String {
    let faults = problem["errors"].as_array().into_iter().flatten().filter_map(|fault| {
        Some(format!("{}: {}", fault["loc"][1].as_str().unwrap_or("body"), fault["msg"].as_str()?))
    });
    let parts: Vec<_> =
        problem["detail"].as_str().map(str::to_owned).into_iter().chain(faults).collect();
    parts.join("; ")
}

fn parse_retry_after(text: &str) -> Option<Duration> {
    let date = || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
    text.parse().ok().map(Duration::from_secs).or_else(date)
}
