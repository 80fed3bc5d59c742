//! The allowlisting proxy. In order: parse, deny rules, allow rules or approval, resolve, check
//! the addresses, dial.

mod network;
mod tunnel;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures::future::BoxFuture;
use http::{HeaderValue, Method, Request, Response, StatusCode, Uri, Version, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::client::conn::http1;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::Intercept;
use hyper_util::rt::TokioIo;
pub(crate) use network::is_metadata;
pub use network::{Network, SystemNetwork};
use sandlease_sandbox_core::approvals::Verdict;
use sandlease_sandbox_core::{Access, Target};
use tokio::net::TcpStream;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;
use tokio_util::io::{InspectReader, InspectWriter};
use tower_service::Service;

use crate::refusal::{Refusal, whole};
use crate::server::{self, Answer, Body, Connections, Failure};
use crate::upstream;

/// Further connections wait their turn.
const MAX_UPSTREAMS: usize = 64;
/// What an approver gets beyond the holder's timeout, to look up an earlier decision.
const LOOKUP_TIME: Duration = Duration::from_secs(10);
const RESOLVE_TIME: Duration = Duration::from_secs(30);
const DIAL_TIME: Duration = Duration::from_secs(10);
const MAX_DIALS: usize = 6;
const IDLE_TIME: Duration = Duration::from_secs(600);

type Refused = Response<Body>;
type Rules = watch::Receiver<Arc<Access>>;

/// Serves one connection, under the rules that it began with.
struct Proxy {
    access: Arc<Access>,
    rules: Rules,
    network: Arc<dyn Network>,
    upstreams: Arc<Semaphore>,
}

/// Connections and their tunnels end when the rules change, or their sender is dropped.
pub(crate) async fn serve(connections: Connections, rules: Rules, network: Arc<dyn Network>) {
    let upstreams = Arc::new(Semaphore::new(MAX_UPSTREAMS));
    let each = move |connection, close: BoxFuture<'static, ()>| {
        let (mut rules, network, upstreams) = (rules.clone(), network.clone(), upstreams.clone());
        let access = rules.borrow_and_update().clone();
        let proxy = Arc::new(Proxy { access, rules: rules.clone(), network, upstreams });
        async move {
            tokio::select! {
                () = server::converse(connection, proxy) => close.await,
                _ = rules.changed() => {}
            }
        }
    };
    server::serve(connections, each).await;
}

