//! `sandlease ls`, `stop`, `rm` and `gc`.

use std::collections::BTreeMap;

use sandlease::sandbox::{self, Disposition, LeaseRecord, LeaseState, Query, SandboxName};
use serde_json::{Value, json};

use crate::args::{Gc, Global, Ls, Rm};
use crate::failure::{Failure, Outcome, SANDBOX, SUCCESS};
use crate::render::time;
use crate::terminal::{note, print, print_json, print_table};
use crate::{config, runs};

/// Whether Paperclip shows the lease's issue under this name, such as `ENG-12`.
fn is_named(issue: Option<&String>, record: &LeaseRecord) -> bool {
    #[cfg(feature = "paperclip")]
    let label = Some(sandlease::paperclip::ISSUE_LABEL);
    #[cfg(not(feature = "paperclip"))]
    let label: Option<&str> = None;
    let name = label.and_then(|label| record.labels.get(label));
    issue.zip(name).is_some_and(|(issue, name)| issue.eq_ignore_ascii_case(name))
}

pub(crate) async fn ls(args: &Ls, global: &Global) -> Outcome {
    let leases = global.runner()?.leases().clone();
    let mut records = leases.list(Query::All).await?;
    records.retain(|record| {
        let is = |wanted: &Option<String>, id: &Option<String>| wanted.is_none() || wanted == id;
        is(&args.company, &record.identity.company)
            && is(&args.agent, &record.identity.agent)
            && (is(&args.issue, &record.identity.issue) || is_named(args.issue.as_ref(), record))
            && has_labels(&record.labels, &args.label)
            && global.provider.is_none_or(|it| it.to_string() == record.place.provider)
    });
    let mut listed = Vec::new();
    for record in &records {
        let is_held = record.due_at().is_none() && leases.is_held(&record.id).await?;
        listed.push(describe(record, is_held));
    }
    let row = |(record, lease): (&LeaseRecord, &Value)| {
        let keys =
            ["id", "state", "provider", "sandbox", "key", "agent", "issue", "run_id", "expires_at"];
        let mut row = keys.map(|key| lease[key].as_str().unwrap_or("-").to_owned());
        lease["about"].as_str().into_iter().for_each(|about| row[4] = about.to_owned());
        row[1].extend(record.bytes.map(|bytes| format!(" ({} MiB)", bytes.div_ceil(1 << 20))));
        if matches!(record.state, LeaseState::Creating | LeaseState::Held) && lease["held"] == false
        {
            row[1] += " (holder gone)";
        }
        row
    };
    let header = ["ID", "STATE", "PROVIDER", "SANDBOX", "KEY", "AGENT", "ISSUE", "RUN", "EXPIRES"];
    global.report(&listed, || print_table(header, records.iter().zip(&listed).map(row)))
}

/// Whether it has each of `wanted`, which are keys or `KEY=VALUE`.
pub(crate) fn has_labels(labels: &BTreeMap<String, String>, wanted: &[String]) -> bool {
    wanted.iter().all(|label| match label.split_once('=') {
        Some((key, value)) => labels.get(key).is_some_and(|found| found == value),
        None => labels.contains_key(label),
    })
}

fn describe(record: &LeaseRecord, is_held: bool) -> Value {
    json!({
        "id": record.id,
        "state": record.state,
        "held": is_held,
        "pid": is_held.then_some(record.holder_pid),
        "provider": record.place.provider,
        "location": record.place.location,
        "sandbox": record.sandbox,
        "key": key(record),
        "company": record.identity.company,
        "agent": record.identity.agent,
        "issue": record.identity.issue,
        "run_id": record.identity.run,
        "labels": record.labels,
        "changes_inside": record.unsaved_run,
        "fork_of": record.fork_of,
        "bytes": record.bytes,
        "about": record.notes.get("about"),
        "created_at": time(record.created_at),
        "expires_at": time(record.expires_at),
    })
}

/// The key as it was typed.
fn key(record: &LeaseRecord) -> Option<&str> {
    let key = record.key.as_deref().filter(|_| !record.is_snapshot())?;
    Some(key.strip_prefix("key:").unwrap_or(key))
}

pub(crate) async fn stop(name: &str, global: &Global) -> Outcome {
    let leases = global.runner()?.leases().clone();
    let record = resolve(&leases.list(Query::All).await?, name)?;
    leases.stop(&record.id).await?;
    let json = json!({"id": record.id, "sandbox": record.sandbox, "status": "success"});
    global.report(json, || print(format_args!("stopped {}; its files are kept", record.sandbox)))
}

