//! What a sandbox's file system holds, as arguments to bubblewrap.

use std::{
    ffi::{OsStr, OsString},
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use sandlease_sandbox_core::{Error, ErrorKind, Result};

use super::{folder::ETC_FILES, sys};
use crate::LocalBuilder;

pub(super) const WORKSPACE: &str = "/workspace";
pub(super) const HOME: &str = "/home/agent";
pub(super) const PATH: &str =
    "/opt/sandlease/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
const PROGRAMS: &str = "/opt/sandlease/bin";
const LIBRARIES: &str = "/opt/sandlease/lib";

/// Never all of `/etc`: it holds keys, and as root on the host the agent could read them.
const SYSTEM: [&str; 19] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/etc/alternatives",
    "/etc/ca-certificates",
    "/etc/crypto-policies",
    "/etc/ld.so.cache",
    "/etc/os-release",
    "/etc/pki/ca-trust",
    "/etc/pki/tls/cert.pem",
    "/etc/pki/tls/certs",
    "/etc/protocols",
    "/etc/services",
    "/etc/ssl/cert.pem",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
];

const CONFINEMENT: &str = "--unshare-user --unshare-pid --unshare-net --unshare-ipc --unshare-uts \
    --unshare-cgroup --disable-userns --cap-drop ALL --uid 1000 --gid 1000 --hostname sandbox \
    --new-session --die-with-parent --as-pid-1";

#[derive(Debug)]
enum Mount {
    ReadOnly { host: PathBuf, inside: PathBuf },
    Link { target: PathBuf, inside: PathBuf },
    Hide(PathBuf),
}

/// The part of the file system that all of a provider's sandboxes share.
#[derive(Debug)]
pub(super) struct Layout {
    bwrap: Option<PathBuf>,
    mounts: Vec<Mount>,
}

impl Layout {
    pub(super) fn of_this_host(builder: LocalBuilder) -> Result<Self> {
        let mut mounts: Vec<_> = SYSTEM.into_iter().filter_map(system_mount).collect();
        let is_system = |path: &Path| SYSTEM.iter().any(|system| path.starts_with(system));
        let hidden = builder.hidden.iter().filter_map(|folder| folder.canonicalize().ok());
        // Service accounts have homes such as `/usr/sbin`, which are not private.
        let is_on_path =
            |folder: &Path| PATH.split(':').any(|bin| Path::new(bin).starts_with(folder));
        mounts.extend(hidden.filter(|it| is_system(it) && !is_on_path(it)).map(Mount::Hide));

        for (name, path) in &builder.programs {
            mounts.push(program_mount(name, path)?);
        }
        // Our own executable is the first process, and cannot start without its libraries.
        for library in sys::loaded_libraries().into_iter().filter(|path| !is_system(path)) {
            let inside = Path::new(LIBRARIES).join(library.file_name().unwrap_or_default());
            mounts.push(Mount::ReadOnly { host: library, inside });
        }
        Ok(Self { bwrap: builder.bwrap, mounts })
    }

    pub(super) fn bwrap(&self) -> &Path {
        let installed = ["/usr/bin/bwrap", "/usr/local/bin/bwrap"].map(Path::new);
        let found = installed.into_iter().find(|path| path.exists());
        self.bwrap.as_deref().or(found).unwrap_or(installed[0])
    }

    /// The root starts empty and ends read-only. No mount lies under the workspace or the home,
    /// where a link left by an earlier holder could redirect it.
    pub(super) fn arguments(&self, folder: &Path) -> Vec<OsString> {
        let mut arguments: Vec<OsString> = CONFINEMENT.split_whitespace().map(Into::into).collect();
        let mut add = |flag: &str, values: &[&dyn AsRef<OsStr>]| {
            arguments.push(flag.into());
            arguments.extend(values.iter().map(|value| value.as_ref().to_owned()));
        };
        for mount in &self.mounts {
            match mount {
                Mount::ReadOnly { host, inside } => add("--ro-bind", &[host, inside]),
                Mount::Link { target, inside } => add("--symlink", &[target, inside]),
                Mount::Hide(inside) => add("--tmpfs", &[inside]),
            }
        }
        for (name, _) in ETC_FILES {
            add("--ro-bind", &[&folder.join(name), &Path::new("/etc").join(name)]);
        }
        add("--proc", &[&"/proc"]);
        add("--dev", &[&"/dev"]);
        add("--tmpfs", &[&"/tmp"]);
        add("--symlink", &[&"/tmp", &"/var/tmp"]);
        add("--bind", &[&folder.join("workspace"), &WORKSPACE]);
        add("--bind", &[&folder.join("home"), &HOME]);
        add("--remount-ro", &[&"/"]);
        add("--chdir", &[&"/"]);
        add("--setenv", &[&"LD_LIBRARY_PATH", &LIBRARIES]);
        add("--setenv", &[&sys::INIT_MARKER, &"1"]);
        // Our executable is passed as stdout, so that it needs no path inside.
        add("--", &[&"/proc/self/fd/1"]);
        arguments
    }
}

