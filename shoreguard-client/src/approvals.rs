use std::time::Duration;

use reqwest::Method;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::{
    NetworkRule, Result, Sandbox, check,
    http::Call,
    wire::{Page, open_enum},
};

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
    /// What is risky about it. A chunk with notes is [flagged](Flagged).
    #[serde(default)]
    pub security_notes: String,
    /// How often the connection was denied.
    #[serde(default)]
    pub hit_count: u64,
    /// When it was first denied, in milliseconds since 1970.
    #[serde(default)]
    pub first_seen_ms: u64,
    /// When it was last denied.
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

/// What [`Sandbox::approve_all`] does with chunks that have security notes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Flagged {
    /// Leaves them pending.
    Skip,
    /// Approves them too.
    Approve,
}

/// What [`Sandbox::approve_all`] did.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct BulkApproval {
    /// How many chunks it approved.
    #[serde(rename = "chunks_approved")]
    pub approved: u64,
    /// How many it left pending.
    #[serde(default, rename = "chunks_skipped")]
    pub skipped: u64,
}

/// One step in the life of a chunk.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct HistoryEntry {
    /// When, in milliseconds since 1970.
    pub timestamp_ms: u64,
    /// What happened, such as `approved`.
    pub event_type: String,
    /// The gateway's words for it.
    pub description: String,
    /// The chunk's id.
    pub chunk_id: String,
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
        until_loaded(self.call(Method::POST, &["approvals", chunk, "approve"])).json().await
    }

    /// Approves the pending chunks, and waits until the sandbox has loaded their rules.
    ///
    /// # Errors
    /// `Conflict` if the sandbox needs a quorum and the key is not an admin's, and `Pinned`.
    pub async fn approve_all(&self, flagged: Flagged) -> Result<BulkApproval> {
        let body = json!({"include_security_flagged": flagged == Flagged::Approve});
        until_loaded(self.call(Method::POST, &["approvals", "approve-all"]))
            .body(&body)
            .json()
            .await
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

    /// Forgets the pending chunks.
    ///
    /// # Errors
    /// `NotFound` if there is no such sandbox.
    pub async fn clear_chunks(&self) -> Result<()> {
        self.call(Method::POST, &["approvals", "clear"]).send().await.map(drop)
    }

    /// What has happened to its chunks.
    ///
    /// # Errors
    /// `NotFound` if there is no such sandbox.
    pub async fn approval_history(&self) -> Result<Vec<HistoryEntry>> {
        self.call(Method::GET, &["approvals", "history"]).json().await
    }
}

fn until_loaded(call: Call<'_>) -> Call<'_> {
    call.query("wait_loaded", true).held_for(LOAD_TIME)
}
