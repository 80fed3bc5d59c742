//! Gateways, a company's proxy and certificates, and its private services.

use std::net::{TcpListener, TcpStream};
use std::process::Child;

use sandlease::testing::{Reply, ScriptedModel};
use sandlease_peers::{Boxd, Mode};
use serde_json::json;

use crate::fixture::*;

const PASSWORD: &str = "proxy-marker-5f1c";
/// Loopback too, but not one of the names that never go through a proxy.
const HOST: &str = "127.0.0.2";

struct Server(Child, u16);

impl Server {
    /// Runs a script in the machine's folder, until it listens on `$PORT`.
    fn start(machine: &Machine, host: &str, script: &str) -> Self {
        let port = TcpListener::bind((host, 0)).unwrap().local_addr().unwrap().port();
        let mut shell = machine.command("sh");
        shell.args(["-ec", script]).env("PORT", port.to_string()).current_dir(machine.path(""));
        let log = || std::fs::File::create(machine.path(&format!("{port}.log"))).unwrap();
        let mut server = Self(shell.stdout(log()).stderr(log()).spawn().unwrap(), port);
        wait_until(script, || {
            assert!(
                server.0.try_wait().unwrap().is_none(),
                "{}",
                machine.read(&format!("{port}.log"))
            );
            TcpStream::connect((host, port)).is_ok()
        });
        server
    }

    /// tinyproxy, which sends every name under `.test` on to this machine's loopback.
    fn proxy(machine: &Machine) -> Self {
        machine.write("hosts", "127.0.0.2 site.test\n127.0.0.1 boxd.test app.boxd.test\n");
        Self::start(machine, "127.0.0.1", &format!(
            "printf 'Port %s\\nListen 127.0.0.1\\nBasicAuth user {PASSWORD}\\n' $PORT > proxy.conf
             exec unshare -rm sh -c 'mount --bind hosts /etc/hosts && exec tinyproxy -d -c proxy.conf'"
        ))
    }

    fn url_with(&self, password: &str) -> String {
        format!("http://user:{password}@127.0.0.1:{}", self.1)
    }

