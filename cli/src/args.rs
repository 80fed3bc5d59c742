//! The command line.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{Args, Parser, Subcommand, value_parser};
use sandlease::{
    Provider, parse_size,
    sandbox::{HostRule, Route, Target},
};

/// Run Claude Code unattended in a leased sandbox, and trust the outcome.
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
    /// Have Claude Code work on a copy of a repository
    Run(Box<Run>),
    /// Run any command in a sandbox, passing stdio and the exit code through
    Exec(Box<Exec>),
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
    Review(Review),
    /// List leases
    Ls(Ls),
    /// End the work in a sandbox, and keep its files
    Stop(Stop),
    /// Destroy sandboxes, or delete saved change sets
    Rm(Rm),
    /// Tidy up after dead processes, and destroy what has expired
    Gc(Gc),
    /// Start a real sandbox, and say how to fix what fails
    Probe(Probe),
    /// Show the provider's health, its sandboxes by agent, and pending approvals
    Status,
    /// Decide on hosts that sandboxes asked for
    #[command(subcommand)]
    Approvals(Approvals),
    /// List, make and revoke grants of network access
    #[command(subcommand)]
    Grants(Grants),
    /// Show the log of requests, decisions, grants and revocations
    Audit(Audit),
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
    /// Check the settings, or write a template of them
    Config(Config),
    /// Install the plugin in a Paperclip on this machine, or repair it
    PaperclipInstall {
        /// The server. Its key, if it needs one, is read from PAPERCLIP_API_KEY
        #[arg(long, default_value = "http://127.0.0.1:3100")]
        url: String,
    },
    /// Serve Paperclip as its sandbox provider, on stdio; the plugin starts this
    PaperclipWorker,
}

