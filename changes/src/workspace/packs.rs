//! Packs of a long history, kept so that it is packed and indexed once, not at each start.
//!
//! There are two layers: what tags and `HEAD~100` lead to, which seldom goes away, and the rest. A
//! layer serves while all its tips are still reachable, so nothing unreachable gets into a sandbox.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use super::Settings;
use crate::error::{Context, Result};
use crate::git::{Git, ObjectId, borrow_objects, range, records};
use crate::set::Digest;
use crate::set::format::{self, Flush};

/// Fewer objects are packed about as fast as a kept pack is checked.
const MIN_OBJECTS: u64 = 5000;
/// Once this much is in no layer, the upper one is made again.
const MAX_LOOSE: u64 = 4 << 20;
const KEPT_FOR: Duration = Duration::from_secs(7 * 24 * 3600);
/// Its time is that of the last use.
const LOCK: &str = "lock";
const TIPS: &str = "tips.json";
const UPPER: &str = "upper";

#[derive(Default)]
pub(super) struct Packs {
    /// Packs and their indexes, by name. They are open, since another process may replace them.
    pub(super) files: Vec<(OsString, File)>,
    /// What is new since, for the sandbox to index.
    pub(super) rest: Option<File>,
    tips: BTreeSet<ObjectId>,
}

#[derive(serde::Serialize, serde::Deserialize)]
struct Layer {
    tips: BTreeSet<ObjectId>,
    /// The tips of the layer below.
    rests_on: BTreeSet<ObjectId>,
}

impl Packs {
    /// What `wanted` lead to and `present` do not, with nothing kept.
    pub(super) fn between(
        git: &Git,
        wanted: &BTreeSet<ObjectId>,
        present: BTreeSet<ObjectId>,
        scratch: &Path,
    ) -> Result<Self> {
        let rest =
            (!wanted.is_subset(&present)).then(|| git.pack(&range(wanted, &present), scratch));
        Ok(Self { files: Vec::new(), rest: rest.transpose()?, tips: present })
    }

    /// All that `wanted` lead to, by way of `cache`. `None` for a short history.
    pub(super) fn cached(
        cache: &Path,
        settings: &Settings,
        wanted: &BTreeSet<ObjectId>,
        mut tags: BTreeSet<ObjectId>,
        scratch: &Path,
    ) -> Result<Option<Self>> {
        let git = &settings.git;
        let common = settings.common.canonicalize().on("open", &settings.common)?;
        let folder = cache.join(Digest::of(common.as_os_str().as_bytes()).as_str());
        if !folder.exists() && is_small(git)? {
            return Ok(None);
        }
        format::create_folder(&folder)?;
        let lock = File::create(folder.join(LOCK)).on("write in", &folder)?;
        lock.lock().and_then(|()| lock.set_modified(SystemTime::now())).on("lock", &folder)?;

        let mut layers = Self::default();
        layers.add(settings, &folder.join("lower"), wanted, || {
            tags.extend(git.resolve("HEAD~100")?);
            Ok(tags)
        })?;
        layers.add(settings, &folder.join(UPPER), wanted, || Ok(wanted.clone()))?;
        let all = Self { files: layers.files, ..Self::between(git, wanted, layers.tips, scratch)? };
        if all.rest.iter().flat_map(File::metadata).any(|rest| rest.len() > MAX_LOOSE) {
            let _ = fs::remove_dir_all(folder.join(UPPER));
        }
        Ok(Some(all))
    }

    /// Adds the layer in `folder`, which is made from `tips` unless it still serves.
    fn add(
        &mut self,
        settings: &Settings,
        folder: &Path,
        wanted: &BTreeSet<ObjectId>,
        tips: impl FnOnce() -> Result<BTreeSet<ObjectId>>,
    ) -> Result<()> {
        let (git, packs) = (&settings.git, folder.join("pack"));
        let serves = |layer: &Layer| {
            let moved: Vec<_> = layer.tips.difference(wanted).collect();
            let unreachable = git.call("rev-list --objects --max-count=1 --stdin");
            let is_reachable =
                || unreachable.feed(range(moved.clone(), wanted)).is_ok_and(|it| it.is_empty());
            layer.rests_on == self.tips && (moved.is_empty() || is_reachable())
        };
        let layer = match format::read(&folder.join(TIPS)).ok().flatten().filter(serves) {
            Some(layer) => layer,
            None => {
                let layer = Layer { tips: tips()?, rests_on: self.tips.clone() };
                // The record first, so that a layer is never there in part.
                let _ = fs::remove_file(folder.join(TIPS));
                let _ = fs::remove_dir_all(folder);
                format::create_folder(&packs)?;
                // Git writes a pack among its objects first, which must not be the user's.
                borrow_objects(folder, &settings.common.join("objects"))?;
                let pack = git.call("pack-objects --quiet --revs --delta-base-offset");
                let pack = pack.objects_in(folder).config("pack.packSizeLimit", "0");
                pack.arg(packs.join("pack")).feed(range(&layer.tips, &self.tips))?;
                format::write(&folder.join(TIPS), &layer, Flush::ToDisk)?;
                layer
            }
        };
        for entry in fs::read_dir(&packs).on("list", &packs)? {
            let entry = entry.on("list", &packs)?;
            self.files.push((entry.file_name(), File::open(entry.path()).on("read", &packs)?));
        }
        self.tips.extend(layer.tips);
        Ok(())
    }
}

fn is_small(git: &Git) -> Result<bool> {
    let counts = git.call("count-objects -v").run()?;
    let count = |line: &[u8]| match str::from_utf8(line).ok()?.split_once(": ")? {
        ("count" | "in-pack", count) => count.parse().ok(),
        // Borrowed objects are not counted, and are borrowed because they are many.
        ("alternate", _) => Some(MIN_OBJECTS),
        _ => None,
    };
    Ok(records(&counts, b'\n').filter_map(count).sum::<u64>() < MIN_OBJECTS)
}

/// Removes the packs of repositories that no sandbox has started from for a week. What cannot be
/// removed only wastes space.
pub(crate) fn tidy(cache: &Path) {
    for folder in fs::read_dir(cache).into_iter().flatten().flatten().map(|it| it.path()) {
        let Ok(lock) = File::open(folder.join(LOCK)) else { continue };
        let is_old =
            || lock.metadata().ok()?.modified().ok()?.elapsed().ok().filter(|it| *it > KEPT_FOR);
        if lock.try_lock().is_ok() && is_old().is_some() {
            let _ = ["lower", UPPER].map(|layer| fs::remove_file(folder.join(layer).join(TIPS)));
            let _ = fs::remove_dir_all(&folder);
        }
    }
}
