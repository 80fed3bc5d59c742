use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::Toolchains;
use super::planner::Plan;

const ELF: &str = "\x7fELF";

/// A home, with a repository at `code/repo`.
struct Home {
    _folder: tempfile::TempDir,
    root: PathBuf,
}

impl Home {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let home = Self { root: folder.path().canonicalize().unwrap(), _folder: folder };
        for (path, content) in [("code/repo/README", "")].iter().chain(files) {
            let path = home.root.join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            match content.strip_prefix("-> ") {
                Some(target) => symlink(home.full(target), path).unwrap(),
                None => fs::write(path, home.full(content)).unwrap(),
            }
        }
        home
    }

    fn full(&self, text: &str) -> String {
        text.replace('~', self.root.to_str().unwrap())
    }

    fn short(&self, path: impl AsRef<Path>) -> String {
        path.as_ref().to_str().unwrap().replace(self.root.to_str().unwrap(), "~")
    }

    /// `variables` is as in `A=1 B=2`.
    fn plan(&self, variables: &str) -> Plan {
        let variables = self.full(&format!("HOME=~ {variables}"));
        let get = |name: &str| {
            variables
                .split(' ')
                .find_map(|it| Some(it.strip_prefix(name)?.strip_prefix('=')?.into()))
        };
        Toolchains::find(get).plan(Some(&self.root.join("code/repo")), Path::new("/workspace"))
    }

    fn mounts(&self, plan: &Plan) -> Vec<String> {
        plan.mounts.iter().map(|(host, _)| self.short(host)).collect()
    }

    fn path(&self, plan: &Plan) -> String {
        self.short(std::env::join_paths(&plan.path).unwrap())
    }

    fn file(&self, plan: &Plan, path: &str) -> Option<String> {
        let (_, content) = plan.files.iter().find(|it| self.short(&it.0) == path)?;
        String::from_utf8(content.clone()).ok()
    }

    fn env(&self, plan: &Plan, name: &str) -> Option<String> {
        plan.env.iter().find(|it| it.0 == name).map(|it| self.short(&it.1))
    }
}

#[test]
fn each_manager_shows_its_programs_and_nothing_beside_them() {
    for (bin, variables, shown) in [
        (".cargo/bin", "", ".cargo/bin"),
        ("rust/bin", "CARGO_HOME=~/rust", "rust/bin"),
        (".nvm/versions/node/v22.1.0/bin", "", ".nvm/versions"),
        (".fnm/node-versions/v22.1.0/installation/bin", "", ".fnm/node-versions"),
        (".volta/bin", "", ".volta/bin"),
        (".local/share/mise/shims", "", ".local/share/mise/shims"),
        ("data/mise/installs/node/22/bin", "XDG_DATA_HOME=~/data", "data/mise/installs"),
        (".asdf/shims", "", ".asdf/shims"),
        (".pyenv/shims", "", ".pyenv/shims"),
        (".sdkman/candidates/java/21/bin", "", ".sdkman/candidates"),
        (".bun/bin", "", ".bun/bin"),
        ("first/bin", "GOPATH=~/first:~/second", "first/bin"),
    ] {
        let home = Home::with(&[(&format!("{bin}/tool"), ""), ("unknown/tool", "")]);
        let plan = home.plan(&format!("PATH=~/unknown:/usr/games:~/{bin}:. {variables}"));
        assert_eq!(home.mounts(&plan), [format!("~/{shown}")]);
        assert_eq!(home.path(&plan), format!("/usr/games:~/{bin}"));
        assert_eq!(home.mounts(&home.plan(&format!("PATH=/usr/games {variables}"))), [""; 0]);
    }
}

#[test]
fn a_shells_link_to_fnm_is_followed_and_its_npmrc_is_covered() {
    let node = "~/.local/share/fnm/node-versions/v22/installation";
    let home = Home::with(&[
        (&format!("{}/bin/node", &node[2..]), ""),
        (&format!("{}/etc/npmrc", &node[2..]), "_authToken=secret"),
        ("run/fnm_multishells/1_2", &format!("-> {node}")),
    ]);
    let plan = home.plan("PATH=~/run/fnm_multishells/1_2/bin");
    assert_eq!(home.path(&plan), format!("{node}/bin"));
    assert_eq!(home.file(&plan, &format!("{node}/etc/npmrc")).unwrap(), "");
}

