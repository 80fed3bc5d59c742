//! `sandlease grants` and `sandlease audit`.

use sandlease::gate::{Grant, Scope};
use sandlease::sandbox::ErrorKind;
use serde_json::json;

use crate::{
    args::{Audit, Global, Grants},
    config,
    failure::{Failure, Outcome, SUCCESS},
    terminal::{note, print, print_json, print_table},
};

const PAGE: usize = 10_000;

pub(crate) async fn grants(command: Grants, global: &Global) -> Outcome {
    let config = config::load_to_manage(global)?;
    let gatekeeper = config.gatekeeper()?;
    let grants = match command {
        Grants::List => gatekeeper.grants().await?,
        Grants::Add { host, run_id, reuse, ttl } => {
            let scope = match reuse {
                Some(key) => Scope::Key(key),
                None => Scope::Run(run_id.unwrap_or_default()),
            };
            let mut grants = Vec::new();
            for rule in host.0 {
                let granted = gatekeeper.grant(scope.clone(), rule, ttl).await;
                grants.push(granted.map_err(|error| match error.kind() {
                    ErrorKind::NotFound => Failure::usage(format!("{error} (`sandlease ls`)")),
                    _ => error.into(),
                })?);
            }
            grants
        }
        Grants::Revoke { id } => {
            let revoked = gatekeeper.revoke(&id).await?;
            match &revoked {
                _ if global.json => print_json(&Vec::from_iter(revoked))?,
                Some(grant) => print(format_args!("revoked {} for {}", grant.host, grant.scope))?,
                None => {
                    note(format_args!("no grant {id:?} is in force; see `sandlease grants list`"))
                }
            }
            return Ok(SUCCESS);
        }
    };
    if global.json {
        print_json(&grants)?;
    } else {
        print_grants(&grants)?;
    }
    Ok(SUCCESS)
}

pub(crate) fn print_grants(grants: &[Grant]) -> std::io::Result<()> {
    let row = |Grant { id, host, scope, expires_at, .. }: &Grant| {
        let until = humantime::format_rfc3339_seconds(*expires_at);
        [id.clone(), host.to_string(), scope.to_string(), until.to_string()]
    };
    print_table(["GRANT", "HOST", "FOR", "UNTIL"], &grants.iter().map(row).collect::<Vec<_>>())
}

pub(crate) async fn audit(args: &Audit, global: &Global) -> Outcome {
    let gatekeeper = config::load_to_manage(global)?.gatekeeper()?;
    let (mut after, mut all) = (args.after, Vec::new());
    loop {
        let page = gatekeeper.audit(after, PAGE).await?;
        let Some(last) = page.last() else { break };
        after = last.id;
        if global.json {
            all.extend(page);
            continue;
        }
        for entry in page {
            let (at, action) = (humantime::format_rfc3339_seconds(entry.at), json!(entry.action));
            let action = action.as_str().unwrap_or_default();
            let line = format!(
                "{:>4}  {at}  {action:9}  {}  {}  {}  {}",
                entry.id, entry.host, entry.scope, entry.subject, entry.detail
            );
            print(line.replace('\n', " ").trim_end())?;
        }
    }
    if global.json {
        print_json(&all)?;
    }
    Ok(SUCCESS)
}
