//! A repository of our own for what a sandbox sends. It borrows the host's objects, and git sees
//! only the sandbox's pack, and only through its strict checks.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::{RepoBaseline, Settings};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::git::{
    Call, Git, Ids, ObjectId, Sides, Version, borrow_objects, id_lines, ids, object_id,
    path_option, range, raw_diff, records,
};
use crate::set::{Blobs, Content, Entry, Raw, format};

const MAX_COMMITS: usize = 10_000;
/// For a file that is read whole, to compare it in spite of its line endings.
const MAX_TEXT: u64 = 8 << 20;

/// Git LFS hands a pointer back if it is told not to download.
const LFS_POINTER: &[u8] = b"version https://git-lfs";
/// So many paths fit in a command's arguments.
const PATHS_AT_ONCE: usize = 200;

pub(super) type Diff = BTreeMap<Raw, Sides>;

pub(super) struct Commit {
    pub(super) id: ObjectId,
    pub(super) parents: Vec<ObjectId>,
    /// The whole object.
    pub(super) text: Vec<u8>,
    /// Against the first parent.
    pub(super) diff: Diff,
    /// Against each further parent.
    pub(super) merged: Vec<Diff>,
}

impl Commit {
    /// The header's lines, and the message after its empty line.
    pub(super) fn parts(&self) -> (impl Iterator<Item = &[u8]>, &[u8]) {
        let end = self.text.windows(2).position(|it| it == b"\n\n");
        let (header, message) = self.text.split_at(end.map_or(self.text.len(), |end| end + 1));
        (header.split_inclusive(|&byte| byte == b'\n'), message)
    }
}

pub(super) struct Quarantine {
    pub(super) git: Git,
    pub(super) settings: Settings,
    /// The host's tips that the sandbox was given.
    pub(super) known: BTreeSet<ObjectId>,
    /// The blobs that the filter shim was given.
    paired: BTreeSet<ObjectId>,
    /// The host's filter for each path that was [found](Self::find_filters) to have one.
    drivers: BTreeMap<Raw, String>,
    /// The blobs that were [loaded](Self::load).
    pub(super) blobs: Blobs,
    contents: BTreeMap<ObjectId, Content>,
    /// How many more bytes may be loaded. A small pack can hold huge blobs.
    room: u64,
}

impl Quarantine {
    pub(super) fn new(
        root: &Path,
        given: &RepoBaseline,
        scratch: &Path,
        room: u64,
    ) -> Result<Self> {
        let (settings, folder) = (Settings::read(root)?, scratch.join("quarantine"));
        let (git, format) = (Git::bare(&folder), &settings.object_format);
        git.call("init --quiet --bare --template= --object-format").arg(format).run()?;
        borrow_objects(&folder.join("objects"), &settings.common.join("objects"))?;
        if let Ok(shallow) = fs::read(settings.common.join("shallow")) {
            fs::write(folder.join("shallow"), shallow).on("write in", &folder)?;
        }
        let (known, blobs) = (git.existing(&given.tips)?, Blobs::create(&folder)?);
        let paired = given.pairs.values().map(|pair| pair.blob.clone()).collect();
        let (drivers, contents) = Default::default();
        Ok(Self { git, settings, known, paired, drivers, blobs, contents, room })
    }

