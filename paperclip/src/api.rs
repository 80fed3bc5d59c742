//! Paperclip's HTTP API.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Method, Request, header};
use sandlease_gate::Upstream;
use sandlease_sandbox_core::{Result, Route, SecretString};
use secrecy::ExposeSecret;
use serde_json::Value;

const ANSWER_TIME: Duration = Duration::from_secs(20);
const MAX_REPLY_BYTES: usize = 32 << 20;

#[derive(Clone, Debug)]
pub(crate) struct Api {
    server: Arc<Upstream>,
    bearer: Option<HeaderValue>,
}

impl Api {
    pub(crate) fn new(url: &str, token: Option<&SecretString>) -> Result<Self> {
        let url = url.trim().trim_end_matches('/');
        let mut route = Route::new("the board", url.strip_suffix("/api").unwrap_or(url))?;
        if let Some(token) = token {
            let bearer = format!("Bearer {}", token.expose_secret().trim());
            route = route.with_credential(header::AUTHORIZATION, &bearer.into())?;
        }
        let bearer = route.added_headers.pop().map(|(_, value)| value);
        Ok(Self { server: Arc::new(Upstream::new(route.upstream, route.uplink)), bearer })
    }

    pub(crate) async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<Value>,
    ) -> io::Result<Value> {
        let url = self.server.url().to_string();
        let url = format!("{}/api/{path}", url.trim_end_matches('/'));
        let request = Request::builder().method(method).uri(url);
        let request = request.header(header::CONTENT_TYPE, "application/json");
        let body = body.map(|it| it.to_string()).unwrap_or_default();
        let mut request = request.body(body).map_err(io::Error::other)?;
        request.headers_mut().extend(self.bearer.clone().map(|it| (header::AUTHORIZATION, it)));
        let reply = tokio::time::timeout(ANSWER_TIME, self.server.fetch(request, MAX_REPLY_BYTES));
        serde_json::from_slice(&reply.await??)
            .map_err(|_| io::Error::other("its answer is not JSON"))
    }
}

pub(crate) fn is_id(text: &str) -> bool {
    (1..=64).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
}
