//! Many calls at once, with long, cut and failed replies and kills, against what the model served.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;
use sandlease_gate::{Gate, Meter, Price, Prices};
use sandlease_runner::Budgets;
use sandlease_sandbox_core::http::Method;
use sandlease_sandbox_core::{MemoryStore, Route};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const NIGHTS: usize = 16;
const NIGHT: Duration = Duration::from_secs(24);
/// The model writes at the meter's ceiling of 400 tokens a second, at $100 a million.
const TICK: Duration = Duration::from_millis(100);
const TICK_TOKENS: usize = 40;
const TICK_USD: f64 = 0.004;
/// 1,000 tokens at $1 a million.
const INPUT_USD: f64 = 0.001;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
enum End {
    Whole,
    Cut,
    Fails,
    CallerLeaves,
}

#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
struct Call {
    ticks: usize,
    /// With none, it is hidden thinking.
    bytes_per_token: usize,
    end: End,
}

#[derive(Clone, Debug)]
struct Run {
    agents: Vec<Vec<Call>>,
    killed_after: Option<Duration>,
}

#[derive(Clone, Debug)]
struct Night {
    limit_usd: f64,
    /// Or else the runs share a cap, as a run and its review do.
    is_budget: bool,
    runs: Vec<Run>,
}

#[derive(Debug, Default)]
struct Served {
    calls_usd: Vec<f64>,
    open: usize,
    most_at_once: usize,
}

fn night() -> impl Strategy<Value = Night> {
    let end = prop_oneof![
        5 => Just(End::Whole), 1 => Just(End::Cut), 1 => Just(End::Fails), 1 => Just(End::CallerLeaves)
    ];
    let call = (prop_oneof![1..10usize, 100..200usize], 0..5usize, end)
        .prop_map(|(ticks, bytes_per_token, end)| Call { ticks, bytes_per_token, end });
    let kill = proptest::option::weighted(0.3, (500..15_000u64).prop_map(Duration::from_millis));
    let run = (vec(vec(call, 8), 1..4), kill)
        .prop_map(|(agents, killed_after)| Run { agents, killed_after });
    (0.8..2.5, any::<bool>(), vec(run, 3..6)).prop_map(|(limit_usd, is_budget, runs)| Night {
        limit_usd,
        is_budget,
        runs,
    })
}

/// Stops writing, and billing, when its caller has gone.
fn reply(mut stream: &TcpStream, usd: &mut f64) -> io::Result<()> {
    let mut reader = BufReader::new(stream);
    (&mut reader).lines().map_while(Result::ok).find(String::is_empty);
    let request = Value::deserialize(&mut serde_json::Deserializer::from_reader(reader))?;
    let call = Call::deserialize(&request["call"])?;
    if call.end == End::Fails {
        return stream.write_all(b"HTTP/1.0 529 Overloaded\r\n\r\n");
    }
    stream.write_all(b"HTTP/1.0 200 OK\r\ncontent-type: text/event-stream\r\n\r\n")?;
    let mut send = |event: Value| stream.write_all(format!("data: {event}\n\n").as_bytes());
    *usd += INPUT_USD;
    send(json!({"message": {"usage": {"input_tokens": 1000}}}))?;
    let kind = if call.bytes_per_token == 0 { "thinking" } else { "text" };
    for _ in 0..call.ticks {
        thread::sleep(TICK);
        *usd += TICK_USD;
        send(json!({"delta": {kind: "a".repeat(TICK_TOKENS * call.bytes_per_token)}}))?;
    }
    match call.end {
        End::Cut => Ok(()),
        _ => send(json!({"usage": {"output_tokens": call.ticks * TICK_TOKENS}})),
    }
}

fn model(served: Arc<Mutex<Served>>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().map_while(Result::ok) {
            let (served, mut usd) = (served.clone(), 0.0);
            let mut now = served.lock();
            now.open += 1;
            now.most_at_once = now.most_at_once.max(now.open);
            drop(now);
            thread::spawn(move || {
                let _ = reply(&stream, &mut usd);
                let mut served = served.lock();
                served.calls_usd.push(usd);
                served.open -= 1;
            });
        }
    });
    address
}

