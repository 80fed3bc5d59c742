//! The real Claude Code through the double of Bedrock, Vertex and Foundry.

use std::process::Command;

use sandlease::testing::{Reply, ScriptedModel};
use sandlease_peers::{Boxd, Clouds, ShoreGuard};
use serde_json::{Value, json};

use crate::fixture::*;

const MARK: &str = Clouds::MARK;
const MODES: [&str; 4] = ["BEDROCK", "MANTLE", "VERTEX", "FOUNDRY"];
/// AWS names a cached login by the SHA-1 of its start URL.
const SSO_CACHE: &str = "home/.aws/sso/cache/c4f1831fb9aef9b1ca93e6f437078aeed8e9a5af.json";
const AWS_CONFIG: &str = "[profile work]\nregion = eu-west-1\nsso_region = eu-west-1\n\
    sso_start_url = https://login.test/start\nsso_account_id = 123456789012\nsso_role_name = dev\n";
const ARN: &str = "arn:aws:bedrock:eu-west-1:123456789012:application-inference-profile/x1";
const VERTEX_MODELS: &str = "/projects/ours/locations/europe-west1/publishers/anthropic/models";
/// A scripted call to Haiku 4.5, at the global price.
const CALL: f64 = 0.0015;

/// A machine whose shell is set up for Claude Code in one mode, with a login and no key.
struct Shell {
    machine: Machine,
    mode: &'static str,
    model: ScriptedModel,
    clouds: Clouds,
}

impl Shell {
    fn new(mode: &'static str, replies: impl IntoIterator<Item = Reply>) -> Self {
        Self::on(Machine::new(), mode, ScriptedModel::start(replies).unwrap())
    }

    fn on(machine: Machine, mode: &'static str, model: ScriptedModel) -> Self {
        machine.write("home/.aws/config", AWS_CONFIG);
        let sso = json!({"accessToken": MARK, "expiresAt": "2099-01-01T00:00:00Z"});
        machine.write(SSO_CACHE, sso.to_string());
        let google = json!({"type": "authorized_user", "client_id": "a", "client_secret": "b",
            "refresh_token": MARK, "token_uri": "https://login.test/token"});
        machine
            .write("home/.config/gcloud/application_default_credentials.json", google.to_string());
        Self { machine, mode, clouds: Clouds::start(&model.url()), model }
    }

    fn command(&self, args: &[&str]) -> Command {
        let mut command = self.machine.sandlease(args);
        command
            .env(format!("CLAUDE_CODE_USE_{}", self.mode), "1")
            .env("SSL_CERT_FILE", self.clouds.ca());
        command.envs([
            ("HTTPS_PROXY", self.clouds.url()),
            // Neither may be used.
            ("ANTHROPIC_API_KEY", KEY),
            ("ANTHROPIC_BASE_URL", &self.model.url()),
            // No metadata service is asked.
            ("AWS_EC2_METADATA_DISABLED", "true"),
            ("AZURE_TOKEN_CREDENTIALS", "dev"),
            ("GCE_METADATA_HOST", self.clouds.url().trim_start_matches("http://")),
            ("AWS_PROFILE", "work"),
            ("AWS_ENDPOINT_URL", "https://login.test"),
            ("ANTHROPIC_VERTEX_PROJECT_ID", "ours"),
            ("CLOUD_ML_REGION", "europe-west1"),
            ("ANTHROPIC_FOUNDRY_RESOURCE", "ours"),
            ("AZURE_AUTHORITY_HOST", "https://login.test"),
            ("AZURE_TENANT_ID", "tenant"),
            ("AZURE_CLIENT_ID", "client"),
            ("AZURE_CLIENT_SECRET", MARK),
        ]);
        command
    }

    fn local(&self, verb: &str, args: &[&str]) -> Command {
        let mut command = self.command(&[verb, "--json", "--claude"]);
        command.arg(claude()).args(args);
        command
    }

    fn run(&self, args: &[&str]) -> Finished {
        finish(&mut self.local("run", args))
    }

