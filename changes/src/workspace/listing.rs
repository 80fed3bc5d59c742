//! Lists a sandbox's workspace in one command. `listing.sh` gives the format. All of it is
//! untrusted, so every field and list has a bound.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::io::{BufRead, Read};
use std::os::unix::ffi::OsStringExt;
use std::time::Duration;

use sandlease_sandbox_core::{Command, Lease};

use super::exchange::{MAX_NAME, exchange, field, garbled, item};
use super::{Baseline, Disowned, Ignored, Ignores, Look, Request, Scan, Seen, Stamp, Stamps, TICK};
use crate::set::format::{SkipReason, is_executable};
use crate::set::path::{
    Raw, TreePath, below, components, has_within, is_covered, is_git_name, shown,
};
use crate::{Error, ErrorKind, Result};

/// For all `.gitignore` files together, and for the tracked files that they match.
const MAX_LIST: u64 = 64 << 20;
/// For the arguments that name folders to leave out. Others are listed, and dropped on the host.
const MAX_PRUNED: usize = 32 << 10;

/// For the names of ignored files. Past it, only the first of each ignored folder is noted.
const MAX_IGNORED_BYTES: usize = 64 << 20;

/// For scans that make no change set.
const MAX_NEW: usize = 2_000_000;

impl Scan {
    /// Lists the workspace, and reads no file.
    pub(super) async fn list(lease: &Lease, baseline: &Baseline, request: Request) -> Result<Self> {
        let look = request.look;
        let wait = if look == Look::AfterCopy { TICK.as_secs_f64() } else { 0.0 };
        // Only then does the baseline say what an unwritten folder holds.
        let is_exact = baseline.unsettled.is_empty() && baseline.lineage.id.is_none();
        let upper = lease.sandbox().upper_layer.as_deref().filter(|_| is_exact);
        let command = Command::shell(include_str!("listing.sh"))
            .args([if look == Look::Unlock { "unlock" } else { "look" }, &wait.to_string()])
            .arg(upper.unwrap_or_default())
            .args(prune_test(baseline));
        let baseline = baseline.clone();
        let read = move |stdout: &mut dyn BufRead| parse(stdout, &baseline, request);
        exchange(lease, "list the workspace", command, |_| Ok(()), read).await
    }
}

