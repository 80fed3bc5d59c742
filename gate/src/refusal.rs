//! The gate's own answers. They take the Messages API's error shape, so that agents show them.

use bytes::Bytes;
use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper::ext::ReasonPhrase;

use crate::server::Body;

/// A status, and a stable code for the reason.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct Refusal(StatusCode, &'static str);

/// Marks the refusal of a request that the upstream may have acted on.
#[derive(Clone, Copy)]
pub(crate) struct WasSent;

impl Refusal {
    pub(crate) const BAD_TOKEN: Self = Self(StatusCode::UNAUTHORIZED, "bad_token");
    /// Under a 401 or a 403, an agent would try for minutes to renew a credential that it lacks.
    pub(crate) const NO_LOGIN: Self = Self(StatusCode::BAD_REQUEST, "credential_refused");
    pub(crate) const NO_MODEL: Self = Self(StatusCode::BAD_REQUEST, "model_not_routed");
    pub(crate) const NOT_ROUTED: Self = Self(StatusCode::FORBIDDEN, "route_not_allowed");
    pub(crate) const TOO_LARGE: Self = Self(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large");
    pub(crate) const UNREACHABLE: Self = Self(StatusCode::BAD_GATEWAY, "upstream_unreachable");
    pub(crate) const INDETERMINATE: Self = Self(StatusCode::CONFLICT, "outcome_indeterminate");
    pub(crate) const INVALID_HOST: Self = Self(StatusCode::FORBIDDEN, "invalid_host");
    pub(crate) const NOT_ALLOWED: Self = Self(StatusCode::FORBIDDEN, "host_not_allowed");
    pub(crate) const PENDING: Self = Self(StatusCode::FORBIDDEN, "approval_pending");
    pub(crate) const NOT_PUBLIC: Self = Self(StatusCode::FORBIDDEN, "address_not_public");
    pub(crate) const SPENT: Self = Self(StatusCode::PAYMENT_REQUIRED, "money_spent");
    pub(crate) const UNBOOKED: Self = Self(StatusCode::SERVICE_UNAVAILABLE, "budget_unavailable");

    pub(crate) fn because(self, why: &str) -> Response<Body> {
        let Self(status, code) = self;
        let message = format!("sandlease gate ({code}): {why}");
        let json =
            serde_json::json!({"type": "error", "error": {"type": code, "message": message}});
        let mut response = Response::new(whole(format!("{json}\n")));
        *response.status_mut() = status;
        response.extensions_mut().insert(self);
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert("x-sandlease-reason", HeaderValue::from_static(code));
        // Of a refused CONNECT, most tools show only the status line.
        if let Ok(phrase) = ReasonPhrase::try_from(format!("sandlease {code}")) {
            response.extensions_mut().insert(phrase);
        }
        response
    }
}

/// Spares the client its ten retries, which could only waste minutes.
pub(crate) fn without_retry(mut response: Response<Body>) -> Response<Body> {
    response.headers_mut().insert("x-should-retry", HeaderValue::from_static("false"));
    response
}

pub(crate) fn whole(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(Into::into).boxed()
}
