use sandlease::gate::Reach;
use sandlease::sandbox::approvals::{AccessRequest, Approvals as _, Decision, RequestStatus};
use sandlease::sandbox::{ErrorKind, LeaseRecord, LeaseState, Leases, Query, Sandbox, first_few};
use serde_json::{Value, json};

use crate::args::{Approvals, Global};
use crate::config;
use crate::failure::{Failure, Outcome};
use crate::grants::print_grants;
use crate::terminal::{note, print, print_table};

const MAX_HOSTS_NOTED: usize = 20;

pub(crate) struct Asked {
    record: LeaseRecord,
    sandbox: Sandbox,
    pub(crate) request: AccessRequest,
}

pub(crate) async fn approvals(command: Approvals, global: &Global) -> Outcome {
    let sandlease::Services { runner, gatekeeper, .. } = config::load_to_manage(global)?.open()?;
    let mut asked = asked(runner.leases()).await?;
    let id = match &command {
        Approvals::List { all } => {
            asked.retain(|asked| *all || asked.request.status == RequestStatus::Pending);
            let json: Vec<_> = asked.iter().map(Asked::json).collect();
            return global.report(json, || print_requests(&asked));
        }
        Approvals::Approve { id, .. } | Approvals::Reject { id, .. } => id.clone(),
    };
    let unknown = format!("there is no request {id:?}; see `sandlease approvals list`");
    let asked = asked.iter().find(|it| it.request.id == id).ok_or(Failure::usage(unknown))?;
    let (Asked { record, sandbox, request }, mut json) = (asked, asked.json());
    if let Approvals::Approve { scope, ttl, .. } = command {
        let is_for_key = scope.map_or(record.state == LeaseState::Parked, |it| it == "key");
        let reach = if is_for_key { Reach::Key } else { Reach::Run };
        let grants = gatekeeper.approve(sandbox, &id, reach, ttl).await?;
        (json["status"], json["grants"]) = (json!(RequestStatus::Approved), json!(grants));
        return global.report(json, || print_grants(&grants));
    } else if let Approvals::Reject { reason, .. } = command {
        gatekeeper.decide(sandbox, &id, &Decision::Reject { reason }).await?;
    }
    (json["status"], json["grants"]) = (json!(RequestStatus::Rejected), json!([]));
    let hosts = request.hosts.join(", ");
    global.report(json, || print(format_args!("rejected {hosts} for {}", sandbox.name)))
}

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
    print_table(["ID", "STATUS", "HOSTS", "HITS", "SANDBOX", "WARNING"], asked.iter().map(row))
}

pub(crate) fn note_denied(hosts: &[String]) {
    if !hosts.is_empty() {
        let shown = first_few(hosts.iter(), MAX_HOSTS_NOTED).join(", ");
        note(format_args!("denied hosts: {shown}; open one with --allow HOST"));
    }
}
