use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use tokio::net::TcpStream;

use crate::{gate::Network, sandbox::async_trait};

/// It only has to pass the proxy's check. Nothing is sent there.
const PUBLIC: Ipv4Addr = Ipv4Addr::new(11, 0, 0, 1);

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
