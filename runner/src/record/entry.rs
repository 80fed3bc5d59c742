//! The lines of a record. The keys of each replace those of the lines before it.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use sandlease_sandbox_core::{LeaseId, RunId, SandboxName, rfc3339};
use sandlease_stream_json::Tokens;
use serde::Serialize;

use super::{Prepared, RunStatus};
use crate::settings::Stored;
use crate::{Attempt, ChangeSet, Resumed, Reviewed, RunResult, StepOutput};

#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Entry<'a> {
    Started {
        prompt: Option<&'a str>,
        command: Option<String>,
        earlier_prompts: &'a [String],
        resumes: Option<RunId>,
        reviews: Option<&'a RunId>,
        settings: Stored,
        workspace: Option<String>,
        labels: &'a BTreeMap<String, String>,
        company: Option<&'a str>,
        agent: Option<&'a str>,
        issue: Option<&'a str>,
        provider: &'a str,
        model: Option<&'a str>,
        cost_usd: Option<f64>,
        #[serde(flatten)]
        attempt: Option<&'a Attempt>,
    },
    /// In its place, for a change set from before there were records.
    Adopted {
        status: RunStatus,
        workspace: Option<String>,
        base: Option<&'a str>,
        #[serde(with = "rfc3339")]
        updated_at: SystemTime,
        #[serde(flatten)]
        changes: &'a ChangeSet,
    },
    /// The path is below the transcripts' folder, and has no extension.
    Transcript {
        transcript_path: &'a Path,
    },
    TranscriptCut {
        transcript_cut: bool,
    },
    Acquired {
        lease_id: &'a LeaseId,
        sandbox: &'a SandboxName,
        reused: bool,
    },
    Prepared {
        prepared: Prepared,
    },
    Copied {
        base: Option<&'a str>,
        merge: &'a Resumed,
    },
    Spent {
        cost_usd: f64,
        tokens: Tokens,
    },
    /// What its budget has, for a run that died.
    Booked {
        cost_usd: f64,
    },
    Superseded {
        superseded: bool,
    },
    Branched {
        branch: &'a str,
    },
    Saved(&'a ChangeSet),
    Checked {
        check: &'a StepOutput,
    },
    Denied {
        denied_hosts: &'a [String],
    },
    Result {
        #[serde(flatten)]
        result: &'a RunResult,
        cost_is_estimate: bool,
    },
    Reviewed {
        review: &'a Reviewed,
    },
    Applied {
        applied: bool,
    },
    Delivered {
        checked: Option<bool>,
    },
    Failed {
        error_kind: &'a str,
        error_message: &'a str,
    },
    Ended {
        #[serde(with = "rfc3339::optional")]
        ended_at: Option<SystemTime>,
    },
}
