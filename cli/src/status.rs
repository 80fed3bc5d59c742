//! `sandlease status`.

use std::collections::BTreeMap;

use sandlease::{
    Config,
    naming::Ownership,
    sandbox::{Labels, Sandbox, approvals::RequestStatus},
};
use serde_json::{Value, json};

use crate::{
    approvals::{self, Asked},
    args::Global,
    config,
    failure::{Failure, Outcome, SUCCESS},
    terminal::{print, print_json, print_table},
};

pub(crate) async fn status(global: &Global) -> Outcome {
    let config = config::load_to_manage(global)?;
    let runner = config.runner()?;
    let leases = runner.leases();
    let place = &leases.provider().capabilities().place;
    let service = service(&config).await?;
    if !global.json {
        print(format_args!("provider: {place}"))?;
        for (key, value) in service.as_object().into_iter().flatten() {
            print(format_args!("{key}: {}", value.as_str().unwrap_or("unknown")))?;
        }
    }

    if service["gateway_status"].as_str().is_some_and(|status| status != "connected") {
        let message = "the gateway is not connected, so its sandboxes cannot be listed";
        if global.json {
            print_json(
                &json!({"status": "error", "error_kind": "unavailable", "error_message": message, "service": service}),
            )?;
        }
        return Ok(Failure::sandbox(message).report(false));
    }

    leases.provider().check(&config.spec()).await?;

    // From the provider, so that those of a lost store show too.
    let ours =
        Labels::from([(sandlease::naming::OWNER_LABEL.to_owned(), leases.owner().to_owned())]);
    let mut agents: BTreeMap<Option<String>, Vec<Value>> = BTreeMap::new();
    for Sandbox { name, status, labels, .. } in leases.provider().list(&ours).await? {
        let Some(Ownership { lease, identity, .. }) = Ownership::from_labels(&labels) else {
            continue;
        };
        let status = format!("{status:?}").to_lowercase();
        let sandbox = json!({"id": lease, "name": name, "status": status, "run_id": identity.run});
        agents.entry(identity.agent).or_default().push(sandbox);
    }
    let mut pending = approvals::asked(leases).await?;
    pending.retain(|asked| asked.request.status == RequestStatus::Pending);

    if global.json {
        let agents: Vec<_> =
            agents.iter().map(|(id, all)| json!({"id": id, "sandboxes": all})).collect();
        let pending: Vec<_> = pending.iter().map(Asked::json).collect();
        print_json(
            &json!({"provider": place.provider, "location": place.location, "service": service, "agents": agents, "approvals": pending}),
        )?;
        return Ok(SUCCESS);
    }
    let mut rows = Vec::new();
    for (agent, sandboxes) in &agents {
        for sandbox in sandboxes {
            let [name, status, run] = ["name", "status", "run_id"].map(|key| sandbox[key].as_str());
            rows.push([agent.as_deref(), name, status, run].map(|it| it.unwrap_or("-").to_owned()));
        }
    }
    print("")?;
    print_table(["AGENT", "SANDBOX", "STATUS", "RUN"], &rows)?;
    print(format_args!("\npending approvals: {}", pending.len()))?;
    if !pending.is_empty() {
        approvals::print_requests(&pending)?;
    }
    Ok(SUCCESS)
}

/// The health of the service behind the provider.
#[cfg_attr(not(feature = "shoreguard"), expect(unused_variables))]
async fn service(config: &Config) -> Result<Value, Failure> {
    #[cfg(feature = "shoreguard")]
    if config.provider == sandlease::Provider::ShoreGuard {
        let (client, gateway) = config.shoreguard.client()?;
        let gateway = client.gateway(gateway);
        let asked = tokio::try_join!(client.version(), client.role(), gateway.info());
        let (version, role, info) = asked.map_err(sandlease::sandbox::Error::from)?;
        return Ok(json!({
            "server_version": version,
            "key_role": role.to_string(),
            "gateway_status": info.status.to_string(),
            "gateway_version": info.version,
        }));
    }
    Ok(json!({}))
}
