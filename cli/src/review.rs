use sandlease::runner::agent::harness_and_model;
use sandlease::runner::{Review, ReviewState, Reviewed};
use serde_json::json;

use crate::failure::{FAILED, Failure, Outcome, SUCCESS};
use crate::terminal::note;
use crate::{Flags, Global, changes, render, signals};

pub(crate) async fn review(run: &str, model: &str, flags: &Flags, global: &Global) -> Outcome {
    let config = flags.config(global)?;
    let records = config.records()?;
    let run = crate::runs::resolve(&records, run)?;
    let set = changes::fetch(&run, global, Default::default()).await?;
    let record = records.get(&run)?;
    let harness = harness_and_model(model, &[]).0.or(record.harness.as_deref());
    let config = config.with_setting("harness", harness)?;
    // The saved prompt takes the place of this one.
    let review = Review::of_saved(&config.task("Review")?, &record, set.clone(), model)?;
    let (runner, mut signals) = (config.runner()?, signals::count(2)?);
    let draining = runner.clone();
    tokio::spawn(async move {
        let _ = signals.changed().await;
        draining.drain(Default::default()).await
    });
    let announce = |state: &ReviewState| {
        if matches!(state, ReviewState::Running { .. }) {
            note(format_args!("{model} reviews the changes"));
        }
    };
    let reviewed = runner.review(review, announce).await;
    show(&reviewed);
    let mut json = json!({"status": "success", "run_id": run, "review": reviewed});
    let exit_code = reviewed.refusal().map_or(SUCCESS, |(kind, message)| {
        (json["status"], json["error_kind"]) = (json!("error"), json!(kind));
        json["error_message"] = json!(message);
        Failure { exit_code: FAILED, kind: kind.code(), message }.report(false)
    });
    changes::suggest(&set);
    global.report(json, || Ok(())).and(Ok(exit_code))
}

pub(crate) fn show(reviewed: &Reviewed) {
    note(format_args!("cost of the review: {}", render::dollars(reviewed.cost_usd)));
    if let ReviewState::Approved { reasons } = &reviewed.state {
        note(format_args!("the reviewer approves: {}", reasons.join("; ")));
    }
}
