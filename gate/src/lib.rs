//! The host's side of a sandbox's traffic.
//!
//! A sandbox has no network of its own. A provider hands the gate a listener that the sandbox can
//! reach, and the gate forwards what a [`Route`] allows, streamed, adding the credential on the
//! way. Everything else gets a 403.
//!
//! ```
//! use sandlease_gate::Gate;
//! use sandlease_sandbox_core::{Route, http::{HeaderName, Method}};
//!
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let route = Route::new("ANTHROPIC_BASE_URL", "https://api.anthropic.com")?
//!     .with_endpoint(Method::POST, "/v1/messages")
//!     .with_credential(HeaderName::from_static("x-api-key"), &"the real key".into())?;
//!
//! let mut gate = Gate::new();
//! gate.serve_route(std::net::TcpListener::bind("127.0.0.1:0")?, route)?;
//! drop(gate); // closes the listener and every connection
//! # Ok(())
//! # }
//! ```

mod refusal;
mod route;
mod server;
mod upstream;

use std::{io, net::TcpListener, sync::Arc};

use sandlease_sandbox_core::Route;
use tokio::task::JoinSet;

/// Serves one sandbox. Dropping it closes its listeners and all their connections.
#[derive(Debug, Default)]
pub struct Gate {
    listeners: JoinSet<()>,
}

impl Gate {
    /// A gate that serves nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Serves `route` to whoever can reach `listener`, on the current Tokio runtime.
    ///
    /// # Errors
    /// If the listener cannot be registered with the runtime.
    pub fn serve_route(&mut self, listener: TcpListener, route: Route) -> io::Result<()> {
        let forwarder = Arc::new(route::Forwarder::new(route));
        let answer = move |request| {
            let forwarder = forwarder.clone();
            async move { forwarder.answer(request).await }
        };
        self.listeners.spawn(server::serve(listener, answer)?);
        Ok(())
    }
}
