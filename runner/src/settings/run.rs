//! Every setting of a run, each declared once.

use std::time::Duration;

use sandlease_sandbox_core::LeaseRequest;

use super::Rule::{
    Adds, Command, Deployment, List, MayBeEmpty, OneCall, Private, Sandbox, ZeroUnsets,
};
use super::bridge::bridge;
use super::kinds::*;
use super::types::*;
use super::values::*;
use super::{MAX_FILE_BYTES, key};
use crate::{Step, Task, claude};

const SECOND: Duration = Duration::from_secs(1);
const MILLISECOND: Duration = Duration::from_millis(1);
const DAY: Duration = Duration::from_secs(24 * 3600);
const CENTURY: Duration = Duration::from_secs(36_525 * 24 * 3600);
/// As long as Claude Code lets a shell command run.
const ASK_TIMEOUT: Duration = Duration::from_secs(120);

/// The key `$key` for one field of a setting that has several.
macro_rules! part {
    ($whole:ident.$field:ident, $key:expr) => {
        $key.of(|it: &$whole| &it.$field, |it| &mut it.$field)
    };
}

/// Gives the declarations to the macro `$then`, after `$head`, so that a `Config` has the same
/// fields. Their types are those of `settings::types`.
#[macro_export]
#[doc(hidden)]
macro_rules! with_run_settings {
    ($then:path, $($head:tt)*) => { $then! { $($head)*
        /// Go on from this run, with its changes, its conversation and its settings.
        resume: Option<String> => [key("resume", word("RUN")).with([OneCall])],
            with_resume(run: impl Into<RunId>) = Some(run.into().into());
        /// Which agent works: claude, the default, or codex.
        harness: Option<String> => [key("harness", harness())],
            with_harness(name: impl Into<String>) = Some(name.into().to_lowercase());
        /// The model, in place of the agent's default.
        model: Option<String> => [key("model", text("MODEL", 1 << 10).optional())],
            with_model(model: impl Into<String>) = Some(model.into());
        /// Fail after this many turns.
        max_turns: Option<u32> => [
            key("maxTurnsPerRun", number(1..=u32::MAX).optional())
                .flag("max-turns").with([ZeroUnsets]),
        ], with_max_turns(turns: u32) = Some(turns);
        /// Fail after spending this much, a review included; by default $25, or the budget's cap
        /// for a run. It can be passed by one model call.
        max_budget_usd: Option<f64> => [key("maxBudgetUsd", dollars().optional())],
            with_max_budget_usd(usd: f64) = Some(usd);
        /// Lift the default cap of $25, and that of a file or a resumed run.
        no_cap: bool => [key("noCap", switch())], without_cap() = true;
        /// Book each model call on this named budget, and stop once that is spent.
        budget: Option<String> => [key("budget", word("NAME"))],
            with_budget(name: impl Into<String>) = Some(name.into());
        /// Prices of models, in front of the published ones.
        prices: Prices => [key("prices", prices())];
        /// A command that must pass after the agent, or the run fails.
        check: Option<String> => [key("check", text("CMD", Step::MAX_BYTES).optional())];
        /// Give the agent a failed check's output and let it go on, this many times. The caps on
        /// time, turns and money are for all attempts together.
        check_retries: u32 => [key("checkRetries", number(0..=100))],
            with_check_retries(retries: u32) = retries;
        /// Have this other model review the changes, seeing only the task and the diff.
        review: Option<String> => [key("review", word("[HARNESS:]MODEL"))],
            with_review(model: impl Into<String>) = Some(model.into());
        /// Apply the changes if the agent succeeds, any check passes and any review approves.
        apply: bool => [key("apply", switch()).with([OneCall])], with_apply() = true;
        /// The agent's built-in tools, such as Read,Edit,Bash; "" for none, or default.
        tools: Option<Vec<String>> => [key("tools", claude::tools()).with([List])],
            with_tools(names: impl IntoIterator<Item = impl Into<String>>) =
                Some(names.into_iter().map(Into::into).collect());
        /// MCP servers for the agent, as in .mcp.json; they run in the sandbox.
        mcp_servers: McpServers => [key("mcpConfig", mcp_servers()).with([Adds, Private])];
        /// Ask for an answer that fits this JSON schema. The run fails without one.
        json_schema: Option<Value> => [key("jsonSchema", object(100 << 10).optional())],
            with_json_schema(schema: Value) = Some(schema);
        /// Add this to the agent's system prompt.
        system_prompt: Option<String> =>
            [key("systemPrompt", text("TEXT", MAX_FILE_BYTES).optional()).with([MayBeEmpty])];
        /// The prompt of a run that is given none; otherwise an addition to the system prompt.
        prompt_template: Option<String> =>
            [key("promptTemplate", text("TEXT", MAX_FILE_BYTES).optional())];
        /// Let the repository's settings, hooks and MCP servers take effect in the sandbox.
        trust_repo: bool => [key("trustRepo", switch())],
            with_trust(trust: Trust) = trust == Trust::Trusted;
        /// Whether Claude Code asks for no permission, and gets all its tools.
        permissions: Permissions => [key("dangerouslySkipPermissions", permissions())],
            with_permissions(mode: Permissions) = mode;
        /// Let the agent repeat the same calls with the same results.
        no_loop_breaker: bool => [key("noLoopBreaker", switch())], without_loop_breaker() = true;
        /// How long the copy and the agent may take, by default 10m. A preparation, a set-up and
        /// each check get as long again.
        timeout: Duration = Duration::from_secs(600) => [
            key("timeoutSec", time(SECOND, MILLISECOND..=MAX_TIME))
                .flag("timeout").with([ZeroUnsets]),
        ], with_timeout(timeout: Duration) = timeout;
        /// How long a command, and its set-up, may take, by default 1h.
        command_timeout: Duration = SandboxCommand::DEFAULT_TIMEOUT => [
            key("timeoutMs", time(MILLISECOND, MILLISECOND..=MAX_TIME))
                .flag("timeout").with([Command, ZeroUnsets]),
        ];
        /// How long the agent gets to finish after SIGTERM or SIGHUP, by default 10s.
        drain: Duration = Duration::from_secs(10) =>
            [key("drain", time(SECOND, Duration::ZERO..=MAX_TIME))];
        /// Whether the run's transcript and conversation are kept, as they are by default.
        transcripts: bool = true => [key("transcripts", switch())],
            with_transcripts(are_kept: bool) = are_kept;
        /// For how long the transcript is kept, by default 30 days.
        transcript_ttl: Duration = Duration::from_secs(30 * 24 * 3600) =>
            [key("transcriptDays", time(DAY, Duration::ZERO..=CENTURY)).takes("DAYS")],
            with_transcript_ttl(ttl: Duration) = ttl;
        /// Claude Code's executable, in place of the one that is found.
        claude: Option<PathBuf> => [key("claude", path("PATH")).with([Deployment])];
        /// Codex's executable or npm's launcher, in place of the one that is found.
        codex: Option<PathBuf> => [key("codex", path("PATH")).with([Deployment])];

        /// Where sandboxes are made: local, docker, kubernetes, shoreguard or boxd.
        provider: Provider => [key("provider", provider()).with([Sandbox, Deployment])];
        /// The folder to copy in. The command's default is the git repository you stand in.
        workspace: Option<PathBuf> => [key("workspace", path("DIR")).with([Sandbox])];
        /// The workspace's folder to start in. The command's default is the one you stand in.
        cwd: Option<PathBuf> => [key("cwd", folder_below().optional()).with([Sandbox])],
            with_cwd(folder: impl Into<PathBuf>) = Some(folder.into());
        /// Also copy in this ignored path of the workspace; it never comes back.
        include: Vec<PathBuf> => [key("include", workspace_path().list()).with([Sandbox, Adds])];
        /// Never copy this file in. A file of settings that holds a secret is one.
        secret_files: Vec<PathBuf> =>
            [key("secretFile", host_path("FILE").list()).with([Sandbox, Adds, Deployment])];
        /// Start from HEAD, without uncommitted work.
        clean: bool => [key("clean", switch()).with([Sandbox])], clean() = true;
        /// Start from this branch or commit, without uncommitted work.
        from: Option<String> => [key("from", word("REF")).with([Sandbox])],
            starting_from(revision: impl Into<String>) = Some(revision.into());
        /// Give the sandbox only the system's programs, and no dependency folders.
        no_toolchains: bool => [key("noToolchains", switch()).with([Sandbox])],
            without_dependencies() = true;
        /// The image to start from; on boxd, a snapshot.
        image: Option<String> => [key("image", word("NAME")).with([Sandbox])];
        /// Show a host path in a local sandbox, read-only.
        mounts: Vec<(PathBuf, PathBuf)> => [key("mount", mounts()).with([Sandbox, Adds, Deployment])];
        /// Variables for the agent and for commands. The agent can read them.
        env: BTreeMap<String, SecretString> => [key("env", variables()).with([Sandbox, Adds, Private])];
        /// A command that installs and builds once. Each run starts from a private fork of the
        /// workspace and home that it left, until a lock file changes.
        prepare: Option<String> =>
            [key("prepare", text("CMD", Step::MAX_BYTES).optional()).with([Sandbox])],
            with_prepare(command: impl Into<String>) = Some(command.into());
        /// Hosts or presets that only the preparation may reach.
        prepare_hosts: Vec<HostRule> => [key("prepareAllow", hosts()).with([Sandbox, Adds])],
            with_prepare_hosts(rules: impl IntoIterator<Item = HostRule>) = rules.into_iter().collect();
        /// Variables of this process, by name, that only the preparation gets.
        prepare_env: Vec<String> => [key("prepareEnv", variable_name().list()).with([Sandbox, Adds])],
            with_prepare_env(names: impl IntoIterator<Item = impl Into<String>>) =
                names.into_iter().map(Into::into).collect();
        /// A further file or folder of the workspace whose change calls for a new preparation.
        prepare_keys: Vec<PathBuf> => [key("prepareKey", workspace_path().list()).with([Sandbox, Adds])],
            with_prepare_keys(paths: impl IntoIterator<Item = impl Into<PathBuf>>) =
                paths.into_iter().map(Into::into).collect();
        /// Prepare anew, though there is a snapshot.
        prepare_again: bool => [key("prepareAgain", switch()).with([Sandbox, OneCall])],
            prepare_again() = true;
        /// Copy and prepare each sandbox by itself, and use no snapshot.
        no_fork: bool => [key("noFork", switch()).with([Sandbox])], without_forks() = true;
        /// A command to run first; its changes do not come back.
        setup: Option<String> =>
            [key("setup", text("CMD", Step::MAX_BYTES).optional()).with([Sandbox])];
        /// Also write the changes to this file, as a patch for `git apply`. Held ones go to FILE.held.
        patch: Option<PathBuf> => [key("patch", path("FILE")).with([Sandbox, OneCall])],
            with_patch(file: impl Into<PathBuf>) = Some(file.into());
        /// Apply held files too, and put them in the patch.
        include_held: bool => [key("includeHeld", switch()).with([Sandbox, OneCall])],
            with_held() = true;
        /// A sandbox's limits, in place of the provider's defaults.
        limits: Limits => [
            part!(Limits.memory, limit("memory", size(), "memory, such as 512M or 2G")),
            part!(Limits.cpus, limit("cpus", count(), "CPUs")),
            part!(Limits.processes, limit("processes", count(), "processes and threads")),
            part!(Limits.disk, limit("disk", size(), "disk space, such as 10G")),
        ];
        /// Whether the sandbox is reused, and by whom.
        reuse: Reuse => [
            reuse_strategy().with([Sandbox, OneCall])
                .help("Keep the sandbox for the next call of the same per-agent or per-issue id"),
            reuse_key().with([Sandbox, OneCall])
                .help("Keep the sandbox, and the agent's conversation, for the next call with this key"),
        ];
        /// Wait this long for a reuse key that is held, in place of failing at once.
        wait: Duration => [key("wait", time(SECOND, Duration::ZERO..=MAX_TIME)).with([Sandbox])];
        /// Hosts that the sandbox may reach, on port 443 unless stated, or presets such as @npm.
        allow_hosts: Vec<HostRule> => [key("allowHosts", hosts()).flag("allow").with([Sandbox, Adds])];
        /// Hosts that it may reach although their addresses are private.
        private_hosts: Vec<HostRule> => [key("allowPrivate", hosts()).with([Sandbox, Adds])];
        /// TCP services, such as a test database, that a port on its loopback leads to.
        forwards: Vec<Route> => [key("forward", forwards()).with([Sandbox, Adds])];
        /// Hosts that neither a rule nor an approval opens.
        deny_hosts: Vec<HostRule> => [key("denyHosts", hosts()).flag("deny").with([Sandbox, Adds])];
        /// Hold a connection to any other host for up to two minutes, for a person to decide.
        ask: bool => [key("ask", switch()).with([Sandbox])];
        /// The callback bridge, by which the sandbox calls Paperclip with no token inside.
        bridge: BridgeConfig => [bridge().with([Sandbox, Deployment])];
        /// Whom the sandbox works for.
        identity: Identity => [
            part!(Identity.company, id("company", "The company's id")),
            part!(Identity.company_name, id("companyName", "Its name, for the sandbox's name")),
            part!(Identity.agent, id("agent", "The agent's id")),
            part!(Identity.agent_name, id("agentName", "Its name, for the sandbox's name")),
            part!(Identity.issue, id("issue", "The issue's id")),
            part!(Identity.run, id("runId", "The run's id, in place of a random one").with([OneCall])),
        ];
        /// Labels of your own for the run and its sandbox.
        labels: BTreeMap<String, String> => [key("label", pairs("KEY=VALUE")).with([Sandbox, Adds])];
    }};
}

