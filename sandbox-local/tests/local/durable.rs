//! `end_processes` kills all of a user's processes, so it is tested where that is confined.

use sandlease_sandbox_core::durable::{DurableExec, EntryPoint, Transport};
use sandlease_sandbox_core::{Execution, Result, Sandbox, async_trait};

use super::*;

#[derive(Debug)]
struct Plain(Arc<dyn SandboxProvider>);

#[async_trait]
impl Transport for Plain {
    async fn open(&self, sandbox: &Sandbox, argv: &[&str]) -> Result<Execution> {
        self.0.exec(sandbox, Command::new(argv[0]).args(&argv[1..])).await
    }
}

#[tokio::test]
async fn the_oldest_process_is_spared_only_where_it_is_the_entry_point() {
    let (_folder, leases) = leases_with(|builder| builder);
    let lease = leases.acquire(LeaseRequest::default()).await.unwrap();
    let durable = DurableExec::new(Arc::new(Plain(leases.provider().clone())));
    let start = "env -i sleep 600 > /dev/null 2>&1 &
        until [ $(cat /proc/$!/comm) = sleep ]; do :; done; echo $!";
    let pid = sh(&lease, start).await;
    let is_alive = format!("grep -c 'State:.[^Z]' /proc/{}/status || true", pid.trim());
    for (entry_point, survives) in [(EntryPoint::OldestProcess, true), (EntryPoint::Init, false)] {
        durable.end_processes(lease.sandbox(), entry_point).await.unwrap();
        assert_eq!(sh(&lease, &is_alive).await == "1\n", survives, "{entry_point:?}");
    }
    lease.release().await.unwrap();
}
