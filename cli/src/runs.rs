//! `sandlease runs`, `show` and `logs`.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, SystemTime};

use sandlease::runner::{Records, RunList, RunRecord, RunStatus, Workspace};
use sandlease::sandbox::RunId;
use sandlease::stream_json::Decoder;

use crate::args::{Global, Logs, OneRun, Runs};
use crate::failure::{Failure, Outcome, SUCCESS};
use crate::leases::has_labels;
use crate::render;
use crate::terminal::{note, print, print_json, print_json_list, print_table_within, quoted};

const DEFAULT_COLUMNS: usize = 80;
/// As much of a random id as tells it from the others.
const SHORT_ID: usize = 8;

/// In a repository, `last` is that repository's.
pub(crate) fn resolve(records: &Records, name: &str) -> Result<RunId, Failure> {
    Ok(records.resolve_in(&Workspace::discover(".").unwrap_or_default(), name)?)
}

pub(crate) async fn runs(args: &Runs, global: &Global) -> Outcome {
    let now = SystemTime::now();
    let (records, mut is_failed) = (global.records()?, RunList::failed());
    let warn = |error: &_| note(format_args!("warning: {error}"));
    let runs: Box<dyn Iterator<Item = RunRecord>> = match &args.batch {
        Some(name) => {
            let mut list = global.runner()?.batch_runs(name).await?;
            if args.failed {
                list.keep_failed();
            }
            list.damaged.iter().for_each(warn);
            Box::new(list.runs.into_iter())
        }
        None => {
            let all = records.each(args.since.and_then(|age| now.checked_sub(age)))?;
            let all = all.filter_map(|it| it.inspect_err(warn).ok());
            Box::new(all.filter(|run| !args.failed || is_failed(run)))
        }
    };
    let runs = runs.filter(|it| has_labels(&it.labels, &args.label));
    if global.json {
        return Ok(print_json_list(runs).map(|()| SUCCESS)?);
    }
    let row = |run: &RunRecord| {
        let id = if run.has_generated_id() { short(&run.id) } else { &run.id };
        let task = run.earlier_prompts.first().or(run.prompt.as_ref());
        let mark = if run.resumes.is_some() { "(resumed) " } else { "" };
        let task = task.map(|it| mark.to_owned() + &render::one_line(it));
        let command = run.command.as_ref().map(|it| format!("$ {}", render::one_line(it)));
        let folder = || Some(run.workspace.as_ref()?.file_name()?.to_string_lossy().into());
        let cells = [
            Some(id.to_owned()),
            Some(format!("{} ago", brief(now.duration_since(run.started_at).unwrap_or_default()))),
            Some(status(run)),
            run.cost_usd.map(|usd| format!("${usd:.2}")),
            time_taken(run).map(brief),
            run.files_changed().map(|files| files.to_string()),
            run.task.clone().filter(|_| args.batch.is_some()).or_else(folder),
            task.or(command),
        ];
        cells.map(|cell| cell.unwrap_or_else(|| "-".to_owned()))
    };
    let columns = console::Term::stdout().size_checked().map_or(DEFAULT_COLUMNS, |it| it.1.into());
    let place = if args.batch.is_some() { "TASK" } else { "IN" };
    let header = ["RUN", "WHEN", "STATUS", "COST", "TIME", "FILES", place, "PROMPT"];
    let (rows, costs): (Vec<_>, Vec<_>) = runs.map(|run| (row(&run), run.cost_usd)).unzip();
    let total = costs.iter().flatten().fold(0.0, |sum, usd| sum + usd);
    let unknown = match costs.iter().filter(|it| it.is_none()).count() {
        0 => String::new(),
        count => format!(", and {count} of unknown cost"),
    };
    print_table_within(columns, header, rows)?;
    print(format_args!("{}, ${total:.4} in all{unknown}", render::count(costs.len(), "run")))?;
    Ok(SUCCESS)
}

pub(crate) fn short(id: &str) -> &str {
    id.get(..SHORT_ID).unwrap_or(id)
}

pub(crate) fn status(run: &RunRecord) -> String {
    let kind = run.error_kind.clone().filter(|_| run.status == RunStatus::Error);
    kind.unwrap_or_else(|| run.status.to_string())
}

fn time_taken(run: &RunRecord) -> Option<Duration> {
    let end = if run.status == RunStatus::Running { Some(SystemTime::now()) } else { run.ended_at };
    end?.duration_since(run.started_at).ok()
}

/// In its largest unit that gives two or more, such as `90s`, `14m` or `3d`.
pub(crate) fn brief(time: Duration) -> String {
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (size, unit) = units.into_iter().find(|it| time.as_secs() >= 2 * it.0).unwrap_or((1, 's'));
    format!("{}{unit}", time.as_secs() / size)
}

