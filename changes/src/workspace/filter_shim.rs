//! The shim for the host's filters. It knows which working content goes with which blob, so the
//! sandbox needs neither their commands nor their keys. `filter_shim.pl` is the filter itself.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::settings::{Settings, quoted, rules};
use crate::Result;
use crate::git::{ObjectId, records};
use crate::set::{Content, Digest, Raw, TreePath};

/// A filtered file that is clean on the host.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Pair {
    driver: String,
    pub(super) content: Content,
    pub(super) blob: ObjectId,
}

impl Pair {
    /// Its record in the filter's table.
    pub(super) fn record(&self, path: &TreePath) -> Vec<u8> {
        let Self { driver, content: Content { sha256, size }, blob } = self;
        let about = format!("{} {} {size} {blob} ", key(driver), sha256.as_str());
        [about.as_bytes(), path.as_bytes(), b"\0"].concat()
    }
}

/// Stands for a driver's name in a command.
fn key(driver: &str) -> String {
    Digest::of(driver.as_bytes()).as_str().to_owned()
}

/// The script's name in a sandbox, by which the git config of parked ones knows it.
pub(super) const INSTALLED_NAME: &str = "stand_in.pl";

/// A config file that puts the shim in the place of each of the host's drivers. It is a
/// `process`, since nothing else overrides one that the sandbox's system config names.
pub(super) fn config(settings: &Settings) -> String {
    let section = |driver| {
        let script =
            format!(r#"perl "$(git rev-parse --git-common-dir)/sandlease/{INSTALLED_NAME}""#);
        let command = quoted(&format!("{script} {}", key(driver)));
        format!("[filter {}]\nprocess = {command}\nrequired = true\n", quoted(driver))
    };
    settings.drivers("clean").map(section).collect()
}

/// Whether any of the host's filters may apply. Git LFS is often installed and not used.
pub(super) fn is_needed(settings: &Settings, attributes: &[TreePath]) -> Result<bool> {
    if settings.drivers("clean").next().is_none() {
        return Ok(false);
    }
    let in_tree = rules(attributes.iter().map(|path| Some(settings.git.folder.join(path))))?;
    let all = [in_tree, settings.global_attributes()?, settings.own_attributes()?].concat();
    Ok(all.windows(7).any(|word| word == b"filter="))
}

pub(super) fn is_attributes(path: &[u8]) -> bool {
    path.ends_with(b".gitattributes")
}

/// The pairs among `files`.
pub(super) fn pairs(
    settings: &Settings,
    files: &BTreeMap<TreePath, Content>,
) -> Result<BTreeMap<TreePath, Pair>> {
    let files_of_index = "ls-files -z -t --stage --cached --modified :(exclude,attr:!filter)";
    // If the host's filter is broken, its own `git status` fails too, and no file counts as clean.
    let listing = settings.git.call(files_of_index).run().unwrap_or_default();
    let (mut blobs, mut modified) = (BTreeMap::new(), BTreeSet::new());
    // "TAG MODE ID STAGE\tPATH". A modified file is listed again, with the tag `C`.
    for record in records(&listing, 0) {
        let mut parts = record.splitn(5, |byte| b" \t".contains(byte));
        let (tag, id, path) = (parts.next(), parts.nth(1), parts.nth(1).unwrap_or_default());
        match id.and_then(ObjectId::parse).filter(|_| tag == Some(b"H")) {
            Some(id) => drop(blobs.insert(Raw(path.to_vec()), id)),
            None => drop(modified.insert(path)),
        }
    }
    blobs.retain(|path, _| !modified.contains(&path.0[..]));
    let pair = |(path, driver): (Raw, String)| {
        let (tree_path, content) = files.get_key_value(&path.0[..])?;
        let blob = blobs.get(&path)?.clone();
        Some((tree_path.clone(), Pair { driver, content: content.clone(), blob }))
    };
    Ok(settings
        .filtered(&settings.git, &["filter"], blobs.keys())?
        .into_iter()
        .filter_map(pair)
        .collect())
}