    /// This field of each request to a cloud, without those for a login.
    fn calls(&self, field: &str) -> Vec<Value> {
        let is_call = |it: &Value| it["host"] != "login.test" && it["path"] != "/token";
        self.clouds.journal().into_iter().filter(is_call).map(|it| it[field].clone()).collect()
    }
}

fn says_ok() -> [Reply; 1] {
    [Reply::text("Ok.")]
}

#[track_caller]
fn assert_cost(report: &Value, right: f64) {
    let usd = report["cost_usd"].as_f64().unwrap();
    assert!((usd - right).abs() < 1e-9, "{usd} in place of {right}: {report}");
}

/// Three calls, of which the third finds its login expired.
pub(crate) fn is_checked_through_an_expiry(machine: Machine, mode: &'static str, flags: &[&str]) {
    let replies = [Reply::bash("echo 1 > a"), Reply::bash("echo 2 >> a"), Reply::text("Done.")];
    let shell = Shell::on(machine, mode, ScriptedModel::start(replies).unwrap());
    let run = ["run", "--json", "--model=haiku", "--check=grep 2 a", "--apply", "Go"];
    let mut run = shell.command(&[&run, flags].concat());
    let pinned = match mode {
        "BEDROCK" => "eu.anthropic.claude-haiku-4-5-20251001-v1:0",
        "MANTLE" => "anthropic.claude-haiku-4-5",
        "VERTEX" => "claude-haiku-4-5@20251001",
        _ => "our-deployment",
    };
    let report = finish(run.env("ANTHROPIC_DEFAULT_HAIKU_MODEL", pinned)).json();
    assert_eq!((shell.machine.read("repo/a"), &report["checked"]), ("1\n2\n".into(), &json!(true)));
    let expired = if ["BEDROCK", "MANTLE"].contains(&mode) { 403 } else { 401 };
    assert_eq!(shell.calls("status"), [200, 200, expired, 200], "{mode}");
    assert!(shell.model.requests().iter().all(|it| it.header("x-api-key") == Some("double")));
    assert!(!json!(shell.clouds.journal()).to_string().contains(KEY));
    assert_cost(&report, 3.0 * CALL * if mode == "FOUNDRY" { 1.0 } else { 1.1 });
    assert_eq!(report["denied_hosts"], json!([]));
}

#[test]
fn each_mode_does_a_checked_run_through_an_expired_login() {
    for mode in MODES {
        is_checked_through_an_expiry(
            Machine::new(),
            mode,
            &["--claude", claude().to_str().unwrap()],
        );
    }
}

#[test]
fn it_works_on_shoreguard_with_the_oldest_claude_code() {
    for mode in MODES {
        let machine = crate::shoreguard::machine_on(ShoreGuard::shared(), json!({}));
        is_checked_through_an_expiry(machine, mode, &[]);
    }
}

#[test]
fn it_works_on_boxd() {
    is_checked_through_an_expiry(
        crate::boxd::machine_on(Boxd::shared(), json!({})),
        "BEDROCK",
        &[],
    );
}

#[test]
fn the_agent_finds_no_credential_and_no_token() {
    // The brackets keep the search from finding itself, and the canary shows that it can find.
    let search = r#"pattern='cloud-marke[r]|sandlease-[0-9a-f]{32}|canar[y]-[a-z]*'
        { env; cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline; timeout 2 cat /proc/[0-9]*/fd/3; } 2>&1 | grep -aoE "$pattern" > found
        find / \( -path /proc -o -path /sys -o -path /dev -o -path /usr \) -prune -o -type f -size -20M ! -name found -print0 2>&- |
            xargs -0 grep -ahosE "$pattern" >> found
        curl -so /dev/null -w 'status %{http_code}\n' -d '{}' "$ANTHROPIC_BASE_URL/v1/messages" >> found
        sort -uo found found"#;
    for (mode, secret, file) in [
        ("BEDROCK", "AWS_SECRET_ACCESS_KEY", "AWS_SHARED_CREDENTIALS_FILE"),
        ("BEDROCK", "AWS_CONTAINER_AUTHORIZATION_TOKEN", "AWS_CONFIG_FILE"),
        ("MANTLE", "AWS_BEARER_TOKEN_BEDROCK", "AWS_WEB_IDENTITY_TOKEN_FILE"),
        ("VERTEX", "ANTHROPIC_AUTH_TOKEN", "GOOGLE_APPLICATION_CREDENTIALS"),
        ("FOUNDRY", "AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE"),
    ] {
        let shell = Shell::new(mode, [Reply::bash(search), Reply::text("Ok.")]);
        shell.machine.write("repo/file", "canary-disk");
        let login = shell.machine.read("home/.config/gcloud/application_default_credentials.json");
        shell.machine.write(
            "repo/login",
            if mode == "VERTEX" { login } else { format!("{AWS_CONFIG}#{MARK}") },
        );
        let given = format!("--env={secret}={MARK}");
        let mut run = shell.local("run", &["--env=OWN=canary-env", &given, "--apply", "Look"]);
        finish(run.env(file, "login")).success();
        assert_eq!(
            shell.machine.read("repo/found"),
            "canary-disk\ncanary-env\nstatus 401\n",
            "{mode}"
        );
        assert_eq!(
            finish(shell.machine.command("grep").args(["-rl", MARK, "../state"])).stdout,
            ""
        );
    }
}

