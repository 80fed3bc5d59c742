//! The names that Paperclip's ShoreGuard adapter 0.1.0 gives its sandboxes.
//!
//! They help that adapter's users find what it left behind. Different agents can
//! get the same name, so **never adopt or delete a sandbox because it matches**.
//! Many are not a valid [`SandboxName`](crate::SandboxName), hence the strings.

const PART_LEN: usize = 20;
const RUN_LEN: usize = 12;

/// The adapter's name for an agent's sandbox, or with `run_id` for one run's.
pub fn name(company: &str, agent: &str, run_id: Option<&str>) -> String {
    let base = format!("pc-{}-{}", part(company), part(agent));
    let Some(run_id) = run_id else { return base };
    let run: Vec<u16> =
        run_id.encode_utf16().filter(|&unit| unit != u16::from(b'-')).take(RUN_LEN).collect();
    format!("{base}-{}", String::from_utf16_lossy(&run))
}

/// How a name relates to an agent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Match<'a> {
    /// It is the name of the sandbox that the agent reuses.
    PerAgent,
    /// It has the form of a name for one of the agent's runs.
    PerRun {
        /// The start of the run's id, without hyphens.
        run: &'a str,
    },
}

/// Whether the adapter could have given `sandbox` to this agent.
///
/// A name cannot be split without knowing the agent: `pc-acme-qa-researcher` is
/// both the agent "QA researcher" and the run "researcher" of the agent "QA".
pub fn recognise<'a>(sandbox: &'a str, company: &str, agent: &str) -> Option<Match<'a>> {
    let rest = sandbox.strip_prefix(&name(company, agent, None))?;
    if rest.is_empty() {
        return Some(Match::PerAgent);
    }
    let run = rest.strip_prefix('-')?;
    let fits = (1..=RUN_LEN).contains(&run.encode_utf16().count()) && !run.contains('-');
    fits.then_some(Match::PerRun { run })
}

/// The adapter is JavaScript and works on UTF-16 units: an emoji gives two hyphens.
fn part(text: &str) -> String {
    let keep = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'.' | b'_');
    text.encode_utf16()
        .take(PART_LEN)
        .map(|unit| u8::try_from(unit).ok().filter(keep).unwrap_or(b'-'))
        .map(|byte| char::from(byte.to_ascii_lowercase()))
        .collect()
}
