//! Workspaces and change sets, against real git and a provider that really runs commands.
#![allow(clippy::unwrap_used, reason = "helpers of tests may panic too")]

mod apply;
mod branch;
mod bring_out;
mod checkpoint;
mod copy_in;
mod diff;
mod extras;
mod files;
mod fixture;
mod history;
mod hold;
mod random;
mod restore;
mod reuse;
mod store;
mod undo;
