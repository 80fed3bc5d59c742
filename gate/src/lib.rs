#![doc = include_str!("../README.md")]

mod bridge;
mod cloud;
mod forward;
mod front;
mod grants;
mod meter;
mod proxy;
mod refusal;
mod relay;
mod route;
mod server;
mod upstream;

use std::collections::BTreeMap;
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

pub use bridge::Bridge;
pub use cloud::{Cloud, Signer};
pub use grants::{ApprovalTicket, AuditAction, AuditEntry, Gatekeeper, Grant, Reach, Scope};
pub use meter::{Account, Meter, Price, Prices, Quote, Usage, Wait};
pub use proxy::{Network, SystemNetwork};
pub use relay::{Relay, relay_routes};
use sandlease_sandbox_core::{Access, Result, Route};
use server::Connections;
use tokio::sync::watch;
use tokio::task::JoinSet;
pub use upstream::Upstream;

/// Serves one sandbox. Dropping it closes its listeners and all their connections.
#[derive(derive_more::Debug, smart_default::SmartDefault)]
#[debug("Gate {{ env: {:?}, .. }}", env.keys())]
pub struct Gate {
    tasks: JoinSet<()>,
    /// Each proxy's. Tunnels outlive the task that made them, and end when these are dropped.
    rules: Vec<watch::Sender<Arc<Access>>>,
    #[default(Arc::new(SystemNetwork))]
    network: Arc<dyn Network>,
    env: BTreeMap<String, String>,
}

impl Gate {
    /// A gate that serves nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// A gate whose proxy resolves and dials through `network`.
    pub fn on(network: Arc<dyn Network>) -> Self {
        Self { network, ..Self::default() }
    }

    /// Serves `route` to whoever can reach `listener`, on the current Tokio runtime.
    ///
    /// # Errors
    /// If the listener cannot be registered with the runtime.
    pub fn serve_route(&mut self, listener: TcpListener, route: Route) -> io::Result<()> {
        let port = listener.local_addr()?.port();
        self.route(server::accept(listener)?, port, route).map_err(io::Error::other)
    }

    fn route(&mut self, connections: Connections, port: u16, route: Route) -> Result<()> {
        let service = route.forwarded_port.map(|_| route.upstream.clone());
        let url = (route.url_variable.clone(), format!("http://127.0.0.1:{port}"));
        let forwarder = Arc::new(route::Forwarder::new(route)?);
        self.env.extend(service.is_none().then_some(url).into_iter().chain(forwarder.token()));
        self.tasks.spawn(server::serve(connections, move |connection, close| {
            let (service, forwarder) = (service.clone(), forwarder.clone());
            async move {
                match service {
                    Some(service) => forward::carry(connection, service).await,
                    None => server::converse(connection, forwarder).await,
                }
                close.await;
            }
        }));
        Ok(())
    }

    /// Serves an HTTP and CONNECT proxy that applies the host rules and the approver of `access`.
    ///
    /// # Errors
    /// If the listener cannot be registered with the runtime.
    pub fn serve_proxy(&mut self, listener: TcpListener, access: &Access) -> io::Result<()> {
        let address = listener.local_addr()?;
        server::accept(listener).map(|connections| self.proxy(connections, address, access))
    }

    fn proxy(&mut self, connections: Connections, address: SocketAddr, access: &Access) {
        let (rules, current) = watch::channel(Arc::new(access.clone()));
        self.rules.push(rules);
        self.env.extend(proxy_variables(address));
        self.tasks.spawn(proxy::serve(connections, current, self.network.clone()));
    }

    /// The variables that lead a sandbox's commands to what is served.
    pub fn env(&self) -> &BTreeMap<String, String> {
        &self.env
    }
}

fn proxy_variables(address: SocketAddr) -> BTreeMap<String, String> {
    let (mut env, url) = (BTreeMap::new(), format!("http://{address}"));
    // Servers print the address that they listen on, and `sandbox` is a local sandbox's host name.
    let direct = "localhost,.localhost,sandbox,127.0.0.1,127.0.0.0/8,0.0.0.0,::1,::";
    for (name, value) in [("HTTP_PROXY", &*url), ("HTTPS_PROXY", &url), ("NO_PROXY", direct)] {
        // Tools disagree on the case that they read.
        env.extend([name.to_owned(), name.to_lowercase()].map(|it| (it, value.to_owned())));
    }
    env.insert("NODE_USE_ENV_PROXY".to_owned(), "1".to_owned());
    // These read none of the variables above.
    env.extend(["YARN_HTTP_PROXY", "YARN_HTTPS_PROXY"].map(|it| (it.into(), url.clone())));
    let (host, port) = (address.ip(), address.port());
    let jvm = format!(
        "-Dhttp.proxyHost={host} -Dhttp.proxyPort={port} -Dhttps.proxyHost={host} \
         -Dhttps.proxyPort={port} -Daether.connector.http.useSystemProperties=true"
    );
    env.extend(["MAVEN_OPTS", "GRADLE_OPTS"].map(|it| (it.into(), jvm.clone())));
    env
}
