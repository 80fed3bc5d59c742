//! Where the model is, and which agent calls it.

use std::sync::Arc;

use sandlease_gate::Prices;
use sandlease_sandbox_core::http::HeaderName;
use sandlease_sandbox_core::{Route, SecretString, random_id};
use secrecy::ExposeSecret;

use super::Agent;
use crate::{Error, Result};

const MAX_CREDENTIAL_BYTES: usize = 8192;

/// A model API with its credential, and the agent that calls it.
///
/// The credential stays on the host. The agent gets a token for one run, through a pipe.
#[derive(Clone, Debug)]
pub struct ModelApi {
    pub(crate) agent: Arc<dyn Agent>,
    pub(crate) route: Route,
    pub(crate) prices: Prices,
    /// Whether its calls pass the host.
    pub(crate) is_metered: bool,
    /// Those that put Claude Code in a cloud's mode.
    pub(crate) variables: Vec<(String, String)>,
}

impl ModelApi {
    pub(crate) fn by(agent: impl Agent, route: Route) -> Self {
        let (agent, prices) = (Arc::new(agent), Prices::default());
        Self { agent, route, prices, is_metered: true, variables: Vec::new() }
    }

    pub(crate) fn with_key(
        mut self,
        header: HeaderName,
        scheme: &str,
        key: &SecretString,
    ) -> Result<Self> {
        let text = key.expose_secret().trim();
        if !(1..=MAX_CREDENTIAL_BYTES).contains(&text.len())
            || !text.bytes().all(|byte| byte.is_ascii_graphic())
        {
            return Err(Error::invalid(
                "the model's credential is empty, too long, or holds a space or an unusual \
                 character; copy it again",
            ));
        }
        let value = format!("{scheme}{text}").into();
        self.route = self.route.with_credential(header, &value).map_err(Error::invalid)?;
        Ok(self)
    }

    /// Has an agent of your own call it. That finds the API at the route's variable, such as
    /// `ANTHROPIC_BASE_URL`.
    #[must_use]
    pub fn with_agent(self, agent: impl Agent) -> Self {
        Self { agent: Arc::new(agent), ..self }
    }

    /// The agent that calls it.
    pub fn agent(&self) -> &dyn Agent {
        &*self.agent
    }

    /// Prices its calls by these, in place of the published prices alone.
    #[must_use]
    pub fn with_prices(self, prices: Prices) -> Self {
        Self { prices, ..self }
    }

    /// The route that adds the credential on the host, for a command that you start yourself.
    pub fn route(&self) -> &Route {
        &self.route
    }

    /// Makes this one run's own: its route then takes only a new, random token.
    ///
    /// # Errors
    /// If the system has no randomness.
    pub fn require_token(&mut self) -> Result<()> {
        let token = ["sandlease-".to_owned(), random_id()?, random_id()?].concat();
        self.route.token = self.is_metered.then(|| token.into());
        Ok(())
    }
}