#[test]
fn of_the_users_own_bin_only_uv_and_its_links_show() {
    let home = Home::with(&[
        (".local/bin/uv", ELF),
        (".local/bin/bun", "#!/bin/sh\nTOKEN=secret"),
        (".local/bin/deploy", "-> ~/code/deploy"),
        (".local/bin/ruff", "-> ~/.local/share/uv/tools/ruff/bin/ruff"),
        (".local/share/uv/tools/ruff/bin/ruff", ""),
        ("code/deploy", ""),
    ]);
    let plan = home.plan("PATH=~/.local/bin GOBIN=~/.local/bin");
    assert_eq!(home.mounts(&plan), ["~/.local/share/uv/tools", "~/.local/bin/uv"]);
    let links: Vec<_> = plan.links.iter().map(|it| home.short(&it.1)).collect();
    assert_eq!(links, ["~/.local/bin/ruff"]);
    assert_eq!(home.path(&plan), "~/.local/bin");
}

#[test]
fn sdkman_gives_its_jdk_and_a_maven_without_settings() {
    let home = Home::with(&[
        (".sdkman/candidates/java/21/bin/java", ""),
        (".sdkman/candidates/java/21/release", ""),
        (".sdkman/candidates/java/current", "-> 21"),
        (".sdkman/candidates/maven/3/conf/settings.xml", "secret"),
    ]);
    let java = "~/.sdkman/candidates/java/current";
    let plan = home.plan(&format!("PATH={java}/bin JAVA_HOME={java} GRADLE_HOME=~/code"));
    assert_eq!(plan.jdks, [home.root.join(".sdkman/candidates/java/21")]);
    assert_eq!(home.env(&plan, "JAVA_HOME").unwrap(), java);
    assert_eq!(home.env(&plan, "GRADLE_HOME"), None);
    let settings = home.file(&plan, "~/.sdkman/candidates/maven/3/conf/settings.xml");
    assert_eq!(settings.unwrap(), "<settings/>\n");
}

#[test]
fn a_repository_chooses_no_mount_and_no_file() {
    let home = Home::with(&[
        (".pyenv/shims/python", ""),
        ("private/bin/uv", ELF),
        ("private/key", "secret"),
        ("alias", "-> ~/code/repo"),
        ("code/repo/.cargo", "-> ~/private"),
        ("code/.python-version", "-> ~/private/key"),
    ]);
    let plan = home.plan("PATH=~/alias/.cargo/bin:~/.pyenv/shims CARGO_HOME=~/alias/.cargo");
    assert_eq!(home.mounts(&plan), ["~/.pyenv/shims"]);
    assert_eq!(home.path(&plan), "/workspace/.cargo/bin:~/.pyenv/shims");
    assert_eq!(plan.files, []);
}

#[test]
fn rustups_overrides_follow_the_workspace_and_the_nearest_choice_wins() {
    let settings = "[overrides]\n'~' = 'far'\n'~/code/repo/fuzz' = 'nightly'\n'~/other' = 'old'";
    let home = Home::with(&[(".cargo/bin/cargo", ""), (".rustup/settings.toml", settings)]);
    let overrides = || {
        let plan = home.plan("PATH=~/.cargo/bin");
        (home.file(&plan, "~/.rustup/settings.toml").unwrap(), home.file(&plan, "/rust-toolchain"))
    };
    let fuzz = "\"/workspace/fuzz\" = \"nightly\"\n";
    assert_eq!(overrides(), (format!("[overrides]\n\"/\" = \"far\"\n{fuzz}"), None));
    fs::write(home.root.join("code/rust-toolchain"), "\u{feff}beta\r\n").unwrap();
    assert_eq!(overrides(), (format!("[overrides]\n{fuzz}"), Some("beta\n".into())));
}

