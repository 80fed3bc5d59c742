//! Which changes need a person's word, and which links may come back.

use std::collections::HashSet;
use std::sync::LazyLock;

use super::path::{Raw, components, folded, is_git_name, is_within};

/// Where `apply` stages files, at the top of the target. It is never part of a workspace.
pub(crate) const STAGE: &str = ".sandlease-apply";

/// Files and folders that tools on the host run without being asked, at any depth: those of agents,
/// editors, git and shells. Of a folder that holds much that starts nothing, the children are named.
const HELD: &str = "
    .claude .mcp.json .codex .gemini .qwen .cursor .windsurf .kiro .roo .continue .amp
    .opencode opencode.json opencode.jsonc .kilo .kilocode kilo.json kilo.jsonc
    crush.json .crush.json crushrc .crushrc .aider.conf.yml .clinerules/hooks
    .github/hooks .github/extensions .github/copilot .github/mcp.json .github/lsp.json

    .zed .helix .nvim.lua .nvimrc .vimrc .gvimrc .exrc .dir-locals.el .dir-locals-2.el
    .vscode .idea .devcontainer .devcontainer.json

    .gitmodules .gitconfig .githooks .husky .pre-commit-config.yaml lefthook.yml .lefthook.yml

    .envrc .profile .bashrc .bash_aliases .bash_profile .bash_login .bash_logout
    .zshrc .zshenv .zprofile .zlogin .zlogout .kshrc .cshrc .tcshrc config.fish";

/// The same for CI, where a file that is deleted runs nothing.
const CI: &str = "
    .ci .circleci .buildkite .woodpecker .woodpecker.yml .gitlab-ci.yml .travis.yml .drone.yml
    appveyor.yml .appveyor.yml azure-pipelines.yml bitbucket-pipelines.yml jenkinsfile
    .github/workflows .github/actions .github/ci .gitea/workflows .gitea/actions .gitea/ci
    .forgejo/workflows .forgejo/actions .forgejo/ci .gitlab/workflows .gitlab/actions .gitlab/ci";

/// Whether `table` has one of the `names`, or one with its child.
fn is_listed(table: &HashSet<&str>, names: &[String]) -> bool {
    let leads_on = |name: &String| table.iter().any(|it| is_within(it.as_bytes(), name.as_bytes()));
    names.iter().any(|name| table.contains(name.as_str()))
        || names.windows(2).any(|pair| table.contains(pair.join("/").as_str()))
        // A link in the place of such a folder would supply its children.
        || names.last().is_some_and(leads_on)
}

/// Whether a change that leaves `new` at `path` is held by that name.
pub(crate) fn is_held<T>(Raw(path): &Raw, new: &Option<T>) -> bool {
    static TABLES: LazyLock<[HashSet<&str>; 2]> =
        LazyLock::new(|| [HELD, CI].map(|it| it.split_whitespace().collect()));
    let [always, ci] = &*TABLES;
    let names: Vec<String> = components(path).map(folded).collect();
    is_listed(always, &names)
        || (new.is_some() && is_listed(ci, &names))
        || names.iter().any(|name| name.ends_with(".code-workspace"))
        // `HEAD` can make its folder a bare repository, whose config git obeys when run there.
        || components(path).next_back() == Some(b"HEAD")
}

/// Whether a symlink at `path` is sure to point into the tree and outside any `.git`.
///
/// `..` counts only at the start, where it climbs real folders. After a name it could climb out of
/// wherever another link leads.
pub(crate) fn link_stays_inside(path: &[u8], target: &[u8]) -> bool {
    if target.is_empty() || target.starts_with(b"/") || target.contains(&0) {
        return false;
    }
    let mut names = components(target).filter(|name| !matches!(*name, b"" | b".")).peekable();
    let climbs = std::iter::from_fn(|| names.next_if(|name| *name == b"..")).count();
    climbs < components(path).count() && names.all(|name| name != b".." && !is_git_name(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_the_host_runs_are_held_at_any_depth_and_in_any_case() {
        let held = [".claude/x", "a/.MCP.json", ".github/workflows/ci.yml", ".github", "x/HEAD"];
        for path in held.into_iter().chain([".v\u{17f}code/tasks.json", "Jenkinsfile"]) {
            assert!(is_held(&Raw::of(path), &Some(())), "{path}");
        }
        for path in ["CLAUDE.md", ".github/CODEOWNERS", "workflows/x", ".gitignore", "bin/head"] {
            assert!(!is_held(&Raw::of(path), &Some(())), "{path}");
        }
    }

    #[test]
    fn links_may_not_climb_out() {
        for (path, target) in [("a", "b"), ("a/b", "../c"), ("a/b/c", "./../../d/"), ("a", ".")] {
            assert!(link_stays_inside(path.as_bytes(), target.as_bytes()), "{path} -> {target}");
        }
        for (path, target) in
            [("a", "/b"), ("a", ".."), ("a/b", "../../c"), ("a", "self/.."), ("a", ".git/config")]
        {
            assert!(!link_stays_inside(path.as_bytes(), target.as_bytes()), "{path} -> {target}");
        }
    }
}
