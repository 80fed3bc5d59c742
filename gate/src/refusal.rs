//! The gate's own answers. They take the Messages API's error shape, so that agents show them.

use http::{HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use http_body_util::{BodyExt, Full};

use crate::server::Body;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Refusal {
    NotRouted,
    TooLarge,
    Unreachable,
}

impl Refusal {
    pub(crate) fn because(self, why: &str) -> Response<Body> {
        let (status, code) = match self {
            Self::NotRouted => (StatusCode::FORBIDDEN, "route_not_allowed"),
            Self::TooLarge => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            Self::Unreachable => (StatusCode::BAD_GATEWAY, "upstream_unreachable"),
        };
        let message = format!("sandlease gate ({code}): {why}");
        let json =
            serde_json::json!({"type": "error", "error": {"type": code, "message": message}});
        let body = Full::from(format!("{json}\n")).map_err(Into::into).boxed();
        let mut response = Response::new(body);
        *response.status_mut() = status;
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert("x-sandlease-reason", HeaderValue::from_static(code));
        response
    }
}