#[test]
fn mise_and_asdf_get_versions_and_no_other_setting() {
    let config = "[env]\nA = 'secret'\n[tools]\ngo = { version = '1.24', install_env = 'secret' }";
    let home = Home::with(&[
        (".local/share/mise/installs/ls-lint/2/ls-lint", ""),
        (".asdf/shims/node", ""),
        (".config/mise/config.toml", config),
        (".tool-versions", "node 20\npython 3.12 3.11 # secret"),
        ("code/.tool-versions", "node 22"),
    ]);
    let plan = home
        .plan("PATH=~/.asdf/shims:~/.local/share/mise/installs/ls-lint/2 MISE_LS_LINT_VERSION=2");
    assert_eq!(home.file(&plan, "/.tool-versions").unwrap(), "node 22\npython 3.12 3.11\n");
    let mise = home.file(&plan, "/mise.toml").unwrap();
    assert!(mise.contains("node = [\"22\"]") && mise.contains("1.24"), "{mise}");
    assert!(plan.files.iter().all(|it| !String::from_utf8_lossy(&it.1).contains("secret")));
    assert_eq!(home.env(&plan, "MISE_LS_LINT_VERSION").unwrap(), "2");
}

#[test]
fn go_shows_from_wherever_it_was_unpacked_with_the_versions_it_has_fetched() {
    let newer = "go/pkg/mod/golang.org/toolchain@v0.0.1-go1.25.1.linux-amd64";
    let home = Home::with(&[
        ("opt/go/bin/go", ELF),
        ("opt/go/pkg/tool/compile", ""),
        (&format!("{newer}/bin/go"), ELF),
        ("go/pkg/mod/golang.org/x/private", ""),
    ]);
    let plan = home.plan("PATH=~/opt/go/bin");
    assert_eq!(home.mounts(&plan), ["~/opt/go".into(), format!("~/{newer}")]);
    assert_eq!(plan.links[0].1, Path::new("/opt/sandlease/bin/go1.25.1"));
}

#[test]
fn uv_takes_a_copied_virtualenv_as_it_is() {
    for (other, syncs) in [("code/repo/.venv/pyvenv.cfg", false), ("code/repo/uv.lock", true)] {
        let plan = Home::with(&[(".local/bin/uv", ELF), (other, "")]).plan("PATH=~/.local/bin");
        assert_eq!(plan.env.iter().all(|(name, _)| name != "UV_NO_SYNC"), syncs);
    }
}

#[test]
fn a_virtualenv_gets_its_python_from_a_manager_but_no_other_folder() {
    for (python, shown) in [(".pyenv/versions/3.12/bin/python", true), ("private/python", false)] {
        let link = format!("-> ~/{python}");
        let home = Home::with(&[(python, ELF), ("code/repo/.venv/bin/python", &link)]);
        assert_eq!(!home.plan("PATH=/nowhere").mounts.is_empty(), shown, "{python}");
    }
}

#[test]
fn an_installation_on_path_shows_but_no_folder_that_only_looks_like_one() {
    for (prefix, mark, shows) in [
        ("opt/node", "include/node/node.h", true),
        ("opt/python", "lib/python3.13/os.py", true),
        (".rbenv", "versions/3.3.0/bin/ruby", true),
        ("scripts", "lib/helpers.sh", false),
        ("project", "lib/util/os.py", false),
        (".local", "lib/python3.13/os.py", false),
        (".", "pyvenv.cfg", false),
        ("code/repo/env", "pyvenv.cfg", false),
    ] {
        let files = ["bin/tool", mark, "etc/token"].map(|it| format!("{prefix}/{it}"));
        let home = Home::with(&files.each_ref().map(|it| (it.as_str(), "")));
        let plan = home.plan(&format!("PATH=~/{prefix}/bin"));
        let parts = ["bin", mark.split('/').next().unwrap()].map(|it| format!("~/{prefix}/{it}"));
        assert_eq!(home.mounts(&plan), &parts[..if shows { 2 } else { 0 }], "{prefix}");
    }
}

#[test]
fn of_a_global_npm_prefix_only_the_packages_and_their_links_show() {
    for prefix in [".npm-global", ".local"] {
        let home = Home::with(&[
            (&format!("{prefix}/lib/node_modules/tsc/cli.js"), ""),
            (&format!("{prefix}/bin/tsc"), "-> ../lib/node_modules/tsc/cli.js"),
            (&format!("{prefix}/bin/deploy"), "secret"),
        ]);
        let plan = home.plan(&format!("PATH=~/{prefix}/bin"));
        assert_eq!(home.mounts(&plan), [format!("~/{prefix}/lib/node_modules")]);
        let links: Vec<_> = plan.links.iter().map(|it| home.short(&it.1)).collect();
        assert_eq!(links, [format!("~/{prefix}/bin/tsc")]);
        assert_eq!(home.path(&plan), format!("~/{prefix}/bin"));
    }
}

