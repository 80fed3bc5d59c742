//! `sandlease ls`, `stop`, `rm` and `gc`.

use std::collections::BTreeMap;

use sandlease::sandbox::{LeaseRecord, LeaseState, Leases, Query, Swept};
use serde_json::{Value, json};

use crate::{
    args::{Gc, Global, Ls, Rm, Stop},
    config,
    failure::{Failure, Outcome, SANDBOX, SUCCESS},
    terminal::{note, print, print_json, print_table},
};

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
    let leases = open(global)?;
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
        listed
            .push(describe(record, record.due_at().is_none() && leases.is_held(&record.id).await?));
    }
    if global.json {
        print_json(&listed)?;
        return Ok(SUCCESS);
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
    print_table(header, &records.iter().zip(&listed).map(row).collect::<Vec<_>>())?;
    Ok(SUCCESS)
}

/// Whether it has each of `wanted`, which are keys or `KEY=VALUE`.
pub(crate) fn has_labels(labels: &BTreeMap<String, String>, wanted: &[String]) -> bool {
    wanted.iter().all(|label| match label.split_once('=') {
        Some((key, value)) => labels.get(key).is_some_and(|found| found == value),
        None => labels.contains_key(label),
    })
}

fn describe(record: &LeaseRecord, is_held: bool) -> Value {
    let time = |time| humantime::format_rfc3339_seconds(time).to_string();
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
    record
        .key
        .as_deref()
        .filter(|_| !record.is_snapshot())
        .map(|key| key.strip_prefix("key:").unwrap_or(key))
}

pub(crate) async fn stop(args: &Stop, global: &Global) -> Outcome {
    let leases = open(global)?;
    let record = resolve(&leases.list(Query::All).await?, &args.id)?;
    leases.stop(&record.id).await?;
    if global.json {
        print_json(&json!({"id": record.id, "sandbox": record.sandbox, "status": "success"}))?;
    } else {
        print(format_args!("stopped {}; its files are kept", record.sandbox))?;
    }
    Ok(SUCCESS)
}

pub(crate) async fn rm(args: &Rm, global: &Global) -> Outcome {
    let config = config::load_to_manage(global)?;
    if args.changes {
        let (store, records) = (config.change_store()?, config.records()?);
        let ids = args
            .ids
            .iter()
            .map(|it| crate::runs::resolve(&records, it))
            .collect::<Result<Vec<_>, _>>()?;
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
        removed.extend(
            leases.end_agent(args.company.as_deref(), agent).await?.iter().map(disposition),
        );
    }
    let all = leases.list(Query::All).await?;
    let named: Result<Vec<_>, _> = args.ids.iter().map(|id| resolve(&all, id)).collect();
    for record in named? {
        removed.push(match leases.remove(&record.id).await {
            Ok(()) => json!({"id": record.id, "sandbox": record.sandbox, "fate": "destroyed"}),
            Err(error) => {
                json!({"id": record.id, "sandbox": record.sandbox, "error": error.to_string()})
            }
        });
    }
    for id in removed.iter().filter(|it| it["error"].is_null()).filter_map(|it| it["id"].as_str()) {
        runner.change_store().forget(id).await?;
    }
    report(&removed, global, "")
}

pub(crate) async fn gc(args: &Gc, global: &Global) -> Outcome {
    let runner = config::load_to_manage(global)?.runner()?;
    let sweep =
        if args.dry_run { runner.leases().plan_sweep().await? } else { runner.sweep().await? };
    for record in &sweep.elsewhere {
        note(format_args!(
            "lease {} is on {}; run gc with that provider's settings",
            record.id, record.place
        ));
    }
    let mut swept: Vec<_> = sweep.swept.iter().map(disposition).collect();
    let pruned = match args.older_than {
        Some(age) if args.dry_run => runner.plan_prune(age).await?,
        Some(age) => runner.prune(age).await?,
        None => Vec::new(),
    };
    swept.extend(pruned.iter().map(|run| {
        let mut run = json!(run);
        run["fate"] = "deleted".into();
        run
    }));
    let exit_code = report(&swept, global, if args.dry_run { "would be " } else { "" })?;
    let Some(error) = sweep.listing_error else { return Ok(exit_code) };
    Ok(Failure::from(error).report(false))
}

fn disposition(swept: &Swept) -> Value {
    match &swept.disposition {
        Ok(disposition) => json!({"id": swept.id, "sandbox": swept.sandbox, "fate": disposition}),
        Err(error) => json!({"id": swept.id, "sandbox": swept.sandbox, "error": error.to_string()}),
    }
}

fn report(dispositions: &[Value], global: &Global, mood: &str) -> Outcome {
    for disposition in dispositions {
        let name =
            disposition["sandbox"].as_str().or(disposition["id"].as_str()).unwrap_or_default();
        let loss = if disposition["unapplied"] == true { ", with unapplied changes" } else { "" };
        match (disposition["error"].as_str(), disposition["fate"].as_str()) {
            (Some(error), _) => note(format_args!("error: {name}: {error}")),
            (None, Some(disposition)) if !global.json => {
                print(format_args!("{name} {mood}{disposition}{loss}"))?
            }
            _ => {}
        }
    }
    if global.json {
        print_json(&dispositions)?;
    } else if dispositions.is_empty() {
        note("nothing to do");
    }
    Ok(if dispositions.iter().all(|disposition| disposition["error"].is_null()) {
        SUCCESS
    } else {
        SANDBOX
    })
}

fn open(global: &Global) -> Result<Leases, Failure> {
    Ok(config::load_to_manage(global)?.runner()?.leases().clone())
}

fn resolve(records: &[LeaseRecord], name: &str) -> Result<LeaseRecord, Failure> {
    let is_named = |record: &&LeaseRecord| {
        let own = [Some(record.id.as_str()), Some(record.sandbox.as_str())];
        own.into_iter()
            .chain([record.identity.run.as_deref(), key(record)])
            .any(|it| it == Some(name))
    };
    match records.iter().filter(is_named).collect::<Vec<_>>()[..] {
        [record] => Ok(record.clone()),
        [] => Err(Failure::usage(format!("no lease is known as {name:?}; see `sandlease ls`"))),
        _ => Err(Failure::usage(format!(
            "{name:?} fits several leases; give an id from `sandlease ls`"
        ))),
    }
}
