//! `sandlease exec`.

use std::io::{self, IsTerminal, Read, Write};

use sandlease::{
    Config,
    runner::{Job, Step},
    sandbox::{Command, Ending, Execution, Input, Lease, Origin, Output, random_id},
    stream_json::FailureKind,
};
use tokio::{runtime::Handle, sync::watch, task::spawn_blocking};

use crate::{
    approvals,
    args::{Exec, Global},
    ask, changes,
    failure::{FAILED, Failure, Outcome, SUCCESS},
    progress,
    signals::{self, INTERRUPTED},
    terminal::{note, quoted},
};

/// As `timeout` exits.
const TIMED_OUT: u8 = 124;
/// As a shell shows SIGKILL.
const KILLED: u8 = 137;

pub(crate) async fn exec(args: Exec, global: &Global) -> Outcome {
    let config = args.sandbox.config(global)?;
    let shown: Vec<_> = args.command.iter().map(|word| quoted(&word.to_string_lossy())).collect();
    let mut words = args.command.into_iter();
    let command = config.command(words.next().unwrap_or_default()).args(words);
    command.check()?;
    let mut request = args.sandbox.complete(config.lease_request()?);
    // With an id, a sandbox that is stopped can be taken up again.
    let run = request.identity.run.get_or_insert(random_id()?).clone();
    let workspace = config.workspace(args.sandbox.workspace()?)?;
    let setup = config.setup.as_ref().map(Step::from);
    setup.iter().try_for_each(Step::validate)?;
    let (runner, bridge) = (config.runner()?, config.bridge()?);
    if let Some(bridge) = &bridge {
        bridge.prepare(&mut request.access, runner.leases().provider().capabilities(), &run)?;
    }
    // The terminal's input then answers the questions.
    let takes_stdin = !(args.sandbox.ask && io::stdin().is_terminal() && ask::prompts());

    // A wait for a key has nothing to wind down, so a signal may simply end it.
    let early = if args.sandbox.wait.is_none() { Some(signals::count(3)?) } else { None };
    let mut seen = early.clone();
    let signalled = async move {
        match &mut seen {
            Some(seen) => drop(seen.wait_for(|seen| seen.count > 0).await),
            None => std::future::pending().await,
        }
    };
    let listen = || early.map_or_else(|| signals::count(3), Ok);
    let work = async |lease: &Lease, signals| {
        if let Some(bridge) = &bridge {
            bridge.check(lease).await?;
        }
        pass_through(lease, command, takes_stdin, signals).await
    };
    if workspace.root().is_none() && setup.is_none() && config.patch.is_none() {
        let lease = progress::during("starting the sandbox", runner.acquire(request)).await?;
        let exit_code = work(&lease, listen()?).await;
        lease.release().await?;
        return exit_code;
    }
    let begin = runner.begin_until(request, &workspace, signalled);
    let job = match progress::during("starting the sandbox and copying the workspace", begin).await
    {
        Err(error) if error.kind() == sandlease::runner::ErrorKind::Cancelled => {
            return Ok(INTERRUPTED);
        }
        begun => begun?,
    };
    job.record_command(&shown.join(" "));
    let exit_code = async {
        let signals = listen()?;
        if let Some(setup) = &setup {
            progress::during("running the set-up", set_up(&job, setup, &config, signals.clone()))
                .await?;
        }
        work(job.lease(), signals).await
    };
    let mut exit_code = exit_code.await;
    match &exit_code {
        Ok(SUCCESS) => job.record_exit(0, None),
        Ok(code) => {
            let message = format!("the command exited with code {code}");
            job.record_exit((*code).into(), Some(("command_failed", &message)));
        }
        Err(it) => job.record_exit(it.exit_code.into(), Some((it.kind, &it.message))),
    }
    approvals::note_denied(&job.denied_hosts().await);
    let finished = progress::during("saving the changes", job.finish()).await?;
    let set = &finished.changes;
    changes::write_patch(set, config.patch.as_deref())?;
    let is_idle = set.is_empty() && set.skipped().is_empty();
    if !set.is_incomplete() && (workspace.root().is_none() || is_idle) {
        changes::note_left_behind(set);
        runner.change_store().remove(set.run_id())?;
    } else {
        changes::summarize(set);
        changes::suggest(set);
    }
    if let Some(missing) = finished.incomplete {
        let missing = missing + &crate::failure::how_to_complete(set.run_id(), set.workspace());
        let failed = failure(FailureKind::Incomplete, &missing).report(false);
        exit_code = exit_code.map(|code| if code == SUCCESS { failed } else { code });
    }
    finished.released?;
    exit_code
}

