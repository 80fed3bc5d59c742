use sandlease_changes::{ApplyOptions, ChangeLimits, ErrorKind, Workspace};

use crate::fixture::{Fixture, REPO, TREE, apply, inside, listed};

const DIRTY: &str =
    "seq 20 >n; git add n; git commit -qm n; sed -i 2s/$/mine/ n; echo secret >notes";

#[tokio::test]
async fn a_stash_of_the_users_work_is_held_by_name() {
    let f = Fixture::new(&format!("{REPO}; {DIRTY}; echo mine >>a.txt; echo mine >>b.txt"));
    let set = f.run("run", "git stash -qu; git stash drop -q; rm b.txt; sed -i 18s/$/x/ n").await;
    let held = [
        "modified a.txt (held: it reverts your uncommitted edit)",
        "deleted b.txt (held: it deletes your uncommitted work)",
        "modified n (held: it reverts your uncommitted edit)",
        "deleted notes (held: it deletes your uncommitted work)",
    ];
    assert_eq!(listed(&set), held);
    let (before, error) = (f.host(TREE), apply(&set).unwrap_err());
    assert_eq!((error.kind(), error.paths().len()), (ErrorKind::Held, 4));
    assert!(error.to_string().contains("uncommitted work: b.txt, notes;"), "{error}");
    assert_eq!(f.host(TREE), before);
    set.apply(ApplyOptions::new().with_held()).unwrap();
    set.undo().unwrap();
    assert_eq!(f.host(TREE), before);
}

#[tokio::test]
async fn what_loses_nothing_is_not_held() {
    let f = Fixture::new(&format!(
        "{REPO}; mkdir .ci; : >.ci/job; git add .; git commit -qm ci; git switch -qc other; echo known >.envrc
        echo old >old; git add .; git commit -qm x; git switch -q main; echo old >copy; {DIRTY}
        echo staged >staged; git add staged; git init -q sub; cd sub; echo s >s; git add s; git commit -qm s"
    ));
    let work = "mv notes moved; rm -r .ci copy staged sub/s; echo known >.envrc; sed -i 18s/$/x/ n; echo 1 >made";
    let set = f.run("one", work).await;
    assert!(set.changes().iter().all(|it| !it.held), "{:?}", listed(&set));
    apply(&set).unwrap();
    assert_eq!(listed(&f.run("two", "rm made").await), ["deleted made"]);
}

#[tokio::test]
async fn an_earlier_apply_does_not_disown_the_users_work() {
    let f = Fixture::new(&format!("{REPO}; {DIRTY}"));
    apply(&f.run("one", "mv notes moved; echo more >>n").await).unwrap();
    assert_eq!(apply(&f.run("two", "rm moved n").await).unwrap_err().paths().len(), 2);
}

#[tokio::test]
async fn a_folder_inside_a_repository_has_its_hooks_and_untracked_files_held() {
    let f = Fixture::new(&format!(
        "{REPO}; echo mine >src/mine; git config core.hooksPath ./src/hooks/"
    ));
    let lease = f.lease().await;
    f.store.copy_in(&lease, &Workspace::folder(f.root.join("src")).unwrap(), "run").await.unwrap();
    inside(&lease, "rm mine lib.rs; mkdir hooks; echo x >hooks/pre-commit; echo x >hooks.md").await;
    let error = apply(&f.store.bring_out(&lease, "run").await.unwrap()).unwrap_err();
    assert_eq!(error.paths(), ["hooks/pre-commit", "mine"].map(std::path::Path::new));
}

#[tokio::test]
async fn turning_a_known_hook_on_is_held() {
    let f = Fixture::new(&format!("{REPO}; git config core.hooksPath src"));
    assert_eq!(listed(&f.run("run", "chmod +x src/lib.rs").await), ["modified src/lib.rs (held)"]);
}

#[tokio::test]
async fn an_incomplete_set_is_held() {
    let mut f = Fixture::new(REPO);
    f.store = f.store.with_limits(ChangeLimits::default().with_bytes(100));
    let set = f.run("run", "seq 1000 >large; rm a.txt").await;
    let error = apply(&set).unwrap_err();
    assert_eq!((error.kind(), error.paths()), (ErrorKind::Held, &["large".into()][..]));
    assert_eq!(set.apply(ApplyOptions::new().with_held()).unwrap().changes.len(), 1);
}

#[tokio::test]
async fn the_settings_of_other_agents_and_editors_are_held_but_not_their_instructions() {
    let held = ".codex/config.toml .gemini/settings.json .qwen/settings.json .cursor/hooks.json \
        .windsurf/hooks.json .kiro/settings/mcp.json .roo/mcp.json .continue/mcpServers/a.yaml \
        .amp/settings.json .opencode/plugins/a.ts opencode.json src/OpenCode.jsonc .kilo/kilo.json \
        .kilocode/mcp.json kilo.json kilo.jsonc crush.json .crush.json crushrc .crushrc \
        .aider.conf.yml .clinerules/hooks/TaskStart src/.clinerules .github/hooks/a.json \
        .github/extensions/a/extension.mjs .github/copilot/settings.json .github/mcp.json \
        .github/lsp.json .zed/settings.json .helix/languages.toml .nvim.lua .nvimrc .vimrc .gvimrc \
        .exrc .dir-locals.el .dir-locals-2.el a.code-workspace";
    let free = "AGENTS.md GEMINI.md .cursorrules .clinerules/style.md \
        .github/copilot-instructions.md hooks/a.json lsp.json";
    let work = format!("for f in {held} {free}; do mkdir -p $(dirname $f); echo x >$f; done");
    let f = Fixture::new(REPO);
    let mut found = listed(&f.run("run", &work).await);
    let held = held.split(' ').map(|path| format!("added {path} (held)"));
    let mut wanted: Vec<_> = held.chain(free.split(' ').map(|it| format!("added {it}"))).collect();
    found.sort();
    wanted.sort();
    assert_eq!(found, wanted);
}
