//! The runner's rules, on the memory provider and with a script in the place of Claude Code.
#![allow(clippy::unwrap_used, reason = "helpers of tests may panic too")]
#![recursion_limit = "256"]

mod deliver;
mod fixture;
mod guards;
mod model;
mod preparation;
mod resume;
mod runs;
mod settings;
mod spending;
mod steps;
mod unattended;
