//! Random runs, applies, edits and kills, against a plain model of who wrote what.
//!
//! Every edit adds a line that no other has, so a tree is a set of lines. Only the user takes any
//! out. A kill drops a run's whole runtime before one of its calls to the provider.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use sandlease_runner::{ApplyOptions, ChangeSet, ChangeStore, ErrorKind, Runner, Task};
use sandlease_sandbox_core::faults::{Call, Fault, FaultyProvider, Moment};
use sandlease_sandbox_core::{Leases, MemoryProvider, MemoryStore, Reuse};
use tempfile::TempDir;
use tokio::sync::Notify;

use crate::fixture::*;

/// Each is `FILE:TEXT`.
type Lines = BTreeSet<String>;

const START: &str = "git init -q -b main --template=; git config user.name u; git config user.email u@u.test
    printf '%s\\n' at0 . . . at1 . . . at2 . . . | tee f0 > f1; git add .; git commit -qm first; git branch other";
const DUMP: &str = "grep -H '' f? || :";

#[derive(Clone, Copy, Debug)]
enum From {
    Nothing,
    /// Counted back from the latest run.
    Resume(usize),
    Reuse,
}

#[derive(Clone, Debug)]
enum Op {
    Run { from: From, places: Vec<usize>, commits: bool, resolves: bool, kill: Option<usize> },
    Apply(usize),
    Branch(usize, Option<&'static str>),
    Undo(usize),
    Edit(usize),
    User(&'static str),
}

fn run(from: impl Strategy<Value = From>) -> impl Strategy<Value = Op> {
    let kill = prop::option::weighted(0.25, 0..14_usize);
    let parts = (from, prop::collection::vec(0..7_usize, 1..3), prop::bool::weighted(0.25), kill);
    (parts, prop::bool::weighted(0.7)).prop_map(|((from, places, commits, kill), resolves)| {
        Op::Run { from, places, commits, resolves, kill }
    })
}

fn op() -> impl Strategy<Value = Op> {
    let back = || prop_oneof![4 => Just(0), 1 => 1..3_usize];
    let user = [
        "git add -A; git commit -qm mine",
        "git add -A; git commit -qm mine",
        "git checkout -q HEAD -- f0",
        "git reset -q --hard; git clean -qf",
        "git reset -q --hard; git clean -qf",
        "rm f1",
        "git revert --no-edit -m1 HEAD || git revert --abort",
        "git switch -q other",
        "git switch -q main",
    ];
    let merges = [None, Some("--no-ff"), Some("--ff"), Some("--squash")];
    prop_oneof![
        7 => run(prop_oneof![5 => back().prop_map(From::Resume), 2 => Just(From::Reuse), 1 => Just(From::Nothing)]),
        4 => back().prop_map(Op::Apply),
        2 => (back(), prop::sample::select(merges.to_vec())).prop_map(|(run, how)| Op::Branch(run, how)),
        1 => back().prop_map(Op::Undo),
        3 => (0..7_usize).prop_map(Op::Edit),
        5 => prop::sample::select(user.to_vec()).prop_map(Op::User),
    ]
}

/// One step, or the three by which work could come back: deliver it, take it out, and go on.
fn steps() -> impl Strategy<Value = Vec<Op>> {
    let revert = Op::User("git revert --no-edit -m1 HEAD || git revert --abort");
    let taken_out = prop::sample::select(vec![
        [Op::Apply(0), Op::User("git reset -q --hard; git clean -qf")],
        [Op::Branch(0, Some("--no-ff")), revert.clone()],
        [Op::Branch(0, Some("--squash")), revert],
    ]);
    let again = run(prop_oneof![3 => Just(From::Resume(0)), 1 => Just(From::Reuse)]);
    prop_oneof![
        12 => op().prop_map(|op| vec![op]),
        1 => (taken_out, again).prop_map(|([deliver, undo], again)| vec![deliver, undo, again]),
    ]
}

/// A command that adds `text` at one of seven places, and the line that this gives.
fn insertion(place: usize, text: &str) -> (String, String) {
    let (file, at) = (format!("f{}", place / 3), place % 3);
    let insert = format!("grep -qsx at{at} {file} && sed -i '/^at{at}$/a {text}' {file}");
    (format!("{insert} || echo {text} >> {file}\n"), format!("{file}:{text}"))
}

/// The lines that someone added.
fn lines(dump: &str) -> Lines {
    dump.lines()
        .filter(|it| it.contains(":agent") || it.contains(":user"))
        .map(Into::into)
        .collect()
}

fn is_in(line: &str, files: &[String]) -> bool {
    files.iter().any(|file| line.starts_with(file.as_str()))
}

#[derive(Clone, Default)]
struct Work {
    id: String,
    /// What it may bring to the host.
    lines: Lines,
    /// The tree that its check saw, and whether the run then succeeded.
    checked: Option<(String, bool)>,
}

struct World {
    home: TempDir,
    parts: (Arc<MemoryProvider>, Arc<MemoryStore>),
    task: Task,
    runs: Vec<Work>,
    in_reused_sandbox: Lines,
    /// By run: what its applies delivered, each with the branch's tip if it went to one.
    deliveries: BTreeMap<String, Vec<(Option<String>, Lines)>>,
    /// Whatever has been delivered once is owed no more.
    ever_delivered: Lines,
    /// What an agent kept when it resolved a conflict, which makes it that agent's to bring back.
    kept_in_conflicts: Lines,
}

impl World {
    fn new() -> Self {
        let home = TempDir::new().unwrap();
        let task = task(&home, &format!(r#"{INIT}; . "$TEST/step"; {DONE}"#));
        let task = task.with_check(format!(r#"({DUMP}) > "$TEST/checked""#));
        let parts = (Arc::new(MemoryProvider::new()), Arc::new(MemoryStore::new().unwrap()));
        let (runs, in_reused_sandbox, deliveries, ever_delivered, kept_in_conflicts) =
            Default::default();
        let world = Self {
            home,
            parts,
            task,
            runs,
            in_reused_sandbox,
            deliveries,
            ever_delivered,
            kept_in_conflicts,
        };
        world.user(START);
        world
    }

    fn user(&self, script: &str) -> String {
        let mut sh = Command::new("sh");
        sh.env_clear().env("PATH", "/usr/bin:/bin").current_dir(self.home.path().join("project"));
        String::from_utf8(sh.args(["-c", script]).output().unwrap().stdout).unwrap()
    }

    fn take(&self, file: &str) -> Option<String> {
        let path = self.home.path().join(file);
        std::fs::read_to_string(&path).ok().inspect(|_| std::fs::remove_file(path).unwrap())
    }

    /// Has a process of its own do `work`. It gives `None` if that is killed.
    fn process<T>(&self, kill: Option<usize>, work: impl AsyncFnOnce(&Runner) -> T) -> Option<T> {
        let (calls, killed) = (AtomicUsize::new(0), Arc::new(Notify::new()));
        let notify = killed.clone();
        let provider = FaultyProvider::new(self.parts.0.clone(), move |call, moment| {
            let counts =
                moment == Moment::Before && matches!(call, Call::Exec | Call::Stop | Call::Destroy);
            let is_fatal = counts && kill.is_some_and(|at| calls.fetch_add(1, SeqCst) >= at);
            is_fatal.then(|| notify.notify_one()).map(|()| Fault::Delay(FOREVER))
        });
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let leases = Leases::new(Arc::new(provider), self.parts.1.clone());
            let runner = Runner::new(leases, ChangeStore::new(self.home.path().join("changes")));
            let mut work = Box::pin(ends(work(&runner)));
            tokio::select! {
                done = &mut work => return Some(done),
                () = killed.notified() => {}
            }
            // Dropped here, it would cancel the run, which a kill does not.
            std::mem::forget(work);
            None
        })
    }

    fn back(&self, count: usize) -> Work {
        self.runs[self.runs.len().saturating_sub(count + 1)].clone()
    }

    /// What has reached the files that the user now stands in, by other runs than `but`.
    fn delivered(&self, but: &str) -> Lines {
        let is_merged = |tip: &String| {
            !self.user(&format!("git merge-base --is-ancestor {tip} HEAD && echo yes")).is_empty()
        };
        let all = self.deliveries.iter().filter(|(run, _)| *run != but).flat_map(|(_, all)| all);
        let all = all.filter(|(tip, _)| tip.as_ref().is_none_or(is_merged));
        &all.flat_map(|(_, lines)| lines.clone()).collect::<Lines>() - &self.kept_in_conflicts
    }

    fn run(
        &mut self,
        from: From,
        places: &[usize],
        [commits, resolves]: [bool; 2],
        kill: Option<usize>,
    ) {
        let id = format!("run{}", self.runs.len());
        let (edits, own): (String, Lines) = places
            .iter()
            .enumerate()
            .map(|(n, at)| insertion(*at, &format!("agent-{id}-{n}")))
            .unzip();
        let resolve = if resolves { "sed -i '/^[<=>]\\{7\\}/d' f?" } else { "" };
        let commit = if commits { "git add -A; git commit -qm work" } else { "" };
        let step = format!("({DUMP}) > \"$TEST/seen\"\n{resolve}\n{edits}{commit}\n");
        std::fs::write(self.home.path().join("step"), step).unwrap();
        let task = self.task.clone().with_run_id(&*id);
        let (task, mut earlier) = match from {
            From::Nothing => (task, Lines::new()),
            From::Resume(back) => (task.with_resume(&*self.back(back).id), self.back(back).lines),
            From::Reuse => {
                let request = request().with_reuse(Reuse::Key("key".into()));
                (task.with_lease(request), self.in_reused_sandbox.clone())
            }
        };
        let (host, delivered) = (lines(&self.user(DUMP)), self.delivered(""));
        let ended =
            self.process(kill, async |runner| runner.start(task).unwrap().finish().await.unwrap());
        let record = self.process(None, async |runner| runner.records().get(&id).unwrap()).unwrap();
        let merge = record.merge.unwrap_or_default();
        earlier.retain(|line| !is_in(line, &merge.unmerged));

        let seen = self.take("seen");
        assert!(seen.is_some() || ended.is_none(), "no agent ran: {ended:?}");
        if let Some(dump) = &seen {
            let (seen, owed) = (lines(dump), &earlier - &self.ever_delivered);
            assert!(owed.is_subset(&seen), "{id} lacks earlier work, {owed:?}:\n{dump}");
            // A reused sandbox keeps the agent's version of a file that both have changed.
            let stale: Vec<_> =
                (&earlier - &delivered).iter().map(|it| it[..2].to_owned()).collect();
            let is_stale = |line: &str| matches!(from, From::Reuse) && is_in(line, &stale);
            assert!(
                (&host - &seen).iter().all(|it| is_stale(it)),
                "{id} lacks the user's work:\n{dump}"
            );
            for line in (&seen - &host).into_iter().filter(|line| !is_stale(line)) {
                if is_in(&line, &merge.conflicts) && !owed.contains(&line) {
                    self.kept_in_conflicts.insert(line.clone());
                    earlier.insert(line);
                } else {
                    assert!(
                        earlier.contains(&line) && !delivered.contains(&line),
                        "{id} has {line} back"
                    );
                }
            }
            earlier = &(&earlier & &seen) | &own;
            let has_markers = dump.contains("<<<<<<<") && !resolves;
            ended.iter().for_each(|report| assert_ended(report, has_markers.then_some("conflict")));
        }
        if matches!(from, From::Reuse) {
            self.in_reused_sandbox = earlier.clone();
        }
        let is_success = ended.is_some_and(|report| report.outcome.is_success());
        // A run that never had a whole copy stands for the one that it resumed, or for nothing.
        let has_set = seen.is_some() || self.set(&id).is_some() || !matches!(from, From::Reuse);
        let lines = if has_set { earlier } else { Lines::new() };
        self.runs.push(Work {
            id,
            lines,
            checked: self.take("checked").map(|it| (it, is_success)),
        });
    }

    fn set(&self, id: &str) -> Option<ChangeSet> {
        let set = self.process(None, async |runner| runner.changes(id).await).unwrap();
        set.inspect_err(|error| assert_eq!(error.kind(), ErrorKind::NotFound, "{error}")).ok()
    }

    fn apply(&mut self, work: &Work, branch: Option<&str>) -> Option<()> {
        let before = self.user(DUMP);
        let options = branch.into_iter().fold(ApplyOptions::new(), ApplyOptions::with_branch);
        let applied = self.set(&work.id)?.apply(options);
        let mut tree = self.user(DUMP);
        assert!(tree == before || (applied.is_ok() && branch.is_none()), "the files were touched");
        let is_refusal = |kind| kind == ErrorKind::Conflict || kind == ErrorKind::Held;
        let applied =
            applied.inspect_err(|error| assert!(is_refusal(error.kind()), "{error}")).ok()?;
        if let Some(branch) = branch {
            tree = self.user(&format!("git grep '' {branch} -- 'f?' | cut -d: -f2-"));
        } else {
            let (before, after) = (lines(&before), lines(&tree));
            assert!(before.is_subset(&after), "the apply took out {:?}", &before - &after);
            let new = &after - &before;
            assert!(new.is_subset(&work.lines), "the apply brought {new:?}");
            // To apply a run a second time is to ask for its own lines again.
            let own =
                self.deliveries.get(&work.id).into_iter().flatten().flat_map(|it| it.1.clone());
            let new = &new - &own.collect();
            assert!(new.is_disjoint(&self.delivered(&work.id)), "the apply brought back {new:?}");
        }
        assert!(
            (&work.lines - &self.ever_delivered).is_subset(&lines(&tree)),
            "work is lost:\n{tree}"
        );
        let is_same = work.checked.as_ref().is_some_and(|(checked, _)| *checked == tree);
        let has_passed = work.checked.as_ref().is_some_and(|(_, is_success)| *is_success);
        assert!(
            is_same || applied.checked != Some(true),
            "another tree counts as checked:\n{tree}"
        );
        assert!(!(is_same && has_passed && branch.is_none()) || applied.checked == Some(true));

        let tip =
            branch.map(|branch| self.user(&format!("git rev-parse {branch}")).trim().to_owned());
        let brought = &work.lines & &lines(&tree);
        if branch.is_none() {
            self.ever_delivered.extend(brought.clone());
        }
        self.deliveries.entry(work.id.clone()).or_default().push((tip, brought));
        Some(())
    }

    fn step(&mut self, number: usize, op: Op) {
        match op {
            Op::Run { from, places, commits, resolves, kill } => {
                self.run(from, &places, [commits, resolves], kill)
            }
            Op::Apply(back) => drop(self.apply(&self.back(back), None)),
            Op::Branch(back, merge) => {
                let (work, name) = (self.back(back), format!("b{number}"));
                if let Some(((), how)) = self.apply(&work, Some(&name)).zip(merge) {
                    let squash = self.user(&format!(
                        "git merge {how} {name} >&2 && git commit -qm squash >&2 && git rev-parse HEAD || git reset -q --merge"
                    ));
                    let brought = &work.lines & &lines(&self.user(DUMP));
                    let squash = Some(squash.trim().to_owned()).filter(|it| !it.is_empty());
                    let all = self.deliveries.entry(work.id).or_default();
                    all.extend(squash.map(|commit| (Some(commit), brought.clone())));
                    self.ever_delivered.extend(brought);
                }
            }
            Op::Undo(back) => {
                let (work, before) = (self.back(back), lines(&self.user(DUMP)));
                if self.set(&work.id).is_some_and(|set| set.undo().is_ok()) {
                    self.deliveries.remove(&work.id);
                }
                let gone = &before - &lines(&self.user(DUMP));
                assert!(gone.is_subset(&work.lines), "the undo took out {gone:?}");
            }
            Op::Edit(place) => drop(self.user(&insertion(place, &format!("user{number}")).0)),
            Op::User(script) => drop(self.user(script)),
        }
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |it| it.parse().unwrap())
}

proptest! {
    #![proptest_config(Config {
        cases: setting("PROPTEST_CASES", 100) as u32,
        rng_seed: RngSeed::Fixed(setting("SEED", 26)),
        failure_persistence: None,
        max_shrink_iters: 60,
        ..Config::default()
    })]

    #[test]
    fn no_edit_is_overwritten_or_lost_and_only_the_checked_tree_counts_as_checked(
        first in run(prop_oneof![2 => Just(From::Nothing), 1 => Just(From::Reuse)]),
        rest in prop::collection::vec(steps(), 3..8),
    ) {
        let mut world = World::new();
        [first].into_iter().chain(rest.concat()).enumerate().for_each(|(number, op)| world.step(number, op));
    }
}
