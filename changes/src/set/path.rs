//! Paths inside a workspace. They are bytes, because file names need not be UTF-8.

use std::borrow::{Borrow, Cow};
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fmt::Write as _;
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::str::Utf8Chunk;

use derive_more::{AsRef, Deref, Display};
use percent_encoding::{CONTROLS, percent_decode_str, percent_encode};
use serde::{Deserialize, Serialize};

/// Any bytes, stored as text in which `%XX` stands for `%` and for what is not UTF-8. It
/// displays as [`shown`].
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[display("{}", shown(_0))]
#[serde(into = "String", try_from = "String")]
pub(crate) struct Raw(pub(crate) Vec<u8>);

impl Raw {
    pub(crate) fn of(path: impl AsRef<Path>) -> Self {
        Self(path.as_ref().as_os_str().as_bytes().to_vec())
    }

    pub(crate) fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }
}

impl AsRef<Path> for Raw {
    fn as_ref(&self) -> &Path {
        self.as_path()
    }
}

impl Borrow<[u8]> for Raw {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl From<Raw> for String {
    fn from(raw: Raw) -> Self {
        let escaped = |it: Utf8Chunk| {
            it.valid().replace('%', "%25") + &percent_encode(it.invalid(), CONTROLS).to_string()
        };
        raw.0.utf8_chunks().map(escaped).collect()
    }
}

impl TryFrom<String> for Raw {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_escape = |after: &str| after.get(..2).is_some_and(|it| hex::decode(it).is_ok());
        let is_valid = text.split('%').skip(1).all(is_escape);
        is_valid.then(|| Self(Cow::from(percent_decode_str(&text)).into())).ok_or("a bad % escape")
    }
}

/// A relative path that stays below its root and passes through no `.git`.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, AsRef, Deref, Display,
)]
#[serde(try_from = "Raw")]
pub(crate) struct TreePath(#[as_ref(Path)] Raw);

impl TreePath {
    /// Leaves room for a prefix within Linux's `PATH_MAX`.
    const MAX_LEN: usize = 4000;

    pub(crate) fn new(bytes: &[u8]) -> Option<Self> {
        let good = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !is_git_name(name);
        (bytes.len() <= Self::MAX_LEN && !bytes.contains(&0) && components(bytes).all(good))
            .then(|| Self(Raw(bytes.to_vec())))
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.0.0
    }

    /// The last component.
    pub(crate) fn name(&self) -> &OsStr {
        OsStr::from_bytes(components(self.as_bytes()).next_back().unwrap_or_default())
    }

    pub(crate) fn is_beside(&self, other: &Self) -> bool {
        folder_of(self.as_bytes()) == folder_of(other.as_bytes())
    }

    /// Its [`parents`], and then itself.
    pub(crate) fn ancestors(&self) -> impl Iterator<Item = &[u8]> {
        parents(self.as_bytes()).chain([self.as_bytes()])
    }

    /// The folders that lead to this path, outermost first.
    pub(crate) fn parents(&self) -> impl DoubleEndedIterator<Item = Self> + '_ {
        parents(self.as_bytes()).map(|parent| Self(Raw(parent.to_vec())))
    }
}

impl Borrow<[u8]> for TreePath {
    fn borrow(&self) -> &[u8] {
        self.as_bytes()
    }
}

impl TryFrom<Raw> for TreePath {
    type Error = String;

    fn try_from(raw: Raw) -> Result<Self, Self::Error> {
        Self::new(&raw.0).ok_or_else(|| format!("{raw} is not a path in a workspace"))
    }
}

pub(crate) fn components(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

/// `a` and `a/b` for `a/b/c`.
pub(crate) fn parents(path: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    (0..path.len()).filter(|&at| path[at] == b'/').map(|at| &path[..at])
}

/// The last of its [`parents`], which is empty at the top.
pub(crate) fn folder_of(path: &[u8]) -> &[u8] {
    parents(path).next_back().unwrap_or_default()
}

/// The paths, each with a NUL after it.
pub(crate) fn nul_ended<'a>(paths: impl IntoIterator<Item = &'a Raw>) -> Vec<u8> {
    paths.into_iter().flat_map(|path| path.0.iter().chain(&[0])).copied().collect()
}

/// Paths for `xargs -0` or `tar --null`. With `./` in front, none is taken for an option.
pub(crate) fn name_list<'a>(paths: impl IntoIterator<Item = &'a TreePath>) -> Vec<u8> {
    paths.into_iter().flat_map(|path| [b"./", path.as_bytes(), b"\0"]).flatten().copied().collect()
}

/// Whether `path` is one of `folders` or lies below one.
pub(crate) fn is_within_any(path: &[u8], folders: &[Raw]) -> bool {
    folders.iter().any(|folder| is_within(path, &folder.0))
}

/// Whether `path` is `folder` or lies below it.
pub(crate) fn is_within(path: &[u8], folder: &[u8]) -> bool {
    path.strip_prefix(folder).is_some_and(|rest| matches!(rest.first(), None | Some(b'/')))
}

/// Whether the end of `path` fits a pattern, which has at most one `*` in a name.
pub(crate) fn ends_like(path: &[u8], pattern: &str) -> bool {
    // Most paths are told by their last byte.
    if !pattern.ends_with('*') && pattern.as_bytes().last() != path.last() {
        return false;
    }
    let mut names = components(path).rev();
    pattern.rsplit('/').all(|part| {
        names.next().is_some_and(|name| match part.split_once('*') {
            Some((start, end)) => {
                name.strip_prefix(start.as_bytes()).is_some_and(|it| it.ends_with(end.as_bytes()))
            }
            None => name == part.as_bytes(),
        })
    })
}

