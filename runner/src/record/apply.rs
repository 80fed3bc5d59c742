//! Applies a run's changes with what its record knows, and writes their commit's message.

use super::{Records, RunRecord};
use crate::{Applied, ApplyOptions, ChangeSet, Result};

const MAX_SUBJECT: usize = 72;
/// A pull request's text takes 65,536 characters.
const MAX_BODY: usize = 60_000;

impl Records {
    /// As [`ChangeSet::apply`]. On a branch, the commit has the start of the prompt as its subject
    /// and the agent's summary as its body, unless a message is given. The branch may be the one
    /// that the run started from, and the record names it.
    ///
    /// # Errors
    /// As `ChangeSet::apply`.
    pub fn apply(&self, set: &ChangeSet, mut options: ApplyOptions) -> Result<Applied> {
        let run = self.get(set.run_id()).unwrap_or_default();
        let from = run.settings.as_ref().and_then(|it| it.get("from")?.as_str());
        let from = from.map(|it| it.strip_prefix("refs/heads/").unwrap_or(it));
        if from.is_some() && from == options.branch.as_deref() {
            options = options.following_up();
        }
        if let Some(message) = message(&run).filter(|_| options.message.is_none()) {
            options = options.with_message(message);
        }
        let branch = options.branch.clone().filter(|_| !options.is_dry_run);
        let applied = set.apply(options)?;
        branch.iter().for_each(|branch| self.reopen(set.run_id()).set("branch", branch));
        Ok(applied)
    }
}

fn message(run: &RunRecord) -> Option<String> {
    let prompt = defused(run.earlier_prompts.first().or(run.prompt.as_ref())?);
    let mut lines = prompt.lines().map(|line| line.trim_start_matches(['#', '>', '-', '*', ' ']));
    let line = lines.find(|line| !line.is_empty()).unwrap_or("Apply an agent's changes");
    let mut subject = format!("{line:.MAX_SUBJECT$}");
    if subject.len() < line.len() {
        subject = format!("{line:.0$}", MAX_SUBJECT - 3);
        subject = subject.rsplit_once(' ').map_or(&*subject, |it| it.0).to_owned() + "...";
    }
    let summary = defused(run.activity.summary.as_deref().unwrap_or_default());
    Some(format!("{subject}\n\n{:.MAX_BODY$}", summary.trim()))
}

/// Text in which git and CI services find no order: no trailer, no divider and no `[skip ci]`.
fn defused(text: &str) -> String {
    let is_shown = |it: &char| !it.is_control() || matches!(it, '\n' | '\t');
    let text: String =
        text.replace("\r\n", "\n").replace('\r', "\n").chars().filter(is_shown).collect();
    let mut pieces = text.split('[');
    let mut plain = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let is_order = |inside: &&str| {
            let mut words = inside.split(|it: char| !it.is_alphanumeric());
            words.any(|word| ["skip", "ci"].iter().any(|it| word.eq_ignore_ascii_case(it)))
        };
        match piece.split_once(']').filter(|(inside, _)| is_order(inside)) {
            Some((inside, rest)) => plain.extend(["(", inside, ")", rest]),
            None => plain.extend(["[", piece]),
        }
    }
    let quote = |line: &str| {
        let key = line.split_once(':').map_or("", |it| it.0.trim());
        let is_trailer =
            key.contains('-') && key.chars().all(|it| it.is_alphanumeric() || it == '-');
        // The message ends at a divider for `git interpret-trailers`, and at scissors for all.
        let is_end = line.starts_with("---") || line.contains("-- >8 --");
        if is_trailer || is_end { format!("> {line}\n") } else { format!("{line}\n") }
    };
    plain.replace("*NO_CI*", "*NO CI*").lines().map(quote).collect()
}
