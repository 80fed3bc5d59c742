//! What a later review needs to know of a run.

use serde::{Deserialize, Serialize};

/// It is the note of the run's change set.
#[derive(Serialize, Deserialize)]
pub(crate) struct Brief {
    pub(crate) prompt: String,
    /// The builder's.
    pub(crate) model: Option<String>,
}
