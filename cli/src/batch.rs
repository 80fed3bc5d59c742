use std::io;
use std::path::Path;
use std::time::Instant;

use parking_lot::Mutex;
use sandlease::runner::{
    Batch, BatchEvent, BatchPlan, BatchReport, Credential, RunEvent, RunStatus, TaskList,
    TaskReport,
};
use sandlease::sandbox::RunId;

use crate::args::{self, Global};
use crate::failure::{FAILED, Failure, Outcome, SUCCESS};
use crate::render::{count, time};
use crate::runs::{self, short};
use crate::terminal::{note, print, print_table, quoted};
use crate::{ask, config, progress, render, run, signals};

const PROMPT_COLUMNS: usize = 60;
const LEAST_ID_COLUMNS: usize = 10;

pub(crate) async fn batch(args: args::Batch, global: &Global) -> Outcome {
    let mut config = args.flags.config(global)?;
    config::default_workspace(&mut config)?;
    if args.flags.has("includeHeld") && config.include_held && args.branches.is_none() {
        return Err(Failure::usage("--include-held needs --branches"));
    }
    let is_stdin = args.list == Path::new("-");
    let list =
        if is_stdin { TaskList::from_reader(io::stdin()) } else { TaskList::read(&args.list) };
    if args.dry_run {
        // It calls no model.
        config.credential.get_or_insert(Credential::ApiKey("unused".into()));
    }
    let template = ask::prompt_if(config.ask, config.task("Each task has its own.")?);
    let mut batch = Batch::new(list?, template).with_attempts(args.attempts);
    if args.branches.is_some() && !config.clean && config.from.is_none() {
        note("--branches implies --clean: the tasks start from HEAD, without uncommitted work");
    }
    batch = args.name.into_iter().fold(batch, Batch::with_name);
    batch = args.jobs.into_iter().fold(batch, Batch::with_jobs);
    batch = args.branches.into_iter().fold(batch, Batch::with_branches);
    batch = args.on_finish.into_iter().fold(batch, Batch::with_on_finish);
    batch = if args.retry_failed { batch.retry_failed() } else { batch };
    let runner = config.runner()?;
    if args.dry_run {
        let plan = runner.plan_batch(&batch).await?;
        return global.report(&plan, || print_plan(&plan));
    }

    let signals = signals::count(2)?;
    tokio::spawn(run::drain_on_signal(signals, runner.clone(), batch.canceller(), config.drain));
    let (board, waiting) = (Mutex::new(Board::default()), progress::show("queueing the tasks"));
    let report = runner.run_batch(&batch, |event| board.lock().show(event)).await?;
    drop(waiting);
    global.report(&report, || print_report(&report))?;
    advise(&report);
    Ok(if report.is_success() { SUCCESS } else { FAILED })
}

#[derive(Default)]
struct Board {
    running: Vec<Running>,
    left: usize,
    spent_usd: f64,
}

struct Running {
    id: RunId,
    name: String,
    step: &'static str,
    cost_usd: f64,
    since: Instant,
}

impl Board {
    fn show(&mut self, event: BatchEvent<'_>) {
        match event {
            BatchEvent::Queued(plan) => {
                self.left = plan.tasks.iter().filter(|task| task.attempts > 0).count();
                note(introduce(plan));
            }
            BatchEvent::Started { run, attempt, is_resume } => {
                let name = match attempt.attempt {
                    1 => attempt.task.clone(),
                    number => format!("{} (attempt {number})", attempt.task),
                };
                let how = if is_resume { "resumed" } else { "started" };
                note(format_args!("{name}: {how} as run {}", short(run)));
                let (id, step, since) = (run.clone(), "starting the sandbox", Instant::now());
                self.running.push(Running { id, name, step, cost_usd: 0.0, since });
            }
            BatchEvent::Run { run, event } => {
                let Some(it) = self.running.iter_mut().find(|it| it.id == *run) else { return };
                // The other steps' output would be interleaved, and is on record.
                if let RunEvent::Output(lines) = event
                    && Some(it.step) == run::step_from(&RunEvent::Preparing)
                {
                    note(lines.trim_end_matches(['\r', '\n']));
                }
                it.step = run::step_from(event).unwrap_or(it.step);
            }
            BatchEvent::Spent { run, cost_usd } => {
                let Some(it) = self.running.iter_mut().find(|it| it.id == *run) else { return };
                it.cost_usd = cost_usd;
            }
            BatchEvent::Ended(run) => {
                self.spent_usd += run.total_cost_usd().unwrap_or(0.0);
                for Running { name, since, .. } in self.running.extract_if(.., |it| it.id == run.id)
                {
                    let cost = run.total_cost_usd().map(|usd| format!("${usd:.2}"));
                    let cost = cost.unwrap_or_else(|| render::dollars(None));
                    let taken = runs::brief(since.elapsed());
                    note(format_args!("{name}: {}, {cost}, {taken}", runs::status(run)));
                }
            }
            BatchEvent::Finished(_) => self.left = self.left.saturating_sub(1),
            BatchEvent::Printed(text) => note(text.trim_end()),
            BatchEvent::Waiting(until) => {
                note(format_args!("waiting until {} for the usage limit to reset", time(until)));
            }
            _ => {}
        }
        let row = |it: &Running| {
            let name = console::pad_str(&it.name, 32, console::Alignment::Left, Some("…"));
            (format!("  {name} ${:.2}  {}", it.cost_usd, it.step), it.since)
        };
        progress::set_rows(self.running.iter().map(row).collect());
        let total = self.running.iter().fold(self.spent_usd, |sum, it| sum + it.cost_usd);
        progress::set_detail(&format!("{} left, ${total:.2} so far", count(self.left, "task")));
    }
}

