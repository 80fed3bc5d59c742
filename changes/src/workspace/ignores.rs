//! Git's ignore rules, applied on the host to a sandbox's listing. So they hold with no git inside,
//! and whatever the agent did to its repository.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use serde::{Deserialize, Serialize};

use crate::set::path::{Raw, folder_of, parents};

/// Rules from outside the workspace: a `.gitignore` above it, `info/exclude` or the global file.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct OuterRules {
    /// The way from that file's folder down to the workspace.
    pub(super) way_down: Raw,
    pub(super) text: Raw,
}

#[derive(Default)]
pub(super) struct Ignores {
    /// Innermost first.
    outer: Vec<(Raw, Gitignore)>,
    /// By folder, and compiled when first needed: most lie in ignored folders.
    inner: HashMap<Vec<u8>, (Vec<u8>, OnceCell<Gitignore>)>,
    /// A listing gives a folder's files together. With the length of its ignored part.
    last_folder: (Vec<u8>, Option<usize>),
}

impl Ignores {
    pub(super) fn new(outer: &[OuterRules]) -> Self {
        let outer = outer.iter().map(|it| (it.way_down.clone(), compile(&it.text.0))).collect();
        Self { outer, ..Self::default() }
    }

    /// Adds the `.gitignore` at `path`.
    pub(super) fn add(&mut self, path: &[u8], text: Vec<u8>) {
        self.inner.insert(folder_of(path).to_vec(), (text, OnceCell::new()));
    }

    /// The outermost folder that leads to `path` and is ignored, or else `path` if it is.
    pub(super) fn ignored_part<'a>(&mut self, path: &'a [u8], is_folder: bool) -> Option<&'a [u8]> {
        let folder = folder_of(path);
        if self.last_folder.0 != folder {
            let ignored = parents(path).find(|parent| self.matches(parent, true));
            self.last_folder = (folder.to_vec(), ignored.map(<[u8]>::len));
        }
        let above = self.last_folder.1.map(|length| &path[..length]);
        above.or_else(|| self.matches(path, is_folder).then_some(path))
    }

    pub(super) fn ignores(&mut self, path: &[u8], is_folder: bool) -> bool {
        self.ignored_part(path, is_folder).is_some()
    }

    /// The nearest file with a rule for the path decides.
    fn matches(&self, path: &[u8], is_folder: bool) -> bool {
        let verdict = |rules: &Gitignore, path: &OsStr| {
            let found = rules.matched(path, is_folder);
            (!found.is_none()).then(|| found.is_ignore())
        };
        let inner = parents(path).rev().chain([&[][..]]).filter_map(|folder| {
            let (text, rules) = self.inner.get(folder)?;
            let below = if folder.is_empty() { path } else { &path[folder.len() + 1..] };
            verdict(rules.get_or_init(|| compile(text)), OsStr::from_bytes(below))
        });
        let outer = self.outer.iter().filter_map(|(way, rules)| {
            verdict(rules, way.as_path().join(OsStr::from_bytes(path)).as_os_str())
        });
        inner.chain(outer).next() == Some(true)
    }
}

/// A rule that cannot be compiled ignores nothing, so no work is lost by it.
fn compile(text: &[u8]) -> Gitignore {
    let mut builder = GitignoreBuilder::new(".");
    for line in String::from_utf8_lossy(text).trim_start_matches('\u{feff}').lines() {
        // To git, braces are plain characters. The `ignore` crate would expand them.
        let (mut rule, mut escaped) = (String::new(), false);
        for c in line.chars() {
            if !escaped && matches!(c, '{' | '}') {
                rule.push('\\');
            }
            rule.push(c);
            escaped = !escaped && c == '\\';
        }
        let _ = builder.add_line(None, &rule);
    }
    builder.build().unwrap_or_else(|_| Gitignore::empty())
}
