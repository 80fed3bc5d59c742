//! `--ask`: connections wait for a decision, and a terminal prompts for it.

use std::fs::File;
use std::io::{self, BufRead, BufReader, IsTerminal};
use std::sync::Arc;
use std::time::Duration;

use sandlease::runner::Task;
use sandlease::sandbox::Target;
use sandlease::sandbox::approvals::Verdict;
use tokio::sync::{Mutex, mpsc};

use crate::terminal::note;

pub(crate) fn prompts() -> bool {
    io::stderr().is_terminal() && File::open("/dev/tty").is_ok()
}

pub(crate) fn prompt_if(is_asked: bool, mut task: Task) -> Task {
    if !is_asked {
        return task;
    }
    let (prompts, answers) = (prompts(), Arc::new(Mutex::new(None)));
    let approver = move |target: Target| {
        let answers = answers.clone();
        async move {
            if !prompts {
                note(format_args!("{target} waits for a decision; see `sandlease approvals list`"));
                return std::future::pending().await;
            }
            let mut terminal = answers.lock().await;
            let _quiet = crate::progress::pause();
            let (answers, is_unanswered) = terminal.get_or_insert_with(|| (read_terminal(), false));
            // What was typed before this question does not answer it.
            tokio::time::sleep(Duration::from_millis(100)).await;
            while answers.try_recv().is_ok() {}
            // An agent can withdraw a question and ask another, so a late "y" must not carry over.
            let yes = if std::mem::replace(is_unanswered, true) {
                note(format_args!(
                    "sandlease: that question is withdrawn. To let this run reach {target}, type that:"
                ));
                vec![target.to_string(), target.host().to_owned()]
            } else {
                note(format_args!("sandlease: let this run reach {target}? [y/N]"));
                vec!["y".to_owned(), "yes".to_owned()]
            };
            let answer = answers.recv().await.unwrap_or_default();
            *is_unanswered = false;
            if yes.contains(&answer.trim().to_lowercase()) { Verdict::Allow } else { Verdict::Deny }
        }
    };
    task.lease_mut().access.approver = Some(Arc::new(approver));
    task
}

fn read_terminal() -> mpsc::UnboundedReceiver<String> {
    let (lines, receiver) = mpsc::unbounded_channel();
    std::thread::spawn(move || {
        let terminal = BufReader::new(File::open("/dev/tty").ok()?);
        terminal.lines().map_while(Result::ok).try_for_each(|line| lines.send(line).ok())
    });
    receiver
}
