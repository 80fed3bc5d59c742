//! The values that are particular to one setting of a run.

use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};

use sandlease_gate::{Price, Prices};
use sandlease_sandbox_core::{Command, HostRule, Reuse, Route, Target};
use secrecy::{ExposeSecret, SecretString};
use serde::Deserialize;
use serde_json::{Value, json};

use super::kinds::{Kind, as_text, items, object, pairs, scalar, switch, words};
use super::{Base, Key, MAX_FILE_BYTES, Parsed};

const STRATEGIES: [(&str, Reuse); 3] =
    [("per-run", Reuse::PerRun), ("per-agent", Reuse::PerAgent), ("per-issue", Reuse::PerIssue)];

/// A kind of sandbox provider.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[strum(parse_err_ty = crate::Error, parse_err_fn = unknown_provider)]
#[non_exhaustive]
pub enum Provider {
    /// Bubblewrap on this machine.
    #[default]
    Local,
    /// Containers of Docker or Podman.
    Docker,
    /// Pods in a Kubernetes cluster.
    Kubernetes,
    /// OpenShell sandboxes, through a ShoreGuard server.
    ShoreGuard,
    /// Virtual machines rented from boxd.
    Boxd,
    /// One of the program's own.
    Custom,
}

fn unknown_provider(_: &str) -> crate::Error {
    let message = "the provider is one of local, docker, kubernetes, shoreguard and boxd";
    crate::Error::invalid(message)
}

/// How the agent's permission requests are answered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Permissions {
    /// The task's tools and MCP servers are allowed, and everything else is denied.
    #[default]
    ByName,
    /// Claude Code gets `--dangerously-skip-permissions`, and all its tools unless some are named.
    Bypass,
}

/// Whether a repository may configure the agent. Its instructions, rules, skills and subagents
/// are loaded either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Trust {
    /// Its settings, hooks and MCP servers are ignored.
    #[default]
    Untrusted,
    /// They take effect, inside the sandbox.
    Trusted,
}

/// The entries of `mcpServers`. They may hold secrets, so `Debug` shows only their names.
#[derive(Clone, Default, derive_more::Debug)]
#[debug("{:?}", _0.keys())]
pub struct McpServers(pub BTreeMap<String, Value>);

pub(super) fn provider() -> Kind<Provider> {
    let read = |value: &Value, _: Base<'_>| scalar(value).parse().map_err(to_text);
    Kind::new("NAME", read, |provider: &Provider| provider.to_string().into())
}

pub(super) fn permissions() -> Kind<Permissions> {
    let to = |skip| Ok(if skip { Permissions::Bypass } else { Permissions::ByName });
    switch().convert(to, |it| *it == Permissions::Bypass)
}

pub(super) fn hosts() -> Kind<Vec<HostRule>> {
    fn expand(text: &str) -> Parsed<Vec<HostRule>> {
        let is_address = Target::parse(text, 443).is_ok_and(|target| target.is_address());
        let how = if is_address { ", or reach an address with --forward" } else { "" };
        HostRule::expand(text).map_err(|error| format!("{error}{how}"))
    }
    words("HOST[:PORT]").convert(
        |all| Ok(all.iter().map(|it| expand(it)).collect::<Parsed<Vec<_>>>()?.concat()),
        |rules| rules.iter().map(ToString::to_string).collect(),
    )
}

pub(super) fn forwards() -> Kind<Vec<Route>> {
    fn text(route: &Route) -> Option<String> {
        Some(format!("{}:{}", route.forwarded_port?, route.upstream.authority()?))
    }
    words("[PORT:]HOST:PORT").convert(
        |all| all.iter().map(|it| Route::forward(it).map_err(to_text)).collect(),
        |routes: &Vec<Route>| routes.iter().filter_map(text).collect(),
    )
}

pub(super) fn mounts() -> Kind<Vec<(PathBuf, PathBuf)>> {
    let read = |value: &Value, base: Base<'_>| {
        let mount = as_text(value)?;
        let (host, inside) = mount.rsplit_once(':').map_or((mount, None), |(a, b)| (a, Some(b)));
        if host.is_empty() || inside.is_some_and(|inside| !inside.starts_with('/')) {
            return Err(format!(
                "cannot mount {mount:?}; write HOST or HOST:INSIDE, where INSIDE starts with /"
            ));
        }
        let mut host = base.resolve(Path::new(host))?;
        if host.iter().any(|name| name == "..") {
            host = host.canonicalize().unwrap_or(host);
        }
        Ok((host.clone(), inside.map_or(host, PathBuf::from)))
    };
    let write = |(a, b): &(PathBuf, PathBuf)| format!("{}:{}", a.display(), b.display()).into();
    Kind::new("HOST[:INSIDE]", read, write).list()
}