#[derive(Args)]
pub(crate) struct Run {
    /// What the agent should do; read from stdin if left out
    #[arg(allow_hyphen_values = true, value_parser = prompt)]
    pub(crate) prompt: Option<String>,
    /// Go on from this run's changes and conversation, in a new sandbox; the prompt is optional
    #[arg(long, value_name = "RUN", conflicts_with = "reuse")]
    pub(crate) resume: Option<String>,
    /// The model, in place of Claude Code's default
    #[arg(long)]
    pub(crate) model: Option<String>,
    /// Fail after this many turns
    #[arg(long, value_name = "N")]
    pub(crate) max_turns: Option<u32>,
    /// Fail after spending this much
    #[arg(long, value_name = "USD")]
    pub(crate) max_budget_usd: Option<f64>,
    /// Spend from this budget, which `sandlease budget set` makes
    #[arg(long, value_name = "NAME")]
    pub(crate) budget: Option<String>,
    /// A command that must pass after the agent, or the run fails
    #[arg(long, value_name = "CMD")]
    pub(crate) check: Option<String>,
    /// Give the agent a failed check's output and let it go on, this many times
    #[arg(long, value_name = "N")]
    pub(crate) check_retries: Option<u32>,
    /// The agent's built-in tools, such as Read,Edit,Bash; "" for none
    #[arg(long, value_name = "NAMES")]
    pub(crate) tools: Option<Vec<String>>,
    /// MCP servers for the agent, as in .mcp.json; they run in the sandbox
    #[arg(long, value_name = "FILE|JSON")]
    pub(crate) mcp_config: Vec<String>,
    /// Ask for an answer that fits this JSON schema
    #[arg(long, value_name = "FILE|JSON")]
    pub(crate) json_schema: Option<String>,
    /// Add this to Claude Code's system prompt
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub(crate) system_prompt: Option<String>,
    /// Have this other model review the changes, seeing only the task and the diff
    #[arg(long, value_name = "MODEL")]
    pub(crate) review: Option<String>,
    /// Let the agent repeat the same calls with the same results
    #[arg(long)]
    pub(crate) no_loop_breaker: bool,
    /// On SIGTERM or SIGHUP, give the agent this long to finish
    #[arg(long, value_name = "TIME", value_parser = duration, default_value = "10s")]
    pub(crate) drain: Duration,
    /// Claude Code's executable, in place of the one that is found
    #[arg(long, value_name = "PATH")]
    pub(crate) claude: Option<PathBuf>,
    /// Apply the changes if the agent succeeds, any check passes and any review approves
    #[arg(long)]
    pub(crate) apply: bool,
    /// With --apply, also apply held files
    #[arg(long, requires = "apply")]
    pub(crate) include_held: bool,
    /// Let the repository's settings, hooks and MCP servers take effect in the sandbox
    #[arg(long)]
    pub(crate) trust_repo: bool,
    #[command(flatten)]
    pub(crate) sandbox: Sandbox,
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
pub(crate) struct Exec {
    #[command(flatten)]
    pub(crate) sandbox: Sandbox,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    pub(crate) command: Vec<OsString>,
}

#[derive(Args)]
#[command(next_help_heading = "Sandbox options")]
pub(crate) struct Sandbox {
    /// The folder to copy in [default: the git repository you stand in, else an empty folder]
    #[arg(long, value_name = "DIR", allow_hyphen_values = true)]
    pub(crate) workspace: Option<PathBuf>,
    /// Also copy in this ignored path of the workspace; it never comes back
    #[arg(long, value_name = "PATH")]
    pub(crate) include: Vec<PathBuf>,
    /// The image to start from; on boxd, a snapshot
    #[arg(long, value_name = "NAME")]
    pub(crate) image: Option<String>,
    /// Show a host path in the sandbox, read-only
    #[arg(long, value_name = "HOST[:INSIDE]")]
    pub(crate) mount: Vec<String>,
    /// Give it only the system's programs, and no dependency folders
    #[arg(long)]
    pub(crate) no_toolchains: bool,
    /// Start from HEAD, without uncommitted work
    #[arg(long)]
    pub(crate) clean: bool,
    /// Set a variable, which the agent can read
    #[arg(long, value_name = "NAME=VALUE")]
    pub(crate) env: Vec<String>,
    /// A command to run first; its changes do not come back
    #[arg(long, value_name = "CMD")]
    pub(crate) setup: Option<String>,
    /// Also write the changes to this file, as a patch for `git apply`
    #[arg(long, value_name = "FILE")]
    pub(crate) patch: Option<PathBuf>,
    /// The most memory, such as 512M or 2G [default: from this machine's size]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(crate) memory: Option<u64>,
    /// The most CPUs
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) cpus: Option<u32>,
    /// The most processes and threads
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    pub(crate) processes: Option<u32>,
    /// The most disk space, such as 10G
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub(crate) disk: Option<u64>,
    /// Keep the sandbox, and the agent's conversation, for the next call with this key
    #[arg(long, value_name = "KEY")]
    pub(crate) reuse: Option<String>,
    /// Wait this long for a key that is held, in place of failing at once
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) wait: Option<Duration>,
    /// Let the sandbox reach this host, on port 443 unless stated, or a preset's: @npm, @pip, @cargo…
    #[arg(long, value_name = "HOST[:PORT]", value_parser = hosts)]
    pub(crate) allow: Vec<Hosts>,
    /// Let it reach this host although its address is private, as an internal registry's is
    #[arg(long, value_name = "HOST[:PORT]", value_parser = hosts)]
    pub(crate) allow_private: Vec<Hosts>,
    /// Lead a port on its loopback to this TCP service, such as a test database
    #[arg(long, value_name = "[PORT:]HOST:PORT", value_parser = Route::forward)]
    pub(crate) forward: Vec<Route>,
    /// Never let it reach this host
    #[arg(long, value_name = "HOST", value_parser = hosts)]
    pub(crate) deny: Vec<Hosts>,
    /// Let its shell call Paperclip, at PAPERCLIP_API_URL, with no host token inside
    #[arg(long)]
    pub(crate) bridge: bool,
    /// Hold a connection to any other host for up to two minutes, and ask on the terminal
    #[arg(long)]
    pub(crate) ask: bool,
    /// The time limit, such as 90s or 10m [default: 10m for run, 1h for exec]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    pub(crate) timeout: Option<Duration>,
    /// The company's id
    #[arg(long, value_name = "ID")]
    pub(crate) company: Option<String>,
    /// The agent's id
    #[arg(long, value_name = "ID")]
    pub(crate) agent: Option<String>,
    /// The agent's name, for the sandbox's name and the prompt template
    #[arg(long, value_name = "NAME")]
    pub(crate) agent_name: Option<String>,
    /// The issue's id
    #[arg(long, value_name = "ID")]
    pub(crate) issue: Option<String>,
    /// The run's id [default: a random one]
    #[arg(long, value_name = "ID")]
    pub(crate) run_id: Option<String>,
    /// A label of your own for the sandbox
    #[arg(long, value_name = "KEY=VALUE", value_parser = label)]
    pub(crate) label: Vec<(String, String)>,
}

