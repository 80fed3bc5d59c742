//! Change sets: what a run changed, stored on the host until a person applies it.

mod apply;
pub(crate) mod blobs;
mod branch;
pub(crate) mod change_set;
pub(crate) mod checked;
pub(crate) mod commits;
pub(crate) mod content;
pub(crate) mod diff;
pub(crate) mod format;
pub(crate) mod guard;
pub(crate) mod hold;
mod journal;
pub(crate) mod lineage;
mod pack;
pub(crate) mod path;
mod plan;
mod repository;
pub(crate) mod store;
mod swap;
pub(crate) mod text_merge;
pub(crate) mod tree;
mod undo;

pub use self::apply::{Applied, ApplyOptions};
pub(crate) use self::blobs::{Blobs, SNAPSHOT};
pub use self::change_set::{Change, ChangeKind, ChangeSet, Commit, HoldReason, Skipped};
use self::commits::Import;
pub use self::format::SkipReason;
pub use self::journal::Claim;
use self::journal::{Application, Journal, Replaced};
pub(crate) use self::lineage::{Delivered, Lineage};
use self::lineage::{RUN_TRAILER, SUBJECT};
use self::repository::{Hash, Repository};
pub use self::store::{ChangeLimits, ChangeStore, SavedRun};
pub use self::undo::Undone;
pub(crate) use self::{content::*, format::*, path::*, tree::*};
