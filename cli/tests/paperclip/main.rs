//! The plugin in a real Paperclip, with the real Claude Code on a scripted model.
#![cfg(target_os = "linux")]
#![allow(clippy::unwrap_used, clippy::panic, clippy::print_stdout)]

mod board;
mod browser;
mod company;
mod docker;
#[allow(dead_code, reason = "the rest is for the `cli` tests")]
#[path = "../cli/fixture.rs"]
mod fixture;
mod leases;
mod logins;
mod pages;
mod runs;
