//! Checks that a provider keeps the contract of [`SandboxProvider`].
//!
//! ```
//! use std::sync::Arc;
//!
//! use sandlease_sandbox_core::{MemoryProvider, Spec, conformance};
//!
//! # #[tokio::main]
//! # async fn main() {
//! let report = conformance::run(Arc::new(MemoryProvider::new()), Spec::default().unconfined()).await;
//! assert!(report.passed(), "{report}");
//! # }
//! ```
//!
//! Each case checks one behaviour, in a sandbox of its own that lives 15 minutes at most and is
//! destroyed afterwards. The sandbox needs `sh` and coreutils, and Perl if the provider claims to
//! enforce anything.
//!
//! Claims to confine, to apply egress rules, to serve routes and to enforce limits are tested
//! against servers that the suite starts on loopback. A case that does not apply is reported as
//! skipped, with the reason.

mod claims;
mod commands;
mod forks;
mod lifecycle;
mod server;

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures::future::BoxFuture;
use futures::{StreamExt, stream};
use sandlease_naming::{Namer, Ownership};

use crate::{
    Access, Command, Execution, NewSandbox, Sandbox, SandboxProvider, SandboxProviderExt, Spec,
    random_id,
};

const TTL: Duration = Duration::from_secs(15 * 60);
const CASE_TIME: Duration = Duration::from_secs(300);
/// How long a remote provider may take over something that needs no time.
const TIMEOUT: Duration = Duration::from_secs(60);
const AT_ONCE: usize = 4;

type Verdict<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Case = (&'static str, fn(&Bench) -> BoxFuture<'_, Verdict>);

macro_rules! cases {
    ($($name:ident),* $(,)?) => {
        pub(super) const CASES: &[super::Case] =
            &[$((stringify!($name), |bench| Box::pin($name(bench)))),*];
    };
}
use cases;

macro_rules! ensure_eq {
    ($actual:expr, $expected:expr) => {{
        let (actual, expected) = ($actual, $expected);
        if actual != expected {
            let what = stringify!($actual);
            return Err(format!("{what} is {actual:?}, not {expected:?}").into());
        }
    }};
}
use ensure_eq;

/// The result of each case. `Display` lists them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Report(Vec<(&'static str, Outcome)>);

#[derive(Clone, Debug, PartialEq)]
enum Outcome {
    Passed,
    Skipped(&'static str),
    Failed(String),
}

/// Ends a case that does not apply, and says why.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Skipped(&'static str);

impl Report {
    /// Whether no case failed.
    pub fn passed(&self) -> bool {
        self.failures().next().is_none()
    }

    /// The name of each case that failed, and why.
    pub fn failures(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|(name, outcome)| match outcome {
            Outcome::Failed(why) => Some((*name, why.as_str())),
            _ => None,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, outcome) in &self.0 {
            match outcome {
                Outcome::Passed => writeln!(f, "ok      {name}")?,
                Outcome::Skipped(why) => writeln!(f, "skipped {name}: {why}")?,
                Outcome::Failed(why) => writeln!(f, "FAILED  {name}: {why}")?,
            }
        }
        let passed = self.0.iter().filter(|case| case.1 == Outcome::Passed).count();
        write!(f, "{passed} of {} cases passed", passed + self.failures().count())
    }
}

/// Runs every case, four at a time, in sandboxes made from `spec`.
pub async fn run(provider: Arc<dyn SandboxProvider>, spec: Spec) -> Report {
    run_all(provider, spec, None).await
}

/// As [`run`], for a provider that is set up to lead the name `host` to this machine's loopback.
/// Only then can the suite see that a host which is allowed does open.
pub async fn run_with_host(provider: Arc<dyn SandboxProvider>, spec: Spec, host: &str) -> Report {
    run_all(provider, spec, Some(host.to_owned())).await
}

async fn run_all(provider: Arc<dyn SandboxProvider>, spec: Spec, host: Option<String>) -> Report {
    let cases =
        [lifecycle::CASES, commands::CASES, claims::CASES, forks::CASES].concat().into_iter();
    let runs: Vec<_> =
        cases.map(|case| run_case(provider.clone(), spec.clone(), host.clone(), case)).collect();
    Report(stream::iter(runs).buffered(AT_ONCE).collect().await)
}

async fn run_case(
    provider: Arc<dyn SandboxProvider>,
    spec: Spec,
    host: Option<String>,
    (name, check): Case,
) -> (&'static str, Outcome) {
    let verdict = async {
        let new = new_sandbox(&*provider, spec)?;
        let checked = async {
            let sandbox = provider.create(&new).await?;
            provider.set_egress(&sandbox, &Access::default()).await?;
            check(&Bench { provider: provider.clone(), new: new.clone(), sandbox, host }).await
        };
        let checked = tokio::time::timeout(CASE_TIME, checked).await;
        if let Some(left) = provider.inspect(&new.name).await? {
            provider.destroy(&left).await?;
        }
        checked.map_err(|_| "it did not finish in five minutes")?
    };
    let outcome = match verdict.await.map_err(|error| error.downcast::<Skipped>()) {
        Ok(()) => Outcome::Passed,
        Err(Ok(skipped)) => Outcome::Skipped(skipped.0),
        Err(Err(error)) => Outcome::Failed(error.to_string()),
    };
    (name, outcome)
}

fn new_sandbox(provider: &dyn SandboxProvider, spec: Spec) -> Verdict<NewSandbox> {
    let ownership = Ownership::new("conformance", random_id()?, SystemTime::now() + TTL);
    let namer = Namer::new(&ownership.owner, provider.capabilities().name_rule);
    let name = namer.name(&ownership.identity, &ownership.lease);
    let mut new = NewSandbox::new(name, spec, ownership.expires_at);
    new.labels = ownership.to_labels();
    Ok(new)
}

/// One case's sandbox.
#[derive(Clone)]
struct Bench {
    provider: Arc<dyn SandboxProvider>,
    new: NewSandbox,
    sandbox: Sandbox,
    /// The name under which the provider reaches this machine's loopback.
    host: Option<String>,
}

impl Bench {
    async fn exec(&self, command: Command) -> Verdict<Execution> {
        Ok(self.provider.exec(&self.sandbox, command).await?)
    }

    async fn stdout(&self, command: Command) -> Verdict<String> {
        Ok(String::from_utf8(self.provider.output(&self.sandbox, command).await?.into_stdout()?)?)
    }

    async fn sh(&self, script: &str) -> Verdict<String> {
        self.stdout(Command::shell(script)).await
    }

    /// Starts a script that prints a line when it is under way, and waits for that.
    async fn start(&self, command: Command) -> Verdict<Execution> {
        let mut execution = self.exec(command).await?;
        let first = tokio::time::timeout(TIMEOUT, execution.stdout.chunk()).await;
        first.ok().flatten().ok_or("no output came while the command ran")?;
        Ok(execution)
    }

    /// Whether a [`HEARTBEAT`] is still at work.
    async fn is_beating(&self) -> Verdict<bool> {
        Ok(self.sh(include_str!("is_beating.sh")).await? == "yes\n")
    }

    async fn heartbeat_ends(&self) -> Verdict {
        let start = tokio::time::Instant::now();
        while self.is_beating().await? {
            if start.elapsed() > TIMEOUT / 4 {
                return Err("the command's child is still running".into());
            }
        }
        Ok(())
    }
}

/// Starts a child that appends to `beats` for up to five minutes, then prints a line.
const HEARTBEAT: &str = include_str!("heartbeat.sh");
