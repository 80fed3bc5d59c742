//! Workspaces, and their way into and out of a sandbox.

mod archive;
mod baseline;
mod bring_out;
mod checkpoint;
mod copy_extras;
mod copy_in;
mod differences;
mod exchange;
mod export;
mod extras;
mod fetch;
mod filters;
mod fingerprint;
mod folder;
mod given;
mod history;
mod ignores;
mod listing;
mod merge;
mod moved;
mod packs;
mod preamble;
mod quarantine;
mod relocate;
mod repository;
mod rewrite;
mod scan;
mod seen;
mod settings;
mod snapshot;
mod stamps;
mod stand_in;
mod strays;
mod tidy;

pub use self::checkpoint::Checkpoint;
pub use self::folder::Workspace;
