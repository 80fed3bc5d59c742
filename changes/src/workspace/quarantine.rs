//! A repository of our own for what a sandbox sends. It borrows the host's objects, and git sees
//! only the sandbox's pack, and only through its strict checks.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use super::settings::Settings;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::git::{Git, borrow_objects, id_lines, records, words};
use crate::set::blobs::Blobs;
use crate::set::content::Content;
use crate::set::format::{self, Entry, ObjectId};
use crate::set::path::Raw;

const MAX_COMMITS: usize = 10_000;
/// For a file that is read whole, to compare it in spite of its line endings.
const MAX_TEXT: u64 = 8 << 20;

/// What a tree holds at a path.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Version {
    pub(super) mode: u32,
    pub(super) id: ObjectId,
}

impl Version {
    pub(super) fn is_file(&self) -> bool {
        self.mode >> 12 == 0o10
    }

    pub(super) fn is_submodule(&self) -> bool {
        self.mode == 0o160_000
    }
}

/// The old and the new version of each path that differs.
pub(super) type Diff = BTreeMap<Raw, (Option<Version>, Option<Version>)>;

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
    pub(super) folder: PathBuf,
    pub(super) settings: Settings,
    /// The host's tips that the sandbox was given.
    pub(super) known: BTreeSet<ObjectId>,
    /// The blobs that were [loaded](Self::load).
    pub(super) blobs: Blobs,
    contents: BTreeMap<ObjectId, Content>,
    /// How many more bytes may be loaded. A small pack can hold huge blobs.
    room: u64,
}

impl Quarantine {
    pub(super) fn new(
        settings: Settings,
        known: &BTreeSet<ObjectId>,
        scratch: &Path,
        room: u64,
    ) -> Result<Self> {
        let folder = scratch.join("quarantine");
        let (git, blobs) = (Git::bare(&folder), Blobs::of(&folder));
        let format = format!("--object-format={}", settings.object_format);
        git.run(&["init", "--quiet", "--bare", "--template=", &format])?;
        borrow_objects(&folder.join("objects"), &settings.common.join("objects"))?;
        if let Ok(shallow) = fs::read(settings.common.join("shallow")) {
            fs::write(folder.join("shallow"), shallow).on("write in", &folder)?;
        }
        format::create_folder(blobs.folder())?;
        let known = git.existing(known)?;
        Ok(Self { folder, settings, known, blobs, contents: BTreeMap::new(), room })
    }

