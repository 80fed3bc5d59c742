/// A version of Claude Code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
#[display("{}.{}.{}", _0[0], _0[1], _0[2])]
pub struct ClaudeVersion([u32; 3]);

impl ClaudeVersion {
    /// The oldest that a run can use.
    pub const OLDEST: Self = Self([2, 1, 156]);
    pub(super) const TESTED: Self = Self([2, 1, 358]);
    /// On Foundry it does without a key. Before, it needs some, and sends the helper's beside it.
    pub(super) const KEYLESS: Self = Self([2, 1, 203]);
    /// It has `--system-prompt-snapshot`.
    pub(super) const SNAPSHOTS: Self = Self([2, 1, 257]);
    /// It has `--project-config-root`, and a resumed conversation's totals include earlier runs.
    pub(super) const CONFIG_ROOT: Self = Self([2, 1, 277]);
    /// Its retry watchdog leaves alone a reply that is marked as final, as the gate's are.
    pub(super) const WATCHDOG: Self = Self([2, 1, 311]);

    /// Reads the first line that starts as `2.1.358 (Claude Code)` does.
    pub fn parse(text: &str) -> Option<Self> {
        text.lines().find_map(|line| {
            let mut numbers = line.trim_start().split(|it: char| !it.is_ascii_digit());
            let mut next = || numbers.next()?.parse().ok();
            Some(Self([next()?, next()?, next()?]))
        })
    }

    /// If it is too old for a run: a message that says so.
    pub fn refusal(self) -> Option<String> {
        let oldest = Self::OLDEST;
        (self < oldest).then(|| format!("Claude Code {self} is too old; use {oldest} or later"))
    }
}
