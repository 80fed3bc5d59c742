//! What in the host's git set-up decides whether a file is clean.

use std::collections::BTreeMap;
use std::env::home_dir;
use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};
use crate::git::{Git, records};
use crate::set::path::{Raw, one_line};

/// The only keys of the host's config that a sandbox gets.
const CONVERSIONS: &[&str] =
    &["autocrlf", "eol", "safecrlf", "checkroundtripencoding", "filemode", "symlinks"];
/// For a file of attributes, or of a shallow clone's cuts.
const MAX_RULES: u64 = 16 << 20;

pub(super) struct Settings {
    pub(super) git: Git,
    /// The git folder that all worktrees share.
    pub(super) common: PathBuf,
    pub(super) object_format: String,
    config: BTreeMap<Raw, Raw>,
}

impl Settings {
    pub(super) fn read(root: &Path) -> Result<Self> {
        let git = Git::at(root);
        let found = git.call("rev-parse --show-object-format --git-common-dir").run()?;
        let (format, common) = first_line(found.strip_suffix(b"\n").unwrap_or(&found));
        let config = git.call("config -z --list").run()?;
        let config = records(&config, 0).map(first_line);
        let config = config.map(|(key, it)| (Raw(key.into()), Raw(it.unwrap_or(b"true").into())));
        let common = root.join(OsStr::from_bytes(common.unwrap_or_default()));
        Ok(Self { git, common, object_format: one_line(format), config: config.collect() })
    }

    fn get(&self, key: &str) -> Option<&[u8]> {
        self.config.get(key.as_bytes()).map(|value| &value.0[..])
    }

    /// The names of the filter drivers that have a command for `step`, `clean` or `smudge`.
    pub(super) fn drivers<'a>(&'a self, step: &'a str) -> impl Iterator<Item = &'a str> {
        self.config.iter().filter_map(move |(Raw(key), Raw(command))| {
            let (name, key) =
                str::from_utf8(key).ok()?.strip_prefix("filter.")?.rsplit_once('.')?;
            (!command.is_empty() && (key == step || key == "process")).then_some(name)
        })
    }

    /// Each of `paths` that has one of those drivers, by what `git` is `asked` of its attributes.
    pub(super) fn filtered<'a>(
        &self,
        git: &Git,
        asked: &[&str],
        paths: impl IntoIterator<Item = &'a Raw>,
    ) -> Result<Vec<(Raw, String)>> {
        let known: Vec<_> = self.drivers("clean").collect();
        let found = git.attributes(asked, paths)?.into_iter();
        let found = found.filter_map(|(path, name)| Some((path, String::from_utf8(name).ok()?)));
        Ok(found.filter(|(_, name)| known.contains(&name.as_str())).collect())
    }

    /// The line-ending and file-mode settings, as a config file.
    pub(super) fn conversions(&self) -> String {
        let line = |key: &&str| {
            let value = self.get(&format!("core.{key}"))?;
            Some(format!("{key} = {}\n", quoted(&one_line(value))))
        };
        CONVERSIONS.iter().filter_map(line).fold("[core]\n".to_owned(), |all, line| all + &line)
    }

    /// The attributes that every `.gitattributes` overrides.
    pub(super) fn global_attributes(&self) -> Result<Vec<u8>> {
        let named = self.get("core.attributesfile").map(|it| Path::new(OsStr::from_bytes(it)));
        let file = match named.map(|path| path.strip_prefix("~").map_err(|_| path)) {
            Some(Ok(below)) => home_dir().map(|home| home.join(below)),
            Some(Err(path)) => Some(self.git.folder.join(path)),
            None => user_file("attributes"),
        };
        rules([Some("/etc/gitattributes".into()), file])
    }

    /// The attributes that override every `.gitattributes`.
    pub(super) fn own_attributes(&self) -> Result<Vec<u8>> {
        rules([Some(self.common.join("info/attributes"))])
    }
}

/// Where git looks for a file of the user's that its config does not name.
pub(super) fn user_file(name: &str) -> Option<PathBuf> {
    let folder = std::env::var_os("XDG_CONFIG_HOME").filter(|it| !it.is_empty());
    let folder = folder.map(PathBuf::from).or_else(|| Some(home_dir()?.join(".config")))?;
    Some(folder.join("git").join(name))
}

/// The files' lines. Like git, it passes over a file that cannot be opened.
pub(super) fn rules(paths: impl IntoIterator<Item = Option<PathBuf>>) -> Result<Vec<u8>> {
    let mut all = Vec::new();
    for path in paths.into_iter().flatten().filter(|path| path.is_file()) {
        let Ok(file) = File::open(&path) else { continue };
        let mut text = Vec::new();
        if file.take(MAX_RULES + 1).read_to_end(&mut text).on("read", &path)? as u64 > MAX_RULES {
            return Err(io::Error::other("it is over 16 MiB; shorten it")).on("read", &path);
        }
        all.extend(text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text));
        all.push(b'\n');
    }
    Ok(all)
}

/// A value or a section's name in a config file.
pub(super) fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\""))
}

fn first_line(text: &[u8]) -> (&[u8], Option<&[u8]>) {
    let mut parts = text.splitn(2, |&byte| byte == b'\n');
    (parts.next().unwrap_or_default(), parts.next())
}
