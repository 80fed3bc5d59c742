//! Learns what the repository in a sandbox holds. `repository.sh` gives the format.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, Read};

use sandlease_sandbox_core::{Command, Lease};

use super::exchange::exchange;
use super::git::{id_lines, records};
use super::history::{Head, parse_refs};
use super::listing::{field, item};
use crate::changes::blobs::{Blobs, Content};
use crate::changes::format::ObjectId;
use crate::changes::path::Raw;
use crate::error::{Context, Result};

const MAX_LIST: u64 = 64 << 20;

pub(super) struct Repository {
    pub(super) head: Head,
    pub(super) refs: BTreeMap<Raw, ObjectId>,
    pub(super) head_is_new: bool,
    /// New commits that only other branches lead to.
    pub(super) elsewhere: BTreeSet<ObjectId>,
    /// `None` if there are no new commits, or too much of them.
    pub(super) bundle: Option<Content>,
}

impl Repository {
    /// `None` if it is broken or gone.
    pub(super) async fn read(lease: &Lease) -> Result<Option<Self>> {
        let command = Command::shell(include_str!("repository.sh")).arg("refs");
        exchange(lease, "read the repository", command, |_| Ok(()), Self::parse).await
    }

    /// Also stores a bundle of the commits that `known` do not lead to.
    pub(super) async fn read_commits(
        lease: &Lease,
        known: &BTreeSet<ObjectId>,
        blobs: Blobs,
        limit: u64,
    ) -> Result<Option<Self>> {
        let command = Command::shell(include_str!("repository.sh")).arg("commits");
        let known = id_lines("^", known);
        exchange(
            lease,
            "read the repository",
            command,
            move |stdin| stdin.write_all(known.as_bytes()).on("write to", "the sandbox"),
            move |input| {
                let Some(mut found) = Self::parse(input)? else { return Ok(None) };
                found.head_is_new = item(input)?.is_some();
                found.elsewhere =
                    records(&field(input, MAX_LIST)?, b'\n').filter_map(ObjectId::parse).collect();
                if found.head_is_new || !found.elsewhere.is_empty() {
                    let bundle = blobs.put(input.take(limit.saturating_add(1)));
                    found.bundle =
                        Some(bundle.on("write in", blobs.folder())?).filter(|it| it.size <= limit);
                }
                Ok(Some(found))
            },
        )
        .await
    }

    fn parse(input: &mut impl BufRead) -> Result<Option<Self>> {
        if field(input, MAX_LIST)? != b"whole" {
            return Ok(None);
        }
        let head =
            Head { branch: item(input)?.map(Raw), id: ObjectId::parse(&field(input, MAX_LIST)?) };
        let refs = parse_refs(&field(input, MAX_LIST)?);
        Ok(Some(Self { head, refs, head_is_new: false, elsewhere: BTreeSet::new(), bundle: None }))
    }
}
