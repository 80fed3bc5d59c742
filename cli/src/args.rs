use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand};
use sandlease::Provider;
use sandlease::runner::settings::kinds::{MAX_TIME, parse_time};
use sandlease::sandbox::HostRule;

use crate::Flags;

/// Run Claude Code or Codex unattended in a sandbox, and get checked branches.
#[derive(Parser)]
#[command(name = "sandlease", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) global: Global,
}

#[derive(Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct Global {
    /// Where sandboxes are made: local, docker, kubernetes, shoreguard or boxd
    #[arg(long, global = true, value_name = "NAME")]
    pub(crate) provider: Option<Provider>,
    /// A JSON file of settings; flags beat it, and it beats the environment [default: $SANDLEASE_CONFIG]
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Report as JSON on stdout
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Log what sandlease itself does, to stderr
    #[arg(long, short, global = true)]
    pub(crate) verbose: bool,
}

#[derive(Subcommand)]
pub(crate) enum Command {
    /// Have Claude Code (with ANTHROPIC_API_KEY) or Codex (OPENAI_API_KEY) work on a copy of a repository
    Run {
        /// What the agent should do; read from stdin if left out
        #[arg(allow_hyphen_values = true, value_parser = prompt)]
        prompt: Option<String>,
        #[command(flatten)]
        flags: Flags,
    },
    /// Work through a list of tasks, and put each success on a branch
    Batch(Box<Batch>),
    /// Run any command in a sandbox, passing stdio and the exit code through
    Exec {
        #[command(flatten)]
        flags: Flags,
        /// The program and its arguments
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Give the outcome of a saved stream-json file
    Parse(Parse),
    /// List runs, live ones too, with their total cost
    Runs(Runs),
    /// Show a run's record
    Show(OneRun),
    /// Show a run's transcript; with --json, the raw stream
    Logs(Logs),
    /// Show what a run changed, or with no run list the saved ones
    Diff(Diff),
    /// Make a run's changes in its workspace, all or none
    Apply(Apply),
    /// Take back a run's latest apply, all or nothing
    Undo(OneRun),
    /// Have another model review a saved run
    Review {
        /// The run's id, the start of a generated one, or `last`
        run: String,
        /// The reviewer's model, which must not be the builder's
        model: String,
        #[command(flatten)]
        flags: Flags,
    },
    /// List leases
    Ls(Ls),
    /// End the work in a sandbox, and keep its files
    Stop {
        /// A lease's id, its sandbox's name, its run's id or its reuse key
        id: String,
    },
    /// Destroy sandboxes, or delete saved change sets
    Rm(Rm),
    /// Tidy up after dead processes, and destroy what has expired
    Gc(Gc),
    /// Start a real sandbox, and say how to fix what fails
    Probe(Flags),
    /// Show the provider's health, its sandboxes by agent, and pending approvals
    Status,
    /// Decide on hosts that sandboxes asked for
    #[command(subcommand)]
    Approvals(Approvals),
    /// List, make and revoke grants of network access
    #[command(subcommand)]
    Grants(Grants),
    /// Show the log of requests, decisions, grants and revocations
    Audit {
        /// Only entries whose ids are above this
        #[arg(long, value_name = "ID", default_value_t = 0)]
        after: u64,
    },
    /// List budgets, or make or raise one
    Budget {
        #[command(subcommand)]
        command: Option<Budget>,
    },
    /// Write shell completions to stdout
    Completions {
        /// The shell to write them for
        shell: clap_complete::Shell,
    },
    /// Write the man pages
    ManPages {
        /// The folder to write them in
        folder: PathBuf,
    },
    /// Check the settings, or write a template of them
    Config {
        /// The file to check, in place of --config
        file: Option<PathBuf>,
        /// Write a file for this provider to stdout
        #[arg(long, value_name = "PROVIDER", conflicts_with = "file")]
        template: Option<Provider>,
    },
    /// Install the plugin in a Paperclip on this machine, or repair it
    #[cfg(feature = "paperclip")]
    PaperclipInstall {
        /// The server. Its key, if it needs one, is read from PAPERCLIP_API_KEY
        #[arg(long, default_value = "http://127.0.0.1:3100")]
        url: String,
    },
    /// Serve Paperclip as its sandbox provider, on stdio; the plugin starts this
    #[cfg(feature = "paperclip")]
    PaperclipWorker,
}

/// A prompt may start with a dash, but a mistyped flag must not be paid for as one.
fn prompt(text: &str) -> Result<String, &'static str> {
    let is_flag = text.starts_with('-') && !text.contains(char::is_whitespace);
    if is_flag && !std::env::args_os().any(|arg| arg == "--") {
        return Err("there is no such option; if it is the prompt, put `--` before it");
    }
    Ok(text.to_owned())
}

