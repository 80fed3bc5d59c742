//! Change sets: what a run changed, stored on the host until a person applies it.

mod apply;
mod binary;
pub(crate) mod blobs;
mod branch;
pub(crate) mod change;
mod change_set;
pub(crate) mod commits;
pub(crate) mod content;
pub(crate) mod diff;
pub(crate) mod format;
pub(crate) mod guard;
pub(crate) mod hold;
mod journal;
mod object;
mod options;
mod pack;
mod patch;
pub(crate) mod path;
mod plan;
mod pool;
mod repository;
mod saved;
pub(crate) mod store;
mod swap;
pub(crate) mod tree;
mod undo;

pub use self::change::{Change, ChangeKind, Commit, HoldReason, Skipped};
pub use self::change_set::ChangeSet;
pub use self::format::SkipReason;
pub use self::options::{Applied, ApplyOptions};
pub use self::store::{ChangeLimits, ChangeStore, SavedRun};
pub use self::undo::Undone;
