//! What a workspace needs, against what a sandbox has.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use secrecy::ExposeSecret;

use super::{Config, Provider};
use crate::runner::{self, Runner, Workspace};
use crate::sandbox::{Command, Lease, LeaseRequest};

/// A program, the argument that prints its version, and the files that call for it.
const NEEDS: [(&str, &str, &[&str]); 12] = [
    ("cargo", "--version", &["Cargo.toml"]),
    ("node", "--version", &["package.json"]),
    ("pnpm", "--version", &["pnpm-lock.yaml"]),
    ("yarn", "--version", &["yarn.lock"]),
    ("bun", "--version", &["bun.lock", "bun.lockb"]),
    ("python3", "--version", PYTHON),
    ("uv", "--version", &["uv.lock"]),
    ("poetry", "--version", &["poetry.lock"]),
    ("go", "version", &["go.mod"]),
    ("java", "-version", &["pom.xml", "build.gradle", "build.gradle.kts"]),
    ("mvn", "--version", &["pom.xml"]),
    ("ruby", "--version", &["Gemfile"]),
];
const PYTHON: &[&str] = &["pyproject.toml", "setup.py", "requirements.txt"];

/// A file, a command that fails unless its dependencies are there, and the hosts that have them.
const TRIALS: [(&str, &str, &str); 8] = [
    ("Cargo.toml", "cargo tree --quiet", "@cargo"),
    ("go.mod", "go list -deps -test ./...", "@go"),
    ("package-lock.json", "npm ls", "@npm"),
    ("pnpm-lock.yaml", "pnpm exec true", "@npm"),
    ("yarn.lock", "yarn node --version", "@npm"),
    ("uv.lock", "uv run true", "@pip"),
    ("Gemfile", "bundle check", "@rubygems"),
    ("pom.xml", "mvn --batch-mode --quiet test-compile", "@maven"),
];
/// Those that fetch nothing by themselves.
const INSTALLS: [(&str, &str); 3] =
    [("package-lock.json", "npm ci"), ("yarn.lock", "yarn install"), ("Gemfile", "bundle install")];
const HAS_MODULES: &str =
    "until [ -e node_modules ] || [ -e .pnp.cjs ]; do [ \"$PWD\" != / ] && cd .. || exit; done";
const HAS_ENVIRONMENT: &str = r#"[ -d .venv ] || [ -d "${VIRTUAL_ENV:-$CONDA_PREFIX}" ]"#;
const TRIAL_TIME: Duration = Duration::from_secs(120);
const SANDBOX_TIME: Duration = Duration::from_secs(3600);

/// Whether a sandbox has one thing that its workspace needs.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// A program, or a dependency folder.
    pub name: String,
    /// Whether it works there.
    pub is_ok: bool,
    /// Its version, or what is wrong and what to do. It may hold a program's own words.
    pub detail: String,
    /// Arguments to `run` or `exec` that would fix it, if any would.
    pub flags: Vec<String>,
}

/// `good`, or else the command's first error or last line.
fn verdict((works, said): (bool, String), good: &str) -> Result<String, String> {
    let error = said.lines().find(|line| line.to_lowercase().contains("error"));
    let why = error.or(said.lines().next_back()).unwrap_or("it fails");
    if works { Ok(good.to_owned()) } else { Err(why.chars().take(300).collect()) }
}

impl Finding {
    fn new(name: impl Into<String>, found: Result<String, String>) -> Self {
        let (is_ok, detail) = (found.is_ok(), found.unwrap_or_else(|why| why));
        Self { name: name.into(), is_ok, detail, flags: Vec::new() }
    }
}

impl Config {
    /// [Surveys](Self::survey) the workspace in a sandbox as a run would get it, after any
    /// preparation and set-up. It leaves no run on record.
    ///
    /// # Errors
    /// If there is no such sandbox to be had.
    pub async fn probe_workspace(&self, runner: &Runner) -> crate::Result<Vec<Finding>> {
        let Some(root) = &self.workspace else { return Ok(Vec::new()) };
        let settings = self.settings();
        let workspace = settings.shape(Workspace::folder(root).map_err(runner::Error::from)?)?;
        let mut request = LeaseRequest::default().with_spec(self.spec());
        request.access = self.lease_request()?.access;
        let request = request.with_expiry(SystemTime::now() + SANDBOX_TIME);
        let job = runner.begin_prepared(request, &workspace, &settings).await;
        if let Some(record) = job.as_ref().err().and_then(runner::Error::record) {
            runner.records().remove(&record.id)?;
        }
        let job = job?;
        let findings = async {
            let mut findings = Vec::new();
            if let Some(setup) = &self.setup {
                // Git may track nothing in it.
                let make_folder = self.command("mkdir").args(["-p", "--"]).arg(self.folder());
                job.lease().output(make_folder).await?;
                let tried = self.try_in(job.lease(), self.folder(), &["bash", "-c", setup]).await?;
                findings.push(Finding::new("setup", verdict(tried, "it passes")));
            }
            findings.extend(self.survey(job.lease(), &workspace).await?);
            Ok::<_, runner::Error>(findings)
        };
        let (findings, id) = (findings.await, job.run_id().clone());
        let finished = job.finish().await;
        runner.records().remove(&id)?;
        finished?.released?;
        Ok(findings?)
    }

