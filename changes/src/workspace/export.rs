//! Brings out the work in a sandbox's repository. The sandbox's word on it is worth nothing, so
//! all that is recorded is read from its objects, in a quarantine.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufWriter, Read};
use std::path::{Path, PathBuf};

use sandlease_sandbox_core::{Command, Lease};

use super::exchange::{bytes, exchange};
use super::filter_shim::is_attributes;
use super::quarantine::{Commit, Quarantine, over_limit};
use super::tips::{self, Tip};
use super::{Baseline, Differences, RepoBaseline, Repository, Rewrite, Settings, preamble};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::git::{ObjectId, Version, range};
use crate::set::change_set::branch_name;
use crate::set::{
    Blobs, BranchRecord, ChangeRecord, CommitRecord, Entry, FileRecord, HistoryRecord, Raw,
    SkipReason, guard, one_line, spool,
};

const PACK: &str = include_str!("export.sh");
const MAX_BRANCHES: usize = 100;
const MAX_SUBJECT: usize = 200;

#[derive(Default)]
pub(super) struct Export {
    scratch: PathBuf,
    limit: u64,
    head: Option<ObjectId>,
    tips: Vec<Tip>,
    pack: Option<File>,
    quarantine: Option<Quarantine>,
}

impl Export {
    pub(super) async fn fetch(
        lease: &Lease,
        baseline: &Baseline,
        scratch: &Path,
        limit: u64,
        found: &mut Differences,
    ) -> Result<Self> {
        let mut export = Self { scratch: scratch.to_owned(), limit, ..Self::default() };
        let Some(given) = &baseline.git else { return Ok(export) };
        let Some(inside) = Repository::read(lease, "tips").await? else {
            if given.head.is_some() {
                found.skip_commits("the repository in the sandbox is broken or gone");
            }
            return Ok(export);
        };
        let lost = inside.other_tips.iter().filter(|(_, id)| id.is_none()).take(MAX_BRANCHES);
        lost.for_each(|(name, _)| found.skip_commits(format_args!("git cannot read {name}")));
        export.tips = tips::unknown(&inside, baseline);
        export.head = inside.head.id;
        if export.tips.is_empty() {
            return Ok(export);
        }

        let feed = bytes(range(export.tips.iter().map(|tip| &tip.id), &given.tips).into_bytes());
        let scratch = scratch.to_owned();
        let read = move |stdout: &mut dyn BufRead| {
            spool(&scratch, |pack| {
                let size = io::copy(&mut stdout.take(limit.saturating_add(1)), pack);
                if size.on("write in", &scratch)? > limit { Err(over_limit()) } else { Ok(()) }
            })
        };
        match exchange(lease, "fetch the commits", Command::shell(PACK), feed, read).await {
            Err(error) if error.kind() == ErrorKind::TooLarge => found.skip_commits(error),
            pack => export.pack = Some(pack?),
        }
        Ok(export)
    }

    fn quarantine(&mut self, root: &Path, given: &RepoBaseline) -> Result<Quarantine> {
        // A diff has two sides.
        let room = self.limit.saturating_mul(2);
        let new = || Quarantine::new(root, given, &self.scratch, room);
        self.quarantine.take().map_or_else(new, Ok)
    }

    /// Where a checkout in the sandbox left a pointer or ciphertext, puts the working content in
    /// its place, in `draft`. If the host's filter cannot, the path is skipped.
    pub(super) fn smudge(&mut self, baseline: &Baseline, found: &mut Differences, draft: &Blobs) {
        let Some((root, given)) = baseline.root().zip(baseline.git.as_ref()) else { return };
        let is_marked = found.changed.keys().any(|path| is_attributes(path.as_bytes()));
        if given.is_unfiltered && !is_marked {
            return;
        }
        let files = found.changed.iter().filter_map(|(path, new)| {
            let old = baseline.files.get(path).and_then(Entry::content);
            let new = new.as_ref()?.content().filter(|&new| Some(new) != old)?;
            Some((Raw::of(path), draft.path(new)))
        });
        let files: BTreeMap<_, _> = files.collect();
        if files.is_empty() {
            return;
        }
        let mut smudge = || -> Result<Vec<_>> {
            let mut quarantine = self.quarantine(root, given)?;
            let head = quarantine.git.existing(self.head.iter().filter(|_| is_marked))?;
            quarantine.find_filters(&files.keys().collect(), &head)?;
            let mut blobs = Vec::new();
            for (path, file) in files.iter().filter(|(path, _)| quarantine.filters(path)) {
                blobs.extend(quarantine.unsmudged(path, file)?.map(|id| (path, id)));
            }
            let outputs = quarantine.filter_outputs(blobs.iter().map(|it| &it.1))?;
            let blobs: BTreeMap<_, _> =
                blobs.into_iter().filter(|it| outputs.contains(&it.1)).collect();
            let quarantine = self.quarantine.insert(quarantine);
            let smudge = |(path, id)| {
                (path, quarantine.smudge(path, &id, draft).map_err(|it| it.to_string()))
            };
            Ok(blobs.into_iter().map(smudge).collect())
        };
        // The host's repository may be broken or gone, which must not cost the other files.
        let smudged = smudge().unwrap_or_else(|error| {
            let filtered = files.keys().filter(|path| given.pairs.contains_key(&path.0[..]));
            filtered.map(|path| (path, Err(error.to_string()))).collect()
        });
        for (Raw(path), working) in smudged {
            match (working, found.changed.get_mut(&path[..])) {
                (Ok(working), Some(Some(Entry::File { content, .. }))) => *content = working,
                (Ok(_), _) => {}
                (Err(why), _) => {
                    let why = format!(
                        "it may be a pointer or ciphertext, and the host's filter failed: {why}"
                    );
                    found.skip(path, SkipReason::Unreadable, Some(why));
                    found.changed.remove(&path[..]);
                }
            }
        }
    }

