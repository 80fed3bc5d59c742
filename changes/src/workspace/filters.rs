//! Runs the host's clean and smudge filters on what a sandbox sends. They run in the user's
//! repository, which has their keys and stores, and git writes its objects to the quarantine.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, File};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::quarantine::Quarantine;
use super::repo_baseline::RepoBaseline;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::git::{Call, Ids, id_lines, ids, object_id, path_option};
use crate::set::blobs::Blobs;
use crate::set::content::Content;
use crate::set::format::ObjectId;
use crate::set::path::Raw;

/// Git LFS hands a pointer back if it is told not to download.
const LFS_POINTER: &[u8] = b"version https://git-lfs";
/// So many paths fit in a command's arguments.
const PATHS_AT_ONCE: usize = 200;

impl Quarantine {
    /// Notes the host's filter for each of `paths` that has one. It goes by the host's attributes,
    /// and where those name no filter, by the attributes in `revisions`: a file that the agent marks
    /// as secret must not come back in the clear.
    pub(super) fn find_filters<'a>(
        &mut self,
        paths: &BTreeSet<&Raw>,
        revisions: impl Ids<'a>,
    ) -> Result<()> {
        let Self { settings, git, drivers, .. } = self;
        drivers.clear();
        if settings.drivers("clean").next().is_some() {
            for revision in revisions {
                git.call("read-tree").arg(revision).run()?;
                drivers.extend(settings.filtered(
                    git,
                    &["--cached", "filter"],
                    paths.iter().copied(),
                )?);
            }
            drivers.extend(settings.filtered(&settings.git, &["filter"], paths.iter().copied())?);
        }
        Ok(())
    }

    pub(super) fn filters(&self, path: &Raw) -> bool {
        self.drivers.contains_key(path)
    }

    /// Those of `blobs` that the host's filter made: pointers and ciphertext. That the host has a
    /// blob is not enough, since it may be a plain file's.
    pub(super) fn filter_outputs<'a>(
        &self,
        given: &RepoBaseline,
        blobs: impl Ids<'a>,
    ) -> Result<BTreeSet<ObjectId>> {
        const PAST: &str =
            "rev-list --objects --no-object-names --full-history --missing=allow-any --stdin --";
        let mut unsure = self.settings.git.existing(blobs)?;
        let paired = given.pairs.values().filter_map(|pair| unsure.take(&pair.blob));
        let mut outputs: BTreeSet<_> = paired.collect();
        let path = |path: &Raw| OsString::from_vec([b":(literal)", &path.0[..]].concat());
        for paths in self.drivers.keys().map(path).collect::<Vec<_>>().chunks(PATHS_AT_ONCE) {
            if unsure.is_empty() {
                break;
            }
            let past = self.settings.git.call(PAST).args(paths).feed(id_lines("", &self.known))?;
            outputs.extend(ids(&past).filter_map(|id| unsure.take(&id)));
        }
        Ok(outputs)
    }

    pub(super) fn clean(&self, path: &Raw, blob: &ObjectId) -> Result<ObjectId> {
        let raw = self.git.call("cat-file blob").arg(blob).spool("", &self.git.folder)?;
        let add = self.settings.git.call("hash-object -w --stdin").arg(path_option(path));
        let cleaned = self.with_filter(add, path, "clean")?.feed_file(raw).map_err(|error| {
            Error::new(ErrorKind::Git, format!("the host's filter failed on {path}: {error}"))
        });
        object_id(&cleaned?)
    }

    /// Stores the working content of a blob that the host's filter made.
    pub(super) fn smudge(&self, path: &Raw, blob: &ObjectId, blobs: &Blobs) -> Result<Content> {
        let checkout = self.with_filter(self.settings.git.checkout(path, blob), path, "smudge")?;
        let (file, mut start) = (checkout.spool("", &self.git.folder)?, [0; LFS_POINTER.len()]);
        if file.read_exact_at(&mut start, 0).is_ok() && start == LFS_POINTER {
            return Err(Error::new(ErrorKind::Git, "Git LFS did not download it"));
        }
        blobs.put(file).on("write in", blobs.folder())
    }

    /// The blobs that would be checked out as `file`, were there no filter.
    pub(super) fn unsmudged(&self, path: &Raw, file: &Path) -> Result<[ObjectId; 2]> {
        let driver = self.drivers.get(path).map_or("", String::as_str);
        let hash = |option: OsString| {
            let call = self.settings.git.call("hash-object --stdin").arg(option);
            let call = call
                .config(&format!("filter.{driver}.process"), "")
                .config(&format!("filter.{driver}.required"), "false")
                .config("core.safecrlf", "false");
            object_id(&call.feed_file(File::open(file).on("read", file)?)?)
        };
        Ok([hash("--no-filters".into())?, hash(path_option(path))?])
    }

    fn with_filter(&self, call: Call, path: &Raw, step: &str) -> Result<Call> {
        let driver = self.drivers.get(path).map_or("", String::as_str);
        // For a path that only a revision's attributes name. The host's own override it.
        let attributes = self.git.folder.join("attributes");
        let text =
            [format!("* filter={driver}\n").into_bytes(), self.settings.global_attributes()?];
        fs::write(&attributes, text.concat()).on("write", &attributes)?;
        // Unless a filter is required, git takes its failure for "no change".
        let is_required = self.settings.drivers(step).any(|name| name == driver);
        Ok(call
            .objects_in(&self.git.folder.join("objects"))
            .config("core.attributesFile", attributes)
            .config(&format!("filter.{driver}.required"), is_required.to_string())
            .config("core.safecrlf", "false"))
    }
}