pub(crate) async fn rm(args: &Rm, global: &Global) -> Outcome {
    let config = config::load_to_manage(global)?;
    if args.changes {
        let (store, records) = (config.change_store()?, config.records()?);
        let ids = args.ids.iter().map(|it| runs::resolve(&records, it));
        let ids = ids.collect::<Result<Vec<_>, _>>()?;
        if let Some(unknown) = ids.iter().find(|run| !store.contains(run)) {
            return Err(Failure::usage(format!("run {unknown:?} has no saved change set")));
        }
        ids.iter().try_for_each(|run| records.remove_changes(run))?;
        let deleted = ids.iter().map(|run| json!({"id": run, "fate": "deleted"}));
        return report(&deleted.collect::<Vec<_>>(), global, "");
    }
    let runner = config.runner()?;
    let leases = runner.leases();
    let mut removed = Vec::new();
    if let Some(agent) = &args.agent {
        let ended = leases.end_agent(args.company.as_deref(), agent).await?;
        removed.extend(ended.iter().map(|it| fate(&it.id, &it.sandbox, &it.disposition)));
    }
    let all = leases.list(Query::All).await?;
    let named: Result<Vec<_>, _> = args.ids.iter().map(|id| resolve(&all, id)).collect();
    for record in named? {
        let result = leases.remove(&record.id).await.map(|()| Disposition::Destroyed);
        removed.push(fate(&record.id, &record.sandbox, &result));
    }
    for id in removed.iter().filter(|it| it["error"].is_null()).filter_map(|it| it["id"].as_str()) {
        runner.change_store().forget(id).await?;
    }
    report(&removed, global, "")
}

pub(crate) async fn gc(args: &Gc, global: &Global) -> Outcome {
    let runner = global.runner()?;
    let sweep =
        if args.dry_run { runner.leases().plan_sweep().await? } else { runner.sweep().await? };
    for LeaseRecord { id, place, .. } in &sweep.elsewhere {
        note(format_args!("lease {id} is on {place}; run gc with that provider's settings"));
    }
    let swept = sweep.swept.iter().map(|it| fate(&it.id, &it.sandbox, &it.disposition));
    let pruned = match args.older_than {
        Some(age) if args.dry_run => runner.plan_prune(age).await?,
        Some(age) => runner.prune(age).await?,
        None => Vec::new(),
    };
    let pruned =
        pruned.iter().map(|it| json!({"id": it.id, "unapplied": it.unapplied, "fate": "deleted"}));
    let swept: Vec<_> = swept.chain(pruned).collect();
    let exit_code = report(&swept, global, if args.dry_run { "would be " } else { "" })?;
    let Some(error) = sweep.listing_error else { return Ok(exit_code) };
    Ok(Failure::from(error).report(false))
}

fn fate(id: &str, sandbox: &SandboxName, result: &sandbox::Result<Disposition>) -> Value {
    match result {
        Ok(disposition) => json!({"id": id, "sandbox": sandbox, "fate": disposition}),
        Err(error) => json!({"id": id, "sandbox": sandbox, "error": error.to_string()}),
    }
}

fn report(fates: &[Value], global: &Global, mood: &str) -> Outcome {
    for it in fates {
        let name = it["sandbox"].as_str().or(it["id"].as_str()).unwrap_or_default();
        let loss = if it["unapplied"] == true { ", with unapplied changes" } else { "" };
        match (it["error"].as_str(), it["fate"].as_str()) {
            (Some(error), _) => note(format_args!("error: {name}: {error}")),
            (None, Some(fate)) if !global.json => print(format_args!("{name} {mood}{fate}{loss}"))?,
            _ => {}
        }
    }
    if global.json {
        print_json(&fates)?;
    } else if fates.is_empty() {
        note("nothing to do");
    }
    Ok(if fates.iter().all(|it| it["error"].is_null()) { SUCCESS } else { SANDBOX })
}

fn resolve(records: &[LeaseRecord], name: &str) -> Result<LeaseRecord, Failure> {
    let is_named = |it: &&LeaseRecord| {
        [Some(&*it.id), Some(it.sandbox.as_str()), it.identity.run.as_deref(), key(it)]
            .contains(&Some(name))
    };
    match records.iter().filter(is_named).collect::<Vec<_>>()[..] {
        [record] => Ok(record.clone()),
        [] => Err(Failure::usage(format!("no lease is known as {name:?}; see `sandlease ls`"))),
        _ => Err(Failure::usage(format!(
            "{name:?} fits several leases; give an id from `sandlease ls`"
        ))),
    }
}
