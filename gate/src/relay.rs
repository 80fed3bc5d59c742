//! The gate for a sandbox that is not on this machine, over the relay that carries its commands.

use std::collections::HashMap;
use std::net::Ipv4Addr;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, stream};
use parking_lot::Mutex;
use sandlease_sandbox_core::durable::{DurableExec, EntryPoint, Listener, Transport};
use sandlease_sandbox_core::{
    Access, Attachment, Capabilities, Command, Execution, ProxyConfig, Result, Route, Sandbox,
    SandboxId,
};
use tokio::sync::oneshot;
use tokio_util::io::InspectReader;

use crate::server::Connections;
use crate::{Gate, Network};

/// How long a relayed connection gets to deliver its last bytes.
const CLOSE_TIME: Duration = Duration::from_secs(60);
const LINK_HOME: &str = r#"my $own = (getpwuid $<)[7] // "/"; $own ne "/" && opendir my $in, $own or exit;
    /^workspace$/ or symlink "$own/$_", "$ENV{HOME}/$_" for readdir $in"#;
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
        gate.route(connections(listener), port, route.clone())?;
    }
    Ok(Attachment::new(gate.env.clone(), gate))
}

fn connections(listener: Listener) -> Connections {
    Box::pin(stream::unfold(listener, async |listener| {
        let Execution { stdin, stdout, process, .. } = listener.accept().await?;
        // A tunnel takes the connection with it, and may last for hours after its request.
        let (in_use, unused) = oneshot::channel::<()>();
        let stdout = InspectReader::new(stdout, move |_: &[u8]| _ = in_use.is_closed());
        let close = async move {
            let _ = unused.await;
            let _ = tokio::time::timeout(CLOSE_TIME, process.wait()).await;
        };
        Some(((Box::new(tokio::io::join(stdout, stdin)) as _, close.boxed()), listener))
    }))
}

/// Commands, host rules and routes for sandboxes that have no network of their own, all over one
/// plain exec. A provider passes its calls of the same names on to it. Each fails as the calls of
/// [`DurableExec`] do.
#[derive(derive_more::Debug)]
pub struct Relay {
    durable: DurableExec,
    #[debug(skip)]
    network: Arc<dyn Network>,
    /// A sandbox's proxy keeps its port through a change of rules.
    #[debug(skip)]
    proxies: Mutex<HashMap<SandboxId, Gate>>,
}

#[expect(clippy::missing_errors_doc, reason = "the type has them")]
impl Relay {
    /// Connects to nothing yet. The proxy resolves and dials through `network`.
    pub fn new(transport: Arc<dyn Transport>, network: Arc<dyn Network>) -> Self {
        Self { durable: DurableExec::new(transport), network, proxies: Mutex::default() }
    }

    /// Adds what a provider can do by means of a relay.
    pub fn claim(capabilities: &mut Capabilities) {
        (capabilities.egress_rules, capabilities.asks, capabilities.routes) = (true, true, true);
    }

    /// A proxy's task ends with its sandbox's processes, whoever stopped them. Gives its rules.
    fn take_ended(&self, sandbox: &Sandbox) -> Option<Arc<Access>> {
        let mut proxies = self.proxies.lock();
        let _ended = proxies.get_mut(&sandbox.id)?.tasks.try_join_next()?;
        Some(proxies.remove(&sandbox.id)?.rules.pop()?.borrow().clone())
    }

    /// Starts a command, with the variables that lead it to the proxy.
    pub async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        // The container was restarted, as after a kill for its memory.
        if let Some(access) = self.take_ended(sandbox) {
            self.set_egress(sandbox, &access).await?;
        }
        let env = self.proxies.lock().get(&sandbox.id).map(|it| it.env.clone()).unwrap_or_default();
        self.durable.exec(sandbox, command.with_default_env(&env)).await
    }

    /// Serves the proxy with these rules, in place of any others, and has commands trust the
    /// host's own certificates.
    pub async fn set_egress(&self, sandbox: &Sandbox, access: &Access) -> Result<()> {
        self.take_ended(sandbox);
        if let Some(rules) = self.proxies.lock().get(&sandbox.id).and_then(|it| it.rules.first()) {
            rules.send_replace(Arc::new(access.clone()));
            return Ok(());
        }
        let listener = self.durable.listen(sandbox, 0).await?;
        let address = (Ipv4Addr::LOCALHOST, listener.port()).into();
        let mut gate = Gate::on(self.network.clone());
        gate.proxy(connections(listener), address, access);
        // A bad file stops runs, but must not stop the tidying up after them.
        let pem = access.uplink.certificates().unwrap_or_default();
        if !pem.is_empty() {
            let bundle = format!("{}/.sandlease-certificates.pem", sandbox.home);
            let write = self.durable.exec(sandbox, Command::shell(WRITE_BUNDLE).arg(&bundle));
            write.await?.capture(pem).await?.into_stdout()?;
            gate.env
                .extend(ProxyConfig::BUNDLE_VARIABLES.map(|name| (name.into(), bundle.clone())));
        }
        self.proxies.lock().insert(sandbox.id.clone(), gate);
        Ok(())
    }

    /// Links what an image keeps in its user's home into the sandbox's, where tools look for it.
    pub async fn link_home(&self, sandbox: &Sandbox) -> Result<()> {
        let link = self.exec(sandbox, Command::new("perl").args(["-e", LINK_HOME])).await?;
        link.capture("").await?.into_stdout().map(drop)
    }

    /// As [`relay_routes`].
    pub async fn open_routes(&self, sandbox: &Sandbox, routes: &[Route]) -> Result<Attachment> {
        relay_routes(&self.durable, sandbox, routes).await
    }

    /// Closes the proxy, and ends every process but process 1.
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
