//! The gate for a sandbox that is not on this machine, over the relay that carries its commands.

use std::collections::{BTreeMap, HashMap};
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use futures::{Stream, stream};
use parking_lot::Mutex;
use sandlease_sandbox_core::durable::{DurableExec, EntryPoint, Listener, Transport};
use sandlease_sandbox_core::{
    Access, Attachment, Capabilities, Command, Execution, ProxyConfig, Result, Route, Sandbox,
    SandboxId,
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{oneshot, watch};
use tokio::task::JoinSet;
use tokio_util::io::InspectReader;

use crate::proxy::Proxy;
use crate::{Gate, Network, proxy_variables, server};

/// How long a relayed connection gets to deliver its last bytes.
const CLOSE_TIME: Duration = Duration::from_secs(60);
const WRITE_BUNDLE: &str = include_str!("write_bundle.sh");

/// Serves routes in a sandbox that is not on this machine, over the relay that carries its
/// commands. It is all that [`open_routes`](sandlease_sandbox_core::SandboxProvider::open_routes)
/// needs there.
///
/// # Errors
/// As [`DurableExec::listen`].
pub async fn relay_routes(
    relay: &DurableExec,
    sandbox: &Sandbox,
    routes: &[Route],
) -> Result<Attachment> {
    let mut gate = Gate::new();
    for route in routes {
        let listener = relay.listen(sandbox, route.forwarded_port.unwrap_or(0)).await?;
        let port = listener.port();
        gate.serve(connections(listener), port, route.clone())?;
    }
    Ok(Attachment::new(gate.env.clone(), gate))
}

fn connections(
    listener: Listener,
) -> impl Stream<Item = (impl AsyncRead + AsyncWrite + Unpin, impl Future<Output = ()>)> {
    stream::unfold(listener, async |listener| {
        let Execution { stdin, stdout, process, .. } = listener.accept().await?;
        // A tunnel takes the connection with it, and may last for hours after its request.
        let (in_use, unused) = oneshot::channel::<()>();
        let stdout = InspectReader::new(stdout, move |_: &[u8]| _ = in_use.is_closed());
        let close = async move {
            let _ = unused.await;
            let _ = tokio::time::timeout(CLOSE_TIME, process.wait()).await;
        };
        Some(((tokio::io::join(stdout, stdin), close), listener))
    })
}

/// Commands, host rules and routes for sandboxes that have no network of their own, all over one
/// plain exec. A provider passes its calls of the same names on to it.
#[derive(derive_more::Debug)]
pub struct Relay {
    durable: DurableExec,
    #[debug(skip)]
    network: Arc<dyn Network>,
    #[debug(skip)]
    proxies: Mutex<HashMap<SandboxId, Served>>,
}

/// A sandbox's proxy. Its port outlasts a change of rules, and its connections do not.
struct Served {
    access: Access,
    env: BTreeMap<String, String>,
    rules: watch::Sender<Rules>,
    task: JoinSet<()>,
}

/// Dropping the sender ends the proxy's tunnels.
type Rules = (Arc<Proxy>, watch::Sender<()>);

impl Relay {
    /// Connects to nothing yet. The proxy resolves and dials through `network`.
    pub fn new(transport: Arc<dyn Transport>, network: Arc<dyn Network>) -> Self {
        Self { durable: DurableExec::new(transport), network, proxies: Mutex::default() }
    }

    /// Adds what a provider can do by means of a relay.
    pub fn claim(capabilities: &mut Capabilities) {
        (capabilities.egress_rules, capabilities.asks, capabilities.routes) = (true, true, true);
    }

    /// A proxy's task ends with its sandbox's processes, whoever stopped them.
    fn take_ended(&self, sandbox: &Sandbox) -> Option<Served> {
        let mut proxies = self.proxies.lock();
        let _ended = proxies.get_mut(&sandbox.id)?.task.try_join_next()?;
        proxies.remove(&sandbox.id)
    }

    /// Starts a command, with the variables that lead it to the proxy.
    ///
    /// # Errors
    /// As [`DurableExec::exec`].
    pub async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        // The container was restarted, as after a kill for its memory.
        if let Some(ended) = self.take_ended(sandbox) {
            self.set_egress(sandbox, &ended.access).await?;
        }
        let env = self.proxies.lock().get(&sandbox.id).map(|it| it.env.clone()).unwrap_or_default();
        self.durable.exec(sandbox, command.with_default_env(&env)).await
    }

    /// Serves the proxy with these rules, in place of any others, and has commands trust the
    /// host's own certificates.
    ///
    /// # Errors
    /// As [`DurableExec::listen`].
    pub async fn set_egress(&self, sandbox: &Sandbox, access: &Access) -> Result<()> {
        let (open, closed) = watch::channel(());
        let rules = (Arc::new(Proxy::new(access.clone(), self.network.clone(), closed)), open);
        self.take_ended(sandbox);
        if let Some(served) = self.proxies.lock().get_mut(&sandbox.id) {
            served.access = access.clone();
            served.rules.send_replace(rules);
            return Ok(());
        }
        let listener = self.durable.listen(sandbox, 0).await?;
        let mut env = proxy_variables((Ipv4Addr::LOCALHOST, listener.port()).into());
        // A bad file stops runs, but must not stop the tidying up after them.
        let pem = access.uplink.certificates().unwrap_or_default();
        if !pem.is_empty() {
            let bundle = format!("{}/.sandlease-certificates.pem", sandbox.home);
            let write = self.durable.exec(sandbox, Command::shell(WRITE_BUNDLE).arg(&bundle));
            write.await?.capture(pem).await?.into_stdout()?;
            env.extend(ProxyConfig::BUNDLE_VARIABLES.map(|name| (name.to_owned(), bundle.clone())));
        }
        let ((rules, current), mut task) = (watch::channel(rules), JoinSet::new());
        task.spawn(server::serve(connections(listener), move |(connection, close)| {
            let mut current = current.clone();
            let proxy = current.borrow_and_update().0.clone();
            async move {
                tokio::select! {
                    () = server::converse(connection, proxy) => {}
                    _ = current.changed() => return,
                }
                close.await;
            }
        }));
        let served = Served { access: access.clone(), env, rules, task };
        self.proxies.lock().insert(sandbox.id.clone(), served);
        Ok(())
    }

    /// As [`relay_routes`].
    ///
    /// # Errors
    /// As that.
    pub async fn open_routes(&self, sandbox: &Sandbox, routes: &[Route]) -> Result<Attachment> {
        relay_routes(&self.durable, sandbox, routes).await
    }

    /// Closes the proxy, and ends every process but process 1.
    ///
    /// # Errors
    /// As [`DurableExec::end_processes`].
    pub async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.forget(sandbox);
        self.durable.end_processes(sandbox, EntryPoint::Init).await
    }

    /// Drops all that is open to a sandbox which is being stopped or destroyed by other means.
    pub fn forget(&self, sandbox: &Sandbox) {
        self.proxies.lock().remove(&sandbox.id);
        self.durable.forget(sandbox);
    }
}