#[derive(Args)]
pub(crate) struct Batch {
    /// A prompt on each line, JSON objects, or a folder of Markdown files; - for stdin
    #[arg(value_name = "FILE|DIR|-")]
    pub(crate) list: PathBuf,
    /// The batch to make or to go on with [default: from the repository and the list's path]
    #[arg(long)]
    pub(crate) name: Option<String>,
    /// How many agents run at once [default: from the cores and the memory]
    #[arg(long, short, value_name = "N")]
    pub(crate) jobs: Option<u32>,
    /// Give a task up to this many clean starts; the first to pass the check and any review wins
    #[arg(long, value_name = "N", default_value_t = 1)]
    pub(crate) attempts: u32,
    /// Put each success on the branch PREFIX/ID; implies --clean
    #[arg(long, value_name = "PREFIX")]
    pub(crate) branches: Option<String>,
    /// Run this on the host after each task, with its record as JSON on stdin
    #[arg(long, value_name = "CMD")]
    pub(crate) on_finish: Option<String>,
    /// Resume the tasks that have failed
    #[arg(long)]
    pub(crate) retry_failed: bool,
    /// List the tasks and the most that they can cost, and run none
    #[arg(long)]
    pub(crate) dry_run: bool,
    #[command(flatten)]
    pub(crate) flags: Flags,
}