    pub(super) fn git(&self) -> Git<'_> {
        Git::bare(&self.folder)
    }

    /// What a command prints, of any size, from its start.
    pub(super) fn spool(
        &self,
        git: &Git<'_>,
        args: &[impl AsRef<std::ffi::OsStr>],
        input: &[u8],
    ) -> Result<File> {
        let mut file = tempfile::tempfile_in(&self.folder).on("write in", &self.folder)?;
        git.feed_into(args, input, &mut file)?;
        file.rewind().on("read", &self.folder).map(|()| file)
    }

    /// The commits that `tips` lead to and the known ones do not, parents first.
    pub(super) fn commits<'a>(
        &self,
        tips: impl IntoIterator<Item = &'a ObjectId>,
    ) -> Result<Vec<Commit>> {
        let (git, most) = (self.git(), format!("--max-count={}", MAX_COMMITS + 1));
        let range = id_lines("", tips) + &id_lines("^", &self.known);
        let args = ["rev-list", "--topo-order", "--reverse", "--parents", &most, "--stdin"];
        let graph = git.feed(&args, range.as_bytes())?;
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
            let own = format!("{} ", id.as_str());
            pairs += &if parents.is_empty() { id_lines("", [id]) } else { id_lines(&own, parents) };
        }
        let args =
            words("diff-tree --stdin --always --root -r -z --no-renames --ignore-submodules=none");
        let mut diffs = parse_diffs(&git.feed(&args, pairs.as_bytes())?).into_iter();
        let ids = id_lines("", commits.iter().map(|commit| &commit.id));
        let texts = git.feed(&["cat-file", "--batch"], ids.as_bytes())?;
        let mut texts = texts.as_slice();
        for commit in &mut commits {
            commit.diff = diffs.next().unwrap_or_default();
            commit.merged = diffs.by_ref().take(commit.parents.len().saturating_sub(1)).collect();
            next_object(&mut texts, |text| text.read_to_end(&mut commit.text))
                .on("read", &self.folder)?;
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
        let sizes = self.git().feed(&["cat-file", "--batch-check"], lines.as_bytes())?;
        let size = records(&sizes, b'\n').filter_map(size_in).fold(0, u64::saturating_add);
        self.room = self.room.checked_sub(size).ok_or_else(over_limit)?;
        let mut objects =
            BufReader::new(self.spool(&self.git(), &["cat-file", "--batch"], lines.as_bytes())?);
        for id in ids {
            let content = next_object(&mut objects, |blob| self.blobs.put(blob));
            self.contents.extend(content.on("write in", &self.folder)?.map(|it| (id.clone(), it)));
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
            let content = Content::copy(&lines.join(&b"\r\n"[..])[..], io::sink()).ok()?;
            Some(Entry::File { content, executable })
        };
        self.entry(version).as_ref() == Some(working) || with_crlf().as_ref() == Some(working)
    }

    fn text(&self, content: &Content) -> Option<Vec<u8>> {
        let mut text = Vec::new();
        (content.size <= MAX_TEXT && self.blobs.read(content, &mut text).is_ok()).then_some(text)
    }

    /// Writes a commit like `commit`, with `edits` to its tree and with these parents.
    pub(super) fn amend(
        &self,
        commit: &Commit,
        edits: &BTreeMap<Raw, Option<Version>>,
        parents: &[ObjectId],
    ) -> Result<ObjectId> {
        let (git, none) = (self.git(), "0".repeat(commit.id.as_str().len()));
        let mut lines = Vec::new();
        for (path, version) in edits {
            let (mode, id) =
                version.as_ref().map_or((0, &none[..]), |it| (it.mode, it.id.as_str()));
            lines.extend([format!("{mode:o} {id}\t").as_bytes(), &path.0, b"\0"].concat());
        }
        git.run(&["read-tree", commit.id.as_str()])?;
        git.feed(&["update-index", "-z", "--index-info"], &lines)?;
        let tree = git.run(&["write-tree", "--missing-ok"])?;
        let mut text = [b"tree ", &tree[..], id_lines("parent ", parents).as_bytes()].concat();
        let ((header, message), mut keeps) = (commit.parts(), true);
        for line in header {
            // A signature, which would no longer fit, goes on in lines that start with a space.
            if !line.starts_with(b" ") {
                keeps = !["tree ", "parent ", "gpgsig"]
                    .iter()
                    .any(|it| line.starts_with(it.as_bytes()));
            }
            text.extend(if keeps { line } else { &[] });
        }
        text.extend(message);
        object_id(&git.feed(&["hash-object", "-w", "-t", "commit", "--stdin"], &text)?)
    }
}

pub(super) fn object_id(line: &[u8]) -> Result<ObjectId> {
    ObjectId::parse(line).ok_or_else(|| Error::new(ErrorKind::Git, "git printed no object id"))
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

/// For each diff a commit's id, then for each file ":MODE MODE ID ID STATUS" and its path.
fn parse_diffs(listing: &[u8]) -> Vec<Diff> {
    let (mut diffs, mut fields) = (Vec::<Diff>::new(), records(listing, 0));
    while let Some(field) = fields.next() {
        let Some(sides) = field.strip_prefix(b":") else {
            diffs.push(Diff::new());
            continue;
        };
        let sides: Vec<_> = records(sides, b' ').collect();
        let version = |side: usize| {
            let mode = u32::from_str_radix(str::from_utf8(sides.get(side)?).ok()?, 8).ok()?;
            Some(Version { mode, id: ObjectId::parse(sides.get(side + 2)?)? }).filter(|_| mode != 0)
        };
        if let Some((path, diff)) = fields.next().zip(diffs.last_mut()) {
            diff.insert(Raw(path.to_vec()), (version(0), version(1)));
        }
    }
    diffs
}
