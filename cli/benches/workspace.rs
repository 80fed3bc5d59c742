//! What a large workspace costs, in time and disk, as a ratio to the plain tool.
//!
//! `cargo bench -p sandlease-cli --bench workspace [-- REPOSITORY]`. Without a repository, the long
//! history is a made-up one.
#![allow(clippy::print_stdout)]

use std::error::Error;
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const FILES: usize = 100_000;
const COMMITS: usize = 80_000;
const FILES_IN_HISTORY: usize = 4_500;

struct Bench<'a>(&'a Path);

impl Bench<'_> {
    fn shell(&self, script: &str) -> Command {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", script, env!("CARGO_BIN_EXE_sandlease")])
            .current_dir(self.0)
            .env_clear();
        shell.env("PATH", "/usr/local/bin:/usr/bin:/bin").env("HOME", self.0).stdin(Stdio::null());
        shell
    }

    /// The seconds that the script takes.
    fn run(&self, script: &str) -> Result<f64> {
        let start = Instant::now();
        if !self.shell(script).stdout(Stdio::null()).status()?.success() {
            return Err(format!("{script} failed").into());
        }
        Ok(start.elapsed().as_secs_f64())
    }

    /// Takes turns, and compares medians.
    fn compare(&self, what: &str, rounds: usize, [ours, peer]: [&str; 2]) -> Result {
        let mut times = [Vec::new(), Vec::new()];
        for _ in 0..rounds {
            times[0].push(self.run(ours)?);
            times[1].push(self.run(peer)?);
            self.run("rm -rf copy fresh; sync")?;
        }
        let [ours, peer] = times.map(|mut times| {
            times.sort_by(f64::total_cmp);
            times[rounds / 2]
        });
        println!("row | {what} | {ours:.2} s against {peer:.2} s | {:.2}", ours / peer);
        Ok(())
    }

    /// Makes a repository whose first commit has `files`, and whose others each edit one.
    fn repository(&self, name: &str, files: usize, commits: usize) -> Result {
        let script = format!(
            "git init -qb main {name}; cd {name}; git fast-import --quiet; git reset -q --hard"
        );
        let mut git = self.shell(&script).stdin(Stdio::piped()).spawn()?;
        let mut out = BufWriter::new(git.stdin.take().ok_or("no stdin")?);
        for commit in 0..commits {
            write!(out, "commit refs/heads/main\ncommitter A <a@a.test> {commit} +0000\ndata 0\n")?;
            for file in if commit == 0 { 0..files } else { commit % files..commit % files + 1 } {
                let text = format!("file {file} of commit {commit}\n").repeat(40);
                let path = format!("{}/{}/{file}.txt", file / 2500, file / 50);
                write!(out, "M 644 inline {path}\ndata {}\n{text}\n", text.len())?;
            }
        }
        drop(out);
        git.wait()?.success().then_some(()).ok_or_else(|| "git fast-import failed".into())
    }
}

fn main() -> Result {
    let folder = tempfile::tempdir()?;
    let bench = Bench(folder.path());
    bench.repository("wide", FILES, 1)?;
    let first = [r#"SANDLEASE_STATE_DIR=fresh "$0" exec --workspace wide true"#, "cp -a wide copy"];
    bench.compare("A first cold `exec` on 100,000 files, and `cp -a`", 3, first)?;
    let cold = [r#""$0" exec --workspace wide true"#, "cp -a wide copy"];
    bench.run(cold[0])?;
    bench.compare("A second one, and `cp -a`", 5, cold)?;
    let idle = [r#""$0" exec --workspace wide --reuse k true"#, "git -C wide status"];
    bench.run(&idle.join("; "))?;
    bench.compare("An idle reused `exec` on them, and `git status`", 7, idle)?;

    match std::env::args().skip(1).find(|word| !word.starts_with('-')) {
        Some(source) => drop(bench.shell(r#"git clone -q "$1" long"#).arg(source).status()?),
        None => bench.repository("long", FILES_IN_HISTORY, COMMITS)?,
    }
    let long = [r#""$0" exec --workspace long true"#, "git clone -q --local long copy"];
    bench.run(long[0])?;
    bench.compare("A second cold `exec` on a long history, and `git clone --local`", 5, long)?;

    let forks = r#"export SANDLEASE_STATE_DIR=$PWD/forks
        for n in $(seq 10); do "$0" exec --reuse $n --prepare 'head -c 1G /dev/urandom > big' true; done
        du -sk forks | cut -f1"#;
    let kib: f64 = String::from_utf8(bench.shell(forks).output()?.stdout)?.trim().parse()?;
    let gib = kib / f64::from(1 << 20);
    println!("row | Disk for ten forks of 1 GiB, and one copy | {gib:.3} GiB | {gib:.2}");
    Ok(())
}
