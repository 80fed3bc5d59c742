//! Checks that a provider keeps the contract of [`SandboxProvider`].
//!
//! Each case checks one behaviour, in a sandbox of its own that lives 15 minutes at most and is
//! destroyed afterwards. The sandbox needs `sh` and coreutils, and Perl if the provider claims to
//! enforce anything. Such claims are tested against servers on loopback, or else listed as skipped.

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
    Access, Command, ErrorKind, Execution, NewSandbox, Sandbox, SandboxProvider, Spec, random_id,
};

const TTL: Duration = Duration::from_secs(15 * 60);
const CASE_TIME: Duration = Duration::from_secs(300);
/// How long a remote provider may take over something that needs no time.
const TIMEOUT: Duration = Duration::from_secs(60);
const AT_ONCE: usize = 4;

type Verdict<T = ()> = Result<T, Stop>;
type Case = (&'static str, fn(&Bench) -> BoxFuture<'_, Verdict>);

/// Defines cases, and lists them by their names.
macro_rules! cases {
    ($($(#[$doc:meta])* async fn $name:ident $arguments:tt -> Verdict $body:block)*) => {
        $($(#[$doc])* async fn $name $arguments -> Verdict $body)*

        pub(super) const CASES: &[super::Case] =
            &[$((stringify!($name), |bench| Box::pin($name(bench)))),*];
    };
}
use cases;

macro_rules! ensure_eq {
    ($actual:expr, $expected:expr) => {
        super::compare(stringify!($actual), $actual, $expected)
    };
}
use ensure_eq;

fn compare<A: fmt::Debug + PartialEq<E>, E: fmt::Debug>(what: &str, got: A, wanted: E) -> Verdict {
    if got == wanted { Ok(()) } else { Err(format!("{what} is {got:?}, not {wanted:?}").into()) }
}

fn require(holds: bool, otherwise: &'static str) -> Verdict {
    if holds { Ok(()) } else { Err(Stop::Skipped(otherwise)) }
}

fn kind<T>(result: crate::Result<T>) -> Option<ErrorKind> {
    result.err().map(|error| error.kind())
}

/// The result of each case. `Display` lists them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Report(Vec<(&'static str, Verdict)>);

#[derive(Clone, Debug)]
enum Stop {
    Skipped(&'static str),
    Failed(String),
}

impl<E: fmt::Display> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failed(error.to_string())
    }
}

impl Report {
    /// Whether no case failed.
    pub fn passed(&self) -> bool {
        self.failures().next().is_none()
    }

    /// The name of each case that failed, and why.
    pub fn failures(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|(name, outcome)| match outcome {
            Err(Stop::Failed(why)) => Some((*name, why.as_str())),
            _ => None,
        })
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, outcome) in &self.0 {
            match outcome {
                Ok(()) => writeln!(f, "ok      {name}")?,
                Err(Stop::Skipped(why)) => writeln!(f, "skipped {name}: {why}")?,
                Err(Stop::Failed(why)) => writeln!(f, "FAILED  {name}: {why}")?,
            }
        }
        let passed = self.0.iter().filter(|case| case.1.is_ok()).count();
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
    let cases = [lifecycle::CASES, commands::CASES, claims::CASES, forks::CASES].concat();
    let runs = Vec::from_iter(cases.iter().map(|(_, check)| async {
        let new = new_sandbox(&*provider, spec.clone())?;
        let checked = async {
            let sandbox = provider.create(&new).await?;
            provider.set_egress(&sandbox, &Access::default()).await?;
            let (provider, new, host) = (provider.clone(), new.clone(), host.clone());
            check(&Bench { provider, new, sandbox, host }).await
        };
        let checked = tokio::time::timeout(CASE_TIME, checked).await;
        if let Some(left) = provider.inspect(&new.name).await? {
            provider.destroy(&left).await?;
        }
        checked.map_err(|_| "it did not finish in five minutes")?
    }));
    let verdicts: Vec<_> = stream::iter(runs).buffered(AT_ONCE).collect().await;
    Report(cases.iter().map(|(name, _)| *name).zip(verdicts).collect())
}

fn new_sandbox(provider: &dyn SandboxProvider, spec: Spec) -> Verdict<NewSandbox> {
    let ownership = Ownership::new("conformance", random_id()?, SystemTime::now() + TTL);
    let namer = Namer::new(&ownership.owner, provider.capabilities().name_rule);
    let name = namer.name(&ownership.identity, &ownership.lease);
    let mut new = NewSandbox::new(name, spec, ownership.expires_at);
    new.labels = ownership.to_labels();
    Ok(new)
}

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
        Ok(String::from_utf8(self.exec(command).await?.capture("").await?.into_stdout()?)?)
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

    async fn is_beating(&self) -> Verdict<bool> {
        Ok(self.sh(include_str!("is_beating.sh")).await? == "yes\n")
    }
}

/// Starts a child that appends to `beats` for up to five minutes, then prints a line.
const HEARTBEAT: &str = include_str!("heartbeat.sh");
