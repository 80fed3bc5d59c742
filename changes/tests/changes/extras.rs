use std::path::Path;

use sandlease_changes::{ChangeStore, ErrorKind, Workspace};

use crate::fixture::{Fixture, REPO, inside, listed};

const IGNORED: &str = "git ls-files --others --ignored --exclude-standard";

/// `REPO`, with these rules and files.
fn project(rules: &str, files: &str) -> Fixture {
    Fixture::new(&format!(
        "{REPO}; (set -f; printf '%s\\n' {rules} >>.gitignore); git commit -qam rules
        for file in {files}; do mkdir -p $(dirname $file); echo x >$file; done"
    ))
}

async fn seen(f: &Fixture, workspace: &Workspace) -> String {
    let lease = f.lease().await;
    f.store.copy_in(&lease, workspace, "run").await.unwrap();
    let seen = inside(&lease, IGNORED).await;
    lease.release().await.unwrap();
    seen.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[tokio::test]
async fn dependencies_and_instructions_go_in_and_secrets_do_not() {
    let always = ".claude/CLAUDE.md .claude/rules/a/r.md .claude/skills/s/SKILL.md \
        .claude/skills/s/run.sh .nvmrc CLAUDE.local.md Cargo.lock";
    let dependencies = "build/__editable__.p/p.py node_modules/a/i.js src/node_modules/b \
        src/p.egg-info/PKG-INFO tools/py/.gitignore tools/py/pyvenv.cfg";
    let never = ".env .claude/settings.local.json .claude/skills/s/.env .claude/rules/token \
        tools/py/pip.conf node_modules/a/.git/config node_modules/state/db build/node_modules/c \
        build/CLAUDE.md";
    let rules = ".claude .nvmrc CLAUDE.local.md Cargo.lock build node_modules *.egg-info .env";
    let mut f = project(rules, &format!("{always} {dependencies} {never}"));
    f.host("echo '*' >tools/py/.gitignore");
    f.store = f.store.with_excluded(f.root.join("node_modules/state"));
    assert_eq!(seen(&f, &f.workspace()).await, format!("{always} {dependencies}"));
    let folders = ["node_modules", "src/node_modules", "tools/py"].map(Path::new);
    assert_eq!(f.workspace().dependencies().unwrap(), folders);

    let bare = f.workspace().without_dependencies();
    assert_eq!(seen(&f, &bare).await, always);
    assert!(bare.dependencies().unwrap().is_empty());
}

#[tokio::test]
async fn extras_never_come_back_but_tracked_files_among_them_do() {
    let f = project("node_modules Cargo.lock", "node_modules/a/i.js node_modules/own Cargo.lock");
    f.host("git add -f node_modules/own; git commit -qm own");
    let work = "echo y | tee node_modules/a/i.js node_modules/a/new node_modules/own Cargo.lock
        rm .gitignore; git add .; git commit -qm work";
    let changes = ["deleted .gitignore", "modified node_modules/own"];
    assert!(f.run("idle", ":").await.left_behind().is_empty());
    let set = f.run("one", work).await;
    assert_eq!((listed(&set), set.commits().len()), (changes.map(String::from).into(), 1));
    assert_eq!(set.left_behind(), ["Cargo.lock", "node_modules/a/i.js"].map(Path::new));
    let set = f.run("two", "git add -f .; git commit -qm forced").await;
    assert_eq!((listed(&set), set.commits().len()), (changes.map(String::from).into(), 1));
    assert_eq!(set.skipped(), []);
}

#[tokio::test]
async fn a_reused_sandbox_gets_only_the_extras_that_changed() {
    let f = project("node_modules Cargo.lock", "node_modules/a src/node_modules/b Cargo.lock");
    f.host("chmod 751 node_modules/a; touch -d @1000 node_modules/a; : >.git/info/exclude");
    let work = "test \"$(stat -c %a.%Y node_modules/a)\" = 751.1000
        touch node_modules/mark src/node_modules/mark; echo agent >CLAUDE.md";
    f.run("one", work).await;
    assert_eq!(f.host("grep -rlx x ../state/leases || :"), "", "they are not stored");
    f.host(
        "echo new | tee src/node_modules/b Cargo.lock CLAUDE.md; git add -f Cargo.lock
        echo CLAUDE.md >.git/info/exclude",
    );
    let state = "find . -name mark; cat src/node_modules/b Cargo.lock CLAUDE.md";
    assert_eq!(f.look(state).await, "./node_modules/mark\nnew\nnew\nagent\n");
    assert_eq!(listed(&f.run("two", ":").await), ["added CLAUDE.md"]);
}

#[tokio::test]
async fn extras_whose_copy_broke_off_are_no_work_and_are_sent_again() {
    let f = Fixture::new(&format!("{REPO}; echo node_modules >.git/info/exclude"));
    f.host("mkdir node_modules; seq 9000 >node_modules/big");
    let lease = f.lease().await;
    f.provider
        .wrap(Some(r#"case $3 in *no-timestamp*) head -c 9000 | "$@"; exit 9;; esac; exec "$@""#));
    f.store.copy_in(&lease, &f.workspace(), "run").await.unwrap_err();
    f.provider.wrap(None);
    assert!(f.store.bring_out(&lease, "run").await.unwrap().is_empty());
    f.store.copy_in(&lease, &f.workspace(), "run").await.unwrap();
    assert_eq!(inside(&lease, "tail -n1 node_modules/big").await, "9000\n");
}

#[tokio::test]
async fn installed_paths_lead_to_the_sandboxs_copy() {
    let files = "env/bin/tool env/site-packages/p.pth env/site-packages/p.egg-link \
        env/site-packages/__editable___p_finder.py node_modules/.bin/tool";
    let f = project("env node_modules", &format!("env/pyvenv.cfg {files}"));
    f.host(&format!(
        "echo \"'$PWD/src'\" | tee {files}; touch -d @1000 {files}; ln -s $PWD/src node_modules/p"
    ));
    let script = format!(
        "test \"$(cat {files} | uniq)\" = \"'$(pwd -P)/src'\"
        test $(stat -c %Y env/site-packages/*.py) != 1000
        echo mine >src/lib.rs; cat node_modules/p/lib.rs"
    );
    assert_eq!(f.look(&script).await, "mine\n");
}

#[tokio::test]
async fn included_paths_go_in_and_bad_ones_are_refused_by_name() {
    let mut f = project("data .env state", "data/.env data/set .env state/db other.log");
    f.host("ln -s .. up.log");
    let workspace = f.workspace().with_included("./data/").unwrap().with_included(".env").unwrap();
    assert_eq!(seen(&f, &workspace).await, ".env data/.env data/set");
    assert_eq!(seen(&f, &f.workspace()).await, "");

    for bad in ["missing", "..", "/etc", "up.log", ".git/config", "."] {
        let error = f.workspace().with_included(bad).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().starts_with(&format!("cannot include {bad}: ")), "{error}");
    }
    assert!(Workspace::empty().with_included("data").is_err());
    f.store = ChangeStore::new(f.temp.path().join("state")).with_excluded(f.root.join("state"));
    let state = f.workspace().with_included("state/db").unwrap();
    let error = f.store.copy_in(&f.lease().await, &state, "run").await.unwrap_err();
    assert!(error.to_string().starts_with("cannot include state/db: "), "{error}");
}

#[tokio::test]
async fn a_virtualenv_activates_without_the_tokens_in_its_scripts() {
    let f = project("\"it's\"", "");
    f.host(
        r#"mkdir -p "it's/bin" "it's/etc/conda/activate.d"; cd "it's"; : >pyvenv.cfg
        printf '#!/bin/sh\necho own\n' >bin/tool; chmod +x bin/tool
        for file in bin/activate bin/activate.fish bin/activate.csh bin/activate.nu \
            bin/Activate.ps1 bin/postactivate etc/conda/activate.d/env_vars.sh
        do echo 'VIRTUAL_ENV=/x; export KEY=hunter2' >$file; done"#,
    );
    let script = r#"grep -rl hunter2 . || :; before=$PATH; . "./it's/bin/activate"; tool
        ls "$VIRTUAL_ENV/bin"; deactivate; test "$PATH" = "$before""#;
    assert_eq!(f.look(script).await, "own\nactivate\ntool\n");
    let touched = f.run("run", r#"chmod +x "it's/bin/activate""#).await;
    assert!(touched.left_behind().is_empty(), "{:?}", touched.left_behind());
}

#[tokio::test]
async fn a_dotenv_that_nobody_ignored_stays_out_unless_it_is_tracked_or_included() {
    let files = "mkdir -p a b; touch .env .env.local .env.test.local .env.example a/.env b/.env";
    let list = "find . -name '.env*' | LC_ALL=C sort | xargs";
    assert_eq!(Fixture::new(files).look(list).await, "./.env.example\n");

    let f = Fixture::new(&format!("{REPO}; {files}; git add b/.env"));
    assert_eq!(f.look(list).await, "./.env.example ./b/.env\n");
    assert!(f.run("idle", ":").await.is_empty());
    let lease = f.lease().await;
    f.store.copy_in(&lease, &f.workspace().with_included(".env").unwrap(), "run").await.unwrap();
    assert_eq!(inside(&lease, list).await, "./.env ./.env.example ./b/.env\n");
    lease.release().await.unwrap();
}
