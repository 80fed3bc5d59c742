//! Cargo's git dependencies and other registries. `cargo.sh` copies them into the agent's home.

use std::path::{Path, PathBuf};

use super::locks::read;
use super::{Caches, Lock, TREE, is_plain, is_real_folder, names};
use crate::Toolchains;
use crate::linux::Node;
use crate::paths::PROGRAMS;

/// Not `config`, `FETCH_HEAD` or `logs`, where an address may hold a token.
const GIT_PARTS: [&str; 5] = ["HEAD", "objects", "packed-refs", "refs", "shallow"];

pub(super) fn packages(lock: &Lock, host: &Toolchains, caches: &mut Caches) {
    let Some(home) = host.expand("$CARGO_HOME") else { return };
    let mut cargo = Cargo { home, inside: Path::new(TREE).join("cargo"), caches };
    let before = cargo.caches.files.len();
    let registries: Vec<_> = names(&cargo.home.join("registry/index")).collect();
    let mut sources = Vec::new();
    for package in lock.text.split("[[package]]") {
        let Some(source) = field(package, "source") else { continue };
        let is_new = !sources.contains(&source);
        sources.extend(is_new.then_some(source));
        if source.starts_with("sparse+") {
            cargo.add_crate(package, source, &registries);
        } else if is_new && source.starts_with("git+") {
            cargo.add_repository(source);
        }
    }
    if cargo.caches.files.len() > before {
        cargo.name_registries(&sources);
        let script = include_bytes!("../../toolchains/cargo.sh");
        caches.nodes.push((Path::new(PROGRAMS).join("cargo"), Node::File(script.into())));
    }
}

struct Cargo<'a> {
    home: PathBuf,
    inside: PathBuf,
    caches: &'a mut Caches,
}

impl Cargo<'_> {
    fn add_crate(&mut self, package: &str, source: &str, registries: &[String]) -> Option<()> {
        let get = |key| field(package, key).filter(|it| is_plain(it));
        let (name, version, checksum) = (get("name")?, get("version")?, get("checksum")?);
        let server = address(source).split(['/', ':']).next()?;
        let entry = index_entry(&name.to_lowercase())?;
        for registry in registries.iter().filter(|it| stem(it) == server) {
            let index = format!("registry/index/{registry}");
            // One server may have several registries, each with a crate of this name.
            let listed = read(&self.home.join(&index).join(&entry));
            if listed.is_some_and(|it| it.contains(&format!("\"{checksum}\""))) {
                self.add(&format!("{index}/{entry}"));
                self.add(&format!("{index}/config.json"));
                self.add(&format!("registry/cache/{registry}/{name}-{version}.crate"));
            }
        }
        Some(())
    }

    fn add_repository(&mut self, source: &str) -> Option<()> {
        let (url, commit) = source.rsplit_once('#')?;
        let url = address(url.split('?').next()?);
        let name = url.rsplit('/').next()?;
        let databases = names(&self.home.join("git/db"));
        for database in databases.filter(|it| stem(it).eq_ignore_ascii_case(name)) {
            let mut checkouts = names(&self.home.join("git/checkouts").join(&database));
            let database = format!("git/db/{database}");
            // A private fork has the same name, and may have the same commit.
            let fetched = read(&self.home.join(&database).join("FETCH_HEAD")).unwrap_or_default();
            let mut origins = fetched.split_whitespace().filter(|it| it.contains('/')).map(address);
            let is_origin = fetched.is_empty() || origins.any(|it| it.eq_ignore_ascii_case(url));
            if is_origin && checkouts.any(|it| commit.starts_with(&it)) {
                GIT_PARTS.iter().for_each(|part| self.add(&format!("{database}/{part}")));
            }
        }
        Some(())
    }

    fn add(&mut self, path: &str) {
        let host = self.home.join(path);
        if is_real_folder(&host) {
            names(&host).for_each(|name| self.add(&format!("{path}/{name}")));
        } else {
            self.caches.file(&self.home, path, &self.inside);
        }
    }

    /// A manifest knows a registry by a name, which the user's settings give it beside its token.
    fn name_registries(&mut self, sources: &[&str]) -> Option<()> {
        let text = std::fs::read_to_string(self.home.join("config.toml")).ok()?;
        let settings: toml::Table = toml::from_str(&text).ok()?;
        for (name, registry) in settings.get("registries")?.as_table()? {
            let index = registry.get("index").and_then(|it| it.as_str());
            if let Some(index) = index.filter(|it| sources.contains(it)) {
                let name = name.to_uppercase().replace('-', "_");
                self.caches.set(&format!("CARGO_REGISTRIES_{name}_INDEX"), index);
            }
        }
        Some(())
    }
}

fn field<'a>(package: &'a str, key: &str) -> Option<&'a str> {
    package.lines().find_map(|it| it.strip_prefix(key)?.strip_prefix(" = \"")?.strip_suffix('"'))
}

/// A URL without its scheme, its user and `.git`.
fn address(url: &str) -> &str {
    let rest = url.split_once("://").map_or(url, |(_, rest)| rest);
    let user = rest.split('/').next().and_then(|server| server.rfind('@'));
    let rest = user.and_then(|at| rest.get(at + 1..)).unwrap_or(rest);
    rest.trim_end_matches('/').trim_end_matches(".git")
}

/// A folder's name without the hash that Cargo puts after it.
fn stem(folder: &str) -> &str {
    folder.rsplit_once('-').map_or(folder, |(stem, _)| stem)
}

fn index_entry(name: &str) -> Option<String> {
    Some(match name.len() {
        length @ ..3 => format!(".cache/{length}/{name}"),
        3 => format!(".cache/3/{}/{name}", name.get(..1)?),
        _ => format!(".cache/{}/{}/{name}", name.get(..2)?, name.get(2..4)?),
    })
}
