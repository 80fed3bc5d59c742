//! `task.json`: what a later review needs to know of a run.

use serde::{Deserialize, Serialize};

use crate::ChangeStore;
use crate::changes::format::{self, Flush};
use crate::error::{Error, ErrorKind, Result};

const FILE: &str = "task.json";

#[derive(Serialize, Deserialize)]
pub(crate) struct Brief {
    pub(crate) prompt: String,
    /// The builder's.
    pub(crate) model: Option<String>,
}

impl Brief {
    pub(crate) fn save(&self, store: &ChangeStore, run_id: &str) -> Result<()> {
        format::write(&store.run_folder(run_id).join(FILE), self, Flush::No)
    }

    pub(super) fn load(store: &ChangeStore, run_id: &str) -> Result<Self> {
        format::read(&store.run_folder(run_id).join(FILE))?.ok_or_else(|| {
            let message = format!(
                "run {run_id:?} has no saved prompt to judge its changes by; read its diff yourself"
            );
            Error::new(ErrorKind::NotFound, message)
        })
    }
}