/// The same for any of these patterns, which have spaces between them.
pub(crate) fn is_like(path: &[u8], patterns: &str) -> bool {
    patterns.split_ascii_whitespace().any(|pattern| ends_like(path, pattern))
}

/// The entries of `map` below a folder.
pub(crate) fn below<'a, K: Ord + Borrow<[u8]>, V>(
    map: &'a BTreeMap<K, V>,
    folder: &[u8],
) -> impl Iterator<Item = (&'a [u8], &'a V)> + use<'a, K, V> {
    // `0` follows `/`.
    let (from, to) = ([folder, b"/"].concat(), [folder, b"0"].concat());
    let range = map.range::<[u8], _>((Bound::Included(&from[..]), Bound::Excluded(&to[..])));
    range.map(|(path, value)| (path.borrow(), value))
}

/// Whether `map` has a key at or below `path`.
pub(crate) fn has_within<K: Ord + Borrow<[u8]>, V>(map: &BTreeMap<K, V>, path: &[u8]) -> bool {
    map.contains_key(path) || below(map, path).next().is_some()
}

/// Whether `path` is a key of `map`, or lies below one.
pub(crate) fn is_covered<V>(map: &BTreeMap<TreePath, V>, path: &[u8]) -> bool {
    parents(path).chain([path]).any(|part| map.contains_key(part))
}

/// A file name as the most lenient file system reads it: letter case, the characters that HFS+
/// ignores, and NTFS's stream suffix and trailing dots and spaces make no difference.
pub(crate) fn folded(name: &[u8]) -> String {
    let ignored = |c: &char| matches!(*c as u32, 0x200c..=0x200f | 0x202a..=0x202e | 0x206a..=0x206f | 0xfeff);
    let name = String::from_utf8_lossy(name);
    let name = name.chars().take_while(|&c| c != ':').filter(|c| !ignored(c));
    // By way of upper case, so that a long s equals `s`, as it does on APFS.
    let mut name: String = name.flat_map(char::to_uppercase).flat_map(char::to_lowercase).collect();
    name.truncate(name.trim_end_matches(['.', ' ']).len());
    name
}

pub(crate) fn is_git_name(name: &[u8]) -> bool {
    let may_be = matches!(name.first(), Some(b'.' | b'g' | b'G' | 0x80..));
    may_be && matches!(folded(name).as_str(), ".git" | "git~1")
}

/// A path as git prints it: as it is, or quoted with C escapes if it holds a quote, a backslash,
/// a character that could steer a terminal, or bytes that are not UTF-8.
pub(crate) fn shown(path: &[u8]) -> String {
    let mut text = String::with_capacity(path.len());
    let octal = |text: &mut String, bytes: &[u8]| {
        for byte in bytes {
            let _ = write!(text, "\\{byte:03o}");
        }
    };
    for chunk in path.utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '"' | '\\' => text.extend(['\\', c]),
                '\n' => text.push_str("\\n"),
                '\t' => text.push_str("\\t"),
                c if steers_terminal(c) => octal(&mut text, c.encode_utf8(&mut [0; 4]).as_bytes()),
                c => text.push(c),
            }
        }
        octal(&mut text, chunk.invalid());
    }
    if text.len() == path.len() { text } else { format!("\"{text}\"") }
}

/// Untrusted text as one harmless line.
pub(crate) fn one_line(text: &[u8]) -> String {
    let text = String::from_utf8_lossy(text);
    text.trim().chars().map(|c| if steers_terminal(c) { ' ' } else { c }).collect()
}

fn steers_terminal(c: char) -> bool {
    c.is_control() || matches!(c as u32, 0x202a..=0x202e | 0x2066..=0x2069)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_that_leave_the_tree_or_enter_git_are_not_tree_paths() {
        let bad = ["", "/etc", "a//b", "a/", "./a", "../a", "a/..", "a\0", ".git", "a/.GiT/config"];
        let disguised = [".git./x", ".git /x", "GIT~1/x", ".g\u{200c}it/x", ".git::$INDEX/x"];
        for path in bad.into_iter().chain(disguised) {
            assert_eq!(TreePath::new(path.as_bytes()), None, "{path:?}");
        }
        for path in [".gitignore", "-rf", "a\nb", "...", "x.git/y"] {
            assert!(TreePath::new(path.as_bytes()).is_some(), "{path:?}");
        }
    }

    #[test]
    fn any_bytes_survive_storage() {
        let raw = Raw(b"100% caf\xc3\xa9 \xff%41".to_vec());
        let text = String::from(raw.clone());
        assert_eq!(text, "100%25 caf\u{e9} %FF%2541");
        assert_eq!(Raw::try_from(text), Ok(raw));
        assert!(Raw::try_from("%4".to_owned()).is_err());
    }

    #[test]
    fn only_odd_names_are_quoted() {
        assert_eq!(shown("a b/caf\u{e9}".as_bytes()), "a b/caf\u{e9}");
        assert_eq!(shown(b"a\n\"\x1b\xff"), r#""a\n\"\033\377""#);
    }
}
