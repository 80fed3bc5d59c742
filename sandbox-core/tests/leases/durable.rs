//! Durable commands, over the in-memory provider's exec with a connection that keeps being cut.
//!
//! `end_processes` kills all of a user's processes, so only providers that confine test it.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use sandlease_sandbox_core::durable::{DurableExec, Transport};

use super::*;

#[derive(Debug)]
struct Flaky {
    provider: MemoryProvider,
    cut_after: usize,
    opened: AtomicUsize,
}

#[async_trait]
impl Transport for Flaky {
    async fn open(&self, sandbox: &Sandbox, argv: &[&str]) -> Result<Execution> {
        self.opened.fetch_add(1, Relaxed);
        let login = r#"echo "a login shell's noise"; trap '' INT USR1 TSTP; exec "$@""#;
        let command = Command::shell(login).args(argv);
        let mut real = self.provider.exec(sandbox, command).await?;
        let (execution, mut driver) = Execution::channel();
        let limit = self.cut_after;
        tokio::spawn(async move {
            let (mut may_send, mut may_receive) = (limit, limit);
            let up = async {
                while may_send > 0
                    && let Some(mut chunk) = driver.stdin.chunk().await
                {
                    chunk.truncate(may_send);
                    may_send -= chunk.len();
                    let _ = real.stdin.write(chunk).await;
                }
            };
            let down = async {
                while may_receive > 0
                    && let Some(mut chunk) = real.stdout.chunk().await
                {
                    chunk.truncate(may_receive);
                    may_receive -= chunk.len();
                    let _ = driver.stdout.write(chunk).await;
                }
            };
            tokio::select! { () = up => {}, () = down => {} }
            // What was sent before the cut still arrives, as it would over a network.
            real.wait().await;
        });
        Ok(execution)
    }
}

struct Relay(Arc<Flaky>, DurableExec, Sandbox);

impl Relay {
    async fn new(cut_after: usize) -> Self {
        let provider = MemoryProvider::new();
        let new = NewSandbox::new("box".parse().unwrap(), request().spec, SystemTime::now());
        let sandbox = provider.create(&new).await.unwrap();
        let flaky = Arc::new(Flaky { provider, cut_after, opened: 0.into() });
        Self(flaky.clone(), DurableExec::new(flaky), sandbox)
    }

    async fn exec(&self, script: &str) -> Execution {
        self.1.exec(&self.2, Command::shell(script)).await.unwrap()
    }

    /// Kills the relay, which has left the provider's process groups.
    async fn end(self) {
        assert_eq!(self.exec("kill -KILL $PPID").await.wait().await, Ending::Lost);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn input_and_output_arrive_whole_across_cuts_in_mid_frame() {
    let relay = Relay::new(200_003).await;
    let input: Vec<u8> =
        (0..3_000_000_u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    let captured =
        relay.exec("tee /dev/stderr; exit 3").await.capture(input.clone()).await.unwrap();
    assert_eq!(captured.ending, Ending::Exited(3));
    assert!(captured.stdout == input && captured.stderr == input);
    assert!(relay.0.opened.load(Relaxed) > 20);
    relay.end().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_unread_command_holds_up_no_other_and_they_share_a_connection() {
    let relay = Relay::new(usize::MAX).await;
    let unread = relay.exec("yes").await;
    for _ in 0..20 {
        assert_eq!(relay.exec("echo hi").await.capture("").await.unwrap().stdout, b"hi\n");
    }
    unread.process.kill();
    assert_eq!((unread.wait().await, relay.0.opened.load(Relaxed)), (Ending::Signaled(9), 1));
    relay.end().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn credit_for_a_stream_that_has_ended_is_harmless() {
    let relay = Relay::new(usize::MAX).await;
    let mut running =
        relay.exec("head -c 900000 /dev/zero; exec >&-; echo >&2; cat > /dev/null").await;
    running.stderr.chunk().await.unwrap();
    while running.stdout.chunk().await.is_some() {}
    assert_eq!(running.wait().await, Ending::Exited(0));
    assert_eq!(relay.exec("true").await.wait().await, Ending::Exited(0));
    assert_eq!(relay.0.opened.load(Relaxed), 1);
    relay.end().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_ends_at_its_timeout_with_no_caller() {
    let relay = Relay::new(usize::MAX).await;
    let command = Command::shell("echo $$ $PPID; exec sleep 600").timeout(Duration::from_secs(1));
    let mut execution = relay.1.exec(&relay.2, command).await.unwrap();
    let pids = String::from_utf8(execution.stdout.chunk().await.unwrap().into()).unwrap();
    relay.1.forget(&relay.2);
    assert_eq!(execution.wait().await, Ending::Lost);

    let watch = Command::shell("while kill -0 $1; do sleep 0.1; done; kill $2")
        .args(pids.split_whitespace());
    let watched = relay.0.provider.exec(&relay.2, watch.timeout(Duration::from_secs(60))).await;
    assert_eq!(watched.unwrap().wait().await, Ending::Exited(0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_command_inherits_no_signal_that_the_service_ignores() {
    let relay = Relay::new(usize::MAX).await;
    let status = relay.exec("exec cat /proc/self/status").await.capture("").await.unwrap();
    relay.end().await;
    signals::assert_defaults(&status.stdout);
}