#[test]
fn a_link_on_path_brings_its_virtualenv_and_that_its_python() {
    let home = Home::with(&[
        (".local/bin/poetry", "-> ~/pipx/poetry/bin/poetry"),
        (".local/bin/black", "-> ~/client/.venv/bin/black"),
        ("client/.venv/bin/black", ""),
        ("client/.venv/pyvenv.cfg", ""),
        ("pipx/poetry/bin/poetry", ""),
        ("pipx/poetry/pipx_metadata.json", ""),
        ("pipx/poetry/bin/python", "-> ~/bin/python3"),
        ("pipx/poetry/pyvenv.cfg", "home = ~/pipx/poetry/bin"),
        ("pipx/poetry/share", "-> ~/pipx/other"),
        ("pipx/other/pyvenv.cfg", ""),
        ("bin/python3", "-> ../python/bin/python3"),
        ("python/bin/python3", ELF),
        ("python/lib/python3.13/os.py", ""),
    ]);
    let plan = home.plan("PATH=~/.local/bin");
    let shown = ["~/pipx/poetry/bin", "~/pipx/poetry/pyvenv.cfg", "~/python/bin", "~/python/lib"];
    assert_eq!(home.mounts(&plan), shown);
    let links: Vec<_> = plan.links.iter().map(|it| home.short(&it.1)).collect();
    assert_eq!(links, ["~/bin/python3", "~/.local/bin/poetry"]);
}

#[test]
fn a_virtualenv_in_a_projects_folder_shows_neither_its_code_nor_its_hooks() {
    let files = ["bin/activate.nu", "bin/postdeactivate", "bin/.env", "pyvenv.cfg"];
    let others = ["lib/python3.13/site-packages/a.py", "lib/app/a.py", "conf/db.properties"];
    let all: Vec<_> = files.iter().chain(&others).map(|it| format!("app/{it}")).collect();
    let home = Home::with(&all.iter().map(|it| (&**it, "secret")).collect::<Vec<_>>());
    let plan = home.plan("PATH=~/app/bin");
    assert_eq!(home.mounts(&plan), ["~/app/bin", "~/app/lib/python3.13", "~/app/pyvenv.cfg"]);
    for hook in &files[..3] {
        assert_eq!(home.file(&plan, &format!("~/app/{hook}")).as_deref(), Some(""));
    }
}

#[test]
fn bundlers_clones_in_a_ruby_are_hidden() {
    let gems = "~/.rbenv/versions/3.3.0/lib/ruby/gems/3.3.0";
    let [clone, checkout] = ["cache/bundler", "bundler/gems"].map(|it| format!("{gems}/{it}"));
    let files = [&clone, &checkout].map(|it| format!("{}/other/config", &it[2..]));
    let ruby = (".rbenv/versions/3.3.0/bin/ruby", ELF);
    let home = Home::with(&[ruby, (".rbenv/shims/ruby", ""), (&files[0], ""), (&files[1], "")]);
    let plan = home.plan("PATH=~/.rbenv/shims");
    assert_eq!(Vec::from_iter(plan.hidden.iter().map(|it| home.short(it))), [clone, checkout]);
}

#[test]
fn of_nixs_store_only_the_closure_of_path_shows() {
    let home = Home::with(&[
        ("store/a-tool/bin/tool", ELF),
        ("store/b-library/lib/it.so", ELF),
        ("store/c-foreign/source", "private"),
        ("store/d-link", "-> ~/.ssh"),
        (".ssh/key", "secret"),
        (".nix-profile", "-> ~/store/a-tool"),
        ("nix/nix-store", "#!/bin/sh\necho ${3%/bin}; echo ~/store/b-library; echo ~/store/d-link"),
    ]);
    let executable = std::os::unix::fs::PermissionsExt::from_mode(0o755);
    fs::set_permissions(home.root.join("nix/nix-store"), executable).unwrap();
    let plan = home.plan("NIX_STORE_DIR=~/store PATH=~/.nix-profile/bin:~/nix");
    assert_eq!(home.mounts(&plan), ["~/store/a-tool", "~/store/b-library"]);
    assert_eq!(home.path(&plan), "~/store/a-tool/bin");
}
