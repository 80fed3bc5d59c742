//! Network requests are decided on Paperclip's board.

use sandlease::testing::ScriptedModel;
use sandlease_peers::{Paperclip, ShoreGuard};
use serde_json::{Value, json};

use crate::company::*;
use crate::fixture::*;
use crate::runs::on_shoreguard;

/// Paperclip would hide this name if it were filed as it is.
const YES: &str = "yes-please.eu-west-1.amazonaws.test";

/// Rejects `no.test` and approves [`YES`], in that order. Gives what `command` printed.
fn decide_during(mut config: Value, command: &str) -> String {
    let model = model_running(format!("yes={YES} no=no.test; {command}; {CLOSE}"));
    config["boardUrl"] = json!(Paperclip::URL);
    let company = Company::new(config, &model);
    let issue = company.assign("shared_workspace");
    for (host, decision) in [("no.test", "reject"), ("yes-please[.]eu-west-1[.]", "approve")] {
        let filed = || {
            let approvals = company.get(&format!("issues/{issue}/approvals"));
            let mut approvals = approvals.as_array().unwrap().iter();
            approvals.find(|it| it["payload"]["hosts"].to_string().contains(host)).map(id)
        };
        company.wait_for(host, || filed().is_some());
        company.server.call(
            "POST",
            &format!("approvals/{}/{decision}", filed().unwrap()),
            &json!({}),
        );
    }
    company.assert_run_succeeds(0);
    let all = company.list("approvals");
    let ours = all.iter().filter(|it| it["payload"]["hosts"].to_string().contains("test:"));
    assert_eq!(ours.count(), 2, "{all:#?}");
    tool_results(&model).remove(0)
}

/// The real resolver is behind the proxy, so an open host shows only by failing later.
#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn the_local_proxy_lets_an_approved_host_through_and_not_a_rejected_one() {
    let command = "for host in $no $yes; do \
        while curl -s http://$host | grep -q approval_pending; do sleep 0.5; done; done; \
        curl -s http://$no; echo =====; curl -s http://$yes";
    let seen = decide_during(json!({"backend": "local"}), command);
    let (rejected, approved) = seen.split_once("=====").unwrap();
    assert!(rejected.contains("host_not_allowed"), "{seen}");
    assert!(approved.contains("upstream_unreachable"), "{seen}");
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn on_shoreguard_an_approved_host_is_fetched_and_a_rejected_one_is_not() {
    let (shoreguard, site) = (ShoreGuard::start(), ScriptedModel::start([]).unwrap());
    let url = site.url().replace("127.0.0.1", "$1");
    let command = format!(
        "status() {{ curl -s -o /dev/null -w '%{{http_code}} ' {url}; }}; status $no; status $yes; \
         while status $yes | grep -q 403; do sleep 0.5; done; status $no; status $yes"
    );
    assert_eq!(decide_during(on_shoreguard(&shoreguard), &command).trim(), "403 403 403 404");
    assert_eq!(site.requests().len(), 2);
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn a_host_approved_after_its_run_is_fetched_by_the_run_that_is_woken() {
    let (shoreguard, site) = (ShoreGuard::start(), ScriptedModel::start([]).unwrap());
    let url = site.url().replace("127.0.0.1", "late.test");
    let model = model_running(format!(
        "[ $(curl -so /dev/null -w '%{{http_code}}' {url}) = 404 ] && {CLOSE}; true"
    ));
    let mut config = on_shoreguard(&shoreguard);
    config["boardUrl"] = json!(Paperclip::URL);
    let company = Company::new(config, &model);
    let issue = company.assign("shared_workspace");
    company.wait_for("the request", || !company.list("approvals").is_empty());
    company.wait_until_idle();
    assert_eq!(site.requests().len(), 0);

    let approval = company.list("approvals").remove(0);
    assert!(approval["payload"]["summary"].as_str().unwrap().starts_with("Builder was denied"));
    company.server.call("POST", &format!("approvals/{}/approve", id(&approval)), &json!({}));
    company.wait_for("the work", || company.get(&format!("issues/{issue}"))["status"] == "done");
    assert!(!site.requests().is_empty());
    company.wait_until_idle();
    assert_eq!(company.list("approvals").len(), 1);
}
