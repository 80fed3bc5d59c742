//! Which Claude Code a sandbox has.

use std::time::Duration;

use sandlease_sandbox_core::Lease;

use crate::command_with_env;
use crate::error::Result;

const ASK: &str = r#"exec "${SANDLEASE_CLAUDE:-claude}" --version"#;
const ASK_TIME: Duration = Duration::from_secs(60);

/// A version of Claude Code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{}.{}.{}", _0[0], _0[1], _0[2])]
pub struct ClaudeVersion([u32; 3]);

impl ClaudeVersion {
    /// The oldest that a run can use.
    pub const OLDEST: Self = Self([2, 1, 156]);
    /// The latest that is tested.
    pub(super) const TESTED: Self = Self([2, 1, 358]);
    /// It has `--system-prompt-snapshot`.
    pub(super) const SNAPSHOTS: Self = Self([2, 1, 257]);
    /// It has `--project-config-root`, and a resumed conversation's totals include earlier runs.
    pub(super) const CONFIG_ROOT: Self = Self([2, 1, 277]);
    /// Its retry watchdog leaves alone a reply that is marked as final, as the gate's are.
    pub(super) const WATCHDOG: Self = Self([2, 1, 311]);

    /// Reads the start of a text such as `2.1.358 (Claude Code)`.
    pub fn parse(text: &str) -> Option<Self> {
        let mut numbers = text.trim_start().split(|it: char| !it.is_ascii_digit());
        let mut next = || numbers.next()?.parse().ok();
        Some(Self([next()?, next()?, next()?]))
    }

    /// If it is too old for a run: a message that says so.
    pub fn refusal(self) -> Option<String> {
        let oldest = Self::OLDEST;
        (self < oldest).then(|| format!("Claude Code {self} is too old; use {oldest} or later"))
    }

    /// That of a sandbox's Claude Code, for an agent with this `PATH`. `None` if there is none, or
    /// it does not say.
    ///
    /// # Errors
    /// If the sandbox runs no commands.
    pub async fn of(lease: &Lease, path: Option<&str>) -> Result<Option<Self>> {
        let ask = command_with_env("sh", path.map(|path| ("PATH", path))).args(["-c", ASK]);
        let said = lease.output(ask.timeout(ASK_TIME)).await?.stdout;
        Ok(String::from_utf8_lossy(&said).lines().find_map(Self::parse))
    }
}
