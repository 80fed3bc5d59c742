use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use futures::future::try_join_all;

use super::{Bench, HEARTBEAT, TIMEOUT, Verdict, cases, ensure_eq, kind};
use crate::{Command, Ending, ErrorKind};

const AWKWARD: &str = "-x 'a' \"b\" $(touch injected) `touch injected` \\ * ; é\n\tend\n";

fn noise(size: usize) -> Bytes {
    let step = |state: &u32| Some(state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223));
    std::iter::successors(Some(1), step).take(size).map(|state| state.to_be_bytes()[0]).collect()
}

fn heartbeat_and_wait() -> Command {
    Command::shell(format!("{HEARTBEAT}\nwait"))
}

cases!(
    async fn stdout_stderr_and_exit_code_stay_apart(bench: &Bench) -> Verdict {
        // 124 and 137 are how shells report a timeout and a kill; here they are plain exit codes.
        for code in [0, 3, 124, 137] {
            let command = Command::shell(format!("printf out; printf err >&2; exit {code}"));
            let captured = bench.exec(command).await?.capture("").await?;
            ensure_eq!(captured.ending, Ending::Exited(code))?;
            ensure_eq!(captured.stdout, b"out")?;
            ensure_eq!(captured.stderr, b"err")?;
        }
        Ok(())
    }

    async fn a_signal_is_not_an_exit_code(bench: &Bench) -> Verdict {
        let ending = bench.exec(Command::shell("kill -KILL $$")).await?.wait().await;
        ensure_eq!(ending, Ending::Signaled(9))
    }

    async fn a_missing_program_or_folder_fails_the_command(bench: &Bench) -> Verdict {
        let missing = bench.exec(Command::new("no-such-program")).await?.capture("").await?;
        ensure_eq!(missing.ending, Ending::Exited(127))?;
        ensure_eq!(String::from_utf8_lossy(&missing.stderr).contains("no-such-program"), true)?;
        let lost = bench.exec(Command::new("pwd").cwd("no-such-folder")).await?.capture("").await?;
        ensure_eq!(matches!(lost.ending, Ending::Exited(1..)), true)?;
        ensure_eq!(lost.stdout, b"")
    }

    async fn commands_start_in_the_workspace_with_a_home(bench: &Bench) -> Verdict {
        let expected = format!("{}\n{}\n", bench.sandbox.workspace, bench.sandbox.home);
        ensure_eq!(bench.sh(r#"ls -A; pwd; touch ~/file && echo "$HOME""#).await?, expected)?;
        ensure_eq!(bench.stdout(Command::new("pwd").cwd("/")).await?, "/\n")
    }

    async fn arguments_variables_and_paths_stay_text(bench: &Bench) -> Verdict {
        bench.stdout(Command::new("mkdir").arg("--").arg(AWKWARD)).await?;
        let script = r#"printf '%s|' "$1" "$2" "$VALUE" "${EMPTY-unset}" "${PWD##*/}"; ls -A"#;
        let command = Command::shell(script).args([AWKWARD, ""]).cwd(AWKWARD);
        let echoed = bench.stdout(command.env("VALUE", AWKWARD).env("EMPTY", "")).await?;
        ensure_eq!(echoed, format!("{AWKWARD}||{AWKWARD}||{AWKWARD}|"))?;
        ensure_eq!(bench.sh("ls injected 2> /dev/null; true").await?, "")
    }

    async fn variables_last_one_command(bench: &Bench) -> Verdict {
        let show = || Command::shell(r#"echo "${ONCE-unset}""#);
        ensure_eq!(bench.stdout(show().env("ONCE", "set")).await?, "set\n")?;
        ensure_eq!(bench.stdout(show()).await?, "unset\n")
    }

    async fn a_command_that_cannot_be_started_is_refused(bench: &Bench) -> Verdict {
        for command in [Command::new("true").env("A; touch x", ""), Command::new("true").arg("\0")]
        {
            let refusal = kind(bench.provider.exec(&bench.sandbox, command).await);
            ensure_eq!(refusal, Some(ErrorKind::InvalidInput))?;
        }
        Ok(())
    }

    async fn binary_input_and_output_arrive_whole(bench: &Bench) -> Verdict {
        let input = noise(5 << 20);
        let captured = bench.exec(Command::new("cat")).await?.capture(input.clone()).await?;
        let output = captured.into_stdout()?;
        ensure_eq!(output.len(), input.len())?;
        ensure_eq!(output == input, true)
    }

    async fn input_and_output_flow_while_the_command_runs(bench: &Bench) -> Verdict {
        let script = r#"echo; read -r word; printf '%s' "$word"; cat"#;
        let mut execution = bench.start(Command::shell(script)).await?;
        execution.stdin.write("x\n").await?;
        let reply = tokio::time::timeout(TIMEOUT, execution.stdout.chunk()).await?;
        ensure_eq!(reply.as_deref(), Some(&b"x"[..]))?;
        ensure_eq!(execution.wait().await, Ending::Exited(0))
    }

    async fn waiting_does_not_block_on_unread_output(bench: &Bench) -> Verdict {
        let script = "head -c 3000000 /dev/urandom && head -c 3000000 /dev/urandom >&2";
        let execution = bench.exec(Command::shell(script)).await?;
        ensure_eq!(tokio::time::timeout(TIMEOUT, execution.wait()).await?, Ending::Exited(0))
    }

    async fn a_timeout_ends_the_process_group_and_keeps_the_output(bench: &Bench) -> Verdict {
        let command = heartbeat_and_wait().timeout(Duration::from_secs(2));
        let captured = bench.exec(command).await?.capture("").await?;
        ensure_eq!(captured.ending, Ending::TimedOut)?;
        ensure_eq!(captured.stdout, b"started\n")?;
        ensure_eq!(bench.is_beating().await?, false)
    }

    async fn interrupt_lets_the_command_finish(bench: &Bench) -> Verdict {
        let script = "trap 'printf bye; exit 7' INT; echo; while :; do sleep 0.1; done";
        let execution = bench.start(Command::shell(script).timeout(TIMEOUT)).await?;
        execution.process.interrupt();
        let captured = execution.capture("").await?;
        ensure_eq!(captured.ending, Ending::Exited(7))?;
        ensure_eq!(captured.stdout, b"bye")
    }

    async fn kill_ends_the_process_group(bench: &Bench) -> Verdict {
        let execution = bench.start(heartbeat_and_wait().timeout(TIMEOUT)).await?;
        execution.process.kill();
        ensure_eq!(execution.wait().await, Ending::Signaled(9))?;
        ensure_eq!(bench.is_beating().await?, false)
    }

    async fn dropping_the_handle_ends_the_process_group(bench: &Bench) -> Verdict {
        drop(bench.start(heartbeat_and_wait()).await?);
        let start = tokio::time::Instant::now();
        while bench.is_beating().await? {
            if start.elapsed() > TIMEOUT / 4 {
                return Err("the command's child is still running".into());
            }
        }
        Ok(())
    }

    async fn commands_run_at_once(bench: &Bench) -> Verdict {
        // Each waits for all the others, so none ends unless all run.
        let script =
            r#"touch "here$1"; until [ "$(ls | wc -l)" -eq 8 ]; do sleep 0.1; done; echo "$1""#;
        let command = |index: u8| Command::shell(script).arg(index.to_string()).timeout(TIMEOUT);
        let outputs = try_join_all((0..8).map(|index| bench.stdout(command(index)))).await?;
        ensure_eq!(outputs.concat(), "0\n1\n2\n3\n4\n5\n6\n7\n")
    }

    async fn background_processes_outlive_their_command(bench: &Bench) -> Verdict {
        // The `sleep` holds stdout open, which must not hold up the command's end.
        let script = format!("sleep 300 & {HEARTBEAT}");
        ensure_eq!(tokio::time::timeout(TIMEOUT, bench.sh(&script)).await??, "started\n")?;
        ensure_eq!(bench.is_beating().await?, true)
    }

    async fn files_go_in_and_come_out(bench: &Bench) -> Verdict {
        let path = Path::new("new/folder").join(AWKWARD);
        let download = |path: &Path| bench.exec(Command::new("cat").arg(path));
        for content in [noise(300_000), Bytes::new()] {
            let upload = Command::upload(&bench.sandbox, &path, content.len());
            bench.exec(upload).await?.capture(content.clone()).await?.into_stdout()?;
            ensure_eq!(download(&path).await?.capture("").await?.into_stdout()? == content, true)?;
        }
        let missing = download(Path::new("missing")).await?.capture("").await?;
        ensure_eq!(kind(missing.into_stdout()), Some(ErrorKind::CommandFailed))
    }
);
