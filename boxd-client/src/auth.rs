//! The bearer of each call: the key itself, or a token for it once a server has refused that.

use std::time::Duration;

use reqwest::{Certificate, Response, StatusCode, header, redirect};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use tokio::time::{Instant, sleep};
use tonic::metadata::AsciiMetadataValue;
use tonic::{Code, Status};

use crate::client::Settings;
use crate::{CONNECT_TIME, Error, ErrorKind, Result, USER_AGENT};

const MAX_BEARER_BYTES: usize = 8192;
const MAX_REPLY_BYTES: usize = 64 * 1024;
/// How long a failed exchange answers for the calls that queued behind it.
const FAILURE_STANDS: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Bearer {
    pub(crate) secret: SecretString,
    pub(crate) header: AsciiMetadataValue,
    /// 0 for the key, and then the count of exchanges.
    serial: u64,
}

impl Bearer {
    pub(crate) fn new(secret: &str, serial: u64) -> Option<Self> {
        let plain = secret.bytes().all(|byte| byte.is_ascii_graphic());
        if !plain || !(1..=MAX_BEARER_BYTES).contains(&secret.len()) {
            return None;
        }
        let mut header = AsciiMetadataValue::try_from(format!("Bearer {secret}")).ok()?;
        header.set_sensitive(true);
        Some(Self { secret: secret.into(), header, serial })
    }

    /// Whether a new token may cure this refusal. Any other refusal of the key is final.
    pub(crate) fn is_outdated_by(&self, status: &Status) -> bool {
        let words = status.message();
        let wants_token =
            words.starts_with("invalid token") || words.contains("accepted over TLS only");
        status.code() == Code::Unauthenticated && (wants_token || self.serial > 0)
    }
}

/// What exchanging the key has come to so far.
#[derive(Default)]
pub(crate) struct Auth {
    token: Option<Bearer>,
    exchanges: u64,
    failure: Option<(Instant, ErrorKind, String)>,
}

#[derive(Deserialize)]
struct Grant {
    token: String,
}

impl Settings {
    pub(crate) async fn bearer(&self) -> Bearer {
        self.auth.lock().await.token.as_ref().unwrap_or(&self.key).clone()
    }

    /// Gets a new token, unless another call has since `refused` was handed out.
    pub(crate) async fn replace_bearer(&self, refused: &Bearer) -> Result<()> {
        let mut state = self.auth.lock().await;
        if state.exchanges == refused.serial { self.renew(&mut state).await } else { Ok(()) }
    }

    async fn renew(&self, state: &mut Auth) -> Result<()> {
        if let Some((at, kind, message)) = &state.failure
            && at.elapsed() < FAILURE_STANDS
        {
            return Err(Error::new(*kind, message));
        }
        let grant = self.exchange().await.inspect_err(|error| {
            state.failure = Some((Instant::now(), error.kind(), error.to_string()));
        })?;
        let token = Bearer::new(&grant.token, state.exchanges + 1);
        state.token = Some(token.ok_or_else(|| self.strange())?);
        state.exchanges += 1;
        Ok(())
    }

    async fn exchange(&self) -> Result<Grant> {
        let mut reply = self.post().await?;
        if reply.status() == StatusCode::TOO_MANY_REQUESTS {
            let asked = reply.headers().get(header::RETRY_AFTER);
            let seconds = asked.and_then(|value| value.to_str().ok()?.parse().ok());
            sleep(Duration::from_secs(seconds.unwrap_or(5_u64).min(60))).await;
            reply = self.post().await?;
        }
        let (kind, remedy) = match reply.status().as_u16() {
            200..300 => return self.read(reply).await,
            401 => (ErrorKind::Unauthenticated, "check the API key"),
            403 => (ErrorKind::Forbidden, "check the account in boxd's console"),
            429 => (ErrorKind::RateLimited, "wait a minute"),
            500.. => (ErrorKind::Unavailable, "try again"),
            _ => (ErrorKind::Protocol, "check the URL"),
        };
        let message = format!("boxd gave no token for the API key ({}); {remedy}", reply.status());
        Err(Error::new(kind, message))
    }

    async fn post(&self) -> Result<Response> {
        let mut http = reqwest::Client::builder()
            .user_agent(USER_AGENT)
            .redirect(redirect::Policy::none())
            .http1_only()
            .connect_timeout(CONNECT_TIME)
            .timeout(self.timeout);
        if self.home.is_loopback {
            http = http.no_proxy();
        }
        let read = |pem: &Vec<u8>| Certificate::from_pem_bundle(pem).unwrap_or_default();
        http = match self.home.tls {
            true => http.tls_certs_merge(self.roots.iter().flat_map(read)),
            false => http.tls_certs_only([]),
        };
        let body = serde_json::json!({ "api_key": self.key.secret.expose_secret() }).to_string();
        let request = http.build().map_err(|error| self.cut(error))?.post(&self.home.console);
        let request = request.header(header::CONTENT_TYPE, "application/json").body(body);
        request.send().await.map_err(|error| self.cut(error))
    }

    async fn read(&self, mut reply: Response) -> Result<Grant> {
        let mut body = Vec::new();
        while let Some(chunk) = reply.chunk().await.map_err(|error| self.cut(error))? {
            if body.len() + chunk.len() > MAX_REPLY_BYTES {
                return Err(self.strange());
            }
            body.extend_from_slice(&chunk);
        }
        // The parser's message may quote the token.
        serde_json::from_slice(&body).map_err(|_| self.strange())
    }

    fn cut(&self, error: reqwest::Error) -> Error {
        let message =
            format!("cannot exchange the API key at {}; check the network", self.home.console);
        Error::new(ErrorKind::Unavailable, message).with_source(error)
    }

    fn strange(&self) -> Error {
        let message = format!("the reply from {} holds no token; check the URL", self.home.console);
        Error::new(ErrorKind::Protocol, message)
    }
}
