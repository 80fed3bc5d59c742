//! The manual's links lead somewhere, its Rust is compiled, its keys are the real ones, and it is short.
#![cfg(test)]

use std::fs;
use std::path::PathBuf;

use sandlease::runner::Settings;
use sandlease::runner::settings::Keyed;
use sandlease::{
    BoxdConfig, BridgeConfig, Config, DockerConfig, KubernetesConfig, ShoreGuardConfig,
};

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    pages_in(vec![".".into(), "docs".into()])
}

fn pages_in(folders: Vec<PathBuf>) -> impl Iterator<Item = (PathBuf, String)> {
    let files = folders.into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
    let pages =
        files.map(|it| it.unwrap().path()).filter(|it| it.extension().is_some_and(|it| it == "md"));
    pages.map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

#[test]
fn every_page_with_rust_is_a_doctest() {
    for (path, text) in pages().filter(|(_, text)| text.contains("```rust")) {
        let name = path.file_name().unwrap().to_str().unwrap();
        assert!(include_str!("../doc/manual.rs").contains(&format!("/{name}")), "{name}");
        assert!(!text.contains("```rust,ignore"), "{name}");
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|it: char| !it.is_alphanumeric() && it != '-', "")
    };
    let crates = fs::read_dir(".").unwrap().map(|it| it.unwrap().path());
    let beside_code = pages_in(crates.filter(|it| it.join("Cargo.toml").exists()).collect());
    // A crate's README is also its front page, whose links name items.
    for (path, text) in pages().chain(beside_code.filter(|it| !it.0.ends_with("README.md"))) {
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.starts_with("https://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let found = fs::read(target).unwrap_or_else(|_| panic!("{path:?}: {link}"));
            let is_it = |line: &str| line.starts_with('#') && anchor(line) == heading;
            assert!(
                heading.is_empty() || String::from_utf8_lossy(&found).lines().any(is_it),
                "{path:?}: {link}"
            );
        }
    }
}

#[test]
fn every_setting_is_listed_with_its_flag() {
    let page = fs::read_to_string("docs/configuration.md").unwrap();
    for key in Settings::keys() {
        let (name, flag) = (format!("`{}`", key.name), format!("`--{}", key.flag));
        assert!(page.lines().any(|row| row.contains(&name) && row.contains(&flag)), "{name}");
    }
}

#[test]
fn every_providers_key_is_on_its_page() {
    fn check<S: Keyed>(page: &str) {
        let text = fs::read_to_string(format!("docs/{page}.md")).unwrap();
        for name in S::keys().iter().map(|key| key.name) {
            let is_there =
                [format!("`{name}`"), format!("\"{name}\":")].iter().any(|it| text.contains(it));
            assert!(is_there, "{page}: {name}");
        }
    }
    check::<DockerConfig>("docker");
    check::<KubernetesConfig>("kubernetes");
    check::<ShoreGuardConfig>("shoreguard");
    check::<BoxdConfig>("boxd");
    check::<BridgeConfig>("network");
}

#[test]
fn every_listed_key_is_known() {
    let page = fs::read_to_string("docs/configuration.md").unwrap();
    let tables = page.split("## ").filter(|it| it.starts_with("Keys"));
    let cells = tables.flat_map(str::lines).filter_map(|row| row.split('|').nth(1));
    let keys = Vec::from_iter(cells.flat_map(|cell| cell.split('`').skip(1).step_by(2)));
    assert!(keys.len() > Settings::keys().len());
    for key in keys {
        let refusal = Config::default().with_json(&format!(r#"{{"{key}": null}}"#)).err();
        assert!(!format!("{refusal:?}").contains("unknown key"), "{refusal:?}");
    }
}

#[test]
fn no_page_has_over_2000_words_and_the_manual_26000() {
    let manual = pages().filter(|it| it.0.starts_with("docs") || it.0.ends_with("README.md"));
    let words = manual.map(|(path, text)| (text.split_whitespace().count(), path));
    let words = Vec::from_iter(words);
    assert!(words.iter().all(|it| it.0 <= 2000), "{words:?}");
    assert!(words.iter().map(|it| it.0).sum::<usize>() <= 26_000, "{words:?}");
}
