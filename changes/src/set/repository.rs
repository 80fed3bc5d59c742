//! The user's repository, as it sees the files of a change set.

use std::collections::BTreeSet;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::{Blobs, Entry, Raw, Sink, TreePath, diff};
use crate::error::{Context, Error, Result};
use crate::git::{Git, ObjectId, Version, enclosing_repository, object_id, path_option};

/// How a repository names its objects.
#[derive(Clone, Copy)]
pub(crate) enum Hash {
    Sha1,
    Sha256,
}

impl Hash {
    /// The id of the blob with exactly these bytes.
    pub(super) fn of(self, entry: &Entry, blobs: &Blobs) -> io::Result<ObjectId> {
        match self {
            Self::Sha1 => blob_id(sha1::Sha1::default(), entry, blobs),
            Self::Sha256 => blob_id(sha2::Sha256::default(), entry, blobs),
        }
    }
}

fn blob_id(mut digest: impl sha2::Digest, entry: &Entry, blobs: &Blobs) -> io::Result<ObjectId> {
    let mut sink = Sink(|bytes: &[u8]| {
        digest.update(bytes);
        Ok(())
    });
    let size = entry.content().map_or(entry.identity().len() as u64, |content| content.size);
    write!(sink, "blob {size}\0")?;
    match entry {
        Entry::File { content, .. } => blobs.read(content, sink)?,
        Entry::Symlink { target } => sink.write_all(&target.0)?,
    }
    Ok(ObjectId(hex::encode(digest.finalize())))
}

pub(super) type Named<'a> = (&'a TreePath, &'a Entry);

pub(super) struct Repository {
    pub(super) git: Git,
    pub(super) hash: Hash,
    /// What the paths of the change set are relative to.
    root: PathBuf,
}

impl Repository {
    /// The repository that has the canonical folder `root`, unless it ignores that folder.
    pub(super) fn around(root: &Path) -> Result<Option<Self>> {
        match enclosing_repository(root).and_then(|top| Self::at(top, root)) {
            Some(it) if it.git.folder != root && it.git.ignores(root)? => Ok(None),
            found => Ok(found),
        }
    }

    /// `None` if git does not take `top` for a repository.
    pub(super) fn at(top: &Path, root: &Path) -> Option<Self> {
        let git = Git::at(top);
        let format = git.call("rev-parse --show-object-format").run().ok()?;
        let hash = if format.trim_ascii() == b"sha256" { Hash::Sha256 } else { Hash::Sha1 };
        Some(Self { git, hash, root: root.to_owned() })
    }

    /// A path of the change set, from the repository's top.
    pub(super) fn name(&self, path: &TreePath) -> Raw {
        let whole = self.root.join(path);
        Raw::of(whole.strip_prefix(&self.git.folder).unwrap_or(&whole))
    }

    /// The ids that `git add` would give these, after the host's filters and line-ending settings.
    pub(super) fn ids(&self, files: &[Named<'_>], blobs: &Blobs) -> Result<Vec<ObjectId>> {
        self.objects(files, blobs, None)
    }

    /// The same. With `-w` as the `flag`, the objects are stored too.
    pub(super) fn objects(
        &self,
        files: &[Named<'_>],
        blobs: &Blobs,
        flag: Option<&str>,
    ) -> Result<Vec<ObjectId>> {
        if files.is_empty() {
            return Ok(Vec::new());
        }
        let names: Vec<_> = files.iter().map(|(path, _)| self.name(path)).collect();
        let found = self.git.attributes(&["filter", "ident", "working-tree-encoding"], &names)?;
        let filtered: BTreeSet<_> =
            found.iter().filter(|it| it.1 != b"unspecified").map(|it| &it.0).collect();
        let has_cr = |content| {
            let mut found = false;
            let look = Sink(|bytes: &[u8]| {
                found |= bytes.contains(&b'\r');
                Ok(())
            });
            blobs.read(content, look).map(|()| found)
        };
        let hash_object = || self.git.call("hash-object").args(flag);
        let (mut ids, mut plain) = (Vec::new(), String::new());
        for (&(path, entry), name) in files.iter().zip(&names) {
            ids.push(match entry {
                Entry::File { content, .. }
                    if has_cr(content).on("read", path)? || filtered.contains(name) =>
                {
                    object_id(&hash_object().arg(path_option(name)).arg(blobs.path(content)).run()?)
                }
                Entry::Symlink { target } if flag.is_some() => {
                    object_id(&hash_object().arg("--stdin").feed(&target.0)?)
                }
                _ => {
                    plain
                        .extend(entry.content().map(|it| format!("{}\n", Raw::of(blobs.path(it)))));
                    self.hash.of(entry, blobs).on("read", path)
                }
            }?);
        }
        // One process for all that git takes as they are.
        if flag.is_some() {
            hash_object().args(["--no-filters", "--stdin-paths"]).feed(plain)?;
        }
        Ok(ids)
    }

    /// `committed` as it would be checked out at `path`, and `old` and `new`, if all are text files.
    pub(super) fn texts(
        &self,
        path: &TreePath,
        committed: &Version,
        [old, new]: [&Entry; 2],
        blobs: &Blobs,
    ) -> Result<Option<[Vec<u8>; 3]>> {
        let text = |entry| diff::text(Some(entry), blobs).on("read", path);
        let are_files = committed.is_file() && old.content().and(new.content()).is_some();
        let (true, Some(old), Some(new)) = (are_files, text(old)?, text(new)?) else {
            return Ok(None);
        };
        Ok(Some([self.git.checkout(&self.name(path), &committed.id).run()?, old, new]))
    }

    pub(super) fn required(root: &Path) -> Result<Self> {
        let message = format!("{} is in no git repository, and a branch needs one", Raw::of(root));
        Self::around(root)?.ok_or_else(|| Error::invalid(message))
    }
}
