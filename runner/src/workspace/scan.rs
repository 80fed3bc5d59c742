//! Learns, in one command, what a sandbox's workspace holds. `scan.sh` gives the format. All of it
//! is untrusted, so every field and list has a bound.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{BufRead, Read};
use std::ops::Bound;
use std::os::unix::ffi::OsStringExt;

use sandlease_sandbox_core::{Command, Lease};
use serde::{Deserialize, Serialize};

use super::baseline::Baseline;
use super::exchange::{exchange, garbled};
use super::extras::is_covered;
use super::ignores::Ignores;
use crate::changes::blobs::{Content, Digest};
use crate::changes::format::{Entry, is_executable};
use crate::changes::path::{Raw, TreePath, components, is_git_name, parents, shown};
use crate::changes::{ChangeLimits, SkipReason};
use crate::error::{Context, Error, ErrorKind, Result};

const MAX_NAME: u64 = 64 << 10;
/// For all `.gitignore` files together, and for the tracked files that they match.
const MAX_LIST: u64 = 64 << 20;
/// For the arguments that name folders to leave out. Others are listed, and dropped on the host.
const MAX_PRUNED: usize = 32 << 10;

/// For scans that make no change set.
pub(super) const WIDE: ChangeLimits = ChangeLimits { entries: 2_000_000, bytes: 0 };

/// The paths to hash, which do not count against the limit.
#[derive(Default)]
pub(super) struct Paths {
    /// These are kept in the scan even if a rule ignores them.
    pub(super) known: BTreeSet<TreePath>,
    pub(super) hashed: BTreeSet<TreePath>,
}

/// What stands at a path in the sandbox.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Seen {
    /// Only files that the host may know are hashed.
    File {
        size: u64,
        executable: bool,
        sha256: Option<Digest>,
    },
    Symlink(Raw),
    Unfit(SkipReason),
}

impl Seen {
    pub(super) fn content(&self) -> Option<Content> {
        let Self::File { size, sha256: Some(sha256), .. } = self else { return None };
        Some(Content { sha256: sha256.clone(), size: *size })
    }

    pub(super) fn entry(&self) -> Option<Entry> {
        match self {
            Self::File { executable, .. } => {
                Some(Entry::File { content: self.content()?, executable: *executable })
            }
            Self::Symlink(target) => Some(Entry::Symlink { target: target.clone() }),
            Self::Unfit(_) => None,
        }
    }

    pub(super) fn is(&self, entry: &Entry) -> bool {
        match (self, entry) {
            (Self::File { executable: ours, .. }, Entry::File { content, executable }) => {
                ours == executable && self.content().as_ref() == Some(content)
            }
            (Self::Symlink(ours), Entry::Symlink { target }) => ours == target,
            _ => false,
        }
    }
}

#[derive(Default)]
pub(super) struct Scan {
    /// All that is known, tracked or unignored, except for extras and folders that can be entered.
    pub(super) entries: BTreeMap<Vec<u8>, Seen>,
    /// For each file, a number that differs once it has been written.
    pub(super) change_times: BTreeMap<TreePath, u64>,
}

impl Scan {
    pub(super) async fn run(
        lease: &Lease,
        baseline: &Baseline,
        paths: Paths,
        limits: ChangeLimits,
    ) -> Result<Self> {
        let input = name_list(paths.known.union(&paths.hashed));
        let command = Command::shell(include_str!("scan.sh")).arg(input.len().to_string());
        let command = command.args(prune_test(baseline));
        let (outer_rules, extras) = (baseline.outer_rules.clone(), baseline.extras.clone());
        exchange(
            lease,
            "list the workspace",
            command,
            move |stdin| stdin.write_all(&input).on("write to", "the sandbox"),
            move |stdout| Self::parse(stdout, Ignores::new(&outer_rules), &extras, &paths, limits),
        )
        .await
    }