pub(super) fn variables() -> Kind<BTreeMap<String, SecretString>> {
    pairs("NAME=VALUE").convert(
        |all| {
            Command::new("env").envs(&all).check().map_err(to_text)?;
            Ok(all.into_iter().map(|(name, value)| (name, value.into())).collect())
        },
        |all: &BTreeMap<String, SecretString>| {
            all.iter().map(|(name, value)| (name.clone(), value.expose_secret().into())).collect()
        },
    )
}

pub(super) fn variable_name() -> Kind<String> {
    // The text may be `NAME=SECRET`, so the message leaves it out.
    let check = |name: String| {
        let is_name = name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        is_name.then_some(name).ok_or("give a variable's name alone, and export its value".into())
    };
    super::kinds::text("NAME", 1 << 10).convert(check, Clone::clone)
}

/// A folder of the workspace, or `.` for its top.
pub(super) fn folder_below() -> Kind<PathBuf> {
    let read = |value: &Value, _: Base<'_>| {
        let path = super::kinds::path_from_json(value)?;
        let is_below =
            path.components().all(|it| matches!(it, Component::Normal(_) | Component::CurDir));
        let why = "expected a folder of the workspace, as a relative path with no `..`";
        is_below.then(|| path.components().collect()).ok_or_else(|| why.to_owned())
    };
    Kind::new("DIR", read, |path| super::kinds::path_to_json(path))
}

/// Each is an `.mcp.json`. An object may also be the servers alone, as they are written.
pub(super) fn mcp_servers() -> Kind<McpServers> {
    let read = |value: &Value, base: Base<'_>| {
        let mut all = BTreeMap::new();
        for item in items(value) {
            let file = object(MAX_FILE_BYTES).parse(item, base)?;
            let bare = Some(&file).filter(|_| item.is_object());
            let servers = file.get("mcpServers").or(bare).and_then(Value::as_object);
            let servers = servers.filter(|it| it.values().all(Value::is_object));
            let wrong = r#"expected {"mcpServers": {"NAME": {…}}}, as in .mcp.json"#;
            all.extend(servers.ok_or(wrong)?.clone());
        }
        all.keys().try_for_each(|name| crate::claude::check_name(name))?;
        Ok(McpServers(all))
    };
    Kind::new("FILE|JSON", read, |servers| json!(servers.0))
}

pub(super) fn prices() -> Kind<Prices> {
    let read = |value: Value| {
        let example = r#"write it like {"my-model": {"input": 3, "output": 15}}"#;
        let all = BTreeMap::<String, Price>::deserialize(value);
        let all = all.map_err(|error| format!("{error}; {example}"))?;
        let add = |prices: Prices, (model, price): (&String, &Price)| prices.with(model, *price);
        all.iter().try_fold(Prices::default(), add).map_err(to_text)
    };
    object(MAX_FILE_BYTES).convert(read, |prices| json!(prices))
}

/// It shares its field with [`reuse_key`], so each leaves the other's value alone.
pub(super) fn reuse_strategy() -> Key<Reuse> {
    let read = |reuse: &mut Reuse, value: &Value, _: Base<'_>| {
        if !value.is_null() {
            let found = STRATEGIES.into_iter().find(|it| it.0 == scalar(value));
            *reuse = found.ok_or("expected per-run, per-agent or per-issue")?.1;
        }
        Ok(())
    };
    let write = |reuse: &Reuse| json!(STRATEGIES.iter().find(|it| it.1 == *reuse).map(|it| it.0));
    Key::new("reuseStrategy", read, write).takes("NAME")
}

pub(super) fn reuse_key() -> Key<Reuse> {
    let read = |reuse: &mut Reuse, value: &Value, _: Base<'_>| {
        match (value, &reuse) {
            (Value::Null, Reuse::Key(_)) => *reuse = Reuse::PerRun,
            (Value::Null, _) => {}
            (key, _) => *reuse = Reuse::Key(as_text(key)?.to_owned()),
        }
        Ok(())
    };
    let write = |reuse: &Reuse| if let Reuse::Key(key) = reuse { json!(key) } else { Value::Null };
    Key::new("reuse", read, write).takes("KEY")
}

fn to_text(error: impl ToString) -> String {
    error.to_string()
}