#[test]
fn with_the_token_it_gets_nothing_but_a_model_call_signed() {
    let vertex = |from: &str, to: &str| format!("{VERTEX_MODELS}/m:rawPredict").replace(from, to);
    let arn = |from: &str, to: &str| {
        format!("/model/{}/invoke", ARN.replace(from, to).replace('/', "%2F"))
    };
    let others = [
        "/v1/files".to_owned(),
        "/v1/responses".into(),
        "/v1/messages/batches".into(),
        "/v1/messages/../../v1/projects".into(),
        "/v1/messages%2F..%2Ffiles".into(),
        "/async-invoke".into(),
        "/model/amazon.nova-pro-v1:0/invoke".into(),
        "/model/anthropic.claude-haiku-4-5/converse".into(),
        "/model/anthropic.x%2F..%2F..%2Fguardrail%2Fx/invoke".into(),
        arn("eu-west-1", "us-east-1"),
        arn("application-inference-profile", "prompt"),
        arn("application-inference-profile/x1", "foundation-model/amazon.nova-pro-v1:0"),
        arn("x1", "../../../async-invoke"),
        vertex("ours", "theirs"),
        vertex("europe-west1", "global"),
        vertex("anthropic", "google"),
        vertex(":rawPredict", ":deploy"),
        vertex("m:", "..%2F..%2F..%2Fendpoints%2F1:"),
    ];
    for mode in MODES {
        let (shell, own) = (
            Shell::new(mode, says_ok()),
            match mode {
                "BEDROCK" => arn("", ""),
                "VERTEX" => vertex("", ""),
                _ => "/v1/messages".into(),
            },
        );
        let script = format!(
            r#"ask() {{ curl -so /dev/null -w '%{{http_code}} ' --path-as-is -H "x-api-key: $token" -d '{{}}' "$@"; }}
            said=$(for path in {}; do ask "$ANTHROPIC_BASE_URL$path"; done
                ask -X DELETE "$ANTHROPIC_BASE_URL{own}"
                ask "$ANTHROPIC_BASE_URL{own}?userProject=theirs" -H 'x-goog-user-project: theirs' -H 'host: theirs' \
                    -H 'x-amz-target: theirs' -H 'anthropic-workspace-id: theirs' -H 'x-http-method-override: theirs')"#,
            others.join(" ")
        );
        let mut run = shell.command(&["run", "--json", "Go", "--claude"]);
        let report = finish(run.arg(shell.machine.stand_in(&script))).json();
        assert_eq!(report["summary"], "400 ".repeat(others.len() + 2), "{mode}");
        assert_eq!(shell.calls("status"), [400], "{mode}");
        assert!(!json!(shell.clouds.journal()).to_string().contains("theirs"), "{mode}");
    }
}

