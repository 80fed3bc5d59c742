//! `sandlease review`.

use sandlease::runner::{Review, ReviewState, Task};
use serde_json::json;

use crate::{
    args::{self, Global},
    changes, config,
    failure::{Outcome, SUCCESS},
    run::check_review,
    signals,
    terminal::{note, print_json},
};

pub(crate) async fn review(args: args::Review, global: &Global) -> Outcome {
    let mut config = config::load(global)?;
    let records = config.records()?;
    let run = records.resolve(&args.run)?;
    let set = changes::fetch(&run, global, Default::default()).await?;
    config.claude = args.claude;
    // The saved prompt takes the place of this one.
    let task = args.budget.iter().fold(config.task("Review")?, Task::with_budget);
    let review = Review::of_saved(&task, &records.get(&run)?, set.clone(), &args.model)?;
    let (runner, mut signals) = (config.runner()?, signals::count(2)?);
    let draining = runner.clone();
    tokio::spawn(async move {
        let _ = signals.changed().await;
        draining.drain(Default::default()).await
    });
    let show = |state: &ReviewState| {
        if matches!(state, ReviewState::Running { .. }) {
            note(format_args!("{} reviews the changes", args.model));
        }
    };
    let mut json = json!({"status": "success", "run_id": run});
    let exit_code = match check_review(runner.review(review, show).await, &mut json) {
        Ok(()) => SUCCESS,
        Err(failure) => {
            (json["status"], json["error_kind"]) = (json!("error"), json!(failure.kind));
            json["error_message"] = json!(failure.message);
            failure.report(false)
        }
    };
    changes::suggest(&set);
    if global.json {
        print_json(&json)?;
    }
    Ok(exit_code)
}
