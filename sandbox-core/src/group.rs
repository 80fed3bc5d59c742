//! Commands as plain processes of this machine.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Stdio};
use std::sync::{Arc, OnceLock};

use rustix::process::{Pid, WaitId, WaitIdOptions, kill_process_group, waitid};
use tokio::sync::oneshot;

use crate::{Command, Ending, Execution, Sandbox, Signal};

/// A command and its children, for a provider that confines nothing. Dropping it kills them.
#[derive(Debug)]
pub struct ProcessGroup(Arc<Leader>);

impl ProcessGroup {
    /// Runs `command` **unconfined**, as this user, in the folders that `sandbox` names.
    ///
    /// It inherits no ignored or blocked signal, where `env` has `--default-signal`, as GNU's has
    /// since 8.31.
    ///
    /// # Errors
    /// If no process could be started. A missing program or folder is a failed command instead.
    pub fn spawn(sandbox: &Sandbox, command: &Command) -> io::Result<(Execution, Self)> {
        let mut child = shell()
            .args(["-c", r#"cd "$1" && shift && exec "$@""#, "sh"])
            .arg(command.get_cwd(&sandbox.workspace))
            .arg(command.get_program())
            .args(command.get_args())
            .env_clear()
            .envs([("PATH", "/usr/local/bin:/usr/bin:/bin"), ("HOME", &sandbox.home)])
            .envs(command.get_env())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .process_group(0)
            .spawn()?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let group = Self(Arc::new(Leader(child)));
        let ((stdin, stdout), stderr) = pipes.ok_or(io::ErrorKind::BrokenPipe)?;

        let (report, exit) = oneshot::channel();
        let (waited, signalled) = (group.0.clone(), group.0.clone());
        std::thread::Builder::new().spawn(move || report.send(waited.wait()))?;
        let execution = Execution::over_pipes(
            [stdin.into(), stdout.into(), stderr.into()],
            command.get_timeout(),
            async { exit.await.unwrap_or(Ending::Lost) },
            move |signal| signalled.signal(signal),
        )?;
        Ok((execution, group))
    }
}

/// A shell with every signal at its default.
///
/// A background job of a script ignores SIGINT. That survives `exec`, and no shell may undo it, so
/// an interrupt would do nothing. Undoing it here, after the fork, would take unsafe code.
fn shell() -> process::Command {
    static CAN_RESET: OnceLock<bool> = OnceLock::new();
    let reset = || {
        let mut env = process::Command::new("/usr/bin/env");
        env.args(["--default-signal", "/bin/sh"]);
        env
    };
    let can_reset = CAN_RESET.get().copied().or_else(|| {
        // A failure to start says nothing about `env`, so it is not remembered.
        let tried = reset().args(["-c", ":"]).env_clear().output().ok()?;
        Some(*CAN_RESET.get_or_init(|| tried.status.success()))
    });
    if can_reset == Some(true) { reset() } else { process::Command::new("/bin/sh") }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.0.signal(Signal::Kill);
    }
}

/// It is reaped last, so that the group's id is never another's.
#[derive(Debug)]
struct Leader(Child);

impl Leader {
    fn signal(&self, signal: Signal) {
        let signal = rustix::process::Signal::from_named_raw(signal.number());
        let _ = signal.map(|signal| kill_process_group(Pid::from_child(&self.0), signal));
    }

    fn wait(&self) -> Ending {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let leader = || waitid(WaitId::Pid(Pid::from_child(&self.0)), options);
        let Ok(Some(status)) = rustix::io::retry_on_intr(leader) else { return Ending::Lost };
        let signaled = status.terminating_signal().map(Ending::Signaled);
        status.exit_status().map(Ending::Exited).or(signaled).unwrap_or(Ending::Lost)
    }
}

impl Drop for Leader {
    fn drop(&mut self) {
        let _ = self.0.wait();
    }
}