fn introduce(plan: &BatchPlan) -> String {
    let open = count(plan.tasks.iter().filter(|task| task.attempts > 0).count(), "task");
    let most =
        plan.max_cost_usd.map_or("with no cap".to_owned(), |usd| format!("for at most ${usd:.2}"));
    let mut text = format!("batch {}: {open} to run, {} at a time, {most}", plan.name, plan.jobs);
    if let Some(time) = plan.began_at.map(time) {
        text += &format!("\nit goes on from the files of {time}; --name starts another batch");
    }
    text
}

fn print_plan(plan: &BatchPlan) -> io::Result<()> {
    let rows = plan.tasks.iter().map(|task| {
        let prompt = console::truncate_str(&render::one_line(&task.prompt), PROMPT_COLUMNS, "…")
            .into_owned();
        let most = task.max_cost_usd.map_or("no cap".to_owned(), |usd| format!("${usd:.2}"));
        [task.id.clone(), task.attempts.to_string(), most, prompt]
    });
    print_table(["TASK", "ATTEMPTS", "AT MOST", "PROMPT"], rows)?;
    print(introduce(plan))
}

fn print_report(report: &BatchReport) -> io::Result<()> {
    let row = |task: &TaskReport| {
        let result = match (&task.error_kind, task.status) {
            (Some(kind), RunStatus::Error) => kind.clone(),
            (_, RunStatus::Success) if task.files_changed == Some(0) => "unchanged".to_owned(),
            _ if task.checked == Some(false) => "unchecked".to_owned(),
            (_, status) => status.to_string(),
        };
        let none = if result == "held" { "none without --include-held" } else { "-" };
        let cost = format!("${:.2}", task.cost_usd.unwrap_or(0.0));
        let branch = task.branch.as_deref().unwrap_or(none).to_owned();
        [task.id.clone(), result, task.attempts.to_string(), cost, branch]
    };
    let mut rows: Vec<_> = report.tasks.iter().map(row).collect();
    // An id gives way to its branch, which repeats it.
    let widest = |at: usize| rows.iter().map(|row| row[at].len()).fold("RESULT".len(), usize::max);
    let taken = widest(1) + widest(3) + widest(4) + "  ATTEMPTS      ".len();
    if let Some((_, columns)) = console::Term::stdout().size_checked() {
        let width = usize::from(columns).saturating_sub(taken).max(LEAST_ID_COLUMNS);
        rows.iter_mut().for_each(|it| it[0] = console::truncate_str(&it[0], width, "…").into());
    }
    print_table(["TASK", "RESULT", "ATTEMPTS", "COST", "BRANCH"], &rows)?;
    let passed = report.tasks.iter().filter(|task| task.status == RunStatus::Success).count();
    let all = count(rows.len(), "task");
    print(format_args!("{passed} of {all} succeeded, ${:.4} in all", report.cost_usd))
}

fn advise(report: &BatchReport) {
    let mut has_failures = false;
    for task @ TaskReport { id, .. } in &report.tasks {
        if let Some(error) = &task.on_finish_error {
            note(format_args!(
                "{id}: --on-finish failed ({error}); the same command runs it again"
            ));
        }
        if let Some(run) = task.run_id.as_deref().filter(|_| task.status == RunStatus::Error) {
            let why = render::one_line(task.error_message.as_deref().unwrap_or_default());
            note(format_args!("{id}: {why} (run {})", short(run)));
            has_failures |= task.error_kind.as_deref() != Some("held");
        }
    }
    if has_failures {
        note("look with `sandlease show RUN`; --retry-failed resumes them");
    }
    if let Some(why) = &report.stopped {
        note(format_args!("the batch stopped: {why}\nthe same command goes on with the rest"));
    }
    note(format_args!("its runs: sandlease runs --batch {}", quoted(&report.name)));
}
