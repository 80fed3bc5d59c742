//! The meter, between a raw client and a raw model API.

use std::io::Write;
use std::sync::Arc;

use sandlease_gate::{Gate, Meter, Price, Prices};
use sandlease_sandbox_core::http::Method;
use sandlease_sandbox_core::{
    Attachment, Capabilities, Command, Execution, Labels, LeaseRequest, Leases, MemoryProvider,
    MemoryStore, NewSandbox, Result, Route, Sandbox, SandboxName, SandboxProvider, Spec,
    async_trait,
};

use super::*;

const REQUEST: &str = r#"{"model":"claude-sonnet-4-5","max_tokens":1000}"#;
const USAGE: &str = r#"{"input_tokens":1000,"cache_read_input_tokens":2000,"cache_creation_input_tokens":3000,"cache_creation":{"ephemeral_1h_input_tokens":1000},"server_tool_use":null,"output_tokens":1}"#;
/// 1,000 at $3, 2,000 at $0.30, 2,000 at $3.75 and 1,000 at $6.
const INPUT_USD: f64 = 0.0171;
const STREAM: &str = "content-type: text/event-stream";

struct Rig {
    meter: Meter,
    api: TcpListener,
    address: SocketAddr,
    _gate: Gate,
}

impl Rig {
    async fn new(meter: Meter) -> Self {
        let (api, upstream) = upstream().await;
        let route = Route::new("URL", &format!("http://{upstream}")).unwrap();
        let endpoints = ["/v1/*", "/v1/messages/*"].into_iter();
        let route =
            meter.attach(endpoints.fold(route, |it, path| it.with_endpoint(Method::POST, path)));
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, mut gate) = (listener.local_addr().unwrap(), Gate::new());
        gate.serve_route(listener, route).unwrap();
        Self { meter, api, address, _gate: gate }
    }

    async fn send(&self, body: &str) -> TcpStream {
        self.post("/v1/messages", body).await
    }

    async fn post(&self, path: &str, body: &str) -> TcpStream {
        let mut client = TcpStream::connect(self.address).await.unwrap();
        let request = format!(
            "POST {path} HTTP/1.1\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
            body.len()
        );
        client.write_all(request.as_bytes()).await.map(|()| client).unwrap()
    }

    async fn answer(&self, headers: &str, body: &[u8]) -> TcpStream {
        let mut server = self.api.accept().await.unwrap().0;
        read_until(&mut server, "}").await;
        let head = format!("HTTP/1.1 200 OK\r\n{headers}\r\n\r\n");
        server.write_all(&[head.as_bytes(), body].concat()).await.map(|()| server).unwrap()
    }

    async fn booked(&self) -> f64 {
        while self.meter.usage().cost_usd == 0.0 {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        (self.meter.usage().cost_usd * 1e6).round() / 1e6
    }
}

fn start() -> String {
    format!("event: message_start\r\ndata: {{\"message\":{{\"usage\":{USAGE}}}}}\r\n\r\n")
}

