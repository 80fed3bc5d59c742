//! `sandlease approvals`.

use sandlease::sandbox::{
    ErrorKind, LeaseRecord, LeaseState, Leases, Query, Sandbox,
    approvals::{AccessRequest, Decision, RequestStatus},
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
    let runner = config::load(global)?.runner()?;
    let mut asked = asked(runner.leases()).await?;
    let (id, decision) = match command {
        Approvals::List { all } => {
            asked.retain(|asked| all || asked.request.status == RequestStatus::Pending);
            if global.json {
                print_json(&asked.iter().map(Asked::json).collect::<Vec<_>>())?;
            } else {
                print_requests(&asked)?;
            }
            return Ok(SUCCESS);
        }
        Approvals::Approve { id } => (id, Decision::Approve),
        Approvals::Reject { id, reason } => (id, Decision::Reject { reason }),
    };
    let found = asked.into_iter().find(|asked| asked.request.id == id);
    let Some((mut asked, approvals)) = found.zip(runner.leases().provider().approvals()) else {
        return Err(Failure::usage(format!(
            "there is no request {id:?}; see `sandlease approvals list`"
        )));
    };
    approvals.decide(&asked.sandbox, &id, &decision).await?;
    asked.request.status = if decision == Decision::Approve {
        RequestStatus::Approved
    } else {
        RequestStatus::Rejected
    };
    if global.json {
        print_json(&asked.json())?;
    } else {
        let AccessRequest { status, hosts, .. } = &asked.request;
        print(format_args!("{status} {} for {}", hosts.join(", "), asked.sandbox.name))?;
    }
    Ok(SUCCESS)
}

/// The requests of the sandboxes that are held now. A later holder starts afresh.
pub(crate) async fn asked(leases: &Leases) -> Result<Vec<Asked>, Failure> {
    let mut asked = Vec::new();
    let Some(approvals) = leases.provider().approvals() else { return Ok(asked) };
    for record in leases.list(Query::All).await? {
        if record.state == LeaseState::Held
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
        let warning = warning.clone().unwrap_or_default();
        [
            id.clone(),
            status.to_string(),
            hosts.join(", "),
            hits.to_string(),
            sandbox.name.to_string(),
            warning,
        ]
    };
    print_table(
        ["ID", "STATUS", "HOSTS", "HITS", "SANDBOX", "WARNING"],
        &asked.iter().map(row).collect::<Vec<_>>(),
    )
}

pub(crate) fn note_denied(hosts: &[String]) {
    if !hosts.is_empty() {
        let more = if hosts.len() > MAX_HOSTS_NOTED { ", …" } else { "" };
        let shown = hosts[..hosts.len().min(MAX_HOSTS_NOTED)].join(", ");
        note(format_args!("denied hosts: {shown}{more}; open one with --allow HOST"));
    }
}
