//! Chromium, driven by Playwright.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use serde_json::{Value, json};

use crate::fixture::Machine;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// `scripts/test` makes it, as this user may write nowhere else.
const SCREENSHOTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../target/screenshots");

pub(crate) struct Browser {
    process: Child,
    answers: Lines<BufReader<ChildStdout>>,
}

impl Browser {
    pub(crate) fn start(machine: &Machine) -> Self {
        let mut node = Command::new(format!("{ROOT}/.tools/paperclip/node/bin/node"));
        node.args(
            ["tests/peers/browser.mjs", ".tools/playwright"].map(|it| format!("{ROOT}/{it}")),
        );
        node.env("HOME", machine.path("home")).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut process = node.spawn().unwrap();
        Self { answers: BufReader::new(process.stdout.take().unwrap()).lines(), process }
    }

    /// Runs JavaScript that has Playwright's `page`.
    #[track_caller]
    pub(crate) fn run(&mut self, script: &str) -> Value {
        writeln!(self.process.stdin.as_mut().unwrap(), "{}", json!(script)).unwrap();
        let answer: Value = self.answers.next().unwrap().unwrap().parse().unwrap();
        assert!(answer["error"].is_null(), "{script}: {}", answer["error"].as_str().unwrap());
        answer["result"].clone()
    }

    #[track_caller]
    pub(crate) fn open(&mut self, path: &str) {
        self.run(&format!("await page.goto('{}/{path}')", sandlease_peers::Paperclip::URL));
    }

    /// Waits for text in the section with this heading.
    #[track_caller]
    pub(crate) fn see(&mut self, section: &str, text: &str) {
        self.run(&format!("await {}.getByText({text:?}).first().waitFor()", region(section)));
    }

    #[track_caller]
    pub(crate) fn press(&mut self, section: &str, button: &str) {
        let button = format!("getByRole('button', {{name: {button:?}, exact: true}})");
        self.run(&format!("await {}.{button}.first().click()", region(section)));
    }

    pub(crate) fn photograph(&mut self, name: &str) {
        for theme in ["dark", "light"] {
            self.run(&format!(
                "await page.evaluate(() => document.documentElement.classList.toggle('dark', {}));
                await page.screenshot({{path: '{SCREENSHOTS}/{name}-{theme}.png', animations: 'disabled'}})",
                theme == "dark"
            ));
        }
    }
}

fn region(name: &str) -> String {
    format!("page.getByRole('region', {{name: {name:?}, exact: true}})")
}

impl Drop for Browser {
    fn drop(&mut self) {
        // Waiting closes its stdin, on which it closes Chromium.
        self.process.wait().unwrap();
    }
}
