//! Paperclip in `authenticated` mode. `scripts/test` gives this a process of its own.

use std::sync::atomic::Ordering;

use sandlease_peers::Paperclip;
use serde_json::{Value, json};

use crate::browser::Browser;
use crate::company::*;

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn a_host_is_filed_with_a_board_token_and_approved_by_a_user_who_logged_in() {
    HAS_LOGINS.store(true, Ordering::Relaxed);
    let wait = "while curl -s a.test | grep -q approval_pending; do sleep 0.5; done";
    let model = model_running(format!("{wait}; curl -s a.test > README; {CLOSE}"));
    let company = Company::new(json!({"backend": "local", "boardUrl": Paperclip::URL}), &model);
    assert!(company.server.call_as("", "GET", "companies", &Value::Null).0 >= 401);
    company.assign("shared_workspace");
    company.wait_for("the request", || !company.list("approvals").is_empty());

    let mut browser = Browser::start(&company.machine);
    let (url, user) = (Paperclip::URL, Paperclip::USER);
    let login =
        format!("'{url}/api/auth/sign-in/email', {{data: {user}, headers: {{origin: '{url}'}}}}");
    assert_eq!(browser.run(&format!("return (await page.request.post({login})).status()")), 200);
    browser.open(&format!("{}/sandboxes", company.prefix()));
    browser.see("Environments", "healthy");
    browser.press("Pending requests", "Approve");
    company.assert_run_succeeds(0);
    assert!(company.machine.read("repo/README").contains("upstream_unreachable"));
    assert_eq!(company.list("approvals")[0]["status"], "approved");
    assert!(!company.server.server_log().contains(company.server.key()));
}
