//! Makes the agent's commits what they would be on the host: filtered, and without the files that
//! are not the agent's. Authors, dates and messages stay, and so does an id where nothing changes.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::rc::Rc;

use serde::{Deserialize, Serialize};

use super::filter_shim::is_attributes;
use super::{Baseline, Commit, Quarantine};
use crate::Result;
use crate::git::{ObjectId, Version};
use crate::set::{Raw, format, is_covered};

/// Where a rewritten tree differs from the agent's.
type Edits = Rc<BTreeMap<Raw, Option<Version>>>;

const RECORD: &str = "rewritten.json";

/// It is stored, since by its ids we know the commits that the host has taken.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Rewrite {
    /// What became of each commit that changed: a new one, or its parent if nothing is left of it.
    pub(super) ids: BTreeMap<ObjectId, ObjectId>,
    /// For each blob that the host's filter made here, the agent's.
    #[serde(skip)]
    pub(super) raw: BTreeMap<ObjectId, ObjectId>,
}

impl Rewrite {
    /// The last one. Without its record, commits only come back once more.
    pub(super) fn load(lease_folder: &Path) -> Self {
        format::read(&lease_folder.join(RECORD)).ok().flatten().unwrap_or_default()
    }

    pub(super) fn run(
        quarantine: &mut Quarantine,
        baseline: &Baseline,
        commits: &[Commit],
    ) -> Result<Self> {
        // Those that the host has taken are used again: a filter need not give the same blob twice.
        let earlier = Self::load(&baseline.folder).ids;
        let taken = quarantine.git.existing(earlier.values())?;
        let changes = || commits.iter().flat_map(|commit| &commit.diff);
        let new = || changes().filter_map(|(path, (_, new))| Some((path, new.as_ref()?)));
        let marking = commits.iter().filter(|it| it.diff.keys().any(|path| is_attributes(&path.0)));
        let paths = changes().map(|(path, _)| path).collect();
        quarantine.find_filters(&paths, marking.map(|commit| &commit.id))?;
        // Loading also holds what the filters are fed to the limit.
        let is_read = |path| quarantine.filters(path) || baseline.disowned.paths.contains_key(path);
        quarantine.load(new().filter(|it| is_read(it.0)).map(|it| it.1).collect::<Vec<_>>())?;
        let filtered = new().filter(|(path, _)| quarantine.filters(path));
        let outputs = quarantine.filter_outputs(filtered.map(|(_, it)| &it.id))?;

        let (mut ids, mut cleaned) = (BTreeMap::new(), BTreeMap::new());
        let mut all_edits = BTreeMap::<&ObjectId, Edits>::new();
        for commit in commits {
            let inherited = |parent| commit.parents.get(parent).and_then(|id| all_edits.get(id));
            let mut edits = inherited(0).cloned().unwrap_or_default();
            let mut is_emptied = !commit.diff.is_empty();
            for (path, (old, new)) in &commit.diff {
                let before = edits.get(path).unwrap_or(old).clone();
                let source = commit.merged.iter().position(|diff| !diff.contains_key(path));
                let after = if let Some(parent) = source {
                    inherited(parent + 1).and_then(|it| it.get(path)).unwrap_or(new).clone()
                } else if (before.is_none() && is_covered(&baseline.extras, &path.0))
                    || is_disowned(quarantine, baseline, path, new.as_ref())
                {
                    before.clone()
                } else if let Some(Version { mode, id }) = new.as_ref().filter(|it| {
                    it.is_file() && quarantine.filters(path) && !outputs.contains(&it.id)
                }) {
                    let id = match cleaned.entry((path, id)) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(new) => new.insert(quarantine.clean(path, id)?),
                    };
                    Some(Version { mode: *mode, id: id.clone() })
                } else {
                    new.clone()
                };
                is_emptied &= after == before;
                if after != *new {
                    Rc::make_mut(&mut edits).insert(path.clone(), after);
                } else if edits.contains_key(path) {
                    Rc::make_mut(&mut edits).remove(path);
                }
            }

            let mut seen = BTreeSet::new();
            let parents = commit.parents.iter().map(|id| ids.get(id).unwrap_or(id));
            let parents: Vec<ObjectId> = parents.filter(|id| seen.insert(*id)).cloned().collect();
            let id = match (earlier.get(&commit.id).filter(|id| taken.contains(id)), &parents[..]) {
                (Some(id), _) => Some(id.clone()),
                (_, [parent]) if is_emptied => Some(parent.clone()),
                _ if edits.is_empty() && parents == commit.parents => None,
                _ => Some(quarantine.amend(commit, &edits, &parents)?),
            };
            ids.extend(id.map(|id| (commit.id.clone(), id)));
            all_edits.insert(&commit.id, edits);
        }
        let raw = cleaned.into_iter().map(|((_, raw), clean)| (clean, raw.clone())).collect();
        let rewrite = Self { ids, raw };
        if !rewrite.ids.is_empty() {
            format::write(&baseline.folder.join(RECORD), &rewrite)?;
        }
        Ok(rewrite)
    }
}

/// Whether a set-up or a check, and not the agent, made this version.
fn is_disowned(
    quarantine: &Quarantine,
    baseline: &Baseline,
    path: &Raw,
    version: Option<&Version>,
) -> bool {
    baseline.disowned.paths.get(path).is_some_and(|versions| {
        let [own, left] = [&versions.own, &versions.left].map(|it| it.as_ref()?.entry());
        let given = baseline.files.get(&path.0[..]);
        quarantine.is(version, left.as_ref())
            || (own.as_ref() == given && !quarantine.is(version, given))
    })
}
