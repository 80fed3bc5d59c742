//! `sandlease approvals`.

use sandlease::gate::Reach;
use sandlease::sandbox::{
    ErrorKind, LeaseRecord, LeaseState, Leases, Query, Sandbox,
    approvals::{AccessRequest, Approvals as _, Decision, RequestStatus},
};
use serde_json::{Value, json};

use crate::{
    args::{Approvals, Global},
    config,
    failure::{Failure, Outcome, SUCCESS},
    terminal::{note, print, print_json, print_table},
};

const MAX_HOSTS_NOTED: usize = 20;

pub(crate) struct Asked {
    record: LeaseRecord,
    sandbox: Sandbox,
    pub(crate) request: AccessRequest,
}

pub(crate) async fn approvals(command: Approvals, global: &Global) -> Outcome {
    let config = config::load_to_manage(global)?;
    let sandlease::Services { runner, gatekeeper, .. } = config.open()?;
    let mut asked = asked(runner.leases()).await?;
    let id = match &command {
        Approvals::List { all } => {
            asked.retain(|asked| *all || asked.request.status == RequestStatus::Pending);
            if global.json {
                print_json(&asked.iter().map(Asked::json).collect::<Vec<_>>())?;
            } else {
                print_requests(&asked)?;
            }
            return Ok(SUCCESS);
        }
        Approvals::Approve { id, .. } | Approvals::Reject { id, .. } => id.clone(),
    };
    let Some(mut asked) = asked.into_iter().find(|asked| asked.request.id == id) else {
        return Err(Failure::usage(format!(
            "there is no request {id:?}; see `sandlease approvals list`"
        )));
    };
    let mut grants = Vec::new();
    if let Approvals::Approve { scope, ttl, .. } = command {
        let is_for_key = scope.map_or(asked.record.state == LeaseState::Parked, |it| it == "key");
        let reach = if is_for_key { Reach::Key } else { Reach::Run };
        grants = gatekeeper.approve(&asked.sandbox, &id, reach, ttl).await?;
        asked.request.status = RequestStatus::Approved;
    } else if let Approvals::Reject { reason, .. } = command {
        gatekeeper.decide(&asked.sandbox, &id, &Decision::Reject { reason }).await?;
        asked.request.status = RequestStatus::Rejected;
    }
    let Asked { request, sandbox, .. } = &asked;
    if global.json {
        let mut json = asked.json();
        json["grants"] = json!(grants);
        print_json(&json)?;
    } else if grants.is_empty() {
        print(format_args!("rejected {} for {}", request.hosts.join(", "), sandbox.name))?;
    } else {
        crate::grants::print_grants(&grants)?;
    }
    Ok(SUCCESS)
}

/// The requests of the sandboxes that are held or parked.
pub(crate) async fn asked(leases: &Leases) -> Result<Vec<Asked>, Failure> {
    let mut asked = Vec::new();
    let Some(approvals) = leases.approvals() else { return Ok(asked) };
    for record in leases.list(Query::All).await? {
        if matches!(record.state, LeaseState::Held | LeaseState::Parked)
            && let Some(sandbox) = leases.sandbox_of(&record).await?
        {
            let requests = match approvals.requests(&sandbox).await {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                requests => requests?,
            };
            for request in requests {
                asked.push(Asked { record: record.clone(), sandbox: sandbox.clone(), request });
            }
        }
    }
    Ok(asked)
}

impl Asked {
    pub(crate) fn json(&self) -> Value {
        let mut json = json!(self.request);
        (json["lease"], json["sandbox"]) = (json!(self.record.id), json!(self.sandbox.name));
        (json["run_id"], json["agent"]) =
            (json!(self.record.identity.run), json!(self.record.identity.agent));
        json
    }
}

pub(crate) fn print_requests(asked: &[Asked]) -> std::io::Result<()> {
    let row = |Asked { sandbox, request, .. }: &Asked| {
        let AccessRequest { id, hosts, status, hits, warning, .. } = request;
        let (status, hits, name) = (status.to_string(), hits.to_string(), sandbox.name.to_string());
        [id.clone(), status, hosts.join(", "), hits, name, warning.clone().unwrap_or_default()]
    };
    let rows: Vec<_> = asked.iter().map(row).collect();
    print_table(["ID", "STATUS", "HOSTS", "HITS", "SANDBOX", "WARNING"], &rows)
}

pub(crate) fn note_denied(hosts: &[String]) {
    if !hosts.is_empty() {
        let more = if hosts.len() > MAX_HOSTS_NOTED { ", …" } else { "" };
        let shown = hosts[..hosts.len().min(MAX_HOSTS_NOTED)].join(", ");
        note(format_args!("denied hosts: {shown}{more}; open one with --allow HOST"));
    }
}
