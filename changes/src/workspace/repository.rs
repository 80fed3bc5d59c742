//! Learns what the repository in a sandbox holds. `repository.sh` gives the format.

use std::collections::BTreeMap;
use std::io::BufRead;

use sandlease_sandbox_core::{Command, Lease};

use super::exchange::exchange;
use super::listing::{field, item};
use super::repo_baseline::{Head, parse_refs};
use crate::error::Result;
use crate::git::records;
use crate::set::format::ObjectId;
use crate::set::path::Raw;

const MAX_LIST: u64 = 64 << 20;

pub(super) struct Repository {
    pub(super) head: Head,
    pub(super) refs: BTreeMap<Raw, ObjectId>,
    /// Stashes, worktrees and detached heads that were left, each with its commit if it has one.
    pub(super) other_tips: Vec<(Raw, Option<ObjectId>)>,
}

impl Repository {
    /// `None` if it is broken or gone. `mode` is one of the script's; with `look`, the agent may be
    /// running.
    pub(super) async fn read(lease: &Lease, mode: &str) -> Result<Option<Self>> {
        let command = Command::shell(include_str!("repository.sh")).arg(mode);
        exchange(lease, "read the repository", command, |_| Ok(()), Self::parse).await
    }

    fn parse(input: &mut impl BufRead) -> Result<Option<Self>> {
        if field(input, MAX_LIST)? != b"whole" {
            return Ok(None);
        }
        let head =
            Head { branch: item(input)?.map(Raw), id: ObjectId::parse(&field(input, MAX_LIST)?) };
        let refs = parse_refs(&field(input, MAX_LIST)?);
        let tip = |line: &[u8]| {
            let mut parts = line.splitn(2, |&byte| byte == b' ');
            let id = parts.next().and_then(ObjectId::parse);
            (Raw(parts.next().unwrap_or_default().to_vec()), id)
        };
        let other_tips = records(&field(input, MAX_LIST)?, b'\n').map(tip).collect();
        Ok(Some(Self { head, refs, other_tips }))
    }
}
