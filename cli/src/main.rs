//! The `sandlease` command.

mod approvals;
mod args;
mod ask;
mod batch;
mod budget;
mod changes;
mod config;
mod exec;
mod failure;
mod flags;
mod grants;
mod leases;
mod parse;
mod probe;
mod progress;
mod render;
mod review;
mod run;
mod runs;
mod signals;
mod status;
mod terminal;

use std::io;
use std::os::fd::AsFd;
use std::process::ExitCode;

use args::{Cli, Command};
use clap::{CommandFactory, Parser};
use failure::{Failure, Outcome};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use self::args::Global;
use self::flags::Flags;

fn main() -> ExitCode {
    let cli = Cli::parse();
    let level = if cli.global.verbose { LevelFilter::DEBUG } else { LevelFilter::WARN };
    let logs = tracing_subscriber::fmt::layer().with_writer(io::stderr);
    // It would report a closed stderr there, with a panic.
    let logs = logs.log_internal_errors(false).without_time().with_target(false);
    // The clouds' crates log whole replies of their token servers.
    tracing_subscriber::registry()
        .with(logs)
        .with(Targets::new().with_target("sandlease", level))
        .init();

    // Linux takes milliseconds to enlarge the descriptor table once there are threads.
    drop((0..64).map(|_| io::stderr().as_fd().try_clone_to_owned()).collect::<Vec<_>>());

    // `exec` leaves stdout to its command.
    let json = cli.global.json && !matches!(cli.command, Command::Exec { .. });
    let done = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(2)
        .enable_all()
        .build()
        .map_err(|error| Failure::sandbox(format!("cannot start: {error}")))
        .and_then(|runtime| {
            let done = runtime.block_on(dispatch(cli));
            // A read of stdin may never return.
            runtime.shutdown_background();
            done
        });
    done.unwrap_or_else(|failure| failure.report(json)).into()
}

async fn dispatch(Cli { command, global }: Cli) -> Outcome {
    match command {
        Command::Run { prompt, flags } => run::run(prompt, &flags, &global).await,
        Command::Batch(args) => batch::batch(*args, &global).await,
        Command::Exec { flags, command } => exec::exec(command, &flags, &global).await,
        Command::Parse(args) => parse::parse(&args, &global),
        Command::Runs(args) => runs::runs(&args, &global).await,
        Command::Show(args) => runs::show(&args, &global),
        Command::Logs(args) => runs::logs(&args, &global),
        Command::Diff(args) => changes::diff(args, &global).await,
        Command::Apply(args) => changes::apply(args, &global).await,
        Command::Undo(args) => changes::undo(&args, &global),
        Command::Review { run, model, flags } => {
            review::review(&run, &model, &flags, &global).await
        }
        Command::Ls(args) => leases::ls(&args, &global).await,
        Command::Stop { id } => leases::stop(&id, &global).await,
        Command::Rm(args) => leases::rm(&args, &global).await,
        Command::Gc(args) => leases::gc(&args, &global).await,
        Command::Probe(flags) => probe::probe(&flags, &global).await,
        Command::Status => status::status(&global).await,
        Command::Approvals(args) => approvals::approvals(args, &global).await,
        Command::Grants(args) => grants::grants(args, &global).await,
        Command::Audit { after } => grants::audit(after, &global).await,
        Command::Budget { command } => budget::budget(command, &global).await,
        Command::Completions { shell } => completions(shell),
        Command::ManPages { folder } => {
            let write = |()| clap_mangen::generate_to(Cli::command(), &folder);
            let written = std::fs::create_dir_all(&folder).and_then(write);
            let wrong =
                |why| Failure::usage(format!("cannot write in {folder:?}: {why}; name another"));
            written.map(|()| failure::SUCCESS).map_err(wrong)
        }
        Command::Config { template: Some(provider), .. } => config::template(provider),
        Command::Config { file, .. } => config::check(file, global),
        #[cfg(feature = "paperclip")]
        Command::PaperclipInstall { url } => {
            let config = config::load_to_manage(&global)?;
            let missing =
                || Failure::usage("there is no state folder; set SANDLEASE_STATE_DIR or HOME");
            let folder = config.state_dir.ok_or_else(missing)?.join("paperclip-plugin");
            let (token, own) = (config.bridge.token.as_ref(), std::env::current_exe()?);
            sandlease::paperclip::install(&url, token, &folder, &own).await?;
            terminal::print(format!(
                "installed; go on at {url} under Settings, Plugins, sandlease"
            ))?;
            Ok(failure::SUCCESS)
        }
        #[cfg(feature = "paperclip")]
        Command::PaperclipWorker => {
            use sandlease::PaperclipEnvironments;
            use sandlease::paperclip::serve;
            let mut signals = signals::count(2)?;
            serve(PaperclipEnvironments, io::stdin(), io::stdout(), signals.changed()).await;
            Ok(failure::SUCCESS)
        }
    }
}

fn completions(shell: clap_complete::Shell) -> Outcome {
    // Into memory first, as the generator panics if stdout is closed.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "sandlease", &mut script);
    io::Write::write_all(&mut io::stdout(), &script)?;
    Ok(failure::SUCCESS)
}