async fn set_up(
    job: &Job,
    setup: &Step,
    config: &Config,
    mut signals: watch::Receiver<signals::Seen>,
) -> Result<(), Failure> {
    let env = config.variables().map(|(name, value)| (name.into(), value.into())).collect();
    let stop = async { drop(signals.wait_for(|seen| seen.count > 0).await) };
    let failed = job.set_up(setup, &env, config.command_timeout, stop).await?;
    let Some(failed) = failed else { return Ok(()) };
    Err(failure(failed.kind, &(failed.message + &crate::failure::how_to_raise(failed.exceeded))))
}

fn failure(kind: FailureKind, message: &str) -> Failure {
    let exit_code = match kind {
        FailureKind::Interrupted => INTERRUPTED,
        FailureKind::Limit => KILLED,
        _ => FAILED,
    };
    Failure { exit_code, kind: kind.code(), message: format!("{kind}: {message}") }
}

async fn pass_through(
    lease: &Lease,
    command: Command,
    takes_stdin: bool,
    mut signals: watch::Receiver<signals::Seen>,
) -> Outcome {
    if let Origin::Replaced(why) = lease.origin() {
        note(format_args!("the lease was not reused: {why}"));
    }
    if signals.borrow_and_update().count > 0 {
        return Ok(INTERRUPTED);
    }
    let Execution { stdin, stdout, stderr, process } = lease.exec(command).await?;
    let runtime = Handle::current();
    std::thread::spawn(move || takes_stdin.then(|| feed(&stdin, &runtime)));
    let errors = tokio::spawn(relay(stderr, io::stderr));
    let output = relay(stdout, io::stdout);
    let mut ended = std::pin::pin!(async {
        // As a pipe's writer would be ended, once its reader has gone.
        let written = output.await.inspect_err(|_| process.kill());
        let _ = errors.await;
        written.and(Ok(process.wait().await))
    });
    let ending = loop {
        tokio::select! {
            ending = &mut ended => break ending?,
            _ = signals.changed() => {}
        }
        if signals.borrow().count == 1 { process.interrupt() } else { process.kill() }
    };
    let exceeded = lease.exceeded().await;
    if exceeded.is_some() || matches!(ending, Ending::TimedOut | Ending::Signaled(_)) {
        // Children that left its process group must not live on in a parked sandbox.
        lease.restart().await?;
    }
    if let Some(exceeded) = exceeded {
        let message = format!("{exceeded}; give it more with --{}", exceeded.code());
        return Err(failure(FailureKind::Limit, &message));
    }
    match ending {
        Ending::Exited(code) => Ok(u8::try_from(code).unwrap_or(u8::MAX)),
        Ending::Signaled(signal) => Ok(u8::try_from(128 + signal).unwrap_or(u8::MAX)),
        Ending::TimedOut => {
            note("the command timed out; give it longer with --timeout");
            Ok(TIMED_OUT)
        }
        Ending::Lost => Err(Failure::sandbox(format!("the command {ending}"))),
    }
}

fn feed(input: &Input, runtime: &Handle) {
    let mut buffer = vec![0; 64 * 1024];
    while let Ok(read @ 1..) = io::stdin().read(&mut buffer) {
        if runtime.block_on(input.write(buffer[..read].to_vec())).is_err() {
            break;
        }
    }
}

async fn relay<W: Write + 'static>(mut output: Output, to: fn() -> W) -> io::Result<()> {
    while let Some(chunk) = output.chunk().await {
        spawn_blocking(move || to().write_all(&chunk).and_then(|()| to().flush())).await??;
    }
    Ok(())
}
