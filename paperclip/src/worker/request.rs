//! A call's lease request, with the names that people know.

use sandlease_sandbox_core::{Identity, LeaseRequest, Reuse, random_id};
use serde_json::json;

use super::wire::{Answer, Host};
use super::{Backend, Params};
use crate::ISSUE_LABEL;

pub(super) const PROVIDER_LABEL: &str = "paperclip-provider";
pub(super) const ENVIRONMENT_LABEL: &str = "paperclip-environment";
const MAX_NAME_CHARS: usize = 60;

pub(super) async fn lease_request(
    backend: &Backend,
    host: &Host,
    params: &Params,
) -> Answer<LeaseRequest> {
    // A resume does not say which run it is for, but the last run's grants must not last.
    let run = params.run_id.clone().map_or_else(random_id, Ok)?;
    let agent = params.agent_id.clone().or(params.metadata()["agentId"].as_str().map(Into::into));
    let Params { company_id: company, issue_id: issue, invocation, .. } = params;
    let name = async |method, id_key: &str, id: &Option<String>, field: &str| {
        let asked = json!({"companyId": company, id_key: id.as_ref()?});
        let found = host.ask(method, asked, invocation.as_deref()).await?;
        let plain = found[field].as_str()?.chars().filter(|it| !it.is_control());
        Some(plain.take(MAX_NAME_CHARS).collect::<String>())
    };
    let (company_name, agent_name, issue_name) = tokio::join!(
        name("companies.get", "companyId", company, "name"),
        name("agents.get", "agentId", &agent, "name"),
        name("issues.get", "issueId", issue, "identifier"),
    );

    let mut request = backend.request.clone().with_label(PROVIDER_LABEL, "sandlease");
    let labels = [
        ("paperclip-run", Some(run.clone())),
        (ENVIRONMENT_LABEL, params.environment_id.clone()),
        (ISSUE_LABEL, issue_name),
    ];
    request.labels.extend(labels.into_iter().filter_map(|(key, it)| Some((key.to_owned(), it?))));
    let identity: &mut Identity = &mut request.identity;
    (identity.run, identity.company, identity.issue) =
        (Some(run.clone()), company.clone(), issue.clone());
    (identity.agent, identity.agent_name) = (agent, agent_name);
    identity.company_name = identity.company_name.take().or(company_name);
    if request.reuse != Reuse::PerRun {
        // Paperclip decides who gets it back, and asks by id, so no two acquires share a key.
        request = request.with_reuse(Reuse::Key(format!("paperclip-{run}")));
    }
    request.expires_at = params.requested_expires_at;
    Ok(request)
}
