//! `sandlease exec`.

use std::ffi::OsString;
use std::io::{self, BufReader, IsTerminal, Write};
use std::sync::Arc;

use parking_lot::Mutex;
use sandlease::runner::failure::{COMMAND_FAILED, FailureKind, LIMIT};
use sandlease::runner::{ErrorKind, Report, Run, RunEvent, Task};
use sandlease::sandbox::{Command, Execution, Origin, Output};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio_util::io::SyncIoBridge;

use crate::failure::{self, FAILED, Failure, Outcome, SUCCESS};
use crate::signals::{self, INTERRUPTED};
use crate::terminal::note;
use crate::{Flags, Global, approvals, ask, changes, config, progress, render, run};

/// As `timeout` exits.
const TIMED_OUT: u8 = 124;
/// As a shell shows SIGKILL.
const KILLED: u8 = 137;

pub(crate) async fn exec(words: Vec<OsString>, flags: &Flags, global: &Global) -> Outcome {
    let mut config = flags.config(global)?;
    config::default_workspace(&mut config)?;
    // A file's is meant for `run`.
    config.resume = None;
    let mut words = words.into_iter();
    let command = Command::new(words.next().unwrap_or_default()).args(words);
    // The terminal's input then answers the questions.
    let takes_stdin = !(config.ask && io::stdin().is_terminal() && ask::prompts());
    let (signals, unwritten) = (signals::count(3)?, Arc::new(Mutex::new(None)));
    let (for_command, noted) = (signals.clone(), unwritten.clone());
    let task = Task::command(command, move |execution| {
        let (signals, noted) = (for_command.clone(), noted.clone());
        Box::pin(async move {
            let written = pass_through(execution, takes_stdin, signals).await;
            *noted.lock() = written.err();
        })
    });
    let task = ask::prompt_if(config.ask, config.configure(task)?);
    let exit_code = follow(config.runner()?.start(task)?, signals).await?;
    unwritten.lock().take().map_or(Ok(exit_code), |error| Err(error.into()))
}

/// Shows the steps around a command, and gives its exit code.
async fn follow(mut run: Run, mut signals: watch::Receiver<signals::Seen>) -> Outcome {
    let (mut waiting, mut has_started) = (Some(progress::show("starting the sandbox")), false);
    loop {
        let event = tokio::select! {
            biased;
            event = run.event() => event,
            // From the start on, the command itself is signalled.
            Ok(()) = signals.changed(), if !has_started => { run.cancel(); continue }
        };
        let Some(event) = event else { break };
        run::keep_waiting(&mut waiting, &event);
        match event {
            RunEvent::Acquired { origin: Origin::Replaced(why), .. } => {
                note(format_args!("the lease was not reused: {why}"));
            }
            RunEvent::Output(lines) => note(lines.trim_end_matches(['\r', '\n'])),
            RunEvent::Starting => (waiting, has_started) = (None, true),
            _ => {}
        }
    }
    drop(waiting);
    let mut report = match run.finish().await {
        Err(error) if error.kind() == ErrorKind::Cancelled => return Ok(INTERRUPTED),
        finished => finished?,
    };
    failure::advise(&mut report);
    let exit_code = conclude(&report);
    match report.delivered {
        Err(held) if held.kind() == ErrorKind::Held => note(Failure::from(held).message),
        delivered => drop(delivered?),
    }
    Ok(report.released.map(|_| exit_code)?)
}

fn conclude(report: &Report) -> u8 {
    let Report { outcome, changes, .. } = report;
    approvals::note_denied(&report.denied_hosts);
    let is_idle = changes.is_empty() && changes.skipped().is_empty();
    if !changes.is_incomplete() && (changes.workspace().is_none() || is_idle) {
        changes::note_left_behind(changes);
    } else {
        changes::summarize(changes);
        changes::suggest(changes);
    }
    let Some(kind) = outcome.error_kind else { return SUCCESS };
    let exit_code = match kind {
        COMMAND_FAILED => outcome.exit_code.and_then(|it| it.try_into().ok()).unwrap_or(u8::MAX),
        FailureKind::Timeout => TIMED_OUT,
        FailureKind::Interrupted => INTERRUPTED,
        LIMIT => KILLED,
        _ => FAILED,
    };
    if kind != COMMAND_FAILED || changes.is_incomplete() {
        let how = if kind == FailureKind::Timeout { "; give it longer with --timeout" } else { "" };
        let message = format!("{kind}: {}{how}", render::cause(outcome));
        Failure { exit_code, kind: kind.code(), message }.report(false);
    }
    exit_code
}

async fn pass_through(
    Execution { stdin, stdout, stderr, process }: Execution,
    takes_stdin: bool,
    mut signals: watch::Receiver<signals::Seen>,
) -> io::Result<()> {
    let mut to = SyncIoBridge::new(stdin);
    let mut from = BufReader::with_capacity(64 * 1024, io::stdin());
    std::thread::spawn(move || takes_stdin.then(|| io::copy(&mut from, &mut to)));
    let errors = tokio::spawn(relay(stderr, io::stderr));
    let mut ended = std::pin::pin!(async {
        // As a pipe's writer would be ended, once its reader has gone.
        let written = relay(stdout, io::stdout).await.inspect_err(|_| process.kill());
        let _ = errors.await;
        process.wait().await;
        written
    });
    loop {
        tokio::select! {
            written = &mut ended => return written,
            _ = signals.changed() => {}
        }
        if signals.borrow().count == 1 { process.interrupt() } else { process.kill() }
    }
}

async fn relay<W: Write + 'static>(mut output: Output, to: fn() -> W) -> io::Result<()> {
    while let Some(chunk) = output.chunk().await {
        spawn_blocking(move || to().write_all(&chunk).and_then(|()| to().flush())).await??;
    }
    Ok(())
}
