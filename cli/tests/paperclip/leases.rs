//! A lease across two runs, and across the worker's death.

use std::process::Command;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::company::*;
use crate::fixture::*;

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn a_second_run_on_an_isolated_workspace_resumes_the_lease() {
    // Saving what Paperclip drops must not make the release too slow for that.
    let model =
        model_running("mkdir dist; date > dist/a; echo run >> ~/runs; wc -l < ~/runs".to_owned());
    let company = Company::new(json!({"backend": "local", "reuseLease": true}), &model);
    let issue = company.assign("isolated_workspace");
    company.assert_run_succeeds(0);
    // Paperclip wakes the agent again, as the issue is still open.
    company.assert_run_succeeds(1);

    let leases = company.leases();
    assert!(leases[0]["providerLeaseId"].is_string());
    assert_eq!(leases[1]["providerLeaseId"], leases[0]["providerLeaseId"]);
    assert_eq!(model.requests()[3].tool_results()[0].trim(), "2");

    company.wait_for("the last run's end", || {
        company.list("heartbeat-runs").iter().all(|run| run["finishedAt"].is_string())
            && company.leases().iter().all(|lease| lease["status"] != "active")
    });
    company.server.call("PATCH", &format!("issues/{issue}"), &json!({"status": "done"}));
    company.assert_nothing_is_left();
}

#[test]
#[ignore = "needs a real Paperclip: run scripts/test --paperclip"]
fn killing_the_worker_in_mid_run_leaks_nothing() {
    let model = model_running("sleep 613".to_owned());
    let company = Company::new(json!({"backend": "local"}), &model);
    company.assign("shared_workspace");
    company.machine.wait_for_process("sleep 613");
    assert_eq!(company.machine.sandbox_folders().len(), 1);

    // The process namespace is the tests' own, so this is their worker.
    let worker = finish(Command::new("pgrep").args(["-f", "sandlease paperclip-worker$"]));
    let worker = Pid::from_raw(worker.success().trim().parse().unwrap()).unwrap();
    kill_process(worker, Signal::KILL).unwrap();
    assert_eq!(company.ended_run(0)["status"], "failed");
    // Or a retry would take a new sandbox.
    company.pause_agent();
    assert_eq!(company.machine.processes(), [""; 0]);
    // Paperclip could not release the lease, and tries again after five minutes.
    company.wait_up_to(Duration::from_secs(420), "Paperclip's cleanup", || {
        company.leases()[0]["cleanupStatus"] == "success"
    });
    company.assert_nothing_is_left();
}