    /// A site with a certificate from `ca.pem`, which also passes model calls on.
    fn tls(machine: &Machine, model: &ScriptedModel) -> Self {
        machine.write("site.js", "const [fs, http] = ['fs', 'http'].map(require);
            require('https').createServer({key: fs.readFileSync('key'), cert: fs.readFileSync('cert')}, (q, r) =>
                q.method != 'POST' ? r.writeHead(200, {'content-type': 'text/plain'}).end('from the site') :
                q.pipe(http.request(process.argv[2] + q.url, {method: 'POST', headers: q.headers},
                    a => a.pipe(r.writeHead(a.statusCode, a.headers))))
            ).listen(process.env.PORT, '127.0.0.2')");
        Self::start(
            machine,
            HOST,
            &format!(
                "new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes'
             $new -keyout ca.key -out ca.pem -subj /CN=ca
             $new -keyout key -out cert -subj /CN=site -CA ca.pem -CAkey ca.key \
                 -addext basicConstraints=CA:false -addext subjectAltName=DNS:site.test,IP:{HOST}
             PATH=$PATH:/usr/local/bin exec node site.js {}",
                model.url()
            ),
        )
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        signal(&self.0, rustix::process::Signal::TERM);
        self.0.wait().unwrap();
    }
}

#[test]
fn a_gateways_token_and_headers_are_added_on_the_host() {
    let model = ScriptedModel::start([Reply::bash("env"), Reply::text("Ok.")]).unwrap();
    let machine = Machine::new()
        .with_env("ANTHROPIC_AUTH_TOKEN", "token-marker-5f1c")
        .with_env("ANTHROPIC_CUSTOM_HEADERS", "X-Team: a:b\r\n\r\nx-key:header-marker-5f1c\n");
    let socks = |mut it: std::process::Command| finish(it.env("HTTPS_PROXY", "socks5://a.test:1"));
    socks(machine.agent(&model, &["Go"])).refused(2, "HTTPS_PROXY");
    socks(machine.sandlease(&["exec", "true"])).success();
    assert!(model.requests().is_empty());
    finish(machine.agent(&model, &["Go"]).env("CLAUDE_CODE_USE_VERTEX", "0")).success();
    let request = model.requests().remove(0);
    let sent =
        ["authorization", "x-api-key", "x-team", "x-key"].map(|it| request.header(it).unwrap());
    assert_eq!(sent, ["Bearer token-marker-5f1c", KEY, "a:b", "header-marker-5f1c"]);
    assert!(!tool_results(&model)[0].contains("marker-5f1c"));
}

#[test]
fn the_model_the_tools_and_web_fetch_work_through_a_proxy_with_a_password_and_a_ca() {
    let model = ScriptedModel::start_with(|request| {
        let site = request.user_texts().into_iter().find(|it| it.starts_with("https://site.test"));
        match (site, request.tool_results().len()) {
            (Some(site), 0) => Reply::bash(format!("curl -sS {site} https://other.test; env")),
            (Some(site), 1) => Reply::tool("WebFetch", json!({"url": site, "prompt": "Read"})),
            _ => Reply::text(request.user_texts().concat()),
        }
    });
    let (machine, model) = (Machine::new(), model.unwrap());
    let (proxy, site) = (Server::proxy(&machine), Server::tls(&machine, &model));
    let (host, ca) = (format!("site.test:{}", site.1), machine.path("ca.pem"));
    let run = |args: &[&str], url: &str, password, ca: &std::path::Path| {
        let mut run = machine.sandlease(args);
        run.arg("--claude")
            .arg(claude())
            .env("ANTHROPIC_API_KEY", KEY)
            .env("ANTHROPIC_BASE_URL", url);
        let via = proxy.url_with(password);
        let finished = finish(
            run.env("https_proxy", &via).env("HTTP_PROXY", via).env("NODE_EXTRA_CA_CERTS", ca),
        );
        assert!(!format!("{finished:?}").contains(password), "{finished:?}");
        finished
    };
    let url = format!("https://{host}");
    let args = ["run", "--json", "-v", "--tools=Bash,WebFetch", "--allow", &host, &url];
    assert_eq!(run(&args, &url, PASSWORD, &ca).json()["denied_hosts"], json!(["other.test:443"]));
    let results = tool_results(&model);
    assert!(
        results.iter().all(|it| it.contains("from the site") && !it.contains(PASSWORD)),
        "{results:?}"
    );
    assert!(!machine.read(&format!("{}.log", proxy.1)).contains("other.test"));
    assert!(run(&["probe"], &url, PASSWORD, &ca).success().contains("ok      model"));

    let calls = model.requests().len();
    for (password, ca, cause) in
        [("wrong-5f1c", &*ca, "tunnel"), (PASSWORD, "".as_ref(), "certificate")]
    {
        let report = run(&["run", "--json", "--timeout=60s", "Go"], &url, password, ca)
            .failure(1, "connection");
        assert!(report["error_message"].as_str().unwrap().contains(cause), "{report}");
        assert!(run(&["probe"], &url, password, ca).stdout.contains("FAILED  model"));
    }
    assert_eq!(model.requests().len(), calls);
}

#[test]
fn boxd_is_reached_through_the_proxy_with_its_ca() {
    let (server, machine) = (Boxd::start(Mode::Tls), Machine::new());
    let (proxy, ca) = (Server::proxy(&machine), machine.write("boxd.pem", server.ca_pem()));
    let on_boxd = crate::boxd::machine_on(&server, json!({}))
        .with_env("NODE_EXTRA_CA_CERTS", ca.to_str().unwrap());
    assert_eq!(on_boxd.call(&["exec", "echo", "direct"]).success(), "direct\n");
    // The double's certificate is for loopback alone, so by this name only the handshake is reached.
    let port = server.url().rsplit(':').next().unwrap();
    let named = on_boxd.with_env("BOXD_BASE_URL", format!("https://boxd.test:{port}"));
    let failed = named.with_env("HTTPS_PROXY", proxy.url_with(PASSWORD)).call(&["exec", "true"]);
    assert!(
        machine
            .read(&format!("{}.log", proxy.1))
            .contains("Established connection to host \"boxd.test\""),
        "{failed:?}"
    );
}

#[test]
fn a_forward_reaches_postgresql_from_a_local_and_a_remote_sandbox() {
    let machine = Machine::new();
    // It refuses to run as root, and a user namespace makes root someone else.
    let database = Server::start(
        &machine,
        "127.0.0.1",
        "bin=$(ls -d /usr/lib/postgresql/*/bin | tail -1)
        unshare --map-user=1000 $bin/initdb --no-sync -A trust -U own -D data
        exec unshare --map-user=1000 $bin/postgres -D data -p $PORT -h 127.0.0.1 -k ''",
    );
    let query = "psql=$(ls /usr/lib/postgresql/*/bin/psql | tail -1)
        for _ in $(seq 50); do $psql -h 127.0.0.1 -p 15432 -U own postgres -Atc 'select 6 * 7' && exit; sleep 0.1; done";
    let forward = format!("--forward=15432:localhost:{}", database.1);
    let remote = crate::boxd::machine_on(Boxd::shared(), json!({}));
    for machine in [&machine, &remote] {
        // Twice, since the second holder needs the same port.
        for _ in 0..2 {
            assert_eq!(
                machine.call(&["exec", "--reuse=k", &forward, "sh", "-c", query]).success(),
                "42\n"
            );
        }
        let closed =
            machine.call(&["exec", "--reuse=k", "bash", "-c", "echo > /dev/tcp/127.0.0.1/15432"]);
        closed.refused(1, "refused");
        machine.call(&["rm", machine.leases()[0]["id"].as_str().unwrap()]).success();
    }
    for rule in ["--allow=localhost:8080", "--allow-private=app.localhost", "--allow=10.0.0.5:80"] {
        machine.call(&["exec", rule, "true"]).refused(2, "--forward");
    }
    remote.call(&["exec", "--allow-private=a.test", "true"]).refused(2, "--allow-private");
}