fn whole() -> String {
    let usage = USAGE.replace(":1}", ":100}").replace("null", r#"{"web_search_requests":2}"#);
    let decoy = r#"{"input":{"model":"claude-opus-4-1","usage":{"output_tokens":999999}}}"#;
    format!("{{\n\"content\":[{decoy},{{\"text\":\"\\\"usage\\\":{{\\\\\"}}],\n\"usage\":{usage}}}")
}

#[tokio::test]
async fn streamed_whole_and_compressed_replies_cost_the_same() {
    let end =
        r#"data: {"usage":{"output_tokens":100,"server_tool_use":{"web_search_requests":2}}}"#;
    for (kind, body) in
        [(STREAM, start() + end + "\n\n"), ("content-type: application/json", whole())]
    {
        let mut gzip = flate2::write::GzEncoder::new(Vec::new(), Default::default());
        gzip.write_all(body.as_bytes()).unwrap();
        let gzip = (format!("{kind}\r\ncontent-encoding: gzip"), gzip.finish().unwrap());
        for (headers, body) in [(kind.to_owned(), body.into_bytes()), gzip] {
            let rig = Rig::new(Meter::new(Prices::default())).await;
            let (mut client, mut got) = (rig.send(REQUEST).await, Vec::new());
            rig.answer(&format!("{headers}\r\ncontent-length: {}", body.len()), &body).await;
            client.read_to_end(&mut got).await.unwrap();
            assert!(got.ends_with(&body));
            assert_eq!(rig.booked().await, 0.0386, "{headers}");
            let usage = rig.meter.usage();
            assert!(!usage.is_partial && !usage.is_unpriced && usage.tokens.output == 100);
        }
    }
}

#[tokio::test]
async fn events_pass_at_once_and_a_stream_cut_at_either_end_costs_what_was_served() {
    for client_leaves in [false, true] {
        let rig = Rig::new(Meter::new(Prices::default())).await;
        let mut client = rig.send(REQUEST).await;
        let text = format!("data: {{\"delta\":{{\"text\":\"{}\"}}}}\n\n", "word".repeat(200));
        let mut server = rig.answer(STREAM, (start() + &text).as_bytes()).await;
        read_until(&mut client, "word\"}}\n").await;
        if client_leaves {
            drop(client);
            assert!(is_closed(&mut server).await);
        }
        drop(server);
        assert!((rig.booked().await - INPUT_USD - 0.003).abs() < 1e-9);
        assert!(rig.meter.usage().is_partial);
    }
}

#[tokio::test]
async fn a_caller_that_hangs_up_before_a_whole_reply_still_pays() {
    let rig = Rig::new(Meter::new(Prices::default())).await;
    let client = rig.send(REQUEST).await;
    let mut server = rig.answer("content-type: application/json", b"").await;
    drop(client);
    server.write_all(whole().as_bytes()).await.map(|()| drop(server)).unwrap();
    assert_eq!(rig.booked().await, 0.0386);
}

#[tokio::test]
async fn calls_run_together_while_they_fit_then_alone_and_then_not_at_all() {
    // Two worst cases of $0.0273 fit, a third does not, and two replies spend it all.
    let rig = Rig::new(Meter::new(Prices::default()).with_cap(0.06)).await;
    let _clients = (rig.send(REQUEST).await, rig.send(REQUEST).await);
    let servers = (rig.answer(STREAM, b"").await, rig.answer(STREAM, b"").await);
    let mut third = rig.send(REQUEST).await;
    for mut server in [servers.1, servers.0] {
        server.write_all(whole().replace('\n', "").as_bytes()).await.unwrap();
    }
    assert!(read_until(&mut third, "}\n").await.contains("402 sandlease money_spent"));
    assert!(rig.meter.usage().refusal.unwrap().contains("its cap is $0.06"));
    assert!(rig.api.into_std().unwrap().accept().is_err());
}

#[tokio::test]
async fn an_unknown_model_counts_at_the_highest_rate_until_it_is_priced() {
    let own = Prices::default().with("Own", Price::new(1.0, 2.0)).unwrap();
    for (prices, usd) in [(Prices::default(), 0.09), (own, 0.003)] {
        let rig = Rig::new(Meter::new(prices.clone())).await;
        let _client = rig.send(r#"{"model":"own"}"#).await;
        rig.answer("a: b", br#"{"usage":{"input_tokens":1000,"output_tokens":1000}}"#).await;
        assert_eq!((rig.booked().await, rig.meter.usage().is_unpriced), (usd, !prices.has("own")));
    }
    assert!(Prices::default().with("own", Price::new(-1.0, f64::NAN)).is_err());
}

#[tokio::test]
async fn a_call_whose_reply_is_lost_costs_its_input_and_may_be_retried() {
    let rig = Rig::new(Meter::new(Prices::default())).await;
    let mut client = rig.send(REQUEST).await;
    read_until(&mut rig.api.accept().await.unwrap().0, "}").await;
    let reply = read_until(&mut client, "}\n").await;
    assert!(reply.contains(" 502 ") && !reply.contains("x-should-retry"), "{reply}");
    // Eleven tokens at $3 a million.
    assert_eq!((rig.booked().await, rig.meter.usage().is_partial), (0.000_033, true));
}

#[tokio::test]
async fn an_error_under_status_200_costs_nothing_unless_the_reply_had_begun() {
    let error =
        "event: error\ndata: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}\n\n";
    for (head, body, is_free) in [
        (STREAM, error.to_owned(), true),
        ("content-type: text/html", "<html>".to_owned(), true),
        (STREAM, start() + error, false),
    ] {
        let rig = Rig::new(Meter::new(Prices::default())).await;
        let mut client = rig.send(REQUEST).await;
        drop(rig.answer(head, body.as_bytes()).await);
        tokio::io::copy(&mut client, &mut tokio::io::sink()).await.unwrap();
        let usage = rig.meter.flush().await;
        assert_eq!(usage.cost_usd + usage.unconfirmed_usd == 0.0, is_free, "{body}");
    }
}

/// What a whole reply with this body costs, when `model` was asked for.
async fn cost(model: &str, reply: &str) -> f64 {
    let rig = Rig::new(Meter::new(Prices::default())).await;
    let _client = rig.send(&format!(r#"{{"model":"{model}"}}"#)).await;
    rig.answer("a: b", reply.as_bytes()).await;
    rig.booked().await
}

#[tokio::test]
async fn a_model_has_its_price_under_any_id_and_a_region_adds_a_tenth() {
    let reply =
        r#"{"model":"claude-haiku-4-5","usage":{"input_tokens":1000,"output_tokens":1000}}"#;
    for (model, usd) in [
        ("anthropic/claude-haiku-4.5", 0.006),
        ("claude-haiku-4-5@20251001", 0.006),
        ("anthropic.claude-haiku-4-5", 0.0066),
        ("global.anthropic.claude-haiku-4-5-20251001-v1:0", 0.006),
        ("bedrock/us.anthropic.claude-haiku-4-5-20251001-v1:0", 0.0066),
    ] {
        assert!(Prices::default().has(model), "{model}");
        assert_eq!(cost(model, reply).await, usd, "{model}");
    }
    let reply = reply.replace("claude-haiku-4-5", "");
    assert_eq!(cost("us.anthropic.claude-opus-4-1-20250805-v1:0", &reply).await, 0.09);
    assert_eq!(cost("claude-mythos-5-2", &reply).await, 0.048);
}

#[tokio::test]
async fn fast_mode_doubles_the_models_own_price() {
    let reply = r#"{"usage":{"input_tokens":1000,"output_tokens":1000,"speed":"fast"}}"#;
    assert_eq!(cost("claude-opus-5-5", reply).await, 0.048);
}

#[tokio::test]
async fn each_iteration_costs_its_own_models_price() {
    let reply = r#"{"usage":{"output_tokens":1000,"server_tool_use":{"web_search_requests":1},
        "iterations":[{"type":"compaction","input_tokens":2000},{"type":"message","output_tokens":1000},
        {"type":"advisor_message","model":"claude-opus-5-5","output_tokens":1000,"cache_creation":null}]}}"#;
    assert_eq!(cost("claude-haiku-4-5", reply).await, 0.037);
}

#[tokio::test]
async fn hidden_thinking_in_a_cut_stream_is_booked_by_its_estimate_or_its_time() {
    for (estimate, least) in [("300", 600), ("null", 6)] {
        let rig = Rig::new(Meter::new(Prices::default())).await;
        let mut client = rig.send(REQUEST).await;
        let delta = format!(r#"data: {{"delta":{{"estimated_tokens":{estimate},"thinking":""}}}}"#);
        let server =
            rig.answer(STREAM, format!("{}{delta}\n{delta}\nend", start()).as_bytes()).await;
        read_until(&mut client, "\nend").await;
        tokio::time::sleep(Duration::from_millis(120)).await;
        drop(server);
        let (booked, usage) = (rig.booked().await, rig.meter.usage());
        assert!(usage.tokens.output >= least && booked > INPUT_USD, "{usage:?}");
        assert!(usage.unconfirmed_usd > 0.0);
    }
}

const CREATED: &str = "data: {\"type\":\"response.created\",\"response\":{\"model\":\"gpt-6.2-sol\",\"error\":null,\"usage\":null}}\n\n";

/// What a Responses call comes to, with these further members in its request and its last event.
async fn responses_cost(asked: &str, answered: &str, input: u64) -> f64 {
    let rig = Rig::new(Meter::new(Prices::default())).await;
    let _client = rig
        .post("/v1/responses", &format!(r#"{{{asked}"model":"gpt-6.2-sol","stream":true}}"#))
        .await;
    let usage = format!(
        r#"{{"input_tokens":{input},"input_tokens_details":{{"cached_tokens":2000,"cache_write_tokens":1000}},"output_tokens":100,"output_tokens_details":{{"reasoning_tokens":40}}}}"#
    );
    let decoy = r#""output":[{"usage":{"input_tokens":1,"output_tokens":1}}],"metadata":{"service_tier":"priority"}"#;
    let last = format!(
        r#"data: {{"type":"response.completed","response":{{{answered}{decoy},"usage":{usage}}}}}"#
    );
    rig.answer(STREAM, format!("{CREATED}{last}\n\n").as_bytes()).await;
    let cost = rig.booked().await;
    assert!(!rig.meter.usage().is_partial && rig.meter.usage().tokens.input == input - 3000);
    cost
}

#[tokio::test]
async fn a_responses_call_has_its_cached_tokens_inside_its_input_and_pays_each_surcharge() {
    // 1,000 at $2, 2,000 at $0.10, 1,000 at $2.50, and 100 out at $10.
    assert_eq!(responses_cost("", "", 4000).await, 0.0057);
    let fast = r#""service_tier":"priority","#;
    assert_eq!(responses_cost(fast, "", 4000).await, 0.0114);
    assert_eq!(responses_cost("", fast, 4000).await, 0.0114);
    assert_eq!(responses_cost(fast, r#""service_tier":"default","#, 4000).await, 0.0057);
    assert_eq!(responses_cost(r#""prompt_cache_options":{"ttl":"12h"},"#, "", 4000).await, 0.0082);
    assert_eq!(responses_cost("", "", 272_000).await, 0.5417);
    // 300,000 at $4, 2,000 at $0.20, 1,000 at $5, and 100 out at $15.
    assert_eq!(responses_cost("", "", 303_000).await, 1.2069);
}

#[tokio::test]
async fn a_cut_responses_stream_is_estimated_and_its_refusal_is_one_that_codex_does_not_retry() {
    for end in ["", "data: {\"type\":\"error\",\"error\":{}}\n\n"] {
        let rig = Rig::new(Meter::new(Prices::default()).with_cap(0.002)).await;
        let body =
            format!(r#"{{"model":"gpt-6.2-sol","stream":true,"input":"{}"}}"#, "i".repeat(3952));
        let _client = rig.post("/v1/responses", &body).await;
        let words = "word".repeat(200);
        let delta =
            format!("data: {{\"type\":\"response.output_text.delta\",\"delta\":\"{words}\"}}\n\n");
        let done =
            format!("data: {{\"type\":\"response.output_text.done\",\"text\":\"{words}\"}}\n\n");
        rig.answer(STREAM, [CREATED, &delta, &done, end].concat().as_bytes()).await;
        // Four bytes to a token: 1,000 at $2, and 200 at $10.
        assert_eq!(rig.booked().await, 0.004);
        let usage = rig.meter.usage();
        assert!(usage.is_partial && usage.unconfirmed_usd > 0.0, "{usage:?}");
        let refusal = read_until(&mut rig.post("/v1/responses", &body).await, "}\n").await;
        assert!(refusal.contains(" 400 ") && refusal.contains("its cap is $0.002"), "{refusal}");
    }
}

#[tokio::test]
async fn an_endpoint_is_metered_free_or_refused() {
    let meter = Meter::new(Prices::default()).with_free_endpoint(Method::POST, "/v1/ping");
    let rig = Rig::new(meter.with_cap(0.0)).await;
    for path in ["/v1/messages/batches", "/v1/completions"] {
        let refusal = read_until(&mut rig.post(path, "{}").await, "}\n").await;
        assert!(refusal.contains(" 403 ") && refusal.contains("cannot count"), "{refusal}");
    }
    for path in ["/v1/messages/count_tokens", "/v1/ping"] {
        let mut client = rig.post(path, "{}").await;
        rig.answer("connection: close", b"free").await;
        read_until(&mut client, "free").await;
    }
    assert_eq!(rig.meter.flush().await.cost_usd, 0.0);
}

#[tokio::test]
async fn streams_run_together_where_one_worst_case_would_not_fit() {
    let rig = Rig::new(Meter::new(Prices::default()).with_cap(1.0)).await;
    let mut open = Vec::new();
    for _ in 0..5 {
        let client =
            rig.send(r#"{"model":"claude-opus-5-6","max_tokens":128000,"stream":true}"#).await;
        open.push((client, rig.answer(STREAM, b"").await));
    }
    assert_eq!(rig.meter.waited(), Duration::ZERO);
}

/// Serves a route from its plain fields alone.
#[derive(Debug)]
struct OwnRoutes(MemoryProvider);

#[async_trait]
impl SandboxProvider for OwnRoutes {
    fn capabilities(&self) -> &Capabilities {
        self.0.capabilities()
    }
    async fn create(&self, new: &NewSandbox) -> Result<Sandbox> {
        self.0.create(new).await
    }
    async fn inspect(&self, name: &SandboxName) -> Result<Option<Sandbox>> {
        self.0.inspect(name).await
    }
    async fn list(&self, labels: &Labels) -> Result<Vec<Sandbox>> {
        self.0.list(labels).await
    }
    async fn exec(&self, sandbox: &Sandbox, command: Command) -> Result<Execution> {
        self.0.exec(sandbox, command).await
    }
    async fn stop(&self, sandbox: &Sandbox) -> Result<()> {
        self.0.stop(sandbox).await
    }
    async fn destroy(&self, sandbox: &Sandbox) -> Result<()> {
        self.0.destroy(sandbox).await
    }
    async fn open_routes(&self, _: &Sandbox, routes: &[Route]) -> Result<Attachment> {
        let mut gate = Gate::new();
        for mut route in routes.iter().cloned() {
            route.extensions.clear();
            gate.serve_route(std::net::TcpListener::bind("127.0.0.1:0").unwrap(), route).unwrap();
        }
        Ok(Attachment::new(gate.env().clone(), gate))
    }
}

#[tokio::test]
async fn a_provider_that_serves_routes_in_its_own_way_keeps_the_meter() {
    let provider =
        Arc::new(OwnRoutes(MemoryProvider::new().with_capabilities(|it| it.routes = true)));
    let rig = Rig::new(Meter::new(Prices::default())).await;
    let route = Route::new("URL", &format!("http://{}", rig.api.local_addr().unwrap())).unwrap();
    let mut request = LeaseRequest::default().with_spec(Spec::default().unconfined());
    request.access.routes.push(rig.meter.attach(route.with_endpoint(Method::POST, "/v1/messages")));
    let leases = Leases::new(provider, Arc::new(MemoryStore::new().unwrap()));
    let lease = leases.acquire(request).await.unwrap();
    let ask = Command::shell(r#"curl -s --noproxy '*' -d "$1" "$URL/v1/messages""#).arg(REQUEST);
    let _asking = lease.exec(ask).await.unwrap();
    rig.answer("a: b", whole().as_bytes()).await;
    assert_eq!(rig.booked().await, 0.0386);
    lease.release().await.unwrap();
}