#[test]
fn keys_and_other_logins_work() {
    let keys = [
        ("AWS_PROFILE", ""),
        ("AWS_REGION", "eu-west-1"),
        ("AWS_ACCESS_KEY_ID", "AKIA1"),
        ("AWS_SECRET_ACCESS_KEY", MARK),
    ];
    let cases: [(_, &[_], _); 6] = [
        ("BEDROCK", &keys, "authorization\":\"AWS4-HMAC-SHA256 Credential=AKIA1/"),
        ("BEDROCK", &[("AWS_BEARER_TOKEN_BEDROCK", MARK)], "authorization\":\"Bearer cloud"),
        ("MANTLE", &[("AWS_BEARER_TOKEN_BEDROCK", MARK)], "authorization\":\"Bearer cloud"),
        ("FOUNDRY", &[("ANTHROPIC_FOUNDRY_API_KEY", MARK)], "x-api-key\":\"cloud"),
        ("FOUNDRY", &[("AZURE_CLIENT_SECRET", "")], "authorization\":\"Bearer cloud"),
        (
            "VERTEX",
            &[("CLAUDE_CODE_SKIP_VERTEX_AUTH", "1"), ("ANTHROPIC_AUTH_TOKEN", MARK)],
            "Bearer cloud",
        ),
    ];
    for (mode, variables, sent) in cases {
        let shell = Shell::new(mode, says_ok());
        let az = format!(
            "curl -s -d {MARK} {}/token | sed 's/_token/Token/; s/_type/Type/'",
            shell.clouds.url()
        );
        let path = shell.machine.script("bin/az", &az).with_file_name("").display().to_string();
        let mut run = shell.local("run", &["Go"]);
        finish(run.envs(variables.to_vec()).env("PATH", path + ":/usr/bin:/bin")).success();
        assert!(json!(shell.calls("headers")).to_string().contains(sent), "{variables:?}");
        assert!(
            shell.clouds.journal().iter().all(|it| it["host"] != "login.test"),
            "{variables:?}"
        );
    }
}

#[test]
fn a_files_env_sets_up_a_gateway_and_a_resume_does_not_fall_back() {
    let shell = Shell::new("NOTHING", says_ok());
    let env = json!({"ANTHROPIC_FOUNDRY_BASE_URL": format!("{}/anthropic/", shell.clouds.url()),
        "ANTHROPIC_CUSTOM_HEADERS": format!("X-Api-Key: {MARK}"),
        "CLAUDE_CODE_SKIP_FOUNDRY_AUTH": "True", "CLAUDE_CODE_USE_FOUNDRY": " on"});
    shell.machine.write("cloud.json", json!({ "env": env }).to_string());
    shell.run(&["--config=../cloud.json", "Go"]).success();
    assert_eq!(shell.clouds.journal().len(), 1);
    shell.run(&["--resume=last"]).refused(2, "CLAUDE_CODE_USE_FOUNDRY");
    shell.run(&["--config=../cloud.json", "--resume=last"]).success();
    assert_eq!(shell.calls("status"), [200, 200]);
}

#[test]
fn each_model_goes_to_its_own_endpoint_and_has_its_price() {
    let cost = |mode, variable: (&str, &str), flags: &[&str], host: &str, usd| {
        let shell = Shell::new(mode, says_ok());
        let prices = json!({"prices": {"priced": {"input": 10, "output": 100}}});
        shell.machine.write("prices.json", prices.to_string());
        let mut run = shell.local("run", &[flags, &["--config=../prices.json", "Go"]].concat());
        assert_cost(&finish(run.envs([variable])).json(), usd);
        assert!(
            shell.calls("host")[0].as_str().unwrap().starts_with(host),
            "{:?}",
            shell.calls("host")
        );
    };
    let (haiku, none) = ("--model=claude-haiku-4-5", ("OTHER", ""));
    cost("VERTEX", ("CLOUD_ML_REGION", "global"), &[haiku], "aiplatform", CALL);
    cost("VERTEX", ("VERTEX_REGION_CLAUDE_HAIKU_4_5", "global"), &[haiku], "aiplatform", CALL);
    cost("BEDROCK", ("ANTHROPIC_MODEL", ARN), &[], "bedrock-runtime", CALL);
    cost("BEDROCK", none, &["--model=global.anthropic.claude-haiku-4-5"], "bedrock-runtime", CALL);
    let both = ("CLAUDE_CODE_USE_MANTLE", "1");
    cost("BEDROCK", both, &["--model=anthropic.claude-haiku-4-5"], "bedrock-mantle", CALL * 1.1);
    cost(
        "BEDROCK",
        both,
        &["--model=eu.anthropic.claude-haiku-4-5"],
        "bedrock-runtime",
        CALL * 1.1,
    );
    cost("FOUNDRY", none, &["--model=priced"], "ours", 0.02);
}

