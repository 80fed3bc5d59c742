//! The lines of a record after its first. The keys of each replace those of the lines before it.

use std::path::Path;

use sandlease_sandbox_core::{LeaseId, SandboxName};
use sandlease_stream_json::Tokens;
use serde::Serialize;

use super::Prepared;
use crate::{ChangeSet, Resumed, Reviewed, RunResult, StepOutput};

#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Entry<'a> {
    // The path is below the transcripts' folder, and has no extension.
    Transcript { transcript_path: &'a Path },
    TranscriptCut { transcript_cut: bool },
    Acquired { lease_id: &'a LeaseId, sandbox: &'a SandboxName, reused: bool },
    Prepared { prepared: Prepared },
    Copied { base: Option<&'a str>, merge: &'a Resumed },
    Spent { cost_usd: f64, tokens: Tokens },
    // What its budget has, for a run that died.
    Booked { cost_usd: f64 },
    Superseded { superseded: bool },
    Branched { branch: &'a str },
    Saved(&'a ChangeSet),
    Checked { check: &'a StepOutput },
    Denied { denied_hosts: &'a [String] },
    Estimated { cost_is_estimate: bool },
    Outcome(&'a RunResult),
    Reviewed { review: &'a Reviewed },
    Applied { applied: bool },
    Delivered { checked: Option<bool> },
    Failed { error_kind: &'a str, error_message: &'a str },
    Ended { ended_at: Option<String> },
}
