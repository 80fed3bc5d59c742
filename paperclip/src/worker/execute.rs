//! Runs one of Paperclip's commands, and passes its output on as it comes.

use std::time::Duration;

use sandlease_runner::command_with_env;
use sandlease_sandbox_core::{Command, Ending, Execution, Output};
use secrecy::ExposeSecret;
use serde_json::json;
use tokio::io::AsyncReadExt;

use super::leases::ActiveLeases;
use super::wire::{Answer, Fault, Host};
use super::{Params, environment, seed};

/// For each stream, so that both fit in one answer.
const MAX_OUTPUT_BYTES: usize = 60 << 20;
/// Paperclip drops a notification of over a million characters.
const MAX_CHUNK_BYTES: usize = 256 << 10;
/// How long a cancelled agent gets to end by itself.
const GRACE: Duration = Duration::from_secs(3);
const MAX_TIMEOUT: Duration = Duration::from_secs(30 * 24 * 3600);

const DEFAULT_ENV: [(&str, &str); 3] = [
    // Paperclip's archives name the server's user, who does not exist in a sandbox.
    ("TAR_OPTIONS", "--no-same-owner"),
    // Each host that Claude Code tries by itself would be a request for somebody to answer.
    ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1"),
    // A refusal of the first call would start a search for an older model.
    ("CLAUDE_CODE_NO_MODEL_FALLBACK", "1"),
];

pub(super) async fn execute(active: &ActiveLeases, mut params: Params) -> Answer {
    environment::check_arguments(params.args.as_deref().unwrap_or_default())?;
    let held = active.held(&params).await?;
    let mut env = params.env.take().unwrap_or_default();
    let (run, invocation) = (environment::run_of(&env), params.invocation.take());
    if run.as_deref().is_some_and(|run| active.is_cancelled(run)) {
        return Err(Fault::new("the run was cancelled"));
    }
    let _in_use = held.start_command(run.clone(), seed::clean(&mut params)?);
    if run.is_some() {
        held.observed().await?;
    }
    let routes = environment::prepare(&held, &mut env).await?;
    let shared = held.backend.env.iter().map(|(name, it)| (name.as_str(), it.expose_secret()));
    let own = env.iter().map(|(name, value)| (name.as_str(), value.as_str()));
    let all = DEFAULT_ENV.into_iter().chain(shared).chain(own);
    // With a PATH of its own Paperclip looks for a program, and must not find one elsewhere.
    let mut command = match env.contains_key("PATH") {
        true => Command::new(params.command).envs(all),
        false => command_with_env(params.command, all),
    };
    command = command.timeout(held.backend.command_timeout);
    command = command.args(params.args.unwrap_or_default());
    if let Some(cwd) = params.cwd {
        command = command.cwd(cwd);
    }
    if let Some(millis) = params.timeout_ms.filter(|millis| *millis > 0.0) {
        let timeout = Duration::try_from_secs_f64(millis / 1000.0).unwrap_or(MAX_TIMEOUT);
        command = command.timeout(timeout.min(MAX_TIMEOUT));
    }
    let Execution { stdin, stdout, stderr, process } = held.lease.exec(command).await?;
    // A release must not wait for the command.
    drop(held);

    let feed = async move {
        if let Some(input) = params.stdin.filter(|input| !input.is_empty()) {
            // A command may end without reading its input; its ending tells how it went.
            let _ = stdin.write(input).await;
        }
        Ok(())
    };
    let work = async {
        let ((), stdout, stderr) = tokio::try_join!(
            feed,
            collect(&active.host, stdout, "stdout", invocation.as_deref()),
            collect(&active.host, stderr, "stderr", invocation.as_deref()),
        )?;
        Ok::<_, Fault>((stdout, stderr, process.wait().await))
    };
    let cancel = async {
        active.cancelled(run.as_deref()).await;
        // First, so that it spends nothing more, whatever it makes of the signal.
        drop(routes);
        process.interrupt();
        tokio::time::sleep(GRACE).await;
        process.kill();
        std::future::pending().await
    };
    let (stdout, stderr, ending) = tokio::select! { done = work => done?, never = cancel => never };
    let (code, signal) = match ending {
        Ending::Exited(code) => (Some(code), None),
        // With no code, Paperclip would take it for a success.
        Ending::Signaled(signal) => (Some(signal.saturating_add(128)), Some(name_of(signal))),
        Ending::TimedOut => (None, None),
        Ending::Lost => {
            return Err(Fault::new(
                "the sandbox was stopped or lost while the command ran; start the run again",
            ));
        }
    };
    let mut result =
        json!({"exitCode": code, "signal": signal, "timedOut": ending == Ending::TimedOut});
    (result["stdout"], result["stderr"]) = (stdout.into(), stderr.into());
    Ok(result)
}

async fn collect(
    host: &Host,
    mut output: Output,
    stream: &str,
    invocation: Option<&str>,
) -> Answer<String> {
    // A read fills no more than the buffer's capacity.
    let (mut text, mut undecoded) = (String::new(), Vec::with_capacity(MAX_CHUNK_BYTES));
    let mut is_open = true;
    while is_open {
        is_open = output.read_buf(&mut undecoded).await.is_ok_and(|read| read > 0);
        if text.len() + undecoded.len() > MAX_OUTPUT_BYTES {
            return Err(Fault::new(format!(
                "the command wrote over 60 MiB to {stream}, and was killed; \
                     have it write to a file"
            )));
        }
        let length = if is_open { whole_characters(&undecoded) } else { undecoded.len() };
        let piece = String::from_utf8_lossy(&undecoded[..length]);
        if let Some(invocation) = invocation.filter(|_| length > 0) {
            host.log(invocation, stream, &piece).await;
        }
        text.push_str(&piece);
        undecoded.drain(..length);
    }
    Ok(text)
}

/// The length without a last character whose other bytes may be yet to come.
fn whole_characters(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_cut = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    bytes.len() - if is_cut { tail.len() } else { 0 }
}

/// By Linux's numbers, whatever this machine runs.
fn name_of(signal: i32) -> String {
    let names = "HUP INT QUIT ILL TRAP ABRT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM";
    let name = names.split(' ').zip(1..).find(|(_, number)| *number == signal);
    name.map_or_else(|| format!("SIG{signal}"), |(name, _)| format!("SIG{name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_character_that_may_yet_be_finished_is_held_back() {
        let cases: [&[u8]; 4] = [b"", "a€".as_bytes(), b"a\xe2\x82", b"a\xff"];
        assert_eq!(cases.map(whole_characters), [0, 4, 1, 2]);
    }
}
