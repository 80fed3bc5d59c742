use std::time::Duration;

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::wire::{Page, open_enum};
use crate::{NetworkRule, Result, Sandbox, check};

/// How long the server waits for a sandbox to load an approved rule.
const LOAD_TIME: Duration = Duration::from_secs(30);

/// A draft chunk: a rule that the gateway proposes since a connection was denied.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Chunk {
    /// Its id.
    pub id: String,
    /// What was decided.
    pub status: ChunkStatus,
    /// The rule that approving adds.
    #[serde(default)]
    pub proposed_rule: NetworkRule,
    /// The program that was denied.
    #[serde(default)]
    pub binary: String,
    /// Why the rule is proposed.
    #[serde(default)]
    pub rationale: String,
    /// What is risky about it. Empty if nothing is.
    #[serde(default)]
    pub security_notes: String,
    /// How often the connection was denied.
    #[serde(default)]
    pub hit_count: u64,
    /// When it was last denied, in milliseconds since 1970.
    #[serde(default)]
    pub last_seen_ms: u64,
}

open_enum! {
    /// What was decided about a chunk.
    ChunkStatus {
        /// Nothing yet.
        Pending = "pending",
        /// Its rule was added to the policy.
        Approved = "approved",
        /// It was turned down.
        Rejected = "rejected",
    }
}

/// What an approval brought about.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(untagged)]
#[must_use = "a vote short of its quorum approves nothing"]
pub enum Approval {
    /// The rule is in force.
    Applied {
        /// The version of the policy that has it.
        policy_version: u64,
    },
    /// The vote was counted, and the rule is not in force.
    Voted {
        /// The votes so far.
        votes: u32,
        /// The quorum.
        needed: u32,
    },
}

impl Sandbox {
    /// Its chunks, decided or not.
    ///
    /// # Errors
    /// `NotFound` if there is no such sandbox.
    pub async fn chunks(&self) -> Result<Vec<Chunk>> {
        Ok(self.call(Method::GET, &["approvals"]).json::<Page<_>>().await?.items)
    }

    /// Approves a chunk, and waits until the sandbox has loaded its rule.
    ///
    /// # Errors
    /// `NotFound` for an unknown chunk, `Conflict` if it is approved already, and `Pinned`.
    pub async fn approve(&self, chunk: &str) -> Result<Approval> {
        let call = self.call(Method::POST, &["approvals", chunk, "approve"]);
        call.query("wait_loaded", true).held_for(LOAD_TIME).json().await
    }

    /// Turns a chunk down, for a reason of up to 1000 characters.
    ///
    /// # Errors
    /// `NotFound` for an unknown chunk.
    pub async fn reject(&self, chunk: &str, reason: &str) -> Result<()> {
        check::at_most("characters in the reason", reason.chars().count(), 1000)?;
        let call = self.call(Method::POST, &["approvals", chunk, "reject"]);
        call.body(&json!({"reason": reason})).send().await.map(drop)
    }

    /// Takes an approved chunk's rule out of the policy, and makes the chunk pending again.
    ///
    /// # Errors
    /// `NotFound` for an unknown chunk. `Conflict` if it is not approved.
    pub async fn undo(&self, chunk: &str) -> Result<()> {
        self.call(Method::POST, &["approvals", chunk, "undo"]).send().await.map(drop)
    }
}