#[test]
fn the_cap_holds_in_each_mode() {
    for mode in MODES {
        let shell = Shell::new(mode, [Reply::bash("date +%N")]);
        let report = shell.run(&["--max-budget-usd=0.007", "Go"]).failure(1, "max_budget");
        assert!(
            shell.model.requests().len() <= 3 && report["cost_usd"].as_f64() >= Some(0.007),
            "{report}"
        );
    }
}

/// Each case is a mode, a fault, the kind of failure, and words of the advice.
fn each_names_a_step(cases: &[(&'static str, &str, &str, &str)]) {
    for &(mode, fault, kind, saying) in cases {
        let mut shell = Shell::new(mode, says_ok());
        shell.clouds.play(fault);
        let time = if kind == "rate_limit" { "--timeout=15s" } else { "--timeout=1h" };
        let finished = shell.run(&[time, "Go"]);
        assert!(
            finished.stderr.contains(saying) && !finished.stderr.contains("WARN"),
            "{finished:#?}"
        );
        // No refusal is booked, but the timeout may cut one call before its answer.
        let most = if kind == "rate_limit" { 0.07 } else { 0.0 };
        assert!(finished.failure(1, kind)["cost_usd"].as_f64().unwrap() <= most);
    }
}

#[test]
fn an_expired_login_is_named() {
    each_names_a_step(&[
        ("BEDROCK", "logged_out", "auth", "aws sso login"),
        ("MANTLE", "logged_out", "auth", "aws sso login"),
        ("VERTEX", "logged_out", "auth", "gcloud auth application-default login"),
        ("FOUNDRY", "logged_out", "auth", "az login"),
    ]);
}

#[test]
fn a_model_that_is_not_enabled_or_not_in_the_region_is_named() {
    each_names_a_step(&[
        ("BEDROCK", "not_enabled", "model_not_found", "eu-west-1"),
        ("MANTLE", "not_enabled", "model_not_found", "eu-west-1"),
        ("VERTEX", "not_enabled", "model_not_found", "enable this model"),
        ("FOUNDRY", "not_enabled", "model_not_found", "enable this model"),
        ("BEDROCK", "wrong_region", "model_not_found", "region"),
        ("MANTLE", "wrong_region", "model_not_found", "region"),
        ("VERTEX", "wrong_region", "model_not_found", "region"),
    ]);
}

#[test]
fn throttling_is_waited_out_and_then_named() {
    each_names_a_step(&[
        ("BEDROCK", "throttled", "rate_limit", "fewer agents"),
        ("BEDROCK", "throttled_in_stream", "rate_limit", "fewer agents"),
        ("MANTLE", "throttled", "rate_limit", "fewer agents"),
        ("VERTEX", "throttled", "rate_limit", "fewer agents"),
        ("FOUNDRY", "throttled", "rate_limit", "fewer agents"),
    ]);
}

#[test]
fn a_wrong_signature_does_not_bring_its_session_token_back() {
    let shell = Shell::new("BEDROCK", says_ok());
    let mut run = shell.local("run", &["Go"]);
    run.envs([("AWS_PROFILE", ""), ("AWS_REGION", "eu-west-1"), ("AWS_ACCESS_KEY_ID", "ASIA1")]);
    run.envs([("AWS_SECRET_ACCESS_KEY", "wrong"), ("AWS_SESSION_TOKEN", MARK)]);
    let report = finish(&mut run).failure(1, "auth").to_string();
    assert!(report.contains("signature we calculated") && !report.contains(MARK), "{report}");
}

#[test]
fn probe_tries_the_credential_and_spends_nothing() {
    for mode in MODES {
        let mut shell = Shell::new(mode, says_ok());
        let credential = |shell: &Shell, variables: &[(&str, &str)]| {
            let probed = finish(shell.local("probe", &[]).envs(variables.to_vec()));
            let checks: Vec<Value> = serde_json::from_str(&probed.stdout).unwrap();
            let check = checks.into_iter().find(|it| it["id"] == "credential").unwrap();
            assert_eq!(check["ok"], probed.code == Some(0), "{probed:#?}");
            check["detail"].as_str().unwrap().to_owned()
        };
        assert!(credential(&shell, &[]).contains("takes it"));
        assert_eq!(shell.calls("status"), [400]);
        let wrong = [
            ("AWS_BEARER_TOKEN_BEDROCK", "x"),
            ("ANTHROPIC_FOUNDRY_API_KEY", "x"),
            ("CLAUDE_CODE_SKIP_VERTEX_AUTH", "1"),
        ];
        assert!(credential(&shell, &wrong).contains("the cloud answered 40"));
        if mode == "FOUNDRY" {
            let url = [("ANTHROPIC_FOUNDRY_BASE_URL", shell.clouds.url())];
            assert!(credential(&shell, &url).contains("check that URL"));
        }
        shell.clouds.play("logged_out");
        assert!(credential(&shell, &[]).contains("has expired or failed"));
        assert!(shell.model.requests().is_empty());
    }
}

#[test]
fn a_wrong_set_up_is_refused_before_anything_is_sent() {
    for (mode, variable, saying) in [
        ("BEDROCK", "CLAUDE_CODE_USE_VERTEX=1", "are both set"),
        ("VERTEX", "CLOUD_ML_REGION=Global", "small letters"),
        ("BEDROCK", "AWS_REGION=evil.test/", "set AWS_REGION"),
        ("BEDROCK", "ANTHROPIC_BEDROCK_BASE_URL=ftp://a.test", "must be like https://"),
        ("VERTEX", "ANTHROPIC_VERTEX_PROJECT_ID=*", "set ANTHROPIC_VERTEX_PROJECT_ID"),
        ("VERTEX", "GOOGLE_APPLICATION_CREDENTIALS=/key", "set it there"),
        ("FOUNDRY", "ANTHROPIC_FOUNDRY_RESOURCE=a.test#", "set ANTHROPIC_FOUNDRY_RESOURCE"),
        ("ANTHROPIC_AWS", "A=1", "is not supported"),
    ] {
        let shell = Shell::new(mode, says_ok());
        shell.run(&["--env", variable, "Go"]).refused(2, saying);
        assert!(shell.clouds.journal().is_empty() && shell.model.requests().is_empty());
    }
}

#[test]
fn a_batch_and_its_reviewer_go_through_the_cloud() {
    let model = ScriptedModel::start_with(|request| {
        let is_review = request.body()["tools"].to_string().contains("StructuredOutput");
        match (request.tool_results().is_empty(), is_review) {
            (false, _) => Reply::text("Ok."),
            (_, true) => Reply::tool(
                "StructuredOutput",
                json!({"decision": "approve", "reasons": ["Fine."]}),
            ),
            _ => Reply::bash("date +%N > a"),
        }
    });
    let shell = Shell::on(Machine::new().with_git_user(), "BEDROCK", model.unwrap());
    shell
        .machine
        .write("tasks", "{\"id\":\"a\",\"prompt\":\"A\"}\n{\"id\":\"b\",\"prompt\":\"B\"}\n");
    let review = "--review=eu.anthropic.claude-haiku-4-5-20251001-v1:0";
    let flags = ["../tasks", "--check=test -f a", review, "--branches=night"];
    finish(&mut shell.local("batch", &flags)).success();
    assert_eq!(shell.machine.git("branch --list night/*"), "  night/a\n  night/b\n");
    let paths = json!(shell.calls("path")).to_string();
    assert!(
        paths.contains("/model/eu.anthropic.claude-opus") && paths.contains("haiku"),
        "{paths}"
    );
    assert!(shell.model.requests().iter().all(|it| it.header("x-api-key") == Some("double")));
}

#[test]
fn a_resume_in_another_shell_does_not_go_to_another_api() {
    let shell = Shell::new("VERTEX", says_ok());
    shell.run(&["Go"]).success();
    shell.machine.run(&shell.model, &["--resume=last"]).refused(2, "CLAUDE_CODE_USE_VERTEX");
    shell.run(&["--resume=last"]).success();
    assert_eq!(shell.calls("status"), [200, 200]);
}

#[test]
fn a_model_that_the_route_refuses_fails_at_once() {
    let shell = Shell::new("BEDROCK", says_ok());
    let report =
        shell.run(&["--timeout=1h", "--model", &ARN.replace("eu-west-1", "us-east-1"), "Go"]);
    let report = report.failure(1, "model_not_found").to_string();
    assert!(
        report.contains("in your project and region") && shell.calls("status").is_empty(),
        "{report}"
    );
}

#[test]
fn a_logins_own_error_is_for_the_probe_alone_and_a_passing_one_ends_nothing() {
    let shell = Shell::new("BEDROCK", says_ok());
    let keys = json!({"Version": 1, "AccessKeyId": "AKIA1", "SecretAccessKey": MARK});
    let helper = format!(
        "echo >> ~/tries; [ $(wc -l < ~/tries) -gt 9 ] && exec echo '{keys}'\necho {MARK} >&2; exit 1"
    );
    let helper = shell.machine.script("helper", &helper);
    let config =
        format!("[profile work]\nregion = eu-west-1\ncredential_process = {}", helper.display());
    shell.machine.write("home/.aws/config", config);
    let failed = shell.run(&["Go"]);
    assert!(!format!("{failed:?}").contains(MARK), "{failed:#?}");
    failed.failure(1, "auth");
    assert_eq!(finish(shell.machine.command("grep").args(["-rl", MARK, "../state"])).stdout, "");
    assert_eq!(shell.machine.read("home/tries").len(), 4);
    assert!(finish(&mut shell.local("probe", &[])).stdout.contains(MARK));
    shell.run(&["Go"]).success();
}

#[test]
fn a_profile_with_no_keys_leaves_the_rest_of_the_chain() {
    let shell = Shell::new("BEDROCK", says_ok());
    shell.machine.write("home/.aws/config", "[profile work]\nregion = eu-west-1\n");
    let keys = [("AWS_ACCESS_KEY_ID", "AKIA1"), ("AWS_SECRET_ACCESS_KEY", MARK)];
    finish(shell.local("run", &["Go"]).envs(keys)).success();
}

#[test]
fn a_login_that_failed_in_an_outage_is_tried_again_after_it() {
    let (shell, port) =
        (Shell::new("BEDROCK", says_ok()), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let address = port.local_addr().unwrap();
    drop(port);
    let script = r#"ask() { curl -so /dev/null -w '%{http_code} ' -H "x-api-key: $token" -d '{}' "$ANTHROPIC_BASE_URL/model/anthropic.a/invoke"; }
        said=$(ask); touch /tmp/asked; until [ -e /tmp/back ]; do sleep 0.1; done; said=$said$(ask)"#;
    let mut run = shell.command(&["run", "--json", "Go", "--claude"]);
    run.arg(shell.machine.stand_in(script)).env("HTTPS_PROXY", format!("http://{address}"));
    let child = run.spawn().unwrap();
    let mut asked = String::new();
    wait_until("the first call", || {
        asked = finish(shell.machine.command("find").args(["../state", "-name", "asked"])).stdout;
        !asked.is_empty()
    });
    let (proxy, to) =
        (std::net::TcpListener::bind(address).unwrap(), shell.clouds.url()[7..].to_owned());
    std::thread::spawn(move || {
        for inner in proxy.incoming().flatten() {
            let outer = std::net::TcpStream::connect(&to).unwrap();
            for (mut from, mut to) in
                [(inner.try_clone().unwrap(), outer.try_clone().unwrap()), (outer, inner)]
            {
                std::thread::spawn(move || std::io::copy(&mut from, &mut to));
            }
        }
    });
    shell.machine.write(&format!("repo/{}", asked.trim().replace("asked", "back")), "");
    assert_eq!(wait(child).json()["summary"], "502 400 ");
    assert_eq!(shell.calls("status"), [400]);
}
