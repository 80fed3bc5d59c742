//! The callback bridge: an agent's way to its orchestrator, with no host token in the sandbox.

use std::time::Duration;

use http::header::AUTHORIZATION;
use http::{HeaderName, Method};
use sandlease_sandbox_core::{
    Access, Bounds, Capabilities, Command, Error, ErrorKind, Lease, Result, Route, SecretString,
};
use secrecy::ExposeSecret;

use crate::route::CHECK_PATH;

/// An attachment of 10 MiB in its envelope.
const MAX_BODY_BYTES: usize = 10_551_296;
const ANSWER_TIME: Duration = Duration::from_secs(30);
const INWARD: [&str; 4] = ["accept", "content-type", "if-match", "if-none-match"];
const OUTWARD: [&str; 3] = ["content-type", "etag", "last-modified"];
/// An agent must never decide an approval, whatever routes are added.
const DECISIONS: [&str; 3] = ["approve", "reject", "request-revision"];

const CHECK: &str = include_str!("check_bridge.sh");

/// A loopback URL and a random token for the agent's shell. The host forwards allowed routes to
/// the orchestrator, and adds the real token and the run's id itself.
#[derive(Clone, Debug)]
pub struct Bridge {
    route: Route,
    run_header: Option<HeaderName>,
}

impl Bridge {
    /// A bridge with no routes, which the agent finds in `BRIDGE_URL` and `BRIDGE_TOKEN`.
    ///
    /// # Errors
    /// `InvalidInput` if the URL is not a plain `http` or `https` one, or the token is malformed.
    pub fn new(upstream: &str, token: &SecretString) -> Result<Self> {
        if token.expose_secret().trim().is_empty() {
            return Err(invalid("the bridge's token is empty; give the run's own"));
        }
        let bearer = format!("Bearer {}", token.expose_secret().trim()).into();
        let mut route =
            Route::new("BRIDGE_URL", upstream)?.with_credential(AUTHORIZATION, &bearer)?;
        route.token_variable = Some("BRIDGE_TOKEN".to_owned());
        route.bounds = Some(Bounds { max_bytes: MAX_BODY_BYTES, timeout: ANSWER_TIME });
        route.passed_headers = Some((
            INWARD.map(HeaderName::from_static).into(),
            OUTWARD.map(HeaderName::from_static).into(),
        ));
        // With and without `/api`, which the upstream's URL may hold.
        for decision in DECISIONS {
            let paths = ["/api", ""].map(|api| format!("{api}/approvals/*/{decision}"));
            route.denied.extend(paths.map(|path| (Method::POST, path)));
        }
        Ok(Self { route, run_header: None })
    }

    /// Forwards a route such as `POST /api/issues/*/comments`, where `*` is one segment.
    ///
    /// # Errors
    /// `InvalidInput` unless it is a method and a path.
    pub fn with_route(mut self, route: &str) -> Result<Self> {
        let parsed = route.trim().split_once(' ').and_then(|(method, path)| {
            let path = Some(path.trim().trim_end_matches('/')).filter(|it| it.starts_with('/'))?;
            Some((method.to_ascii_uppercase().parse().ok()?, path.to_owned()))
        });
        let example = "write a route like `POST /api/issues/*/comments`";
        self.route.endpoints.push(parsed.ok_or_else(|| invalid(example))?);
        Ok(self)
    }

    /// Lets this header pass, both ways, beside those on content types and caching.
    ///
    /// # Errors
    /// `InvalidInput` if it cannot be a header's name.
    pub fn with_header(mut self, name: &str) -> Result<Self> {
        let (inward, outward) = self.route.passed_headers.get_or_insert_default();
        inward.push(header(name)?);
        outward.push(header(name)?);
        Ok(self)
    }

    /// Has the host put the run's id in this header.
    ///
    /// # Errors
    /// `InvalidInput` if it cannot be a header's name.
    pub fn with_run_header(self, name: &str) -> Result<Self> {
        Ok(Self { run_header: Some(header(name)?), ..self })
    }

    /// Names the agent's variables for the URL and the token.
    ///
    /// # Errors
    /// `InvalidInput` if one cannot be a variable's name.
    pub fn with_variables(mut self, url: &str, token: &str) -> Result<Self> {
        Command::new("env").env(url, "").env(token, "").check()?;
        (self.route.url_variable, self.route.token_variable) = (url.into(), Some(token.into()));
        Ok(self)
    }

    /// The names of those two variables.
    pub fn variables(&self) -> [&str; 2] {
        [&self.route.url_variable, self.route.token_variable.as_deref().unwrap_or_default()]
    }

    /// Before the acquire: asks for the bridge as a route.
    ///
    /// # Errors
    /// `InvalidInput` if the run's id cannot be a header's value, and `Unsupported` if the provider
    /// has no routes.
    pub fn prepare(&self, access: &mut Access, provider: &Capabilities, run: &str) -> Result<()> {
        let add =
            |route: Route, name: &HeaderName| route.with_credential(name.clone(), &run.into());
        access.routes.push(self.run_header.iter().try_fold(self.route.clone(), add)?);
        provider.check_access(access)
    }

    /// After it: checks from inside that the orchestrator can be reached. The sandbox needs `bash`.
    ///
    /// # Errors
    /// `Unavailable` if it cannot, and as the lease's `exec`.
    pub async fn check(&self, lease: &Lease) -> Result<()> {
        let check = Command::new("bash").args(["--norc", "-c", CHECK, "check"]);
        let check = check.args(self.variables()).arg(CHECK_PATH);
        let said = lease.output(check.timeout(ANSWER_TIME * 2)).await?;
        let answer = String::from_utf8_lossy(&[said.stdout, said.stderr].concat()).into_owned();
        if answer.split(' ').nth(1) == Some("204") {
            return Ok(());
        }
        let why: String =
            answer.trim().lines().last().unwrap_or_default().chars().take(500).collect();
        let message =
            format!("the bridge does not work from inside the sandbox ({why}); check its URL");
        Err(Error::new(ErrorKind::Unavailable, message))
    }
}

fn header(name: &str) -> Result<HeaderName> {
    name.trim().parse().map_err(|_| invalid("a header's name has only letters, digits and `-`"))
}

fn invalid(message: &str) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}
