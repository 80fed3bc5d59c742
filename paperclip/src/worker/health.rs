//! What this worker has last seen of each company's environments.

use std::collections::BTreeMap;
use std::time::{Duration, Instant, SystemTime};

use parking_lot::Mutex;
use sandlease_sandbox_core::rfc3339;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::task::JoinSet;

use super::{Params, Settings};
use crate::Board;

/// A board's key can expire at any time.
const CHECK_BOARD_EVERY: Duration = Duration::from_secs(30);

/// By company and environment.
type Environments = BTreeMap<(String, String), Environment>;

#[derive(Default)]
pub(super) struct Health(Mutex<Environments>);

#[derive(Default)]
struct Environment {
    /// Why its last sandbox could not be had.
    problem: Option<String>,
    /// Only a test looks inside a sandbox, so only another test replaces this.
    test: Option<Test>,
    /// What names its store, which others may share.
    store: Option<Settings>,
    store_problem: Option<String>,
    board: Option<Board>,
    board_problem: Option<String>,
    board_checked_at: Option<Instant>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Test {
    /// The pages test again if the environment was edited since.
    #[serde(with = "rfc3339")]
    at: SystemTime,
    problem: Option<String>,
    has_acp: Option<bool>,
}

impl Health {
    pub(super) fn note(
        &self,
        params: &Params,
        store: Option<Settings>,
        board: Option<Board>,
        problem: Option<String>,
        has_acp: Option<bool>,
    ) {
        if let Some(key) = params.company_id.clone().zip(params.environment_id.clone()) {
            let mut all = self.0.lock();
            let known = all.entry(key).or_default();
            let (problem, test) = match params.is_test() {
                true => (None, Some(Test { at: SystemTime::now(), problem, has_acp })),
                false => (problem, known.test.take()),
            };
            *known = Environment { problem, test, store, board, ..Environment::default() };
        }
    }

    pub(super) fn note_store(&self, store: &Settings, problem: Option<&String>) {
        for known in self.0.lock().values_mut().filter(|it| it.store.as_ref() == Some(store)) {
            known.store_problem = problem.cloned();
        }
    }

    pub(super) fn board(&self, company: &str, environment: &str) -> Option<Board> {
        self.0.lock().get(&(company.to_owned(), environment.to_owned()))?.board.clone()
    }

    /// The problem of each environment, by id: of one company, or of all.
    pub(super) async fn problems(&self, company: Option<&str>) -> BTreeMap<String, Option<String>> {
        let is_wanted = |key: &(String, String)| company.is_none_or(|it| it == key.0);
        let mut checks = JoinSet::new();
        for (key, known) in self.0.lock().iter_mut().filter(|(key, _)| is_wanted(key)) {
            let is_due = known.board_checked_at.is_none_or(|at| at.elapsed() > CHECK_BOARD_EVERY);
            if let Some(board) = known.board.clone().filter(|_| is_due) {
                known.board_checked_at = Some(Instant::now());
                let key = key.clone();
                checks.spawn(async move { (key, board.check().await.err()) });
            }
        }
        for (key, error) in checks.join_all().await {
            self.0.lock().entry(key).or_default().board_problem = error.map(|it| it.to_string());
        }
        let mut problems = BTreeMap::<_, Option<_>>::new();
        for (key, known) in self.0.lock().iter().filter(|(key, _)| is_wanted(key)) {
            let problem = problems.entry(key.1.clone()).or_default();
            let tested = known.test.as_ref().and_then(|it| it.problem.clone());
            let found = [&known.problem, &tested, &known.store_problem, &known.board_problem];
            *problem = problem.take().or(found.into_iter().flatten().next().cloned());
        }
        problems
    }

    /// The last test of each of a company's environments, by id.
    pub(super) fn tests(&self, company: &str) -> Value {
        let all = self.0.lock();
        let theirs = all.iter().filter(|(key, _)| key.0 == company);
        theirs.map(|(key, known)| (&key.1, json!(known.test))).collect()
    }

    /// The answer to `health`.
    pub(super) async fn summary(&self) -> Value {
        match self.problems(None).await.into_values().flatten().next() {
            Some(problem) => json!({"status": "degraded", "message": problem}),
            None => json!({"status": "ok"}),
        }
    }
}
