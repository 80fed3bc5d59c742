//! Forwards model calls to a cloud, whose credentials open far more than a model.

#[cfg(feature = "bedrock")]
mod aws;
#[cfg(feature = "foundry")]
mod azure;
#[cfg(feature = "vertex")]
mod google;
mod signer;

use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderName, Method, Request, Response, Uri, header};
use sandlease_sandbox_core::{Result, Route};
use serde_json::Value;

pub use self::signer::Signer;
use crate::front::Front;
use crate::refusal::whole;
use crate::route::{MAX_ERROR_BYTES, held, path_matches};
use crate::server::{Body, Failure};
use crate::upstream::{Upstream, describe};

/// Other headers, like a query, can choose another project, action or price.
const HEADERS_IN: &str = "accept accept-encoding anthropic-beta anthropic-version content-length \
    content-type user-agent";
const HEADERS_OUT: &str = "content-encoding content-length content-type request-id retry-after \
    retry-after-ms x-amzn-errortype x-amzn-requestid x-should-retry";
/// Where each cloud's errors have their words.
const MESSAGES: [&str; 4] = ["/message", "/Message", "/error/message", "/0/error/message"];

/// The model endpoints of a cloud, and what signs the calls to them.
#[derive(Clone, Debug)]
pub struct Cloud {
    endpoints: Vec<(String, Uri)>,
    signer: Option<Signer>,
    advice: String,
}

impl Cloud {
    /// A route that forwards a `POST` of these paths, each to its base URL, and nothing else. Write
    /// the paths as in [`Route::endpoints`]. With no signer, its added headers are the credential.
    /// `advice` says what to do when the cloud refuses that.
    ///
    /// # Errors
    /// As [`Route::new`].
    pub fn route(
        endpoints: Vec<(String, String)>,
        signer: Option<Signer>,
        advice: String,
    ) -> Result<Route> {
        let (mut route, mut cloud) =
            (Route::default(), Self { endpoints: Vec::new(), signer, advice });
        for (base_url, path) in endpoints {
            route = route.with_endpoint(Method::POST, &path);
            cloud.endpoints.push((path, Route::new("the cloud", &base_url)?.upstream));
        }
        let names = |all: &'static str| all.split(' ').map(HeaderName::from_static).collect();
        route.passed_headers = Some((names(HEADERS_IN), names(HEADERS_OUT)));
        route.upstream = cloud.endpoints.first().map(|it| it.1.clone()).unwrap_or_default();
        route.extensions.insert(cloud);
        Ok(route.with_guard(Arc::new(Front)))
    }

    pub(crate) fn upstream(&self, path: &str) -> Option<&Uri> {
        self.endpoints.iter().find(|it| path_matches(&it.0, path)).map(|it| &it.1)
    }

    /// Sends the first endpoint an empty request, which a cloud authenticates and cannot bill.
    ///
    /// # Errors
    /// What is wrong with the credential or the URL, in words that are not for a sandbox.
    pub async fn try_out(&self, route: &Route) -> Result<(), String> {
        let ask = async {
            let (path, base) = self.endpoints.first().ok_or("it has no endpoint")?;
            let url = base.to_string().trim_end_matches('/').to_owned() + &path.replace('*', "");
            let request = Request::post(&url).header(header::CONTENT_TYPE, "application/json");
            let (mut head, body) = request.body(Bytes::from("{}"))?.into_parts();
            head.headers.extend(route.added_headers.clone());
            let upstream = Upstream::new(route.upstream.clone(), route.uplink.clone());
            Ok(match self.send(&upstream, head, body).await?.map(|it| it.status()) {
                Ok(status) if [200, 400, 422, 429].contains(&status.as_u16()) => Ok(()),
                Ok(status) => Err(format!("{url} answered {status}; check that URL")),
                Err(why) => Err(why),
            })
        };
        let step = "check the region or resource, HTTPS_PROXY and NODE_EXTRA_CA_CERTS";
        ask.await.map_err(|it: Failure| {
            format!("no answer from {}: {}; {step}", route.upstream, describe(&*it))
        })?
    }

    /// The answer, or why there is no credential that the cloud takes. Only the first line of that
    /// is for the sandbox, as a login's own error can quote its secrets.
    pub(crate) async fn send(
        &self,
        upstream: &Upstream,
        head: Parts,
        body: Bytes,
    ) -> Result<Result<Response<Body>, String>, Failure> {
        let mut why = String::new();
        // A login can end before its time, so a refused one is fetched anew, once.
        for _ in 0..=usize::from(self.signer.is_some()) {
            let mut head = head.clone();
            if let Some(signer) = &self.signer
                && let Err(error) = signer.sign(&mut head, &body).await
            {
                // No login works in an outage, and that passes.
                if let Err(outage) = upstream.reach().await {
                    signer.forget().await;
                    return Err(outage.into());
                }
                let why = "the login to the cloud has expired or failed, and a probe shows why";
                return Ok(Err(format!("{why}; {}\n{}", self.advice, describe(&*error))));
            }
            let response = upstream.send(Request::from_parts(head, whole(body.clone()))).await?;
            let status = response.status();
            if !matches!(status.as_u16(), 401 | 403) {
                return Ok(Ok(response));
            }
            let said = held(response.into_body(), MAX_ERROR_BYTES).await?;
            why = format!("the cloud answered {status}: {}", first_line(&said));
            if let Some(signer) = &self.signer {
                signer.forget().await;
            }
        }
        Ok(Err(format!("{}; {}", why.trim_end_matches('.'), self.advice)))
    }
}

/// Of an error's message. After it, AWS repeats the request with its session token.
fn first_line(error: &[u8]) -> String {
    let error: Value = serde_json::from_slice(error).unwrap_or_default();
    let message = MESSAGES.iter().find_map(|it| error.pointer(it)?.as_str());
    message.and_then(|it| it.lines().next()).unwrap_or("no reason").to_owned()
}
