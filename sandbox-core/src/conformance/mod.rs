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
//! destroyed afterwards. The sandbox needs `sh` and coreutils.

mod commands;
mod lifecycle;

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use futures::{StreamExt, future::BoxFuture, stream};
use sandlease_naming::{Identity, Namer, Ownership};

use crate::{
    Access, Command, Execution, NewSandbox, Sandbox, SandboxProvider, SandboxProviderExt, Spec,
    random_id,
};

const LIFE: Duration = Duration::from_secs(15 * 60);
const CASE_TIME: Duration = Duration::from_secs(300);
/// How long a remote provider may take over something that needs no time.
const PATIENCE: Duration = Duration::from_secs(60);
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
pub struct Report(Vec<(&'static str, Option<String>)>);

impl Report {
    /// Whether every case passed.
    pub fn passed(&self) -> bool {
        self.failures().next().is_none()
    }

    /// The name of each case that failed, and why.
    pub fn failures(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().filter_map(|(name, failure)| Some((*name, failure.as_deref()?)))
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (name, failure) in &self.0 {
            match failure {
                None => writeln!(f, "ok      {name}")?,
                Some(why) => writeln!(f, "FAILED  {name}: {why}")?,
            }
        }
        write!(f, "{} of {} cases passed", self.0.len() - self.failures().count(), self.0.len())
    }
}

/// Runs every case, four at a time, in sandboxes made from `spec`.
pub async fn run(provider: Arc<dyn SandboxProvider>, spec: Spec) -> Report {
    let cases = lifecycle::CASES.iter().chain(commands::CASES);
    let runs: Vec<_> = cases.map(|case| run_case(provider.clone(), spec.clone(), *case)).collect();
    Report(stream::iter(runs).buffered(AT_ONCE).collect().await)
}

async fn run_case(
    provider: Arc<dyn SandboxProvider>,
    spec: Spec,
    (name, check): Case,
) -> (&'static str, Option<String>) {
    let verdict = async {
        let new = new_sandbox(&*provider, spec)?;
        let checked = async {
            let sandbox = provider.create(&new).await?;
            provider.set_egress(&sandbox, &Access::default()).await?;
            check(&Bench { provider: provider.clone(), new: new.clone(), sandbox }).await
        };
        let checked = tokio::time::timeout(CASE_TIME, checked).await;
        if let Some(left) = provider.inspect(&new.name).await? {
            provider.destroy(&left).await?;
        }
        checked.map_err(|_| "it did not finish in five minutes")?
    };
    (name, verdict.await.err().map(|error| error.to_string()))
}

fn new_sandbox(provider: &dyn SandboxProvider, spec: Spec) -> Verdict<NewSandbox> {
    let ownership = Ownership {
        owner: "conformance".to_owned(),
        lease: random_id()?,
        identity: Identity::default(),
        expires_at: SystemTime::now() + LIFE,
    };
    let namer = Namer::new(&ownership.owner, provider.capabilities().name_rule);
    let name = namer.name(&ownership.identity, &ownership.lease);
    let mut new = NewSandbox::new(name, spec, ownership.expires_at);
    new.labels = ownership.to_labels();
    Ok(new)
}

/// One case's sandbox.
struct Bench {
    provider: Arc<dyn SandboxProvider>,
    new: NewSandbox,
    sandbox: Sandbox,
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
        let first = tokio::time::timeout(PATIENCE, execution.stdout.chunk()).await;
        first.ok().flatten().ok_or("no output came while the command ran")?;
        Ok(execution)
    }

    /// Whether a [`HEARTBEAT`] is still at work.
    async fn is_beating(&self) -> Verdict<bool> {
        let script = r#"before=$(wc -c < beats); for _ in 1 2 3 4 5 6 7 8 9 10; do
            sleep 0.1; [ "$(wc -c < beats)" = "$before" ] || { echo yes; exit; }; done"#;
        Ok(self.sh(script).await? == "yes\n")
    }

    async fn heartbeat_ends(&self) -> Verdict {
        let start = tokio::time::Instant::now();
        while self.is_beating().await? {
            if start.elapsed() > PATIENCE / 4 {
                return Err("the command's child is still running".into());
            }
        }
        Ok(())
    }
}

/// Starts a child that appends to `beats` for up to five minutes, then prints a line.
const HEARTBEAT: &str = r#"echo > beats
    (n=0; while [ $((n += 1)) -lt 6000 ]; do echo >> beats; sleep 0.05; done) > /dev/null 2>&1 &
    echo started"#;
