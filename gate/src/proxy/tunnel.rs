//! A CONNECT tunnel. It carries TLS to the host that was checked, and nothing else.

use std::io;
use std::time::Duration;

use http::Request;
use hyper::body::Incoming;
use hyper_util::rt::TokioIo;
use rustls::server::Acceptor;
use sandlease_sandbox_core::Target;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};
use tokio::time::timeout;

use crate::server::{Failure, Io};

const HELLO_TIME: Duration = Duration::from_secs(30);
const MAX_HELLO_BYTES: usize = 64 * 1024;
const BUFFER_BYTES: usize = 32 * 1024;
const BULK_BYTES: usize = 512 * 1024;

pub(super) async fn run(request: Request<Incoming>, target: Target, mut upstream: impl Io) {
    let open = async {
        let (mut client, mut hello) =
            (TokioIo::new(hyper::upgrade::on(request).await?), Vec::new());
        let name = read_server_name(&mut client, &mut hello).await?;
        if !name.trim_end_matches('.').eq_ignore_ascii_case(target.host()) {
            return Err("its TLS hello names another host".into());
        }
        upstream.write_all(&hello).await?;
        Ok::<_, Failure>(client)
    };
    let client = match timeout(HELLO_TIME, open).await.unwrap_or_else(|late| Err(late.into())) {
        Ok(client) => client,
        Err(error) => return tracing::debug!(%target, %error, "tunnel closed"),
    };
    let (from_client, to_client) = tokio::io::split(client);
    let (from_upstream, to_upstream) = tokio::io::split(upstream);
    let _ = tokio::try_join!(pump(from_client, to_upstream), pump(from_upstream, to_client));
}

/// Reads until `bytes` holds a whole ClientHello.
async fn read_server_name(client: &mut impl Io, bytes: &mut Vec<u8>) -> Result<String, Failure> {
    let (mut acceptor, mut fed) = (Acceptor::default(), 0);
    loop {
        if fed == bytes.len() && (fed > MAX_HELLO_BYTES || client.read_buf(bytes).await? == 0) {
            return Err("there is no TLS hello".into());
        }
        fed += acceptor.read_tls(&mut &bytes[fed..])?;
        if let Some(accepted) = acceptor.accept().map_err(|(error, _)| error)? {
            return Ok(accepted.client_hello().server_name().unwrap_or_default().to_owned());
        }
    }
}

async fn pump(mut from: ReadHalf<impl Io>, mut to: WriteHalf<impl Io>) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    while let read @ 1.. = from.read(&mut buffer).await? {
        to.write_all(&buffer[..read]).await?;
        to.flush().await?;
        // A full buffer marks a bulk transfer, which is worth a larger one.
        if read == buffer.len() {
            buffer.resize(BULK_BYTES, 0);
        }
    }
    to.shutdown().await
}
