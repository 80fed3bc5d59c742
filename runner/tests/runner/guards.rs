//! Budgets and the review's rule, with no agent.

use std::sync::Arc;

use sandlease_runner::ReviewEvent::{CouldNotStart, Decided, NoDecision, Started};
use sandlease_runner::{Budgets, Review, ReviewDecision, ReviewState};
use sandlease_sandbox_core::{Documents, LeaseStore, MemoryStore};
use serde_json::json;

#[tokio::test]
async fn a_budget_of_format_1_opens_whole() {
    let store: Arc<dyn LeaseStore> = Arc::new(MemoryStore::new().unwrap());
    let json = r#"{"name":"b","limit":5000000,"per_run":500000,"spent":1000000,"holds":[{"id":"1","amount":500000,"is_started":true}]}"#;
    store.write(|it: &mut dyn Documents| it.set("budget", "b", Some(json))).await.unwrap();
    let budget = Budgets::new(store).list().await.unwrap().remove(0);
    assert_eq!((budget.per_run_usd, budget.spent_usd, budget.available_usd), (0.5, 1.5, 3.5));
}

#[test]
fn every_path_of_a_review_keeps_its_rule() {
    let reasons = vec!["why".to_owned()];
    let events = [
        Started,
        Decided(ReviewDecision::Approve { reasons: reasons.clone() }),
        Decided(ReviewDecision::RequestChanges { reasons }),
        NoDecision("silent".into()),
        CouldNotStart("broken".into()),
    ];
    // A state's name and its evidence, then the same after each of the events above.
    let table = [
        ("due0", ["running0", "due0", "due0", "due0", "blocked1"]),
        ("running0", ["running0", "approved0", "changes_requested0", "due1", "blocked1"]),
        ("due1", ["running1", "due1", "due1", "due1", "blocked2"]),
        ("running1", ["running1", "approved0", "changes_requested0", "blocked2", "blocked2"]),
    ];
    let name = |state: &ReviewState| {
        let json = json!(state);
        assert_eq!(&serde_json::from_value::<ReviewState>(json.clone()).unwrap(), state);
        format!(
            "{}{}",
            json["state"].as_str().unwrap(),
            json["evidence"].as_array().map_or(0, Vec::len)
        )
    };
    let (mut seen, mut pending) = (Vec::new(), vec![ReviewState::default()]);
    while let Some(state) = pending.pop() {
        let next = events.clone().map(|event| state.clone().next(event));
        match table.iter().find(|row| row.0 == name(&state)) {
            Some(row) => assert_eq!(next.each_ref().map(name), row.1),
            None => assert!(state.is_final() && next.iter().all(|it| *it == state)),
        }
        assert_eq!(state.is_approved(), name(&state) == "approved0");
        seen.push(state);
        pending.extend(next.into_iter().filter(|it| !seen.contains(it)));
    }
    assert!(table.iter().all(|row| seen.iter().any(|state| name(state) == row.0)));
}

#[test]
fn the_builders_model_is_refused_under_any_of_its_names() {
    let builder = Some("claude-sonnet-4-5-20250929");
    for same in ["Sonnet", "sonnet[1m]", "claude-sonnet-4-5", ""] {
        assert!(Review::check_models(builder, same).is_err(), "{same}");
    }
    for other in ["opus", "claude-sonnet-4-6"] {
        assert!(Review::check_models(builder, other).is_ok(), "{other}");
    }
}
