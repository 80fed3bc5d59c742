//! The rule of a review, with no I/O: one more run after a silent one, and then a person.

use serde::{Deserialize, Serialize};

const MAX_RUNS: usize = 2;

/// A reviewer's decision.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(tag = "decision", rename_all = "snake_case")]
pub enum ReviewDecision {
    /// The change does what the task asks.
    Approve {
        /// Why, in the reviewer's words.
        reasons: Vec<String>,
    },
    /// It must change first.
    RequestChanges {
        /// What is wrong, in the reviewer's words.
        reasons: Vec<String>,
    },
}

/// Where a review stands. Store it as JSON, and go on from it after a crash.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize, smart_default::SmartDefault)]
#[serde(tag = "state", rename_all = "snake_case")]
pub enum ReviewState {
    /// A reviewer is to be started.
    #[default]
    Due {
        /// How each earlier run ended.
        evidence: Vec<String>,
    },
    /// One is running. If its process has died, that run ended with no decision.
    Running {
        /// How each earlier run ended.
        evidence: Vec<String>,
    },
    /// The reviewer approved.
    Approved {
        /// Its reasons.
        reasons: Vec<String>,
    },
    /// The reviewer asked for changes.
    ChangesRequested {
        /// Its reasons.
        reasons: Vec<String>,
    },
    /// There is no decision, and there will be none without a person.
    Blocked {
        /// How each run ended, or why none could start.
        evidence: Vec<String>,
        /// What that person should do.
        next_action: String,
    },
}

/// What happened to a review.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReviewEvent {
    /// A reviewer is being started.
    Started,
    /// It decided.
    Decided(ReviewDecision),
    /// It ended without deciding, in this way.
    NoDecision(String),
    /// It could not be started, for this reason.
    CouldNotStart(String),
    /// The money ran out, in this way. Another try would find none either.
    OutOfMoney(String),
}

impl ReviewState {
    /// The state after `event`. One that does not fit the state changes nothing, so a final state
    /// is final, and a decision counts only from a run that was started.
    #[must_use]
    pub fn next(self, event: ReviewEvent) -> Self {
        let with = |evidence: Vec<String>, more| [evidence, vec![more]].concat();
        let blocked = |evidence, first: &str| Self::Blocked {
            evidence,
            next_action: format!("{first} and review again, or read the diff and decide yourself"),
        };
        match (self, event) {
            (Self::Due { evidence }, ReviewEvent::Started) => Self::Running { evidence },
            (
                Self::Due { evidence } | Self::Running { evidence },
                ReviewEvent::CouldNotStart(why),
            ) => blocked(with(evidence, why), "fix what kept the reviewer from starting"),
            (Self::Due { evidence } | Self::Running { evidence }, ReviewEvent::OutOfMoney(how)) => {
                blocked(with(evidence, how), "give it more money")
            }
            (Self::Running { .. }, ReviewEvent::Decided(decision)) => match decision {
                ReviewDecision::Approve { reasons } => Self::Approved { reasons },
                ReviewDecision::RequestChanges { reasons } => Self::ChangesRequested { reasons },
            },
            (Self::Running { evidence }, ReviewEvent::NoDecision(how)) => match with(evidence, how)
            {
                evidence if evidence.len() < MAX_RUNS => Self::Due { evidence },
                evidence => blocked(evidence, "choose another model or give it more room"),
            },
            (state, _) => state,
        }
    }

    /// Whether nothing more will happen.
    pub fn is_final(&self) -> bool {
        !matches!(self, Self::Due { .. } | Self::Running { .. })
    }

    /// Whether the change was approved. Nothing else counts as approval.
    pub fn is_approved(&self) -> bool {
        matches!(self, Self::Approved { .. })
    }
}