fn parse(input: &mut dyn BufRead, baseline: &Baseline, request: Request) -> Result<Scan> {
    let Baseline { files, extras, disowned: Disowned { paths: disowned, .. }, .. } = baseline;
    let (max_new, hashed) = (request.max_new.unwrap_or(MAX_NEW), request.hashed);
    let more: BTreeMap<_, _> = request.known.into_iter().map(|path| (path, ())).collect();
    // Their folders too, since what stands in the place of one matters, ignored or not.
    let is_known =
        |path: &[u8]| has_within(files, path) || has_within(&more, path) || path == b".git";
    let mut stamps = Stamps::load(baseline.folder.join("sandbox-stamps"));

    let now = parse_time(&field(input, MAX_NAME)?).unwrap_or_default();
    let (mut list, mut ignores) = (input.take(MAX_LIST), Ignores::new(&baseline.outer_rules));
    while let Some(path) = item(&mut list)? {
        ignores.add(&path, field(&mut list, MAX_LIST)?);
    }
    let (mut list, mut tracked) = (input.take(MAX_LIST), BTreeSet::new());
    while let Some(path) = item(&mut list)? {
        tracked.insert(path);
    }

    let (mut entries, mut ignored, mut unread) = (Vec::new(), Vec::<Ignored>::new(), Vec::new());
    let (mut added, mut name_bytes, mut ignored_bytes) = (0, 0, 0);
    // The folders of a fork that nothing was written in or below.
    let mut unwritten = BTreeSet::new();
    // Names may be long, so their number alone does not bound memory.
    let most_names = max_new.saturating_add(files.len() + more.len() + hashed.len());
    let most_bytes = most_names.saturating_mul(1024).max(1 << 20);
    while let Some(line) = item(input)? {
        let detail = field(input, MAX_NAME)?;
        let (path, mut seen, kind) = parse_entry(&line, &detail)?;
        let is_new = !is_known(path);
        if kind == b"d" && (!is_new || below(disowned, path).next().is_some()) {
            unwritten.insert(path.to_vec());
        } else if kind == b"w" {
            unwritten.remove(path);
        }
        if kind == b"d" || kind == b"w" || (!extras.is_empty() && is_covered(extras, path)) {
            continue;
        }
        let may_ignore = is_new && !tracked.contains(path);
        let part = may_ignore.then(|| ignores.ignored_part(path, kind == b"U")).flatten();
        if part.is_some() {
            let is_first = ignored.last().map(Ignored::part) != part;
            if ignored_bytes > MAX_IGNORED_BYTES * (1 + usize::from(is_first)) {
                continue;
            }
        }
        if let Seen::File { size, sha256, .. } = &mut seen {
            let (inode, time) = detail.split_at(memchr::memchr(b' ', &detail).unwrap_or(0));
            let stamp = parse_time(time).and_then(|it| Stamp::new((path, inode, *size), it, now));
            *sha256 = stamps.get(stamp).cloned();
            unread.extend(sha256.is_none().then(|| (path.to_vec(), stamp)));
        }
        let bytes = path.len() + detail.len() + size_of::<Seen>();
        if let Some(part) = part {
            ignored_bytes += bytes;
            ignored.push(Ignored { path: path.to_vec(), seen, part: part.len() });
            continue;
        }
        added += usize::from(is_new && !hashed.contains(path));
        name_bytes += bytes;
        entries.push((path.to_vec(), seen));
        if added > max_new || name_bytes > most_bytes {
            let paths = entries.iter().map(|(path, _)| path.as_slice());
            let new = paths.filter(|it| !is_known(it) && !hashed.contains(*it));
            return Err(too_large(&format!("more than {max_new} new files"), new));
        }
    }
    for folder in &unwritten {
        let given = below(files, folder).filter(|it| !disowned.contains_key(it.0));
        entries.extend(given.map(|(path, entry)| (path.to_vec(), Seen::from(entry))));
        let left = below(disowned, folder).filter_map(|(path, it)| Some((path, it.left.clone()?)));
        entries.extend(left.map(|(path, seen)| (path.to_vec(), seen)));
    }
    let (entries, unread) = (entries.into_iter().collect(), unread.into_iter().collect());
    Ok(Scan { entries, moved: BTreeSet::new(), ignored, unread, stamps })
}

/// Seconds, with a fraction of at least nine digits.
fn parse_time(text: &[u8]) -> Option<Duration> {
    let (seconds, fraction) = str::from_utf8(text).ok()?.trim_start().split_once('.')?;
    let nanos = Duration::from_nanos(fraction.get(..9)?.parse().ok()?);
    Duration::from_secs(seconds.parse().ok()?).checked_add(nanos)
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

fn parse_entry<'a>(line: &'a [u8], target: &[u8]) -> Result<(&'a [u8], Seen, &'a [u8])> {
    let mut parts = line.splitn(4, |&byte| byte == b' ');
    let kind = parts.next().unwrap_or_default();
    let mut number = |radix| u64::from_str_radix(str::from_utf8(parts.next()?).ok()?, radix).ok();
    let (Some(mode), Some(size), Some(path)) = (number(8), number(10), parts.next()) else {
        return Err(garbled("a malformed listing"));
    };
    let path = path.strip_prefix(b"./").unwrap_or(path);
    let seen = match kind {
        _ if components(path).any(is_git_name) => Seen::Unfit(SkipReason::GitFolder),
        b"f" => Seen::File { size, executable: is_executable(mode as u32), sha256: None },
        b"l" => Seen::Symlink(Raw(target.to_vec())),
        b"U" => Seen::Unfit(SkipReason::Unreadable),
        _ => Seen::Unfit(SkipReason::SpecialFile),
    };
    Ok((path, seen, kind))
}

/// An error that names the top folder with the most of `paths`.
pub(super) fn too_large<'a>(what: &str, paths: impl Iterator<Item = &'a [u8]>) -> Error {
    let mut totals = BTreeMap::<_, usize>::new();
    paths
        .flat_map(|path| components(path).next())
        .for_each(|top| *totals.entry(top).or_default() += 1);
    let heaviest = totals.into_iter().max_by_key(|(_, total)| *total).unwrap_or_default().0;
    let message = format!(
        "the sandbox has {what}, which is over the limit for a change set, and the largest share \
         is in {}; delete build output there, name it in .gitignore, or raise the limit",
        shown(heaviest)
    );
    Error::new(ErrorKind::TooLarge, message)
}