    /// Records the commits, with their contents in `draft`.
    pub(super) fn history(
        &mut self,
        baseline: &Baseline,
        run_id: &str,
        changes: &[ChangeRecord],
        draft: &Blobs,
    ) -> Result<Option<HistoryRecord>> {
        let (Some(root), Some(given), Some(pack)) =
            (baseline.root(), &baseline.git, self.pack.take())
        else {
            return Ok(None);
        };
        let mut quarantine = self.quarantine(root, given)?;
        quarantine.git.call("index-pack --stdin --strict").feed_file(pack)?;
        let mut tips = std::mem::take(&mut self.tips);
        tips::resolve(&mut quarantine, baseline, &mut tips)?;
        let mut commits = quarantine.commits(tips.iter().map(|tip| &tip.id))?;

        let rewrite = Rewrite::run(&mut quarantine, baseline, &commits)?;
        if !rewrite.ids.is_empty() {
            for tip in &mut tips {
                tip.id = rewrite.ids.get(&tip.id).unwrap_or(&tip.id).clone();
            }
            commits = quarantine.commits(tips.iter().map(|tip| &tip.id))?;
        }
        let branches = tips::assign(&mut tips, &commits);
        if tips.is_empty() {
            return Ok(None);
        } else if tips.len() > MAX_BRANCHES {
            let message = format!("they are on more than {MAX_BRANCHES} branches");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }

        let branch = |commit: &Commit| branches.get(&commit.id).cloned().flatten();
        let named: Vec<_> =
            commits.iter().map(|it| (branch_name(run_id, branch(it).as_deref()), it)).collect();
        let preamble = spool(&self.scratch, |file| {
            preamble::write(&mut quarantine, &rewrite, &named, changes, &mut BufWriter::new(file))
        })?;
        // Packed anew, since the sandbox's pack holds what the filters were to hide.
        let range = range(tips.iter().map(|tip| &tip.id), &quarantine.known);
        let pack = quarantine.git.pack(&range, &self.scratch)?;
        let bundle = draft.put(bundle_header(&quarantine.settings, &tips).as_bytes().chain(pack));
        let further = |Tip { name, id, .. }: &Tip| {
            Some(BranchRecord { name: name.clone()?, tip: id.clone() })
        };
        Ok(Some(HistoryRecord {
            bundle: bundle.on("write in", draft.folder())?,
            tip: tips.iter().find(|tip| tip.name.is_none()).map(|tip| tip.id.clone()),
            branches: tips.iter().filter_map(further).collect(),
            commits: commits.iter().map(|commit| record(commit, branch(commit))).collect(),
            preamble: Some(draft.put(preamble).on("write in", draft.folder())?),
        }))
    }
}

fn bundle_header(settings: &Settings, tips: &[Tip]) -> String {
    let mut header = format!("# v3 git bundle\n@object-format={}\n", settings.object_format);
    for Tip { name, id, .. } in tips {
        let name = name.as_ref().map_or("HEAD".to_owned(), |name| format!("refs/heads/{name}"));
        header.extend([id.as_str(), " ", &name, "\n"]);
    }
    header + "\n"
}

fn record(commit: &Commit, branch: Option<String>) -> CommitRecord {
    let subject = commit.parts().1.trim_ascii().split(|&byte| byte == b'\n').next();
    // To whoever stands on a merge's other parent, it brings what differs from that.
    let merged = commit.merged.iter().flatten().filter(|(path, _)| guard::is_held(path, &Some(())));
    let files: BTreeMap<_, _> =
        merged.chain(&commit.diff).map(|(path, (_, new))| (path, new)).collect();
    let file = |(path, new): (&Raw, &Option<Version>)| FileRecord {
        path: path.clone(),
        mode: new.as_ref().map_or(0, |it| it.mode),
        blob: new.as_ref().map(|it| it.id.clone()),
    };
    let held = files.iter().filter(|(path, new)| guard::is_held(path, new));
    CommitRecord {
        id: commit.id.clone(),
        subject: one_line(subject.unwrap_or_default()).chars().take(MAX_SUBJECT).collect(),
        held: held.map(|(&path, _)| path.clone()).collect(),
        branch,
        files: files.into_iter().map(file).collect(),
    }
}