fn ask(gate: SocketAddr, call: Call) -> io::Result<u64> {
    let body = json!({"model": "own", "stream": true, "max_tokens": 64_000, "call": call});
    let (body, mut stream) = (body.to_string(), TcpStream::connect(gate)?);
    write!(stream, "POST /v1/messages HTTP/1.0\r\ncontent-length: {}\r\n\r\n{body}", body.len())?;
    let wanted = if call.end == End::CallerLeaves { 600 } else { u64::MAX };
    io::copy(&mut stream.take(wanted), &mut io::sink())
}

/// Dropping the runtime ends its calls unbooked and frees its locks, as a kill does.
fn work(run: &Run, mut meter: Meter, budgets: Option<&Budgets>, model: SocketAddr) {
    runtime().block_on(async {
        if let Some(budgets) = budgets {
            let Ok(account) = budgets.account("b").await else { return };
            meter = meter.with_account(account);
        }
        let route = Route::new("URL", &format!("http://{model}")).unwrap();
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (address, mut gate) = (listener.local_addr().unwrap(), Gate::new());
        let route = meter.attach(route.with_endpoint(Method::POST, "/v1/messages"));
        gate.serve_route(listener, route).unwrap();
        for calls in run.agents.clone() {
            thread::spawn(move || calls.into_iter().try_for_each(|it| ask(address, it).map(drop)));
        }
        tokio::time::sleep(run.killed_after.filter(|_| budgets.is_some()).unwrap_or(NIGHT)).await;
        drop(gate);
        if run.killed_after.is_none() || budgets.is_none() {
            meter.flush().await;
        }
    });
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Gives the share of its limit that was served, and the most calls at once.
fn check(night: &Night) -> (f64, usize) {
    let (served, runtime) = (Arc::<Mutex<Served>>::default(), runtime());
    let (model, budgets) =
        (model(served.clone()), Budgets::new(Arc::new(MemoryStore::new().unwrap())));
    runtime.block_on(budgets.set("b", night.limit_usd, None)).unwrap();
    let prices = Prices::default().with("own", Price::new(1.0, 100.0)).unwrap();
    let capped = Meter::new(prices.clone()).with_cap(night.limit_usd);
    thread::scope(|scope| {
        for run in &night.runs {
            let meter = if night.is_budget { Meter::new(prices.clone()) } else { capped.clone() };
            let budgets = night.is_budget.then_some(&budgets);
            scope.spawn(move || work(run, meter, budgets, model));
        }
    });
    while served.lock().open > 0 {
        thread::sleep(TICK);
    }

    let (served, budget) = (served.lock(), runtime.block_on(budgets.get("b")).unwrap());
    let total: f64 = served.calls_usd.iter().sum();
    let largest = served.calls_usd.iter().copied().fold(0.0, f64::max);
    assert!(total <= night.limit_usd + largest, "{served:?} in {night:?}");
    let counted = match night.is_budget {
        true => budget.spent_usd + budget.unconfirmed_usd,
        false => capped.usage().cost_usd + capped.usage().unconfirmed_usd,
    };
    assert!(total <= counted + 1e-6, "${counted} counted for {served:?} in {night:?}");
    (total / night.limit_usd, served.most_at_once)
}

#[test]
fn what_is_served_passes_a_limit_by_one_call_at_most() {
    let mut seeded = TestRunner::deterministic();
    let nights = (0..NIGHTS).map(|_| night().new_tree(&mut seeded).unwrap().current());
    let nights: Vec<_> = nights.map(|night| thread::spawn(move || check(&night))).collect();
    let ends: Vec<_> = nights.into_iter().map(|night| night.join().unwrap()).collect();
    // The promise is easy to keep by serving little, or one call at a time.
    assert!(ends.iter().any(|(share, at_once)| *share > 0.9 && *at_once >= 3), "{ends:?}");
}