    /// Tries the programs that the files at the top of `workspace` and in the starting folder call
    /// for, and their dependencies, in a sandbox that holds it, such as a [`Job`](runner::Job)'s.
    ///
    /// # Errors
    /// If the workspace cannot be read, or the sandbox runs no commands.
    pub async fn survey(
        &self,
        lease: &Lease,
        workspace: &Workspace,
    ) -> runner::Result<Vec<Finding>> {
        let Some(root) = workspace.root() else { return Ok(Vec::new()) };
        let top = Path::new(".");
        let folder_of =
            |file| [self.folder(), top].into_iter().find(|it| root.join(it).join(file).exists());
        let first =
            |files: &[&'static str]| files.iter().copied().find(|it| folder_of(*it).is_some());
        let mut findings = Vec::new();
        for (program, argument, files) in NEEDS {
            let Some(file) = first(files) else { continue };
            let locate = ["sh", "-c", include_str!("locate.sh"), "sh", program];
            let (_, located) = self.try_in(lease, top, &locate).await?;
            let (path, inside) = located.split_once('\n').unwrap_or((&located, ""));
            let version = self.version(lease, program, argument).await?;
            findings.push(match self.hidden(program, inside, root) {
                Some((on_path, real)) => self.how_to_show(program, &on_path, &real, path),
                None if version.is_err() && inside.is_empty() => {
                    let place = match self.provider {
                        Provider::Local => "install it, and put it on PATH",
                        _ => "add it to the sandbox's image",
                    };
                    Finding::new(program, Err(format!("{file} calls for it; {place}")))
                }
                None => Finding::new(program, version),
            });
        }

        for (file, trial, hosts) in TRIALS {
            let words: Vec<_> = trial.split(' ').collect();
            let lacks_program = findings.iter().any(|it| it.name == words[0] && !it.is_ok);
            let Some(folder) = folder_of(file).filter(|_| !lacks_program) else { continue };
            let tried = verdict(self.try_in(lease, folder, &words).await?, "its dependencies load");
            let mut finding = Finding::new(file, tried.map_err(|why| format!("`{trial}`: {why}")));
            if !finding.is_ok {
                finding.flags = self.how_to_fetch(file, hosts);
            }
            findings.push(finding);
        }

        let folders = workspace.dependencies()?;
        let is_virtualenv = |folder: &PathBuf| root.join(folder).join("pyvenv.cfg").exists();
        for folder in &folders {
            let name = folder.to_string_lossy();
            let inside = format!("./{name}");
            let found = if !self.try_in(lease, top, &["test", "-d", &inside]).await?.0 {
                Err("it is left out; name it with --include, or make it with --prepare".into())
            } else if is_virtualenv(folder) {
                let version = self.version(lease, &format!("{inside}/bin/python"), "-V").await?;
                version.map_err(|_| {
                    "its Python is not in the sandbox; show the `home` that its pyvenv.cfg names, \
                     and the `lib` beside that, with --mount"
                        .into()
                })
            } else {
                Ok("it is there".into())
            };
            findings.push(Finding::new(name, found));
        }
        for (name, files, test) in [
            ("node_modules", &["package.json"][..], HAS_MODULES),
            ("virtualenv", PYTHON, HAS_ENVIRONMENT),
        ] {
            let Some((file, folder)) = first(files).and_then(|it| Some((it, folder_of(it)?)))
            else {
                continue;
            };
            let has_own = name == "virtualenv" && folders.iter().any(is_virtualenv);
            if !has_own && !self.try_in(lease, folder, &["sh", "-c", test]).await?.0 {
                let advice =
                    "install them here first, or inside with --prepare and --prepare-allow";
                let detail =
                    format!("the workspace has none; if {file} has dependencies, {advice}");
                findings.push(Finding::new(name, Err(detail)));
            }
        }
        Ok(findings)
    }

    fn command(&self, program: &str) -> Command {
        let own = self.env.iter().map(|(name, value)| (name.as_str(), value.expose_secret()));
        runner::command_with_env(program, self.passed().chain(own)).timeout(self.command_timeout)
    }

    /// The starting folder, which a sandbox has if it holds any of the workspace's files.
    fn folder(&self) -> &Path {
        self.cwd.as_deref().unwrap_or(Path::new("."))
    }

    fn how_to_fetch(&self, file: &str, hosts: &str) -> Vec<String> {
        // With no lock file, nothing says which of the host's packages are this project's.
        let own = self.host.home.as_ref().map(|home| home.join(".m2/repository"));
        let own =
            own.filter(|it| file == "pom.xml" && self.provider == Provider::Local && it.is_dir());
        if let Some(own) = own.filter(|own| self.mounts.iter().all(|it| it.0 != *own)) {
            return vec!["--mount".into(), format!("{}:/home/agent/.m2/repository", own.display())];
        }
        match INSTALLS.iter().find(|it| it.0 == file) {
            Some(it) => ["--prepare", it.1, "--prepare-allow", hosts].map(Into::into).into(),
            None => vec!["--allow".into(), hosts.into()],
        }
    }

    async fn try_in(
        &self,
        lease: &Lease,
        folder: &Path,
        words: &[&str],
    ) -> runner::Result<(bool, String)> {
        let command = self.command("sh").args(["-c", r#"exec "$@" 2>&1"#, "sh"]).args(words);
        let captured = lease.output(command.cwd(folder).timeout(TRIAL_TIME)).await?;
        let said = String::from_utf8_lossy(&captured.stdout).into_owned();
        // Maven writes these even to a pipe.
        let text = ["\x1b[0m", "\x1b[1m", "\x1b[m"].iter().fold(said, |s, it| s.replace(it, ""));
        Ok((captured.into_stdout().is_ok(), text.trim().to_owned()))
    }

    async fn version(
        &self,
        lease: &Lease,
        program: &str,
        argument: &str,
    ) -> runner::Result<Result<String, String>> {
        let (works, said) = self.try_in(lease, Path::new("."), &[program, argument]).await?;
        // The JVM first repeats the options that it takes from the environment.
        let line = said.lines().find(|it| !it.starts_with("Picked up")).unwrap_or_default();
        let advice = "install the version that the repository asks for, where the sandbox finds it";
        Ok(if works { Ok(line.into()) } else { Err(format!("it fails ({line}); {advice}")) })
    }

    /// The caller's `program`, as named and as resolved, if the sandbox has none or another.
    fn hidden(&self, program: &str, inside: &str, root: &Path) -> Option<(PathBuf, PathBuf)> {
        let on_path = self.host.program(program)?;
        let real = on_path.canonicalize().ok()?;
        let is_there = Path::new(inside).ends_with(real.strip_prefix("/").ok()?)
            || self.programs.contains_key(program)
            // A link in the repository must not choose what we advise to mount.
            || on_path.starts_with(root);
        (self.provider == Provider::Local && !is_there).then_some((on_path, real))
    }

    fn how_to_show(&self, program: &str, on_path: &Path, real: &Path, path: &str) -> Finding {
        // A program in a `bin` needs what lies beside that, unless that is the user's own folder.
        let home = self.host.home.as_deref().and_then(|it| it.canonicalize().ok());
        let is_private =
            |prefix: &Path| home.iter().any(|it| it.join(".local").starts_with(prefix));
        let bin = real.parent().filter(|it| it.ends_with("bin"));
        let prefix = bin.and_then(Path::parent).filter(|it| !is_private(it));
        let beside = real.with_file_name(program);
        let (mount, folder) = match prefix {
            Some(prefix) if on_path.starts_with(prefix) => (prefix.display().to_string(), on_path),
            Some(prefix) if beside.exists() => (prefix.display().to_string(), &*beside),
            _ => (format!("{}:{}", real.display(), on_path.display()), on_path),
        };
        let folder = folder.parent().unwrap_or(folder).display();
        let detail = format!("the sandbox lacks {}", on_path.display());
        let flags = ["--mount".into(), mount, "--env".into(), format!("PATH={folder}:{path}")];
        Finding { flags: flags.into(), ..Finding::new(program, Err(detail)) }
    }
}
