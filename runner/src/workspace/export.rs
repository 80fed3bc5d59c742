//! Brings the agent's commits out.

use std::path::{Path, PathBuf};

use sandlease_sandbox_core::Lease;

use super::baseline::Baseline;
use super::extras::is_covered;
use super::repository::Repository;
use crate::changes::blobs::Blobs;
use crate::changes::format::{self, ChangeRecord, HistoryRecord, SkipRecord};
use crate::changes::path::{Raw, shown};
use crate::changes::{ChangeStore, SkipReason, commits};
use crate::error::{Context, Result};

pub(super) struct Export {
    inside: Option<Repository>,
    scratch: PathBuf,
}

impl Export {
    pub(super) async fn fetch(
        store: &ChangeStore,
        lease: &Lease,
        baseline: &Baseline,
        scratch: &Path,
    ) -> Result<Self> {
        let mut inside = None;
        if let Some(given) = &baseline.git {
            let blobs = Blobs::of(scratch);
            format::create_folder(blobs.folder())?;
            inside =
                Repository::read_commits(lease, &given.tips, blobs, store.limits().bytes).await?;
        }
        Ok(Self { inside, scratch: scratch.to_owned() })
    }

    /// Adds the commits' contents to `draft`, which will be `saved`. Those that cannot come back are skipped, so the files still do.
    pub(super) fn finish(
        self,
        baseline: &Baseline,
        _changes: &[ChangeRecord],
        draft: &Blobs,
        saved: &Blobs,
        skipped: &mut Vec<SkipRecord>,
    ) -> Result<Option<HistoryRecord>> {
        if let Some(bundle) = self.inside.as_ref().and_then(|it| it.bundle.as_ref()) {
            draft.adopt(&Blobs::of(&self.scratch), bundle).on("write in", draft.folder())?;
        }
        Ok(self.history(baseline, draft, saved, skipped))
    }

    fn history(
        &self,
        baseline: &Baseline,
        draft: &Blobs,
        saved: &Blobs,
        skipped: &mut Vec<SkipRecord>,
    ) -> Option<HistoryRecord> {
        let (root, given) = baseline.root().zip(baseline.git.as_ref())?;
        let mut skip = |detail| {
            skipped.push(SkipRecord {
                path: Raw(b".git".into()),
                reason: SkipReason::Commits,
                detail: Some(detail),
            })
        };
        let Some(inside) = &self.inside else {
            if given.is_complete() {
                skip("the repository in the sandbox is broken or gone".to_owned());
            }
            return None;
        };
        let head_is_new = inside.head_is_new && !baseline.disowned.is_head(inside.head.id.as_ref());
        let Some(bundle) = &inside.bundle else {
            if head_is_new || !inside.elsewhere.is_empty() {
                skip("they are over the limit for a change set".to_owned());
            }
            return None;
        };
        let kept = format!("the unchecked bundle is {}", saved.path(bundle).display());
        let others = inside.refs.iter().filter(|(_, id)| inside.elsewhere.contains(id));
        let others: Vec<_> = others.take(20).map(|(name, _)| shown(&name.0)).collect();
        if !others.is_empty() {
            skip(format!("HEAD does not lead to {}; {kept}", others.join(", ")));
        }
        if !head_is_new {
            return None;
        }
        let quarantine = self.scratch.join("quarantine");
        let is_extra = |path: &[u8]| is_covered(&baseline.extras, path);
        match commits::inspect(root, &given.tips, draft, bundle.clone(), &quarantine, is_extra) {
            Ok(history) => Some(history).filter(|history| !history.commits.is_empty()),
            Err(error) => {
                skip(format!("{error}; {kept}"));
                None
            }
        }
    }
}
