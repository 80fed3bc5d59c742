//! Reads a repository's refs and `HEAD`. For the one in a sandbox, `repository.sh` gives the format.

use std::collections::BTreeMap;
use std::io::BufRead;

use sandlease_sandbox_core::{Command, Lease};
use serde::{Deserialize, Serialize};

use super::exchange::{exchange, field, item};
use crate::Result;
use crate::git::{Git, ObjectId, records};
use crate::set::Raw;

const MAX_LIST: u64 = 64 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Head {
    /// `None` when detached.
    pub(super) branch: Option<Raw>,
    /// `None` before the first commit.
    pub(super) id: Option<ObjectId>,
}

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

    fn parse(input: &mut dyn BufRead) -> Result<Option<Self>> {
        if field(input, MAX_LIST)? != b"whole" {
            return Ok(None);
        }
        let head =
            Head { branch: item(input)?.map(Raw), id: ObjectId::parse(&field(input, MAX_LIST)?) };
        let refs = parse_refs(&field(input, MAX_LIST)?);
        let other_tips = named_ids(&field(input, MAX_LIST)?).collect();
        Ok(Some(Self { head, refs, other_tips }))
    }
}

/// Those of the host's repository.
pub(super) fn read_refs(git: &Git) -> Result<(BTreeMap<Raw, ObjectId>, Head)> {
    let format = "--format=%(objectname) %(refname)%(if)%(HEAD)%(then)%0a*%(refname)%(end)";
    let lines = git.call("for-each-ref refs/heads refs/tags refs/remotes").arg(format).run()?;
    let refs = parse_refs(&lines);
    if let Some(branch) = records(&lines, b'\n').find_map(|line| line.strip_prefix(b"*")) {
        let head = Head { branch: Some(Raw(branch.into())), id: refs.get(branch).cloned() };
        return Ok((refs, head));
    }
    Ok((refs, Head { branch: git.head_branch()?, id: git.resolve("HEAD")? }))
}

fn parse_refs(lines: &[u8]) -> BTreeMap<Raw, ObjectId> {
    named_ids(lines).filter_map(|(name, id)| Some((name, id?))).collect()
}

/// Reads lines of an id and a name.
fn named_ids(lines: &[u8]) -> impl Iterator<Item = (Raw, Option<ObjectId>)> {
    records(lines, b'\n').map(|line| {
        let mut parts = line.splitn(2, |&byte| byte == b' ');
        let id = parts.next().and_then(ObjectId::parse);
        (Raw(parts.next().unwrap_or_default().to_vec()), id)
    })
}
