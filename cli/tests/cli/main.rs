//! The `sandlease` binary, with real bubblewrap and the real Claude Code on a scripted model.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, clippy::panic)]

mod agent;
mod boxd;
mod changes;
mod exec;
mod fixture;
mod leases;
mod secrets;
mod settings;
mod shoreguard;
mod traps;
