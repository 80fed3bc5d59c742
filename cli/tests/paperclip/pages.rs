//! The plugin's pages in a browser.

use sandlease::{
    Config,
    testing::{Reply, ScriptedModel},
};
use sandlease_peers::Paperclip;
use serde_json::{Value, json};

use crate::{browser::Browser, company::*, fixture::*};

const MARKUP: &str = "<img src=x onerror=document.title='hacked'>";

/// Makes an environment in Paperclip's own form, and moves the agent to it.
fn make_environment(company: &Company, browser: &mut Browser, prefix: &str, model: &ScriptedModel) {
    browser.open(&format!("{prefix}/company/settings/instance/environments/new"));
    browser.run("await page.getByRole('button', {name: /Advanced options/}).waitFor({timeout: 20000}); throw new Error('look')");
    let _ = (company, model);
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn a_user_manages_sandboxes_hosts_and_runs_from_the_pages() {
    // A run that gets past the proxy goes on until it is stopped.
    let model = ScriptedModel::start_with(|request| match request.tool_results().first() {
        None => Reply::bash("curl -s http://crates.test"),
        Some(said) if said.contains("upstream_unreachable") => Reply::bash("echo tick; sleep 5"),
        Some(_) => Reply::text("I need crates.test."),
    })
    .unwrap();
    let company = Company::new(json!({"backend": "local", "boardUrl": Paperclip::URL}), &model);
    let prefix = company.get(&format!("companies/{}", company.id))["issuePrefix"].clone();
    let (prefix, mut browser) = (prefix.as_str().unwrap(), Browser::start(&company.machine));
    let page = format!("{prefix}/sandboxes");
    browser.open(&format!("{prefix}/dashboard"));
    browser.run("await page.getByRole('link', {name: 'Sandboxes'}).first().click()");
    browser.see("Sandboxes by agent", "No sandboxes");
    browser.see("Environments", "healthy");
    browser.photograph("empty");

    company.assign("shared_workspace");
    company.wait_for("the request", || !company.list("approvals").is_empty());
    company.wait_until_idle();
    browser.open(&format!("{prefix}/issues/{prefix}-1"));
    browser.see("Sandbox", "crates.test");
    browser.photograph("issue");
    browser.press("Sandbox", "Approve");
    company.wait_for("a run that may fetch it", || {
        tool_results(&model).iter().any(|it| it.contains("tick"))
    });

    file_markup(&company);
    browser.open(&page);
    browser.see("Pending requests", MARKUP);
    browser.see("Grants", "crates.test");
    browser.see("Sandboxes by agent", "Builder");
    browser.photograph("page");
    assert_ne!(browser.run("return page.title()"), "hacked");
    refuses_an_agent(&company);
    browser.press("Grants", "Revoke");
    browser.see("Grants", "No grants");

    browser.open(&format!("{prefix}/dashboard"));
    browser.run("await page.getByText('Pending requests').scrollIntoViewIfNeeded()");
    browser.photograph("dashboard");
    browser.open(&page);
    browser.press("Sandboxes by agent", "Stop");
    browser.run("await page.getByText(/^Stopped pc-/).waitFor()");
    company.assert_stops(&model);

    let plugin = id(&company.get("plugins")[0]);
    browser.open(&format!("{prefix}/company/settings/instance/plugins/{plugin}"));
    browser.see("Agents", "No agent runs outside");
    browser.photograph("settings");
    make_environment(&company, &mut browser, prefix, &model);
}

/// No proxy lets such a name through, but a service's request could have one.
fn file_markup(company: &Company) {
    let mut config = Config::default();
    config.state_dir = Some(company.machine.path("state"));
    let gatekeeper = config.gatekeeper().unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut filing = gatekeeper.filings().await.unwrap().remove(0);
        (filing.request, filing.hosts) = ("markup".into(), vec![MARKUP.into()]);
        (filing.is_applied, filing.approval) = (false, None);
        gatekeeper.save_filing(filing).await.unwrap();
    });
}

fn refuses_an_agent(company: &Company) {
    let key = company.server.call(
        "POST",
        &format!("agents/{}/keys", company.agent),
        &json!({"name": "k"}),
    );
    let body: Value = json!({"companyId": company.id, "params": {"id": "markup"}});
    for action in ["approve", "reject", "revoke", "stop", "remove"] {
        let path = format!("plugins/sandlease.sandbox-provider/actions/{action}");
        let (_, said) =
            company.server.call_as(key["token"].as_str().unwrap(), "POST", &path, &body);
        assert!(said.contains("only a user"), "{said}");
    }
}