impl Proxy {
    /// Gives a future that resolves if the permission ends.
    async fn permit(&self, target: &Target) -> Result<BoxFuture<'static, ()>, Refused> {
        let Access { allowed_hosts, private_hosts, denied_hosts, approver, .. } = &*self.access;
        if target.is_address() {
            let why = "only named hosts can be allowed, not addresses";
            return Err(Refusal::INVALID_HOST.because(why));
        }
        let verdict = match approver {
            _ if denied_hosts.iter().any(|rule| rule.names(target)) => Verdict::Deny,
            _ if allowed_hosts.iter().chain(private_hosts).any(|rule| rule.allows(target)) => {
                Verdict::Allow
            }
            Some(approver) => {
                let time = self.access.approval_timeout.saturating_add(LOOKUP_TIME);
                timeout(time, approver.ask(target)).await.unwrap_or(Verdict::Deny)
            }
            None => Verdict::Deny,
        };
        match verdict {
            Verdict::Allow => Ok(Box::pin(std::future::pending())),
            Verdict::AllowUntil(ended) => Ok(ended),
            Verdict::Pending(id) => Err(Refusal::PENDING.because(&format!(
                "{target} needs a person's approval, which is asked for as request {id}; try again \
                 later, or go on without it"
            ))),
            _ => {
                Err(Refusal::NOT_ALLOWED.because(&format!("{target} is denied; go on without it")))
            }
        }
    }

    /// The only place that dials, so that no path skips the check.
    async fn dial(
        &self,
        target: &Target,
        url: Uri,
        via: Option<&Intercept>,
    ) -> Result<TcpStream, Refused> {
        let unreachable = |error: std::io::Error| unreachable(target, &error);
        let resolved = timeout(RESOLVE_TIME, self.network.resolve(target.host())).await;
        let addresses = match resolved.unwrap_or_else(|late| Err(late.into())) {
            // Behind a proxy, often only the proxy can look up outside names.
            Err(_) if via.is_some() => Vec::new(),
            resolved => resolved.map_err(unreachable)?,
        };
        let addresses: Vec<_> = addresses.iter().map(|address| address.to_canonical()).collect();
        let may_be_private = self.access.private_hosts.iter().any(|rule| rule.allows(target));
        let is_private = |it| !network::is_public(it) || self.network.is_own(it);
        let is_barred = |it| if may_be_private { is_metadata(it) } else { is_private(it) };
        if addresses.iter().copied().any(is_barred) {
            return Err(Refusal::NOT_PUBLIC
                .because(&format!("{target} leads to an address that is not public")));
        }
        if let Some(via) = via {
            let tunnel_to = Some(url).filter(|url| url.scheme_str() == Some("https"));
            let dialled = timeout(DIAL_TIME * 3, dial_proxy(via, tunnel_to)).await;
            return dialled.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
                let why = upstream::describe(&*error);
                Refusal::UNREACHABLE.because(&format!("{target}, through the host's proxy: {why}"))
            });
        }
        let mut last = std::io::Error::other("the name has no address");
        for address in addresses.into_iter().take(MAX_DIALS) {
            let dialled =
                timeout(DIAL_TIME, self.network.dial((address, target.port()).into())).await;
            match dialled.unwrap_or_else(|late| Err(late.into())) {
                Ok(stream) => {
                    return stream.set_nodelay(true).map(|()| stream).map_err(unreachable);
                }
                Err(error) => last = error,
            }
        }
        Err(unreachable(last))
    }

    async fn relay(&self, request: Request<Incoming>) -> Result<Response<Body>, Refused> {
        let (is_tunnel, url) = (request.method() == Method::CONNECT, request.uri());
        let authority =
            url.authority().filter(|_| url.scheme_str() == (!is_tunnel).then_some("http"));
        let target = authority
            .and_then(|it| Target::parse(it.as_str(), if is_tunnel { 443 } else { 80 }).ok());
        let target = target.ok_or_else(|| {
            Refusal::INVALID_HOST.because("ask for a host by name, with CONNECT or an http:// URL")
        })?;
        let mut permission_ends = self.permit(&target).await?;
        let slot = tokio::select! {
            biased;
            slot = self.upstreams.clone().acquire_owned() => slot,
            () = &mut permission_ends => {
                return Err(Refusal::NOT_ALLOWED.because(&format!("{target} is no longer allowed")));
            }
        };
        let url = format!("{}://{target}", if is_tunnel { "https" } else { "http" });
        let url = url.parse().map_err(|error| unreachable(&target, &error))?;
        let via = upstream::proxy_for(&self.access.uplink, &url);
        let via = via.map_err(|error| unreachable(&target, &error))?;
        // A proxy may quote the request, and with it the password: for TRACE, and in its error pages.
        let has_password = via.as_ref().is_some_and(|via| via.basic_auth().is_some());
        if has_password && request.method() == Method::TRACE {
            return Err(Refusal::NOT_ALLOWED.because("TRACE is not forwarded"));
        }
        let upstream = self.dial(&target, url, via.as_ref()).await?;
        let (mut rules, is_active) = (self.rules.clone(), Arc::new(AtomicBool::new(true)));
        let note = || {
            let is_active = is_active.clone();
            move |_: &[u8]| is_active.store(true, Relaxed)
        };
        let upstream = InspectReader::new(InspectWriter::new(upstream, note()), note());
        let while_permitted = move |work: BoxFuture<'static, ()>| {
            tokio::spawn(async move {
                tokio::select! {
                    () = work => {}
                    () = permission_ends => {}
                    _ = rules.changed() => {}
                    () = idle(&is_active) => {}
                }
                drop(slot);
            });
        };
        if is_tunnel {
            while_permitted(Box::pin(tunnel::run(request, target, upstream)));
            return Ok(Response::new(whole("")));
        }
        let forward = async {
            let (mut sender, connection) = http1::handshake(TokioIo::new(upstream)).await?;
            while_permitted(Box::pin(async { drop(connection.await) }));
            let mut response =
                sender.send_request(to_origin(request, &target, via.as_ref())?).await?;
            upstream::strip_hop_by_hop(response.headers_mut());
            if has_password && response.status() >= StatusCode::BAD_REQUEST {
                return Ok(Response::builder().status(response.status()).body(whole(""))?);
            }
            Ok::<_, Failure>(response.map(|body| body.map_err(Into::into).boxed()))
        };
        forward.await.map_err(|error| unreachable(&target, &error))
    }
}

impl Answer for Arc<Proxy> {
    async fn answer(&self, request: Request<Incoming>) -> Response<Body> {
        self.relay(request).await.unwrap_or_else(|refused| refused)
    }
}

fn unreachable(target: &Target, error: &dyn std::fmt::Display) -> Refused {
    Refusal::UNREACHABLE.because(&format!("{target}: {error}"))
}

/// Resolves once nothing has set the flag for between half of `IDLE_TIME` and all of it.
async fn idle(is_active: &AtomicBool) {
    while is_active.swap(false, Relaxed) {
        tokio::time::sleep(IDLE_TIME / 2).await;
    }
}

fn to_origin(
    mut request: Request<Incoming>,
    target: &Target,
    via: Option<&Intercept>,
) -> Result<Request<Incoming>, Failure> {
    let query = request.uri().query().map(|query| format!("?{query}")).unwrap_or_default();
    let origin = via.map(|_| format!("http://{target}")).unwrap_or_default();
    *request.uri_mut() = format!("{origin}{}{query}", request.uri().path()).parse()?;
    *request.version_mut() = Version::HTTP_11;
    upstream::strip_hop_by_hop(request.headers_mut());
    let host = if target.port() == 80 { target.host().to_owned() } else { target.to_string() };
    request.headers_mut().insert(header::HOST, HeaderValue::try_from(host)?);
    let password = via.and_then(Intercept::basic_auth).cloned();
    request.headers_mut().extend(password.map(|it| (header::PROXY_AUTHORIZATION, it)));
    Ok(request)
}

/// A connection to the company's proxy, or with `tunnel_to` through it.
async fn dial_proxy(via: &Intercept, tunnel_to: Option<Uri>) -> Result<TcpStream, Failure> {
    let mut tcp = HttpConnector::new();
    tcp.set_nodelay(true);
    let Some(url) = tunnel_to else { return Ok(tcp.call(via.uri().clone()).await?.into_inner()) };
    let tunnel = Tunnel::new(via.uri().clone(), tcp);
    let mut tunnel = via.basic_auth().cloned().into_iter().fold(tunnel, Tunnel::with_auth);
    Ok(tunnel.call(url).await?.into_inner())
}
