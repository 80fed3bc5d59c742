//! `sandlease grants` and `sandlease audit`.

use sandlease::gate::{Grant, Scope};
use sandlease::sandbox::ErrorKind;
use serde_json::json;

use crate::args::{Global, Grants};
use crate::config;
use crate::failure::{Failure, Outcome};
use crate::render::time;
use crate::terminal::{note, print, print_table};

const PAGE: usize = 10_000;

pub(crate) async fn grants(command: Grants, global: &Global) -> Outcome {
    let gatekeeper = config::load_to_manage(global)?.gatekeeper()?;
    let grants = match command {
        Grants::List => gatekeeper.grants().await?,
        Grants::Add { host, run_id, reuse, ttl } => {
            let scope = reuse.map_or(Scope::Run(run_id.unwrap_or_default()), Scope::Key);
            let mut grants = Vec::new();
            for rule in host {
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
            if revoked.is_none() {
                note(format_args!("no grant {id:?} is in force; see `sandlease grants list`"));
            }
            let show = |it: &Grant| print(format_args!("revoked {} for {}", it.host, it.scope));
            return global.report(revoked.as_slice(), || revoked.iter().try_for_each(show));
        }
    };
    global.report(&grants, || print_grants(&grants))
}

pub(crate) fn print_grants(grants: &[Grant]) -> std::io::Result<()> {
    let row = |Grant { id, host, scope, expires_at, .. }: &Grant| {
        [id.clone(), host.to_string(), scope.to_string(), time(*expires_at)]
    };
    print_table(["GRANT", "HOST", "FOR", "UNTIL"], grants.iter().map(row))
}

pub(crate) async fn audit(mut after: u64, global: &Global) -> Outcome {
    let gatekeeper = config::load_to_manage(global)?.gatekeeper()?;
    let mut all = Vec::new();
    loop {
        let page = gatekeeper.audit(after, PAGE).await?;
        let Some(last) = page.last() else { break };
        after = last.id;
        if global.json {
            all.extend(page);
            continue;
        }
        for entry in page {
            let (at, action) = (time(entry.at), json!(entry.action));
            let action = action.as_str().unwrap_or_default();
            let line = format!(
                "{:>4}  {at}  {action:9}  {}  {}  {}  {}",
                entry.id, entry.host, entry.scope, entry.subject, entry.detail
            );
            print(line.replace('\n', " ").trim_end())?;
        }
    }
    global.report(all, || Ok(()))
}
