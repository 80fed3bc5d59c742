//! `sandlease shell`. The sandbox has a terminal of its own, and never a descriptor of the user's.

use std::io::{self, IsTerminal, Read};
use std::time::Duration;

use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};
use sandlease::runner::Task;
use sandlease::runner::settings::kinds::MAX_TIME;
use sandlease::sandbox::{Command, Execution};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};

use crate::failure::{Failure, Outcome};
use crate::terminal::note;
use crate::{Global, OneRun, changes, config, exec, runs, signals};

/// For the terminal's answers to what the sandbox printed last, which the user's shell must not read.
const ANSWER_TIME: Duration = Duration::from_millis(300);

pub(crate) async fn shell(args: &OneRun, global: &Global) -> Outcome {
    if !(io::stdin().is_terminal() && io::stdout().is_terminal()) {
        return Err(Failure::usage("`shell` needs a terminal; run it in one"));
    }
    let id = runs::introduce(&args.run, global)?;
    // Its work may still be in a sandbox, which only its own provider reaches.
    let _ = changes::fetch(&id, global, Default::default()).await;
    let mut config = config::load(global)?.with_setting("provider", "local")?.with_resume(&id)?;
    if config.clean || config.from.is_some() {
        config.from = config.records()?.get(&id)?.base.or(config.from);
    }
    (config.command_timeout, config.ask) = (MAX_TIME, false);
    config.check.iter().for_each(|check| note(format_args!("its check is: {check}")));

    let (rows, columns) = console::Term::stdout().size();
    let size = [rows, columns].map(|it| it.to_string());
    let command = Command::new("perl").args(["-e", include_str!("shell.pl")]).args(size);
    let signals = signals::count(2)?;
    let seen = signals.clone();
    let task = Task::command(command, move |execution| {
        let seen = seen.clone();
        Box::pin(async { attach(execution, seen).await.unwrap_or_else(note) })
    });
    let task = config.configure(task)?.with_default_env("PS1", r"(sandbox) \W \$ ");
    let task =
        std::env::var("TERM").into_iter().fold(task, |it, term| it.with_default_env("TERM", term));
    exec::follow(config.runner()?.start(task)?, signals).await
}

async fn attach(
    Execution { stdin, stdout, stderr, process }: Execution,
    mut signals: watch::Receiver<signals::Seen>,
) -> io::Result<()> {
    let (cooked, mut resized) = (tcgetattr(io::stdin())?, signal(SignalKind::window_change())?);
    let mut raw = cooked.clone();
    raw.make_raw();
    tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
    let (typed, mut keys) = mpsc::channel(16);
    std::thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(count @ 1..) = io::stdin().read(&mut buffer) {
            let _ = typed.blocking_send(buffer[..count].to_vec());
        }
    });
    let send = async {
        loop {
            let (kind, bytes) = tokio::select! {
                Some(keys) = keys.recv() => (b'k', keys),
                _ = resized.recv() => {
                    let (rows, columns) = console::Term::stdout().size();
                    (b'w', format!("{rows} {columns}").into_bytes())
                }
            };
            let _ = stdin
                .write([&[kind][..], &(bytes.len() as u16).to_be_bytes(), &bytes].concat())
                .await;
        }
    };
    let show = async {
        tokio::try_join!(exec::relay(stdout, io::stdout), exec::relay(stderr, io::stderr))
    };
    tokio::select! {
        _ = show => {}
        _ = signals.changed() => process.kill(),
        () = send => {}
    }
    drop(keys);
    tokio::time::sleep(ANSWER_TIME).await;
    Ok(tcsetattr(io::stdin(), OptionalActions::Flush, &cooked)?)
}
