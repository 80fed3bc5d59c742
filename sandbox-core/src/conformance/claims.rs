//! Cases on what a provider's [`Capabilities`](crate::Capabilities) say that it enforces.

use std::fs;
use std::sync::Arc;

use http::Method;
use http::header::AUTHORIZATION;

use super::server::{REPLY, Server};
use super::{Bench, Stop, TIMEOUT, Verdict, cases, ensure_eq, require};
use crate::{Access, Attachment, Command, Exceeded, Route, RouteGuard, guard, random_id};

/// The largest limits that are safe to pass on a machine that has other work.
const MAX_BYTES: u64 = 256 << 20;
const MAX_PROCESSES: u32 = 256;

const FETCH: &str = include_str!("fetch.pl");

fn fetch(path: &str) -> Command {
    Command::new("perl").args(["-e", FETCH, path]).timeout(TIMEOUT)
}

/// Whether the server hears from a sandbox that asks for it as `host`, and may reach `allowed`.
async fn reaches(bench: &Bench, host: &str, allowed: &[&str], server: &Server) -> Verdict<bool> {
    let mut access = Access::default();
    for host in allowed {
        access = access.with_host(format!("{host}:{}", server.port).parse()?);
    }
    bench.provider.set_egress(&bench.sandbox, &access).await?;
    let url = format!("http://{host}:{}", server.port);
    let is_answered = bench.stdout(fetch("/").env("URL", url)).await?.contains(REPLY);
    let is_heard = !server.take_heard().is_empty();
    ensure_eq!(is_answered, is_heard)?;
    Ok(is_heard)
}

/// Stands for a meter, and answers in the upstream's place.
#[derive(Debug)]
struct Meter(Route);

impl RouteGuard for Meter {
    fn stand_before(&self, _: Route) -> crate::Result<(Route, Attachment)> {
        Ok((self.0.clone(), Attachment::default()))
    }
}

fn limit<T: Ord>(bench: &Bench, value: Option<T>, max: T) -> Verdict<T> {
    let capabilities = bench.provider.capabilities();
    require(capabilities.limits.is_some(), "it does not claim limits")?;
    if capabilities.limit_values == Default::default() {
        return Err("it claims limits, but its `limit_values` has none".into());
    }
    let why = "build the provider with a limit of at most 256 MiB, or 256 processes";
    value.filter(|value| *value <= max).ok_or(Stop::Skipped(why))
}

/// Each hog stops by itself at twice its limit, and then waits to be ended.
async fn is_ended(bench: &Bench, hog: &str, limit: Exceeded) -> Verdict {
    let command = Command::shell(format!("{hog}\nexec sleep 600")).timeout(TIMEOUT / 6);
    bench.exec(command).await?.wait().await;
    let found = bench.provider.inspect(&bench.new.name).await?.ok_or("it was not found")?;
    ensure_eq!(found.exceeded, Some(limit))
}

cases!(
    async fn confinement_hides_the_hosts_files(bench: &Bench) -> Verdict {
        require(bench.provider.capabilities().confines, "it does not claim to confine")?;
        let path = std::env::temp_dir().join(format!("sandlease-conformance-{}", random_id()?));
        fs::write(&path, "the host's")?;
        let read =
            bench.stdout(Command::shell(r#"cat "$1"; echo x > "$1"; true"#).arg(&path)).await;
        let left = fs::read_to_string(&path);
        fs::remove_file(&path)?;
        ensure_eq!(read?, "")?;
        ensure_eq!(left?, "the host's")
    }

    async fn confinement_closes_the_network(bench: &Bench) -> Verdict {
        require(bench.provider.capabilities().confines, "it does not claim to confine")?;
        let server = Server::start().await?;
        for host in ["127.0.0.1"].into_iter().chain(bench.host.as_deref()) {
            ensure_eq!(reaches(bench, host, &[], &server).await?, false)?;
        }
        Ok(())
    }

    async fn egress_opens_only_the_hosts_now_allowed(bench: &Bench) -> Verdict {
        require(bench.provider.capabilities().egress_rules, "it does not claim egress rules")?;
        let (server, host) = (Server::start().await?, bench.host.as_deref().unwrap_or("127.0.0.1"));
        ensure_eq!(reaches(bench, host, &["other.invalid"], &server).await?, false)?;
        let why = "only denying was tested; name this machine with `run_with_host`";
        require(bench.host.is_some(), why)?;
        ensure_eq!(reaches(bench, host, &[host], &server).await?, true)?;
        ensure_eq!(reaches(bench, host, &[], &server).await?, false)
    }

    async fn a_route_adds_its_credential_and_forwards_only_its_endpoints(bench: &Bench) -> Verdict {
        require(bench.provider.capabilities().routes, "it does not claim routes")?;
        let (server, secret) = (Server::start().await?, random_id()?);
        let route = Route::new("URL", &format!("http://127.0.0.1:{}", server.port))?
            .with_endpoint(Method::GET, "/listed")
            .with_credential(AUTHORIZATION, &secret.as_str().into())?;
        let attachment = bench.provider.open_routes(&bench.sandbox, &[route]).await?;
        let fetch = |path| fetch(path).envs(attachment.env());
        ensure_eq!(bench.stdout(fetch("/listed")).await?.contains(REPLY), true)?;
        ensure_eq!(server.take_heard().contains(&secret), true)?;
        bench.stdout(fetch("/unlisted")).await?;
        ensure_eq!(server.take_heard(), "")?;
        let variables = bench.stdout(Command::new("env").envs(attachment.env())).await?;
        ensure_eq!(variables.contains(&secret), false)
    }

    async fn a_metered_route_leads_only_through_its_meter(bench: &Bench) -> Verdict {
        require(bench.provider.capabilities().routes, "it does not claim routes")?;
        let (upstream, meter) = (Server::start().await?, Server::start().await?);
        let route_to = |server: &Server| {
            Route::new("URL", &format!("http://127.0.0.1:{}", server.port))
                .map(|route| route.with_endpoint(Method::GET, "/call"))
        };
        let route = route_to(&upstream)?.with_guard(Arc::new(Meter(route_to(&meter)?)));
        let attachment = guard::open_routes(&*bench.provider, &bench.sandbox, vec![route]).await?;
        ensure_eq!(
            bench.stdout(fetch("/call").envs(attachment.env())).await?.contains(REPLY),
            true
        )?;
        ensure_eq!(upstream.take_heard(), "")?;
        ensure_eq!(meter.take_heard().contains("/call"), true)
    }

    async fn passing_the_memory_limit_ends_the_sandbox(bench: &Bench) -> Verdict {
        let bytes = limit(bench, bench.provider.capabilities().limit_values.memory, MAX_BYTES)?;
        let hog = format!("perl -e '$a = 1; $a x= {}; sleep 600'", bytes * 2);
        is_ended(bench, &hog, Exceeded::Memory(bytes)).await
    }

    async fn passing_the_process_limit_ends_the_sandbox(bench: &Bench) -> Verdict {
        let count =
            limit(bench, bench.provider.capabilities().limit_values.processes, MAX_PROCESSES)?;
        let hog = format!("for _ in $(seq {}); do sleep 600 & done", count * 2);
        is_ended(bench, &hog, Exceeded::Processes(count)).await
    }

    async fn passing_the_disk_limit_ends_the_sandbox(bench: &Bench) -> Verdict {
        let bytes = limit(bench, bench.provider.capabilities().limit_values.disk, MAX_BYTES)?;
        is_ended(bench, &format!("head -c {} /dev/zero > big", bytes * 2), Exceeded::Disk(bytes))
            .await
    }
);
