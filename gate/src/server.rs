//! Accepts a sandbox's HTTP connections, within bounds.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures::future::{BoxFuture, ready};
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, stream};
use http::{Request, Response};
use http_body_util::combinators::BoxBody;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::task::JoinSet;

/// Further connections wait in the listener's queue, where they cost this process nothing.
const MAX_CONNECTIONS: usize = 64;
const MAX_HEAD_BYTES: usize = 64 * 1024;
/// Also how long a connection may sit idle between requests.
const HEAD_TIME: Duration = Duration::from_secs(120);
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

pub(crate) type Failure = Box<dyn std::error::Error + Send + Sync>;
pub(crate) type Body = BoxBody<Bytes, Failure>;
/// Each comes with what is to be awaited after it.
pub(crate) type Connections = BoxStream<'static, (Box<dyn Io>, BoxFuture<'static, ()>)>;

pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

pub(crate) trait Answer: Clone + Send + Sync + 'static {
    fn answer(&self, request: Request<Incoming>) -> impl Future<Output = Response<Body>> + Send;
}

pub(crate) fn accept(listener: std::net::TcpListener) -> io::Result<Connections> {
    listener.set_nonblocking(true)?;
    Ok(Box::pin(stream::unfold(TcpListener::from_std(listener)?, async |listener| {
        loop {
            if let Ok((stream, _)) = listener.accept().await {
                let _ = stream.set_nodelay(true);
                return Some(((Box::new(stream) as _, ready(()).boxed()), listener));
            }
            tokio::time::sleep(ACCEPT_RETRY).await;
        }
    })))
}

pub(crate) async fn serve<F: Future<Output = ()> + Send + 'static>(
    mut connections: Connections,
    each: impl Fn(Box<dyn Io>, BoxFuture<'static, ()>) -> F,
) {
    let mut open = JoinSet::new();
    while let Some((connection, close)) = connections.next().await {
        open.spawn(each(connection, close));
        while open.try_join_next().is_some() {}
        if open.len() >= MAX_CONNECTIONS {
            open.join_next().await;
        }
    }
}

pub(crate) async fn converse(stream: impl Io, service: impl Answer) {
    let service = service_fn(move |request| {
        let service = service.clone();
        async move { Ok::<_, Infallible>(service.answer(request).await) }
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(HEAD_TIME).max_buf_size(MAX_HEAD_BYTES);
    let _ = http.serve_connection(TokioIo::new(stream), service).with_upgrades().await;
}
