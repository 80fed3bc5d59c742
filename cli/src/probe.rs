use std::time::{Duration, SystemTime};

use sandlease::runner::agent::{built_in, version_command};
use sandlease::runner::{Agent, Runner};
use sandlease::sandbox::{Command, LeaseRequest, Leases};
use sandlease::{Config, Finding, Provider};
use serde_json::json;

use crate::config::credential_kind;
use crate::failure::{Failure, Outcome, SUCCESS};
use crate::terminal::{print, quoted};
use crate::{Flags, Global};

const TTL: Duration = Duration::from_secs(15 * 60);
const TOOLS: &str =
    r#"for tool in bash git tar find; do command -v "$tool" > /dev/null || echo "$tool"; done"#;

type Check = Result<String, Failure>;

pub(crate) async fn probe(flags: &Flags, global: &Global) -> Outcome {
    let mut config = flags.config(global)?;
    crate::config::default_workspace(&mut config)?;
    let mut runner = None;
    let sandbox = async {
        let tried = config.runner()?;
        let ms = tried.leases().probe(config.spec()).await?.as_millis();
        runner = Some(tried);
        Ok(format!("{}: started, used and destroyed in {ms} ms", config.provider))
    };
    let mut checks: Vec<(_, Check)> = vec![("sandbox", sandbox.await)];
    let limits = runner.iter().flat_map(|it| it.leases().provider().capabilities().limits.clone());
    checks.extend(limits.map(|limits| ("limits", Ok(limits))));
    let chosen = built_in(config.harness.as_deref())?;
    let leases = runner.as_ref().map(Runner::leases);
    checks.push((chosen.name(), agent(&config, chosen, leases).await));
    let is_cloud = chosen.name() == "claude" && config.cloud.name().is_some();
    checks.push(("credential", credential(&config, is_cloud).await));
    if !is_cloud && config.model_api().is_ok_and(|api| !api.route().added_headers.is_empty()) {
        let reached = config.reach_model().await.map(|()| "it answers".to_owned());
        checks.push(("model", reached.map_err(Into::into)));
    }
    let mut findings = Vec::new();
    if let Some(runner) = &runner {
        match config.probe_workspace(runner).await {
            Ok(found) => findings = found,
            Err(error) => checks.push(("workspace", Err(error.into()))),
        }
    }

    let checked = checks.iter().map(|(id, check)| match check {
        Ok(detail) => ("ok", *id, detail.clone()),
        Err(failure) => ("FAILED", *id, failure.message.clone()),
    });
    let found =
        findings.iter().map(|it| (if it.is_ok { "ok" } else { "MISSING" }, &*it.name, advise(it)));
    let mut lines = checked.chain(found);
    let json =
        lines.clone().map(|(mark, id, it)| json!({"id": id, "ok": mark == "ok", "detail": it}));
    global.report(Vec::from_iter(json), || {
        lines.try_for_each(|(mark, id, detail)| print(format_args!("{mark:8}{id}: {detail}")))
    })?;
    // A run may do without what a workspace lacks, so that fails nothing.
    let failures = checks.iter().filter_map(|(_, check)| check.as_ref().err());
    Ok(failures.map(|failure| failure.exit_code).max().unwrap_or(SUCCESS))
}

fn advise(finding: &Finding) -> String {
    let flags: Vec<_> = finding.flags.iter().map(|flag| quoted(flag)).collect();
    let add = if flags.is_empty() { "" } else { "; add " };
    format!("{}{add}{}", finding.detail, flags.join(" "))
}

async fn agent(config: &Config, agent: &dyn Agent, leases: Option<&Leases>) -> Check {
    let place = match config.provider {
        Provider::Local => config.find_agent(agent.name())?[0].1.display().to_string(),
        Provider::Docker => "the image, or else this machine".to_owned(),
        _ => "the sandbox's image".to_owned(),
    };
    let Some(leases) = leases else {
        return Err(Failure::sandbox(format!(
            "not tried, as no sandbox started; it is to come from {place}"
        )));
    };
    let request = LeaseRequest::default().with_spec(config.spec());
    let lease = leases.acquire(request.with_expiry(SystemTime::now() + TTL)).await?;
    let stdout = async |command: Command| {
        let bytes = lease.output(command.timeout(Duration::from_secs(60))).await?.into_stdout()?;
        Ok::<_, Failure>(String::from_utf8_lossy(&bytes).trim().replace('\n', ", "))
    };
    let missing = stdout(Command::shell(TOOLS)).await;
    let version = stdout(version_command(agent, None)).await;
    lease.release().await?;

    let missing = missing?;
    if !missing.is_empty() {
        return Err(Failure::sandbox(format!(
            "the sandbox lacks {missing}; install that under /usr"
        )));
    }
    let advice = match config.provider {
        Provider::Local => "name its executable itself",
        _ => "add it to the image, as sandlease's Containerfile does",
    };
    let version = version.map_err(|failure| {
        Failure::sandbox(format!(
            "{} from {place} does not run in the sandbox: {}; {advice}",
            agent.name(),
            failure.message
        ))
    })?;
    if let Some(too_old) = agent.too_old(&version) {
        return Err(Failure::usage(format!("{too_old}; it is from {place}")));
    }
    Ok(format!("{version} from {place}"))
}

async fn credential(config: &Config, is_cloud: bool) -> Check {
    config.model_api()?;
    let Some(kind) = credential_kind(config) else {
        return Ok("it is to come from the sandbox's providers".to_owned());
    };
    if is_cloud {
        config.reach_model().await?;
        return Ok(format!("{kind} takes it; nothing was spent"));
    }
    Ok(format!("an {kind} is set; it is not tried, so nothing is spent"))
}
