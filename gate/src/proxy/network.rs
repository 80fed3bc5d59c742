//! Names, addresses, and which of those a sandbox may reach.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::{fmt, io};

use ipnet::IpNet;
use sandlease_sandbox_core::async_trait;
use tokio::net::TcpStream;

const NOT_PUBLIC: [&str; 22] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "168.63.129.16/32", // Azure's host agent
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.0.2.0/24",
    "192.88.99.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "198.51.100.0/24",
    "203.0.113.0/24",
    "224.0.0.0/3", // multicast and reserved
    // All of IPv6 outside 2000::/3, which takes in NAT64 and IPv4-compatible addresses.
    "::/3",
    "4000::/2",
    "8000::/1",
    "2001::/23", // Teredo, and other protocols' own
    "2001:db8::/32",
    "2002::/16", // 6to4
    "3fff::/20",
];

/// Where clouds hand out a machine's credentials.
const METADATA: [&str; 7] = [
    "169.254.0.0/16",
    "168.63.129.16/32",   // Azure
    "100.100.100.200/32", // Alibaba
    "192.0.0.192/32",     // Oracle
    "fd00:ec2::/32",      // AWS
    "fd20:ce::254/128",   // Google
    "fe80::/10",
];

/// How the proxy resolves names and dials addresses. Replace it in tests. It is never asked about
/// a name that is denied or pending, and never dials an address that was not checked.
#[async_trait]
pub trait Network: fmt::Debug + Send + Sync + 'static {
    /// The addresses of a name.
    ///
    /// # Errors
    /// If it has none.
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>>;

    /// Whether an address is one of this machine's own.
    fn is_own(&self, address: IpAddr) -> bool;

    /// Connects.
    ///
    /// # Errors
    /// If nothing answers.
    async fn dial(&self, address: SocketAddr) -> io::Result<TcpStream>;
}

/// This machine's resolver and routes.
#[derive(Clone, Copy, Debug, Default)]
pub struct SystemNetwork;

#[async_trait]
impl Network for SystemNetwork {
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
        Ok(tokio::net::lookup_host((name, 0)).await?.map(|address| address.ip()).collect())
    }

    fn is_own(&self, address: IpAddr) -> bool {
        // Connecting a UDP socket sends nothing. Towards its own address, a machine uses that one.
        let any = if address.is_ipv4() { IpAddr::from([0; 4]) } else { IpAddr::from([0_u8; 16]) };
        let source = UdpSocket::bind((any, 0)).and_then(|socket| {
            socket.connect((address, 9))?;
            socket.local_addr()
        });
        source.is_ok_and(|source| source.ip() == address)
            || (UdpSocket::bind((address, 0)).is_ok() && !binds_anything())
    }

    async fn dial(&self, address: SocketAddr) -> io::Result<TcpStream> {
        TcpStream::connect(address).await
    }
}

/// A secondary address shows only by binding it, which proves nothing where any address binds.
fn binds_anything() -> bool {
    let is_on = |family| {
        std::fs::read(format!("/proc/sys/net/{family}/ip_nonlocal_bind"))
            .is_ok_and(|it| it.starts_with(b"1"))
    };
    is_on("ipv4") || is_on("ipv6")
}

pub(super) fn is_public(address: IpAddr) -> bool {
    NOT_PUBLIC.iter().all(|it| it.parse::<IpNet>().is_ok_and(|range| !range.contains(&address)))
}

pub(crate) fn is_metadata(address: IpAddr) -> bool {
    METADATA.iter().any(|range| range.parse::<IpNet>().is_ok_and(|range| range.contains(&address)))
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn this_machine_knows_its_loopback_as_its_own() {
        assert!(SystemNetwork.is_own(Ipv4Addr::LOCALHOST.into()));
    }
}
