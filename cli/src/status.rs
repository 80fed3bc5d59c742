use std::collections::BTreeMap;

use sandlease::Config;
use sandlease::naming::Ownership;
use sandlease::sandbox::approvals::RequestStatus;
use sandlease::sandbox::{Labels, Sandbox};
use serde_json::{Value, json};

use crate::approvals::{self, Asked};
use crate::failure::{Failure, Outcome};
use crate::terminal::{print, print_table};
use crate::{Global, config};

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
        let json = json!({"status": "error", "error_kind": "unavailable", "error_message": message, "service": service});
        global.report(json, || Ok(()))?;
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

    let json = json!({
        "provider": place.provider,
        "location": place.location,
        "service": service,
        "agents": Vec::from_iter(agents.iter().map(|(id, all)| json!({"id": id, "sandboxes": all}))),
        "approvals": Vec::from_iter(pending.iter().map(Asked::json)),
    });
    let rows = agents.iter().flat_map(|(agent, sandboxes)| {
        sandboxes.iter().map(|sandbox| {
            let [name, status, run] = ["name", "status", "run_id"].map(|key| sandbox[key].as_str());
            [agent.as_deref(), name, status, run].map(|it| it.unwrap_or("-").to_owned())
        })
    });
    global.report(json, || {
        print("")?;
        print_table(["AGENT", "SANDBOX", "STATUS", "RUN"], rows)?;
        print(format_args!("\npending approvals: {}", pending.len()))?;
        if pending.is_empty() { Ok(()) } else { approvals::print_requests(&pending) }
    })
}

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