    /// The commits that `tips` lead to and the known ones do not, parents first.
    pub(super) fn commits<'a>(&self, tips: impl Ids<'a>) -> Result<Vec<Commit>> {
        let (git, most) = (&self.git, format!("--max-count={}", MAX_COMMITS + 1));
        let graph = git.call("rev-list --topo-order --reverse --parents --stdin").arg(most);
        let graph = graph.feed(range(tips, &self.known))?;
        let commit = |line| {
            let mut ids = records(line, b' ').filter_map(ObjectId::parse);
            let (id, parents) = (ids.next()?, ids.collect());
            Some(Commit { id, parents, text: Vec::new(), diff: Diff::new(), merged: Vec::new() })
        };
        let mut commits: Vec<_> = records(&graph, b'\n').filter_map(commit).collect();
        if commits.len() > MAX_COMMITS {
            let message = format!("there are more than {MAX_COMMITS} of them");
            return Err(Error::new(ErrorKind::TooLarge, message));
        }

        let mut pairs = String::new();
        for Commit { id, parents, .. } in &commits {
            let own = format!("{id} ");
            pairs += &if parents.is_empty() { id_lines("", [id]) } else { id_lines(&own, parents) };
        }
        let diffs = "diff-tree --stdin --always --root -r -z --no-renames --ignore-submodules=none";
        // A commit's id comes before each diff.
        let listing = git.call(diffs).feed(pairs)?;
        let mut files = raw_diff(&listing).skip(1).fuse();
        let mut next_diff = || files.by_ref().map_while(|file| file).collect();
        let texts =
            git.call("cat-file --batch").feed(id_lines("", commits.iter().map(|it| &it.id)))?;
        let mut texts = texts.as_slice();
        for commit in &mut commits {
            commit.diff = next_diff();
            commit.merged = commit.parents.iter().skip(1).map(|_| next_diff()).collect();
            next_object(&mut texts, |text| text.read_to_end(&mut commit.text))
                .on("read", &self.git.folder)?;
        }
        Ok(commits)
    }

    /// Reads these versions' contents, but for any that a partial clone lacks.
    pub(super) fn load<'a>(
        &mut self,
        versions: impl IntoIterator<Item = &'a Version>,
    ) -> Result<()> {
        let ids = versions.into_iter().filter(|it| !it.is_submodule()).map(|it| &it.id);
        let ids: BTreeSet<_> = ids.filter(|id| !self.contents.contains_key(id)).collect();
        if ids.is_empty() {
            return Ok(());
        }
        let lines = id_lines("", ids.iter().copied());
        let sizes = self.git.call("cat-file --batch-check").feed(&lines)?;
        let size = records(&sizes, b'\n').filter_map(size_in).fold(0, u64::saturating_add);
        self.room = self.room.checked_sub(size).ok_or_else(over_limit)?;
        let mut objects =
            BufReader::new(self.git.call("cat-file --batch").spool(&lines, &self.git.folder)?);
        for id in ids {
            let content = next_object(&mut objects, |blob| self.blobs.put(blob));
            self.contents
                .extend(content.on("write in", &self.git.folder)?.map(|it| (id.clone(), it)));
        }
        Ok(())
    }

    /// A loaded version.
    pub(super) fn entry(&self, version: &Version) -> Option<Entry> {
        let content = self.contents.get(&version.id)?.clone();
        if version.is_file() {
            return Some(Entry::File { content, executable: format::is_executable(version.mode) });
        }
        Some(Entry::Symlink { target: Raw(self.text(&content)?) })
    }

    /// Whether a loaded version is what git makes of a working file.
    pub(super) fn is(&self, version: Option<&Version>, working: Option<&Entry>) -> bool {
        let Some((version, working)) = version.zip(working) else {
            return version.is_none() && working.is_none();
        };
        let with_crlf = || {
            let Entry::File { content, executable } = self.entry(version)? else { return None };
            let lines = self.text(&content)?;
            let lines: Vec<_> = lines.split(|&byte| byte == b'\n').collect();
            let content = Content::of(&lines.join(&b"\r\n"[..]));
            Some(Entry::File { content, executable })
        };
        self.entry(version).as_ref() == Some(working) || with_crlf().as_ref() == Some(working)
    }

    fn text(&self, content: &Content) -> Option<Vec<u8>> {
        (content.size <= MAX_TEXT).then(|| self.blobs.bytes(content).ok())?
    }

    /// Writes a commit like `commit`, with `edits` to its tree and with these parents.
    pub(super) fn amend(
        &self,
        commit: &Commit,
        edits: &BTreeMap<Raw, Option<Version>>,
        parents: &[ObjectId],
    ) -> Result<ObjectId> {
        let (git, none) = (&self.git, "0".repeat(commit.id.as_str().len()));
        let mut lines = Vec::new();
        for (path, version) in edits {
            let (mode, id) =
                version.as_ref().map_or((0, &none[..]), |it| (it.mode, it.id.as_str()));
            lines.extend([format!("{mode:o} {id}\t").as_bytes(), &path.0, b"\0"].concat());
        }
        git.call("read-tree").arg(&commit.id).run()?;
        git.call("update-index -z --index-info").feed(lines)?;
        let tree = git.call("write-tree --missing-ok").run()?;
        let mut text = [b"tree ", &tree[..], id_lines("parent ", parents).as_bytes()].concat();
        let ((header, message), mut keeps) = (commit.parts(), true);
        for line in header {
            // A signature, which would no longer fit, goes on in lines that start with a space.
            if !line.starts_with(b" ") {
                keeps =
                    ![&b"tree "[..], b"parent ", b"gpgsig"].iter().any(|it| line.starts_with(it));
            }
            text.extend(if keeps { line } else { &[] });
        }
        text.extend(message);
        object_id(&git.call("hash-object -w -t commit --stdin").feed(text)?)
    }
}

pub(super) fn over_limit() -> Error {
    Error::new(ErrorKind::TooLarge, "they are over the limit for a change set")
}

/// The size in a line of `git cat-file --batch`, unless the object is missing.
fn size_in(line: &[u8]) -> Option<u64> {
    str::from_utf8(line).ok()?.trim_end().rsplit(' ').next()?.parse().ok()
}

fn next_object<T>(
    batch: &mut impl BufRead,
    read: impl FnOnce(&mut dyn Read) -> io::Result<T>,
) -> io::Result<Option<T>> {
    let mut line = Vec::new();
    batch.read_until(b'\n', &mut line)?;
    let Some(size) = size_in(&line) else { return Ok(None) };
    let found = read(&mut batch.take(size))?;
    batch.read_exact(&mut [0]).map(|()| Some(found))
}

/// The host's clean and smudge filters run in the user's repository, which has their keys and
/// stores, and git writes its objects here.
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
            let find = |git, asked: &[&str]| settings.filtered(git, asked, paths.iter().copied());
            for revision in revisions {
                git.call("read-tree").arg(revision).run()?;
                drivers.extend(find(git, &["--cached", "filter"])?);
            }
            drivers.extend(find(&settings.git, &["filter"])?);
        }
        Ok(())
    }

    pub(super) fn filters(&self, path: &Raw) -> bool {
        self.drivers.contains_key(path)
    }

    /// Those of `blobs` that the host's filter made: pointers and ciphertext. That the host has a
    /// blob is not enough, since it may be a plain file's.
    pub(super) fn filter_outputs<'a>(&self, blobs: impl Ids<'a>) -> Result<BTreeSet<ObjectId>> {
        const PAST: &str =
            "rev-list --objects --no-object-names --full-history --missing=allow-any --stdin --";
        let mut unsure = self.settings.git.existing(blobs)?;
        let mut outputs = &unsure & &self.paired;
        unsure = &unsure - &outputs;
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