    fn parse(
        input: &mut impl BufRead,
        mut ignores: Ignores,
        extras: &BTreeMap<TreePath, Option<Digest>>,
        Paths { known, hashed }: &Paths,
        limits: ChangeLimits,
    ) -> Result<Self> {
        let mut list = input.take(MAX_LIST);
        while let Some(path) = item(&mut list)? {
            ignores.add(&path, field(&mut list, MAX_LIST)?);
        }
        let (mut list, mut tracked) = (input.take(MAX_LIST), BTreeSet::new());
        while let Some(path) = item(&mut list)? {
            tracked.insert(path);
        }

        // What stands in the place of a known path's folder matters too, ignored or not.
        let folders: BTreeSet<_> = known.iter().flat_map(|it| parents(it.as_bytes())).collect();
        let mut scan = Self::default();
        let (mut added, mut name_bytes) = (0, 0);
        while let Some(line) = item(input)? {
            let detail = field(input, MAX_NAME)?;
            let (path, seen, is_folder) = parse_entry(&line, &detail)?;
            let is_new = !known.contains(path) && !folders.contains(path) && path != b".git";
            if is_covered(extras, path)
                || (is_new && !tracked.contains(path) && ignores.ignores(path, is_folder))
            {
                continue;
            }
            added += usize::from(is_new && !hashed.contains(path));
            if let (Seen::File { .. }, Some(path)) = (&seen, TreePath::new(path)) {
                let mut time = DefaultHasher::new();
                (&line, &detail).hash(&mut time);
                scan.change_times.insert(path, time.finish());
            }
            name_bytes += path.len() + if let Seen::Symlink(to) = &seen { to.0.len() } else { 0 };
            scan.entries.insert(path.to_vec(), seen);
            // Names may be long, so their number alone does not bound memory.
            let most_bytes =
                limits.entries.saturating_add(known.len() + hashed.len()).saturating_mul(1024);
            if added > limits.entries || name_bytes > most_bytes.max(1 << 20) {
                let new = scan.entries.keys().filter(|path| {
                    !known.contains(path.as_slice()) && !hashed.contains(path.as_slice())
                });
                let what = format!("more than {} new files", limits.entries);
                return Err(too_large(&what, new.map(|path| (path.as_slice(), 1))));
            }
        }

        while let Some(line) = item(input)? {
            let parts = line.split_at_checked(64).and_then(|(hex, rest)| {
                let digest = String::from_utf8(hex.to_vec()).ok()?.try_into().ok()?;
                Some((digest, rest.strip_prefix(b"  ./")?))
            });
            let (digest, path) = parts.ok_or_else(|| garbled("a malformed checksum"))?;
            if let Some(Seen::File { sha256, .. }) = scan.entries.get_mut(path) {
                *sha256 = Some(digest);
            }
        }
        Ok(scan)
    }

    /// The entries below a folder.
    pub(super) fn below(&self, folder: &[u8]) -> impl Iterator<Item = &[u8]> {
        // `0` follows `/`.
        let range =
            (Bound::Included([folder, b"/"].concat()), Bound::Excluded([folder, b"0"].concat()));
        self.entries.range(range).map(|(path, _)| path.as_slice())
    }
}

/// A test for `find` that the extras pass.
fn prune_test(baseline: &Baseline) -> Vec<OsString> {
    let (mut test, mut size) = (vec![OsString::from("-false")], 0);
    for path in baseline.extras.keys().map(TreePath::as_bytes) {
        // It would be read as a pattern, or refused by a provider whose arguments are text.
        if path.iter().any(|byte| b"*?[\\".contains(byte)) || str::from_utf8(path).is_err() {
            continue;
        }
        size += path.len() + 32;
        if size > MAX_PRUNED {
            break;
        }
        test.extend(["-o".into(), "-path".into(), OsString::from_vec([b"./", path].concat())]);
    }
    test
}

fn parse_entry<'a>(line: &'a [u8], target: &[u8]) -> Result<(&'a [u8], Seen, bool)> {
    let mut parts = line.splitn(4, |&byte| byte == b' ');
    let kind = parts.next().unwrap_or_default();
    let mut number = |radix| u64::from_str_radix(str::from_utf8(parts.next()?).ok()?, radix).ok();
    let (Some(mode), Some(size), Some(path)) = (number(8), number(10), parts.next()) else {
        return Err(garbled("a malformed listing"));
    };
    let seen = match kind {
        _ if components(path).any(is_git_name) => Seen::Unfit(SkipReason::GitFolder),
        b"f" => Seen::File { size, executable: is_executable(mode as u32), sha256: None },
        b"l" => Seen::Symlink(Raw(target.to_vec())),
        b"u" | b"U" => Seen::Unfit(SkipReason::Unreadable),
        _ => Seen::Unfit(SkipReason::SpecialFile),
    };
    Ok((path, seen, kind == b"U"))
}

pub(super) fn field(input: &mut impl BufRead, limit: u64) -> Result<Vec<u8>> {
    let mut field = Vec::new();
    input.take(limit).read_until(0, &mut field).map_err(garbled)?;
    if field.pop() == Some(0) {
        Ok(field)
    } else {
        Err(garbled("a listing that is cut short or too long"))
    }
}

/// The next field of a list, or `None` at its end.
pub(super) fn item(input: &mut impl BufRead) -> Result<Option<Vec<u8>>> {
    field(input, MAX_NAME).map(|field| (!field.is_empty()).then_some(field))
}

/// Paths for `xargs -0` or `tar --null`. With `./` in front, none is taken for an option.
pub(super) fn name_list<'a>(paths: impl IntoIterator<Item = &'a TreePath>) -> Vec<u8> {
    paths.into_iter().flat_map(|path| [b"./", path.as_bytes(), b"\0"]).flatten().copied().collect()
}

/// An error that names the top folder with the most weight.
pub(super) fn too_large<'a>(what: &str, weights: impl Iterator<Item = (&'a [u8], u64)>) -> Error {
    let mut totals = BTreeMap::<_, u64>::new();
    for (path, weight) in weights {
        let total = totals.entry(components(path).next().unwrap_or_default()).or_default();
        *total = total.saturating_add(weight);
    }
    let heaviest = totals.into_iter().max_by_key(|(_, total)| *total).unwrap_or_default().0;
    let message = format!(
        "the sandbox has {what}, which is over the limit for a change set, and the largest share \
         is in {}; delete build output there, name it in .gitignore, or raise the limit",
        shown(heaviest)
    );
    Error::new(ErrorKind::TooLarge, message)
}