#[derive(Args)]
pub(crate) struct Parse {
    /// The stream; read from stdin if left out
    pub(crate) file: Option<PathBuf>,
    /// The agent's exit code
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub(crate) exit_code: Option<i32>,
    /// A file with the agent's stderr
    #[arg(long, value_name = "FILE")]
    pub(crate) stderr: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Runs {
    /// Only those that started in this time, such as 12h or 7d
    #[arg(long, value_name = "TIME", value_parser = age)]
    pub(crate) since: Option<Duration>,
    /// Only those with this label
    #[arg(long, value_name = "KEY[=VALUE]")]
    pub(crate) label: Vec<String>,
    /// Only this batch's, with its tasks that wait
    #[arg(long, value_name = "NAME", conflicts_with = "since")]
    pub(crate) batch: Option<String>,
    /// Only those that failed or died, and that no resume has put right
    #[arg(long)]
    pub(crate) failed: bool,
}

#[derive(Args)]
pub(crate) struct Logs {
    /// The run's id, the start of a generated one, or `last`
    pub(crate) run: String,
    /// Go on until the run has ended
    #[arg(long, short)]
    pub(crate) follow: bool,
}

#[derive(Args)]
pub(crate) struct Diff {
    /// The run's id, the start of a generated one, or `last`
    pub(crate) run: Option<String>,
    /// Show only how many lines each file gained and lost
    #[arg(long, requires = "run")]
    pub(crate) stat: bool,
    /// Fetch changes from a kept sandbox however large they are
    #[arg(long, requires = "run")]
    pub(crate) no_limit: bool,
}

#[derive(Args)]
pub(crate) struct Apply {
    /// The run's id, the start of a generated one, or `last`
    pub(crate) run: String,
    /// Commit the changes on this new branch or the one of --from, and touch no working file
    #[arg(long, value_name = "NAME")]
    pub(crate) branch: Option<String>,
    /// That commit's message, in place of the prompt and the agent's summary
    #[arg(long, short, value_name = "TEXT", requires = "branch", allow_hyphen_values = true)]
    pub(crate) message: Option<String>,
    /// Say what would be applied or refused, and change nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
    /// Also apply what is held: files that this machine may run, and losses of uncommitted work
    #[arg(long)]
    pub(crate) include_held: bool,
    /// Apply to this folder, in place of the one that was copied in
    #[arg(long, value_name = "DIR")]
    pub(crate) workspace: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct OneRun {
    /// The run's id, the start of a generated one, or `last`
    pub(crate) run: String,
}

#[derive(Args)]
pub(crate) struct Ls {
    /// Only this company's
    #[arg(long, value_name = "ID")]
    pub(crate) company: Option<String>,
    /// Only this agent's
    #[arg(long, value_name = "ID")]
    pub(crate) agent: Option<String>,
    /// Only this issue's
    #[arg(long, value_name = "ID")]
    pub(crate) issue: Option<String>,
    /// Only those with this label
    #[arg(long, value_name = "KEY[=VALUE]")]
    pub(crate) label: Vec<String>,
}

#[derive(Args)]
pub(crate) struct Rm {
    /// A lease's id, its sandbox's name, its run's id or its reuse key
    #[arg(required_unless_present = "agent", conflicts_with = "agent", value_name = "ID")]
    pub(crate) ids: Vec<String>,
    /// Delete these runs' saved change sets, not their sandboxes
    #[arg(long, conflicts_with = "agent")]
    pub(crate) changes: bool,
    /// Destroy all of this agent's sandboxes, held ones too
    #[arg(long, value_name = "ID")]
    pub(crate) agent: Option<String>,
    /// With --agent, only in this company
    #[arg(long, value_name = "ID", requires = "agent")]
    pub(crate) company: Option<String>,
}

#[derive(Args)]
pub(crate) struct Gc {
    /// Also delete the records and change sets, applied or not, of runs this old, such as 30d
    #[arg(long, value_name = "TIME", value_parser = age)]
    pub(crate) older_than: Option<Duration>,
    /// Say what would be done, and do nothing
    #[arg(long)]
    pub(crate) dry_run: bool,
}

#[derive(Subcommand)]
pub(crate) enum Approvals {
    /// List the pending requests
    List {
        /// Also list those that are decided
        #[arg(long)]
        all: bool,
    },
    /// Let the sandbox reach the hosts of a request
    Approve {
        /// The request's id
        id: String,
        /// For whom [default: run, or key once the run is over]
        #[arg(long, value_parser = ["run", "key"])]
        scope: Option<String>,
        /// For how long
        #[arg(long = "for", value_name = "TIME", value_parser = duration, default_value = "24h")]
        ttl: Duration,
    },
    /// Deny a request, or take back its approval
    Reject {
        /// The request's id
        id: String,
        /// Why, for the record
        #[arg(long, default_value = "")]
        reason: String,
    },
}

#[derive(Subcommand)]
pub(crate) enum Grants {
    /// List the grants in force
    List,
    /// Open a host for a run, or for every holder of a reuse key
    #[command(group = ArgGroup::new("scope").required(true))]
    Add {
        /// The host, or a preset
        #[arg(value_name = "HOST[:PORT]", value_parser = HostRule::expand)]
        host: Hosts,
        /// The run
        #[arg(long, value_name = "ID", group = "scope")]
        run_id: Option<String>,
        /// The reuse key
        #[arg(long, value_name = "KEY", group = "scope")]
        reuse: Option<String>,
        /// For how long
        #[arg(long = "for", value_name = "TIME", value_parser = duration, default_value = "24h")]
        ttl: Duration,
    },
    /// End a grant, and close the connections that it opened
    Revoke {
        /// The grant's id
        id: String,
    },
}

#[derive(Subcommand)]
pub(crate) enum Budget {
    /// List the budgets
    List,
    /// Make a budget, or change its limit; what was spent stays spent
    Set {
        /// Its name
        name: String,
        /// The most that its runs may spend in all, in dollars
        usd: f64,
        /// The cap of a run without --max-budget-usd [default: none]
        #[arg(long, value_name = "USD")]
        per_run: Option<f64>,
    },
}

/// A bare number is seconds.
fn duration(text: &str) -> Result<Duration, String> {
    parse_time(text, Duration::from_secs(1), &(Duration::from_millis(1)..=MAX_TIME))
}

/// A bare number is refused: taken for seconds where days were meant, it would delete every run.
fn age(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|error| format!("{error}; write it like 12h or 30d"))
}

/// One rule, or a preset's. Under this name, clap takes the list for one value.
type Hosts = Vec<HostRule>;
