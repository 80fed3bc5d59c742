//! The manual's links lead somewhere, and its Rust is compiled.
#![cfg(test)]

use std::fs;
use std::path::PathBuf;

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let files = [".", "docs"].into_iter().flat_map(|folder| fs::read_dir(folder).unwrap());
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
    for (path, text) in pages() {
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
    use sandlease::runner::Settings;
    use sandlease::runner::settings::Keyed;
    let page = fs::read_to_string("docs/configuration.md").unwrap();
    for key in Settings::keys() {
        let (name, flag) = (format!("`{}`", key.name), format!("`--{}", key.flag));
        assert!(page.lines().any(|row| row.contains(&name) && row.contains(&flag)), "{name}");
    }
}
