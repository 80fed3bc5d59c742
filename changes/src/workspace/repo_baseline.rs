//! The host's record of the repository in a sandbox.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::filter_shim::Pair;
use crate::git::records;
use crate::set::content::Digest;
use crate::set::format::ObjectId;
use crate::set::path::{Raw, TreePath};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(super) struct Head {
    /// `None` when detached.
    pub(super) branch: Option<Raw>,
    /// `None` before the first commit.
    pub(super) id: Option<ObjectId>,
}

/// What a sandbox was given of the repository.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct RepoBaseline {
    /// Commits that these do not lead to are the agent's.
    pub(super) tips: BTreeSet<ObjectId>,
    pub(super) refs: BTreeMap<Raw, ObjectId>,
    /// The host's `HEAD` when the sandbox's last followed it. It is set once the repository inside
    /// is complete.
    pub(super) head: Option<Head>,
    pub(super) shallow: BTreeSet<ObjectId>,
    pub(super) base: Option<ObjectId>,
    /// The latest that the filter shim has for each path.
    pub(super) pairs: BTreeMap<TreePath, Pair>,
    /// Whether none of the host's filters applied.
    pub(super) is_unfiltered: bool,
    /// Of the config, the attributes and the ignore rules inside.
    pub(super) settings: Option<Digest>,
}

/// Lines of an id and a name.
pub(super) fn parse_refs(lines: &[u8]) -> BTreeMap<Raw, ObjectId> {
    let parse = |line: &[u8]| {
        let space = line.iter().position(|&byte| byte == b' ')?;
        Some((Raw(line[space + 1..].to_vec()), ObjectId::parse(&line[..space])?))
    };
    records(lines, b'\n').filter_map(parse).collect()
}
