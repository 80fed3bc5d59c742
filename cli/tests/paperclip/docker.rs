//! Paperclip beside a Docker engine. `scripts/test` gives this a process of its own.

use serde_json::json;

use crate::browser::Browser;
use crate::company::*;
use crate::fixture::finish;
use crate::pages::make_environment;

/// Paperclip's bridge needs Node, which the engines' image lacks.
const ADD_NODE: &str = r#"set -e; docker create --name node localhost/base:1 true
    docker cp -L /usr/bin/node node:/usr/bin/
    for it in $(ldd /usr/bin/node | grep -o '/.*lib\(stdc++\|gcc_s\)[^ ]*'); do
        docker cp -L "$it" "node:/usr/lib/${it##*/}"
    done
    docker commit node localhost/node:1"#;

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn an_issue_is_worked_in_an_environment_that_was_made_in_the_form() {
    let model = model_running(format!("ls /.dockerenv > README; {CLOSE}"));
    let company = Company::new(json!({"backend": "local"}), &model);
    finish(company.machine.command("sh").args(["-c", ADD_NODE])).success();
    let mut browser = Browser::start(&company.machine);
    make_environment(&company, &mut browser, &model, Some("localhost/node:1"));
    company.assign("shared_workspace");
    company.assert_run_succeeds(0);
    assert_eq!(company.machine.read("repo/README"), "/.dockerenv\n");
    company.wait_until_idle();
    let record = &company.machine.call(&["runs", "--json"]).json()[0];
    assert!(record["provider"] == "docker" && record["cost_usd"].as_f64() > Some(0.0), "{record}");
}
