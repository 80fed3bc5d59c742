//! A run's last steps: the review, the patch and the apply.

use std::fs::{self, File};
use std::path::Path;

use sandlease_stream_json::{FailureKind, Status};

use super::pipeline::{Pipeline, cancelled};
use super::{Report, RunEvent, Work, failure};
use crate::error::{Error, ErrorKind, Result, blocking};
use crate::{Applied, Change, ChangeSet, Remedy, Review, RunResult};

impl Pipeline {
    pub(super) async fn review(&mut self, report: &mut Report) {
        let model = self.task.api().and(self.task.settings.review.clone());
        let Some(model) = model.filter(|_| report.outcome.is_success()) else { return };
        // If this is cut short, only the review is missing, and a later one can take its place.
        self.recorder.mark_ended();
        let review = Review::of_report(&self.task, report, model);
        let events = &mut self.events;
        let on_state = |state: &_| events.send(RunEvent::Review(Clone::clone(state)));
        let (recorder, cancelled) = (&self.recorder, &self.canceller.work);
        let reviewed = self.runner.review_on_record(review, recorder, cancelled, on_state).await;
        if let Some((kind, message)) = reviewed.refusal() {
            overrule(&mut report.outcome, kind, message);
        }
        report.review = Some(reviewed);
    }

    pub(super) async fn deliver(&mut self, report: &mut Report) {
        report.delivered = self.patch_and_apply(report).await;
        // A command's result is its exit code.
        let fails = |error: &&Error| self.task.api().is_some() || error.kind() != ErrorKind::Held;
        if let Some(error) = report.delivered.as_ref().err().filter(fails)
            && report.outcome.is_success()
        {
            self.recorder.fail(error.code(), &error.to_string());
            let kind = failure::kind(error.code(), "the changes are saved; read their diff");
            overrule(&mut report.outcome, kind, error.to_string());
        }
    }

    async fn patch_and_apply(&mut self, report: &Report) -> Result<Option<Applied>> {
        let (settings, changes) = (&self.task.settings, report.changes.clone());
        let mut held = None;
        if let Some(path) = settings.patch.clone() {
            let (changes, is_whole) = (changes.clone(), settings.include_held);
            held = blocking(move || write_patch(&changes, &path, is_whole)).await?;
        }
        let is_idle = changes.is_empty() && changes.skipped().is_empty();
        if matches!(self.task.work, Work::Command(..))
            && self.task.is_kept()
            && !changes.is_incomplete()
            && (self.workspace.root().is_none() || is_idle)
        {
            self.runner.changes.remove(&self.id)?;
        }
        if let Some(held) = held {
            return Err(held);
        } else if !(settings.apply && self.task.api().is_some() && report.outcome.is_success()) {
            return Ok(None);
        } else if !self.canceller.may_apply.get_or_init(|| true) {
            return Err(cancelled("before its changes were applied"));
        }
        let (workspace, id) = (self.workspace.clone(), changes.run_id());
        let now = blocking(move || Ok::<_, Error>(workspace.checked_out())).await?;
        let refuse = |why: String| {
            let error =
                Error::new(ErrorKind::Conflict, format!("nothing was applied, because {why}"));
            Err(error.with_remedy(Remedy::Apply(id.clone())))
        };
        if now != self.checked_out {
            let [then, now] =
                [&self.checked_out, &now].map(|it| it.as_deref().unwrap_or("nothing"));
            return refuse(format!(
                "the run began on {then}, and {now} is checked out now; switch back, and apply the saved changes"
            ));
        } else if changes.lacks_dependency_edits() {
            return refuse(format!(
                "the agent edited installed packages, which stay behind ({:?}), and no lock file; \
                 if the rest works without that, apply the saved changes",
                changes.left_behind().first().map_or(Path::new(""), AsRef::as_ref)
            ));
        }
        let options = self.task.apply_options();
        self.recorder.set("ended_at", ());
        self.events.send(RunEvent::Applying);
        let applied = blocking(move || changes.apply(options)).await?;
        self.recorder.set("checked", applied.checked);
        Ok(Some(applied))
    }
}

/// Makes it a failure, though the agent's answer stands.
fn overrule(outcome: &mut RunResult, kind: FailureKind, message: String) {
    (outcome.status, outcome.error_kind) = (Status::Error, Some(kind));
    outcome.error_message = Some(message);
}

/// CI applies a patch unread, so held changes go to a file beside it. Gives the refusal for those.
fn write_patch(changes: &ChangeSet, path: &Path, is_whole: bool) -> Result<Option<Error>> {
    let write = |path: &Path, wanted: &dyn Fn(&Change) -> bool| {
        let file = File::create(path).map_err(|error| error.to_string());
        let written =
            file.and_then(|it| changes.write_diff_of(wanted, it).map_err(|it| it.to_string()));
        written.map_err(|why| {
            let message = format!("cannot write {path:?}: {why}; get the patch from the run");
            Error::new(ErrorKind::Storage, message)
                .with_remedy(Remedy::Fetch(changes.run_id().clone()))
        })
    };
    let is_held = |change: &Change| change.held && !is_whole;
    write(path, &|change| !is_held(change))?;
    let held: Vec<_> =
        changes.changes().iter().filter(|it| is_held(it)).map(|it| &it.path).take(20).collect();
    let mut beside = path.to_owned();
    beside.as_mut_os_string().push(".held");
    if held.is_empty() {
        // An earlier run's would be taken for a part of this one.
        let _ = fs::remove_file(beside);
        return Ok(None);
    }
    write(&beside, &is_held)?;
    let message = format!(
        "the patch lacks the held changes to {held:?}, which are in {beside:?}; review them, or include the held changes"
    );
    let remedy = Remedy::Changes(sandlease_changes::Remedy::IncludeHeld);
    Ok(Some(Error::new(ErrorKind::Held, message).with_remedy(remedy)))
}
