//! The plugin's pages in a browser.

use sandlease::Config;
use sandlease::testing::{Reply, ScriptedModel};
use sandlease_peers::Paperclip;
use serde_json::{Value, json};

use crate::browser::Browser;
use crate::company::*;
use crate::fixture::*;

const MARKUP: &str = "<img src=x onerror=document.title='hacked'>";

/// Makes an environment in Paperclip's own form, and moves the agent to it.
pub(crate) fn make_environment(
    company: &Company,
    browser: &mut Browser,
    model: &ScriptedModel,
    image: Option<&str>,
) {
    browser.open(&format!("{}/company/settings/instance/environments/new", company.prefix()));
    let mut fields = json!({
        "Board URL": Paperclip::URL, "State folder": company.machine.path("state"),
        "Claude Code": claude(), "Model API": model.url(),
    });
    image.into_iter().for_each(|it| fields["Image"] = it.into());
    browser.run(&format!(
        "const form = page.getByRole('main');
        await form.getByRole('textbox').first().fill('Local sandboxes');
        await form.getByRole('combobox').first().selectOption('Sandbox');
        await form.getByRole('button', {{name: 'Advanced options'}}).click();
        for (const [label, value] of Object.entries({fields})) {{
            await form.locator(`xpath=//label[.='${{label}}']/following::input[1]`).fill(value);
        }}
        await form.getByRole('button', {{name: 'Advanced options'}}).click()"
    ));
    match image {
        None => browser.photograph("form"),
        Some(_) => drop(browser.run(
            "await page.getByRole('main').getByRole('combobox').filter({hasText: /^local$/}).click();
            await page.getByRole('option', {name: 'docker'}).click()",
        )),
    }
    browser.run("await page.getByRole('button', {name: 'Create environment'}).click()");
    let made =
        || company.list("environments").into_iter().find(|it| it["name"] == "Local sandboxes");
    company.wait_for("the environment", || made().is_some());
    let moved = json!({"defaultEnvironmentId": id(&made().unwrap())});
    company.server.call("PATCH", &format!("agents/{}", company.agent), &moved);
    company.server.call("DELETE", &format!("environments/{}", company.environment), &Value::Null);
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn a_user_manages_sandboxes_hosts_and_runs_from_the_pages() {
    // A run that gets past the proxy goes on until it is stopped.
    let model = ScriptedModel::start_with(|request| match request.tool_results().first() {
        None => Reply::bash("curl -s http://crates.test"),
        Some(said) if said.contains("upstream_unreachable") => {
            Reply::bash("curl -s http://pypi.test; echo tick; sleep 5")
        }
        Some(_) => Reply::text("I need crates.test."),
    })
    .unwrap();
    let company = Company::new(json!({"backend": "local"}), &model);
    let (prefix, mut browser) = (company.prefix(), Browser::start(&company.machine));
    let page = format!("{prefix}/sandboxes");
    make_environment(&company, &mut browser, &model, None);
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
    browser.run("await page.getByText('A run on this issue can use it now').waitFor()");
    company.wait_for("a run that may fetch it", || {
        tool_results(&model).iter().any(|it| it.contains("tick"))
    });

    browser.see("Sandbox", "running");
    browser.see("Sandbox", "spent in the last 7 days");
    browser.photograph("issue-running");
    browser.open(&page);
    browser.see("Pending requests", "pypi.test");
    browser.see("Grants", "crates.test");
    browser.see("Sandboxes by agent", "Builder");
    browser.photograph("page");
    file_markup(&company);
    browser.see("Pending requests", MARKUP);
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
    let stopped = &company.machine.call(&["runs", "--json"]).json()[0];
    assert_eq!(
        [&stopped["id"], &stopped["error_kind"]],
        [&company.list("heartbeat-runs").pop().unwrap()["id"], &json!("interrupted")]
    );
    let cost = stopped["cost_usd"].as_f64().unwrap();
    assert!(cost > 0.0);
    browser.see("Runs", "stopped");
    browser.see("Runs", &format!("${cost:.*}", if cost < 0.1 { 3 } else { 2 }));

    // A sandbox that is parked for the agent.
    let owner = [format!("--company={}", company.id), format!("--agent={}", company.agent)];
    let label = "--label=paperclip-provider=sandlease";
    company.machine.call(&["exec", &owner[0], &owner[1], "--reuse=k", label, "true"]).success();
    browser.see("Sandboxes by agent", "parked");
    browser.press("Sandboxes by agent", "Remove");
    browser.see("Sandboxes by agent", "No sandboxes");
    assert!(browser.run("return dialogs")[0].to_string().contains("files are deleted"));
    company.assert_nothing_is_left();

    open_settings(&company, &mut browser);
    browser.see("Agents", "No agent runs outside");
    browser.photograph("settings");
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn a_press_opens_only_the_host_that_was_meant() {
    let model = model_running(format!("curl -s a.test; curl -s b.test; curl -s c.test; {CLOSE}"));
    let company = Company::new(json!({"backend": "local", "boardUrl": Paperclip::URL}), &model);
    company.assign("shared_workspace");
    company.wait_for("the requests", || company.list("approvals").len() == 3);
    company.wait_until_idle();
    company.pause_agent();
    let mut browser = open_page(&company);
    let granted = || {
        let grants = company.machine.call(&["grants", "list", "--json"]).json();
        grants.as_array().unwrap().len()
    };

    // The second half of a double click, on the row that has moved up by then.
    browser.run(
        "const buttons = page.getByRole('button', {name: 'Approve', exact: true});
        await buttons.nth(2).waitFor();
        await buttons.first().click();
        await buttons.nth(2).waitFor({state: 'detached'});
        await page.getByText('Approved. No run has started').waitFor();
        await page.mouse.down({clickCount: 2});
        await page.mouse.up({clickCount: 2});
        await page.waitForTimeout(3000)",
    );
    assert_eq!(granted(), 1);

    // The worker hears nothing from the board while it is off.
    let plugin = id(&company.get("plugins")[0]);
    company.server.call("POST", &format!("plugins/{plugin}/disable"), &json!({}));
    for approval in company.list("approvals").iter().filter(|it| it["status"] == "pending") {
        company.server.call("POST", &format!("approvals/{}/reject", id(approval)), &json!({}));
    }
    company.server.call("POST", &format!("plugins/{plugin}/enable"), &json!({}));
    browser.run("await page.reload()");
    browser.press("Pending requests", "Approve");
    browser.run("await page.getByText('was rejected on the board').waitFor()");
    assert_eq!(granted(), 1);
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn stop_says_so_if_paperclip_does_not_cancel() {
    let model = endless_model();
    let company = Company::new(json!({"backend": "local"}), &model);
    company.assign("shared_workspace");
    company.wait_for("the agent", || !model.requests().is_empty());
    let mut browser = open_page(&company);
    // Playwright's routes do not see what passes Paperclip's service worker.
    browser.run(
        "await page.evaluate(() => {
            const real = window.fetch, failure = () => Response.json({error: 'Out of order'}, {status: 500});
            window.fetch = async (url, ...rest) => `${url}`.endsWith('/cancel') ? failure() : real(url, ...rest);
        })",
    );
    browser.press("Sandboxes by agent", "Stop");
    browser.run("await page.getByText(/did not cancel the run.*Out of order/).waitFor()");
    assert_eq!(browser.run("return page.getByText(/^Stopped pc-/).count()"), 0);
    company.ended_run(0);
    company.pause_agent();
    company.assert_nothing_is_left();
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn stop_asks_before_a_reusable_sandbox_is_deleted() {
    let model = endless_model();
    let company = Company::new(json!({"backend": "local", "reuseLease": true}), &model);
    company.assign("isolated_workspace");
    company.wait_for("the agent", || !model.requests().is_empty());
    let mut browser = open_page(&company);
    browser.see("Sandboxes by agent", "running");
    browser
        .run("await page.evaluate(() => { window.ask = confirm; window.confirm = () => false })");
    browser.press("Sandboxes by agent", "Stop");
    let calls = model.requests().len();
    company.wait_for("the run to go on", || model.requests().len() > calls + 1);

    browser.run("await page.evaluate(() => { window.confirm = window.ask })");
    browser.press("Sandboxes by agent", "Stop");
    browser.run("await page.getByText(/^Stopped pc-/).waitFor()");
    assert!(browser.run("return dialogs")[0].to_string().contains("deletes the sandbox"));
    company.assert_stops(&model);
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn the_settings_page_says_what_is_wrong_with_the_form_an_agent_and_an_edit() {
    let company = Company::with_adapter(json!({"backend": "local"}), json!({}), &endless_model());
    let mut browser = Browser::start(&company.machine);
    open_settings(&company, &mut browser);
    browser.see("Agents", "lacks claude-agent-acp: Builder");
    browser.run("await page.getByLabel('Name', {exact: true}).fill(' ')");
    browser.press("New environment", "Test and create");
    browser.run("await page.locator('label', {hasText: 'Give the environment a name'}).locator('[aria-invalid=true]').waitFor()");
    browser.photograph("settings-wrong");

    let path = format!("environments/{}", company.environment);
    let mut config = company.get(&path)["config"].clone();
    for (claude, health) in
        [(company.machine.script("broken", "exit 1"), "no working claude"), (claude(), "healthy")]
    {
        config["claudePath"] = json!(claude);
        company.server.call(
            "PATCH",
            &format!("{path}?companyId={}", company.id),
            &json!({"config": config}),
        );
        let row = format!("getByRole('row', {{name: /{}/}})", company.id);
        browser.run(&format!("await page.{row}.getByText('{health}').waitFor()"));
    }
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn a_request_is_in_view_and_whole_on_a_long_issue_in_a_narrow_window() {
    let model = model_running(format!("curl -s registry.packages.internal.test; {CLOSE}"));
    let company = Company::new(json!({"backend": "local"}), &model);
    let issue = company.assign("shared_workspace");
    company.assert_run_succeeds(0);
    company.pause_agent();
    for _ in 0..12 {
        let comment = json!({"body": "A line.\n\n".repeat(4)});
        company.server.call("POST", &format!("issues/{issue}/comments"), &comment);
    }
    let (prefix, mut browser) = (company.prefix(), Browser::start(&company.machine));
    browser.run("await page.setViewportSize({width: 900, height: 800})");
    for (page, section) in
        [(format!("issues/{prefix}-1"), "Sandbox"), ("sandboxes".into(), "Pending requests")]
    {
        browser.open(&format!("{prefix}/{page}"));
        browser.see(section, "registry.packages.internal.test");
        let faults = browser.run(&format!(
            "await page.waitForTimeout(3000);
            return page.getByRole('region', {{name: {section:?}, exact: true}}).evaluate((panel) => {{
                const faults = [], texts = document.createTreeWalker(panel, NodeFilter.SHOW_TEXT);
                for (let text; (text = texts.nextNode()); ) for (const word of text.data.matchAll(/[^\\s-]+/g)) {{
                    const range = new Range();
                    range.setStart(text, word.index), range.setEnd(text, word.index + word[0].length);
                    const [box, more] = range.getClientRects();
                    const isHidden = !panel.contains(document.elementFromPoint(box.right - 2, box.top + 5));
                    if (more || (isHidden && /registry|Approve|Reject/.test(word[0]))) faults.push(word[0]);
                }}
                return faults;
            }})"
        ));
        browser.photograph(&format!("narrow-{}", &page[..5]));
        assert_eq!(faults, json!([]), "{page}");
    }
}

fn open_settings(company: &Company, browser: &mut Browser) {
    let (prefix, plugin) = (company.prefix(), id(&company.get("plugins")[0]));
    browser.open(&format!("{prefix}/company/settings/instance/plugins/{plugin}"));
}

fn open_page(company: &Company) -> Browser {
    let mut browser = Browser::start(&company.machine);
    browser.open(&format!("{}/sandboxes", company.prefix()));
    browser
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