/// Which run it is, how it ended, and what its check and its review found.
fn verdict(run: &RunRecord) -> Vec<(&'static str, String)> {
    let why = run.cause().map(|why| format!(": {}", why.trim())).unwrap_or_default();
    let check = run.check.as_ref().map(|check| match check.exit_code {
        Some(0) => "passed".to_owned(),
        Some(code) => format!("failed with code {code}"),
        None => "did not finish".to_owned(),
    });
    let review = run.review.as_ref().map(|review| {
        review.refusal().map_or_else(|| format!("approved by {}", review.model), |it| it.1)
    });
    let id = Some(run.id.to_string());
    let lines =
        [("run", id), ("status", Some(status(run) + &why)), ("check", check), ("review", review)];
    lines.into_iter().filter_map(|(name, text)| Some((name, text?))).collect()
}

/// Further lines are indented, so that none can pass for a field of ours.
fn field(name: &str, text: &str) -> String {
    format!("{:11}{}", format!("{name}:"), text.trim_end().replace('\n', "\n           "))
}

/// Finds the run that `name` stands for, and says how it went.
pub(crate) fn introduce(name: &str, global: &Global) -> Result<RunId, Failure> {
    let records = global.records()?;
    let id = resolve(&records, name)?;
    match records.get(&id) {
        Ok(run) => verdict(&run).iter().for_each(|(name, text)| note(field(name, text))),
        Err(error) if error.kind() == sandlease::runner::ErrorKind::NotFound => {}
        Err(error) => note(format_args!("warning: {error}")),
    }
    Ok(id)
}

pub(crate) fn show(args: &OneRun, global: &Global) -> Outcome {
    let records = global.records()?;
    let run = records.get(&resolve(&records, &args.run)?)?;
    if global.json {
        print_json(&run)?;
        return Ok(SUCCESS);
    }
    let labels: Vec<_> = run.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    let changes = run.saved.as_ref().map(|_| &run.changes).map(|all| {
        let lines = all.iter().map(|change| format!("\n{change}"));
        let applied = match run.applied {
            true => ", applied",
            false if run.partly_applied => ", partly applied: `apply` finishes, `undo` takes back",
            false if all.is_empty() || run.status == RunStatus::Unknown => "",
            false => ", not applied",
        };
        format!("{}{applied}{}", all.len(), lines.collect::<String>())
    });
    let failed_check = run.check.as_ref().filter(|check| !check.is_success());
    let settings = run.settings.iter().flatten();
    let fields = [
        ("started", Some(render::time(run.started_at))),
        ("time", time_taken(&run).map(brief)),
        ("cost", Some(render::dollars(run.cost_usd))),
        ("harness", run.harness.clone()),
        ("model", run.model.clone()),
        ("provider", run.provider.clone()),
        ("sandbox", run.sandbox.clone()),
        ("workspace", run.workspace.as_ref().map(|it| it.display().to_string())),
        ("base", run.base.clone()),
        ("prepared", run.prepared.map(|it| it.to_string())),
        ("batch", run.batch.clone()),
        ("task", run.task.as_ref().zip(run.attempt).map(|(id, it)| format!("{id}, attempt {it}"))),
        ("branch", run.branch.clone()),
        ("company", run.company.clone()),
        ("agent", run.agent.clone()),
        ("issue", run.issue.clone()),
        ("labels", Some(labels.join(", "))),
        ("settings", Some(settings.map(|(key, value)| format!("{key}: {value}\n")).collect())),
        ("resumes", run.resumes.as_ref().map(Into::into)),
        ("denied", Some(run.denied_hosts.join(", "))),
        ("logs", run.transcript_cut.then(|| "cut short".to_owned())),
        ("changes", changes),
        ("command", run.command.clone()),
        ("prompt", run.prompt.clone()),
        ("answer", run.activity.summary.clone()),
        ("output", failed_check.map(|check| check.output.clone())),
    ];
    let fields = fields.into_iter().filter_map(|(name, text)| Some((name, text?)));
    let all = verdict(&run).into_iter().chain(fields);
    all.filter(|it| !it.1.is_empty()).try_for_each(|(name, text)| print(field(name, &text)))?;
    if run.has_failed() && run.prompt.is_some() && run.reviews.is_none() {
        note(format_args!("go on with: sandlease run --resume {}", quoted(&run.id)));
    }
    Ok(SUCCESS)
}

pub(crate) fn logs(args: &Logs, global: &Global) -> Outcome {
    let records = global.records()?;
    let id = records.get(&resolve(&records, &args.run)?)?.id;
    let transcript = records.transcript(&id)?;
    let transcript = if args.follow { transcript.follow() } else { transcript };
    let is_terminal = io::stdout().is_terminal();
    for line in Decoder::new().decode_reader(transcript) {
        let line =
            line.map_err(|error| Failure::sandbox(format!("cannot read the transcript: {error}")))?;
        match global.json {
            true if is_terminal => print(String::from_utf8_lossy(line.raw()))?,
            // Off a terminal the stream stays byte for byte.
            true => io::stdout().write_all(&[line.raw(), &b"\n"[..]].concat())?,
            false => render::line(&line).iter().try_for_each(print)?,
        }
    }
    if records.get(&id)?.transcript_cut {
        note("the transcript is cut here; the run went on");
    }
    Ok(SUCCESS)
}
