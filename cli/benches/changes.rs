//! What saving, showing, applying and undoing a change cost, as a ratio to the plain tool.
//!
//! `cargo bench -p sandlease-cli --bench changes`
#![allow(clippy::print_stdout)]

use std::error::Error;
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// What is compared, our script, and the peer's. Each is timed from the first line that it prints.
type Step<'a> = (&'a str, &'a str, &'a str);

const REPOSITORIES: &str = "
    git config --global user.name A; git config --global user.email a@a.test
    git config --global gc.auto 0
    git init -qb main ours; git -C ours commit -qm first --allow-empty
    cp -a ours peer; cp -a ours other";

/// Makes `$FILES` different files of 40 lines, 50 in a folder.
const MAKE: &str = r#"awk -v files="$FILES" 'BEGIN { for (at = 0; at < files; at++) {
    folder = int(at / 2500) "/" int(at / 50); path = folder "/" at ".txt"
    if (at % 50 == 0) system("mkdir -p " folder)
    for (line = 0; line < 40; line++) print "line " line " of file " at > path
    close(path) } }'"#;

const MANY: [Step; 5] = [
    (
        "saving, and `git add -A`",
        r#""$0" exec --workspace ours --run-id r --env FILES=$FILES sh -ec "$MAKE; echo""#,
        r#"cd peer; eval "$MAKE"; echo; git add -A"#,
    ),
    ("`diff`, and `git diff`", r#"echo; "$0" diff r"#, "echo; git -C peer diff --cached"),
    (
        "`apply --branch`, and git's `add` and `commit`",
        r#"echo; "$0" apply r --branch new"#,
        "cd other; export GIT_WORK_TREE=../peer; echo; git add -A; git commit -qm new",
    ),
    (
        "`apply`, and `git checkout`",
        r#"echo; "$0" apply r"#,
        "cd peer; git checkout -qb new; git commit -qm new; git checkout -q main; sync
         echo; git checkout -q new",
    ),
    ("`undo`, and `git checkout`", r#"echo; "$0" undo r"#, "echo; git -C peer checkout -q main"),
];

const LARGE: Step = (
    "saving, and `cp` then `sha256sum`",
    r#""$0" exec --workspace ours sh -ec 'yes | head -c 1G >large; echo'"#,
    "yes | head -c 1G >large; echo; cp large copy; sha256sum copy",
);

fn time(home: &Path, files: usize, script: &str) -> Result<Duration> {
    let mut shell = Command::new("sh");
    // So that no step pays for the writes of the one before.
    shell.args(["-ec", &format!("sync; {script}"), env!("CARGO_BIN_EXE_sandlease")]);
    shell.current_dir(home).env_clear().env("HOME", home).env("FILES", files.to_string());
    shell.envs([("PATH", "/usr/local/bin:/usr/bin:/bin"), ("MAKE", MAKE)]);
    shell.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = shell.spawn()?;
    let mut stdout = BufReader::new(child.stdout.take().ok_or("no stdout")?);
    stdout.skip_until(b'\n')?;
    let start = Instant::now();
    io::copy(&mut stdout, &mut io::sink())?;
    let ended = child.wait_with_output()?;
    let failure = || format!("{script}: {}", String::from_utf8_lossy(&ended.stderr)).into();
    ended.status.success().then(|| start.elapsed()).ok_or_else(failure)
}

/// Takes turns, each round in new repositories, and compares medians. Each step has its own number
/// of `rounds`, and the first the most.
fn compare(change: &str, files: usize, steps: &[Step], rounds: &[usize]) -> Result {
    let mut times = vec![[Vec::new(), Vec::new()]; steps.len()];
    for round in 0..rounds[0] {
        let home = tempfile::tempdir()?;
        time(home.path(), files, REPOSITORIES)?;
        for (at, (_, ours, peer)) in steps.iter().enumerate().filter(|it| round < rounds[it.0]) {
            times[at][0].push(time(home.path(), files, ours)?);
            times[at][1].push(time(home.path(), files, peer)?);
        }
        // One by one, this can take longer than all the rest.
        time(home.path(), files, "find . -type f -print0 | xargs -0 -n 500 -P 32 rm -f")?;
    }
    for ((what, ..), times) in steps.iter().zip(times) {
        let [ours, peer] = times.map(|mut times| {
            times.sort_unstable();
            times[times.len() / 2]
        });
        let ratio = ours.div_duration_f64(peer);
        println!("row | {change}: {what} | {ours:.2?} against {peer:.2?} | {ratio:.2}");
    }
    Ok(())
}

fn main() -> Result {
    compare("3 new files", 3, &MANY, &[7; 5])?;
    compare("20,000 new files", 20_000, &MANY, &[3, 3, 1, 3, 3])?;
    compare("A new file of 1 GiB", 1, &[LARGE], &[3])
}
