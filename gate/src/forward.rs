//! Carries a sandbox's connections to one TCP service, unread.

use std::io;

use sandlease_sandbox_core::http::Uri;
use tokio::net::{TcpStream, lookup_host};

use crate::proxy::is_metadata;
use crate::server::Io;

pub(crate) async fn carry(mut client: impl Io, service: Uri) {
    let address = service.authority().map_or("", |it| it.as_str());
    match connect(address).await {
        Ok(mut service) => drop(tokio::io::copy_bidirectional(&mut client, &mut service).await),
        Err(error) => tracing::warn!("cannot forward to {address}: {error}"),
    }
}

async fn connect(address: &str) -> io::Result<TcpStream> {
    let addresses: Vec<_> = lookup_host(address).await?.collect();
    if addresses.iter().any(|it| is_metadata(it.ip().to_canonical())) {
        return Err(io::Error::other("a cloud's metadata address is never opened"));
    }
    let stream = TcpStream::connect(&*addresses).await?;
    stream.set_nodelay(true).map(|()| stream)
}