fn system_mount(path: &str) -> Option<Mount> {
    let inside = PathBuf::from(path);
    let host = inside.canonicalize().ok()?;
    // A link costs less than a mount, and `/usr` is there to lead to.
    Some(if host != inside && host.starts_with("/usr") && path != "/usr" {
        Mount::Link { target: host, inside }
    } else {
        Mount::ReadOnly { host, inside }
    })
}

fn program_mount(name: &str, path: &Path) -> Result<Mount> {
    let invalid = |message| Error::new(ErrorKind::InvalidInput, message);
    if Path::new(name).file_name() != Some(name.as_ref()) {
        return Err(invalid(format!("a program's name must be a plain file name, not {name:?}")));
    }
    let is_executable = |path: &PathBuf| {
        fs::metadata(path).is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
    };
    let host = path.canonicalize().ok().filter(is_executable).ok_or_else(|| {
        invalid(format!("{} is not an executable file; give the path of {name}", path.display()))
    })?;
    Ok(Mount::ReadOnly { host, inside: Path::new(PROGRAMS).join(name) })
}

/// Turns what bubblewrap printed into what to do about it. We never run unconfined instead.
pub(super) fn explain(stderr: &str, kernel_release: &str) -> Error {
    let said = |clues: &[&str]| clues.iter().any(|clue| stderr.contains(clue));
    let remedy = if kernel_release.ends_with("-Microsoft") {
        "WSL1 has no user namespaces: convert the distribution with `wsl --set-version NAME 2`"
    } else if said(&["Unknown option"]) {
        "install bubblewrap 0.8 or later"
    } else if said(&["RTM_NEWADDR", "uid map", "gid map"]) {
        "user namespaces are restricted: on Ubuntu 24.04 and later, install `apparmor-profiles`, \
         link /usr/share/apparmor/extra-profiles/bwrap-userns-restrict into /etc/apparmor.d and \
         load it with `apparmor_parser -r`"
    } else if said(&["namespace"]) {
        "allow user namespaces: set the sysctls user.max_user_namespaces above 0 and \
         kernel.unprivileged_userns_clone to 1; a container also needs a seccomp profile that \
         allows them"
    } else if said(&["mount proc", "max_user_namespaces"]) {
        "a container must leave /proc unmasked: with Docker, `--security-opt systempaths=unconfined`"
    } else {
        "check that `bwrap --unshare-all --ro-bind /usr /usr --symlink usr/lib /lib \
         --symlink usr/lib64 /lib64 /usr/bin/true` works"
    };
    Error::new(ErrorKind::Setup, format!("the sandbox did not start ({}); {remedy}", stderr.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::LocalProvider;

    fn arguments(builder: LocalBuilder) -> Vec<String> {
        let arguments = Layout::of_this_host(builder).unwrap().arguments(Path::new("/state/box"));
        arguments.into_iter().map(|argument| argument.into_string().unwrap()).collect()
    }

    #[test]
    fn only_the_sandboxs_own_folders_are_writable_and_nothing_is_mounted_in_them() {
        let arguments = arguments(LocalProvider::builder("/state").with_program("sh", "/bin/sh"));
        let mounts = |flag: &str| -> Vec<_> {
            let found = arguments.windows(3).filter(|window| window[0] == flag);
            found.map(|window| (window[1].as_str(), window[2].as_str())).collect()
        };
        assert_eq!(
            mounts("--bind"),
            [("/state/box/workspace", WORKSPACE), ("/state/box/home", HOME)]
        );
        for (host, inside) in mounts("--ro-bind") {
            assert!(!["/", "/etc", "/home", "/run", "/mnt", "/var"].contains(&host), "{host}");
            assert!(!inside.starts_with(WORKSPACE) && !inside.starts_with(HOME), "{inside}");
        }
        assert!(!arguments.iter().any(|argument| argument.ends_with("-try")));
    }

    #[test]
    fn a_private_folder_under_usr_is_hidden_but_a_service_accounts_home_is_not() {
        let builder =
            LocalProvider::builder("/state").with_hidden("/usr/share").with_hidden("/usr/bin");
        let arguments = arguments(builder).join(" ");
        assert!(
            arguments.contains("--tmpfs /usr/share") && !arguments.contains("--tmpfs /usr/bin")
        );
    }

    #[test]
    fn a_program_name_cannot_be_a_path() {
        for name in ["../../workspace/x", "a/b", "..", ""] {
            assert!(program_mount(name, Path::new("/bin/sh")).is_err(), "{name}");
        }
    }

    #[test]
    fn each_known_failure_gets_its_own_remedy() {
        for (stderr, kernel, remedy) in [
            ("bwrap: loopback: Failed RTM_NEWADDR: Operation not permitted", "6.8", "bwrap-userns"),
            ("bwrap: setting up uid map: Permission denied", "6.8", "bwrap-userns"),
            ("bwrap: Unknown option --disable-userns", "5.15", "0.8 or later"),
            ("bwrap: No permissions to create new namespace", "6.1", "max_user_namespaces"),
            ("bwrap: Creating new namespace failed", "4.4.0-19041-Microsoft", "WSL1"),
        ] {
            assert!(explain(stderr, kernel).to_string().contains(remedy), "{stderr}");
        }
    }
}
