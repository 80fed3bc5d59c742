//! `sandlease probe`.

use std::time::{Duration, SystemTime};

use sandlease::{
    Config, Provider,
    sandbox::{Command, LeaseRequest, Leases},
};
use serde_json::json;

use crate::{
    args::{Global, Probe},
    config::{self, credential_kind},
    failure::{Failure, Outcome, SUCCESS},
    terminal::{print, print_json},
};

const LIFE: Duration = Duration::from_secs(15 * 60);
const TOOLS: &str =
    r#"for tool in bash git tar find; do command -v "$tool" > /dev/null || echo "$tool"; done"#;

type Check = Result<String, Failure>;

pub(crate) async fn probe(args: Probe, global: &Global) -> Outcome {
    let mut config = config::load(global)?;
    config.claude = args.claude;
    let mut checks = Vec::new();
    let spec = config.spec();
    let leases = async {
        let leases = config.runner()?.leases().clone();
        let took = leases.probe(spec.clone()).await?;
        Ok::<_, Failure>((leases, took))
    };
    let leases = match leases.await {
        Ok((leases, took)) => {
            let detail = format!(
                "{}: started, used and destroyed in {} ms",
                config.provider,
                took.as_millis()
            );
            checks.push(("sandbox", Ok(detail)));
            Some(leases)
        }
        Err(failure) => {
            checks.push(("sandbox", Err(failure)));
            None
        }
    };
    checks.push(("claude", claude(&config, leases.as_ref()).await));
    checks.push(("credential", credential(&config)));

    if global.json {
        let describe = |(id, check): &(&str, Check)| {
            let detail = check.as_ref().unwrap_or_else(|failure| &failure.message);
            json!({"id": id, "ok": check.is_ok(), "detail": detail})
        };
        print_json(&checks.iter().map(describe).collect::<Vec<_>>())?;
    } else {
        for (id, check) in &checks {
            match check {
                Ok(detail) => print(format_args!("ok      {id}: {detail}"))?,
                Err(failure) => print(format_args!("FAILED  {id}: {}", failure.message))?,
            }
        }
    }
    let failures = checks.iter().filter_map(|(_, check)| check.as_ref().err());
    Ok(failures.map(|failure| failure.exit_code).max().unwrap_or(SUCCESS))
}

async fn claude(config: &Config, leases: Option<&Leases>) -> Check {
    let place = match config.provider {
        Provider::Local => config.find_claude()?.display().to_string(),
        _ => "the sandbox's image".to_owned(),
    };
    let Some(leases) = leases else {
        return Err(Failure::sandbox(format!(
            "not tried, as no sandbox started; it is to come from {place}"
        )));
    };
    let request =
        LeaseRequest::default().with_spec(config.spec()).with_expiry(SystemTime::now() + LIFE);
    let lease = leases.acquire(request).await?;
    let stdout = async |command: Command| {
        let bytes = lease.output(command.timeout(Duration::from_secs(60))).await?.into_stdout()?;
        Ok::<_, Failure>(String::from_utf8_lossy(&bytes).trim().replace('\n', ", "))
    };
    let missing = stdout(Command::shell(TOOLS)).await;
    let version = stdout(Command::new("claude").arg("--version")).await;
    let help = stdout(Command::new("claude").arg("--help")).await;
    lease.release().await?;

    let missing = missing?;
    if !missing.is_empty() {
        return Err(Failure::sandbox(format!(
            "the sandbox lacks {missing}; install that under /usr"
        )));
    }
    let version = version.map_err(|failure| {
        Failure::sandbox(format!(
            "{place} does not run in the sandbox: {}; name its executable itself",
            failure.message
        ))
    })?;
    if !help?.contains("--system-prompt-snapshot") {
        return Err(Failure::usage(format!("{version} from {place} is too old; upgrade it")));
    }
    Ok(format!("{version} from {place}"))
}

fn credential(config: &Config) -> Check {
    config.model_api()?;
    let Some(kind) = config.credential.as_ref().map(credential_kind) else {
        return Ok("it is to come from the sandbox's providers".to_owned());
    };
    Ok(format!("an {kind} is set; it is not tried, so nothing is spent"))
}
