//! The commands of `docs/guide.md`, as they are written there.

use std::path::Path;

use sandlease::testing::{Reply, ScriptedModel};

use crate::fixture::*;
use crate::toolchains::rust;

#[test]
fn the_guide_works_word_for_word() {
    let blocks = include_str!("../../../docs/guide.md").split("```sh\n").skip(1);
    let lines = blocks.flat_map(|block| block.lines().take_while(|line| *line != "```"));
    let script = String::from_iter(lines.map(|line| match line.strip_suffix("# fails") {
        Some(command) => format!("{command} && exit 1\n"),
        None => format!("{line}\n"),
    }));
    let model = ScriptedModel::start_with(|request| {
        let work = "sed -i s/Train/Kebab/ src/lib.rs; date +%N >> notes.md";
        if request.tool_results().is_empty() { Reply::bash(work) } else { Reply::text("Done.") }
    })
    .unwrap();
    let machine = Machine::new();
    rust(&machine);
    machine.git("init -q --bare ../origin");
    let origin = format!("[remote \"origin\"]\nurl = {}", machine.path("origin").display());
    machine.write(
        "home/.gitconfig",
        format!("[user]\nname = test\nemail = test@example.invalid\n{origin}"),
    );
    machine.script("home/.cargo/bin/gh", r#"[ "$2" = create ] && echo "$@" >> ~/pull-requests"#);
    let (claude, own) = (claude(), Path::new(env!("CARGO_BIN_EXE_sandlease")));
    let cargo = machine.path("home/.cargo/bin/cargo");
    std::os::unix::fs::symlink(claude, cargo.with_file_name("claude")).unwrap();
    let [cargo, own] = [&cargo, own].map(|program| program.parent().unwrap().display());

    let mut shell = machine.command("bash");
    shell.args(["-exc", &script]).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    shell.env("PATH", format!("{cargo}:{own}:/usr/bin:/bin")).env("CARGO_NET_OFFLINE", "true");
    shell.env("ANTHROPIC_API_KEY", KEY).env("ANTHROPIC_BASE_URL", model.url());
    let said = finish(&mut shell).success();

    assert!(machine.read("home/sample/src/lib.rs").contains("AsKebabCase"), "{said}");
    assert!(machine.read("home/fix.patch").contains("notes.md"));
    for (branch, commits) in [("monday/examples", "3\n"), ("monday/unicode", "4\n")] {
        assert_eq!(machine.git(&format!("-C ../origin rev-list --count {branch}")), commits);
        assert!(machine.read("home/pull-requests").contains(&format!("--head {branch} --fill")));
    }
}
