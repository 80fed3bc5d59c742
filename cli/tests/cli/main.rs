//! The `sandlease` binary, with real bubblewrap and the real Claude Code on a scripted model.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, clippy::panic)]

mod agent;
mod boxd;
mod bridge;
mod caches;
mod caps;
mod changes;
mod company;
mod containers;
mod delivery;
mod engines;
mod environment;
mod exec;
mod fixture;
mod gateway;
mod guide;
mod instructions;
mod kept;
mod kubernetes;
mod leases;
mod money;
mod network;
mod outages;
mod prepare;
mod records;
mod registry;
mod resume;
mod secrets;
mod settings;
mod shoreguard;
mod steps;
mod toolchains;
mod traps;
mod unattended;
mod worker;
