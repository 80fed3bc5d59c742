//! A scripted stand-in for the model API, so that a test can drive the real Claude Code or Codex with no
//! account and no cost. The manual's `docs/runs.md` has an example.

#[cfg(feature = "runner")]
mod conformance;
mod reply;
mod responses;

use std::convert::Infallible;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;

use crate::gate::Network;
use crate::sandbox::async_trait;

#[cfg(feature = "runner")]
pub use conformance::check_agent;
pub use reply::Reply;

const CALLS: [&str; 2] = ["/v1/messages", "/v1/responses"];
const MAX_BODY_BYTES: usize = 64 << 20;
/// It only has to pass the proxy's check. Nothing is sent there.
const PUBLIC: Ipv4Addr = Ipv4Addr::new(11, 0, 0, 1);

/// The Messages and Responses APIs on loopback, answering from a script. It runs on a thread of its own, until
/// it is dropped.
#[derive(Debug)]
pub struct ScriptedModel {
    address: SocketAddr,
    requests: Arc<Mutex<Vec<ModelRequest>>>,
    _stop: oneshot::Sender<()>,
}

type Script = Box<dyn FnMut(&ModelRequest) -> Reply + Send>;

struct Server {
    script: Mutex<Script>,
    requests: Arc<Mutex<Vec<ModelRequest>>>,
}

impl ScriptedModel {
    /// Gives each reply once, in order, and the last one to every request after that.
    ///
    /// # Errors
    /// If no loopback port or thread could be had.
    pub fn start(replies: impl IntoIterator<Item = Reply>) -> io::Result<Self> {
        let mut replies = replies.into_iter().collect::<Vec<_>>().into_iter();
        let mut last = Reply::text("The script is empty.");
        Self::start_with(move |_| {
            last = replies.next().unwrap_or_else(|| last.clone());
            last.clone()
        })
    }

    /// Asks `script` for the reply to each request.
    ///
    /// # Errors
    /// If no loopback port or thread could be had.
    pub fn start_with(
        script: impl FnMut(&ModelRequest) -> Reply + Send + 'static,
    ) -> io::Result<Self> {
        let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        listener.set_nonblocking(true)?;
        let address = listener.local_addr()?;
        let requests = Arc::<Mutex<Vec<_>>>::default();
        let server =
            Arc::new(Server { script: Mutex::new(Box::new(script)), requests: requests.clone() });
        let (stop, stopped) = oneshot::channel();
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::Builder::new().name("scripted-model".to_owned()).spawn(move || {
            runtime.block_on(async {
                tokio::select! {
                    _ = server.accept(listener) => {}
                    _ = stopped => {}
                }
            });
        })?;
        Ok(Self { address, requests, _stop: stop })
    }

    /// The base URL, for `ANTHROPIC_BASE_URL`. With `/v1` after it, it is `OPENAI_BASE_URL`.
    pub fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    /// Every request so far, oldest first.
    pub fn requests(&self) -> Vec<ModelRequest> {
        self.requests.lock().clone()
    }
}

impl Server {
    async fn accept(self: Arc<Self>, listener: std::net::TcpListener) -> io::Result<()> {
        let listener = TcpListener::from_std(listener)?;
        loop {
            let (stream, _) = listener.accept().await?;
            let server = self.clone();
            let service = service_fn(move |request| server.clone().answer(request));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        }
    }

    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Full<Bytes>>, Infallible> {
        let (head, body) = request.into_parts();
        let body = Limited::new(body, MAX_BODY_BYTES).collect().await.map(|body| body.to_bytes());
        let body = body.ok().and_then(|body| serde_json::from_slice(&body).ok());
        let is_call = head.method == "POST" && CALLS.iter().any(|it| head.uri.path().ends_with(it));
        let request = ModelRequest(Arc::new((head, body.unwrap_or_default())));
        let reply = if !is_call {
            Reply::error(
                404,
                "not_found_error",
                &format!("the scripted model has only POST {CALLS:?}"),
            )
        } else if request.header("x-api-key").or(request.header("authorization")).is_none() {
            Reply::error(401, "authentication_error", "the request has no credential")
        } else {
            self.script.lock()(&request)
        };
        let number = {
            let mut requests = self.requests.lock();
            requests.push(request.clone());
            requests.len()
        };
        Ok(reply.respond(&request, number).await)
    }
}

/// A network for the proxy in which every name under `.test` is a public host, served by this
/// machine's loopback on the same port. No other name resolves, and nothing else is dialled.
#[derive(Clone, Copy, Debug, Default)]
pub struct LoopbackNetwork;

#[async_trait]
impl Network for LoopbackNetwork {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        name.ends_with(".test").then(|| vec![PUBLIC.into()]).ok_or(io::ErrorKind::NotFound.into())
    }

    fn is_own(&self, _: IpAddr) -> bool {
        false
    }

    async fn dial(&self, address: SocketAddr) -> io::Result<TcpStream> {
        TcpStream::connect((Ipv4Addr::LOCALHOST, address.port())).await
    }
}

/// One request that a [`ScriptedModel`] received.
#[derive(Clone, derive_more::Debug)]
#[debug("ModelRequest {{ uri: {:?}, .. }}", _0.0.uri)]
pub struct ModelRequest(Arc<(Parts, Value)>);

impl ModelRequest {
    /// A header's value.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.0.0.headers.get(name)?.to_str().ok()
    }

    /// The JSON body, or null if it was not JSON.
    pub fn body(&self) -> &Value {
        &self.0.1
    }

    /// The text of the user's messages so far, block by block. An agent adds some of its own.
    pub fn user_texts(&self) -> Vec<&str> {
        self.user_contents().flat_map(texts).collect()
    }

    /// What each tool call so far gave back, oldest first.
    pub fn tool_results(&self) -> Vec<String> {
        let blocks = self.user_contents().filter_map(Value::as_array).flatten();
        let results = blocks.filter(|block| block["type"] == "tool_result");
        let outputs = self.history().filter_map(|item| item.get("output"));
        results.map(|it| &it["content"]).chain(outputs).map(|it| texts(it).collect()).collect()
    }

    fn user_contents(&self) -> impl Iterator<Item = &Value> {
        self.history()
            .filter(|message| message["role"] == "user")
            .map(|message| &message["content"])
    }

    fn history(&self) -> impl Iterator<Item = &Value> {
        ["messages", "input"].into_iter().filter_map(|key| self.body()[key].as_array()).flatten()
    }
}

/// Content is a string or a list of blocks.
fn texts(content: &Value) -> impl Iterator<Item = &str> {
    let blocks = content.as_array().into_iter().flatten();
    content.as_str().into_iter().chain(blocks.filter_map(|block| block["text"].as_str()))
}