#[derive(Args)]
pub(crate) struct Parse {
    /// The stream; read from stdin if left out
    pub(crate) file: Option<PathBuf>,
    /// Claude Code's exit code
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    pub(crate) exit_code: Option<i32>,
    /// A file with Claude Code's stderr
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
    /// Only those that failed or died
    #[arg(long)]
    pub(crate) failed: bool,
}

#[derive(Args)]
pub(crate) struct Logs {
    /// The run's id, the start of it, or `last`
    pub(crate) run: String,
    /// Go on until the run has ended
    #[arg(long, short)]
    pub(crate) follow: bool,
}

#[derive(Args)]
pub(crate) struct Diff {
    /// The run's id, the start of it, or `last`
    pub(crate) run: Option<String>,
    /// Fetch changes from a kept sandbox however large they are
    #[arg(long, requires = "run")]
    pub(crate) no_limit: bool,
}

#[derive(Args)]
pub(crate) struct Apply {
    /// The run's id, the start of it, or `last`
    pub(crate) run: String,
    /// Commit the changes on this new branch, and touch no working file
    #[arg(long, value_name = "NAME")]
    pub(crate) branch: Option<String>,
    /// Also apply what is held: files that this machine may run, and losses of uncommitted work
    #[arg(long)]
    pub(crate) include_held: bool,
    /// Apply to this folder, in place of the one that was copied in
    #[arg(long, value_name = "DIR")]
    pub(crate) workspace: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct OneRun {
    /// The run's id, the start of it, or `last`
    pub(crate) run: String,
}

#[derive(Args)]
pub(crate) struct Review {
    /// The run's id, the start of it, or `last`
    pub(crate) run: String,
    /// The reviewer's model, which must not be the builder's
    pub(crate) model: String,
    /// Spend from this budget
    #[arg(long, value_name = "NAME")]
    pub(crate) budget: Option<String>,
    /// Claude Code's executable, in place of the one that is found
    #[arg(long, value_name = "PATH")]
    pub(crate) claude: Option<PathBuf>,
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
pub(crate) struct Stop {
    /// A lease's id, its sandbox's name, its run's id or its reuse key
    pub(crate) id: String,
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

#[derive(Args)]
pub(crate) struct Probe {
    /// The image to try
    #[arg(long, value_name = "NAME")]
    pub(crate) image: Option<String>,
    /// Claude Code's executable, in place of the one that is found
    #[arg(long, value_name = "PATH")]
    pub(crate) claude: Option<PathBuf>,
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
    Add {
        /// The host, or a preset
        #[arg(value_name = "HOST[:PORT]", value_parser = hosts)]
        host: Hosts,
        /// The run
        #[arg(
            long,
            value_name = "ID",
            required_unless_present = "reuse",
            conflicts_with = "reuse"
        )]
        run_id: Option<String>,
        /// The reuse key
        #[arg(long, value_name = "KEY")]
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

#[derive(Args)]
pub(crate) struct Audit {
    /// Only entries whose ids are above this
    #[arg(long, value_name = "ID", default_value_t = 0)]
    pub(crate) after: u64,
}

#[derive(Args)]
pub(crate) struct Config {
    /// The file to check, in place of --config
    pub(crate) file: Option<PathBuf>,
    /// Write a file for this provider to stdout
    #[arg(long, value_name = "PROVIDER", conflicts_with = "file")]
    pub(crate) template: Option<Provider>,
}

/// A bare number is seconds.
fn duration(text: &str) -> Result<Duration, String> {
    let parsed = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    let duration = parsed.map_err(|error| format!("{error}; write it like 90s, 10m or 2h"))?;
    if duration.is_zero() || duration > Duration::from_secs(30 * 24 * 3600) {
        return Err("it must be above zero and at most 30 days".to_owned());
    }
    Ok(duration)
}

/// A bare number is refused: taken for seconds where days were meant, it would delete every run.
fn age(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text).map_err(|error| format!("{error}; write it like 12h or 30d"))
}

fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write it as KEY=VALUE")?;
    Ok((key.to_owned(), value.to_owned()))
}

/// One rule, or a preset's.
#[derive(Clone)]
pub(crate) struct Hosts(pub(crate) Vec<HostRule>);

fn hosts(text: &str) -> Result<Hosts, String> {
    let is_address = Target::parse(text, 443).is_ok_and(|target| target.is_address());
    let how = if is_address { ", or reach an address with --forward" } else { "" };
    HostRule::expand(text).map(Hosts).map_err(|error| format!("{error}{how}"))
}