/// Gives `Task` the setters that are declared.
macro_rules! setters {
    ($(
        $(#[$doc:meta])+ $field:ident: $type:ty $(= $default:expr)? => [$($key:expr),+ $(,)?]
        $(, $setter:ident($($argument:tt)*) = $value:expr)?;
    )*) => {
        impl Task {
            $(setters!($(#[$doc])+ $field [$($key),+] $($setter($($argument)*) $value)?);)*
        }
    };
    ($(#[$doc:meta])+ $field:ident [$key:expr] $setter:ident($($argument:tt)*) $value:expr) => {
        $(#[$doc])+
        pub fn $setter(mut self, $($argument)*) -> Self {
            self.settings.$field = $value;
            self.settings.layers.replaces($key.name);
            self
        }
    };
    ($(#[$doc:meta])+ $field:ident $keys:tt) => {};
}

with_run_settings!(setters,);
with_run_settings! {
    crate::declare_settings,
    /// How a run is made. `Debug` shows no secret.
    Settings {
        /// Which layer its values came from.
        #[doc(hidden)]
        pub layers: Layers,
    }
}

fn workspace_path() -> Kind<PathBuf> {
    Kind::new("PATH", |it, _| path_from_json(it), |it| path_to_json(it))
}

fn harness() -> Kind<Option<String>> {
    word("NAME").convert(|name| Ok(name.map(|it| it.to_lowercase())), Clone::clone)
}

fn count() -> Kind<Option<u32>> {
    number(1..=u32::MAX).optional()
}

fn limit<T: 'static>(name: &'static str, kind: Kind<T>, of: &str) -> super::Key<T> {
    key(name, kind).help(&format!("The most {of}")).with([Sandbox, ZeroUnsets])
}

fn id(name: &'static str, help: &str) -> super::Key<Option<String>> {
    key(name, word(if name.ends_with("Name") { "NAME" } else { "ID" })).help(help).with([Sandbox])
}

impl Settings {
    /// Puts into `request` the settings that are a lease's.
    pub fn fill(&self, request: &mut LeaseRequest) {
        self.clone().exchange(request);
        if self.ask && request.access.approval_timeout.is_zero() {
            request.access.approval_timeout = ASK_TIMEOUT;
        }
    }

    /// Swaps the settings that are a lease's with those of `request`.
    pub(super) fn exchange(&mut self, request: &mut LeaseRequest) {
        use std::mem::swap;
        swap(&mut self.identity, &mut request.identity);
        swap(&mut self.reuse, &mut request.reuse);
        swap(&mut self.labels, &mut request.labels);
        swap(&mut self.wait, &mut request.wait);
        let access = &mut request.access;
        swap(&mut self.allow_hosts, &mut access.allowed_hosts);
        swap(&mut self.private_hosts, &mut access.private_hosts);
        swap(&mut self.deny_hosts, &mut access.denied_hosts);
        let forwards = access.routes.extract_if(.., |it| it.forwarded_port.is_some()).collect();
        access.routes.extend(std::mem::replace(&mut self.forwards, forwards));
    }
}
