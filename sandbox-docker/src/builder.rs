//! Finds an engine, and sets a provider up for it.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bollard::{ClientVersion, Docker, context};
use sandlease_gate::{Network, Relay, SystemNetwork};
use sandlease_sandbox_core::{Capabilities, Error, ErrorKind, NameRule, Place, Result};
use sha2::{Digest, Sha256};

use crate::engine::Engine;
use crate::{CREATE_LAG, DockerProvider};

/// With a later one, bollard would misread the exec streams of an older engine.
const VERSION: &ClientVersion = &ClientVersion { major_version: 1, minor_version: 41 };
const DOCKER_SOCKET: &str = "/var/run/docker.sock";

/// The engine that `docker` or `podman` would use: `DOCKER_HOST`, the current Docker context,
/// `CONTAINER_HOST`, or the first of the usual sockets that exists. It reads the environment.
///
/// # Errors
/// `Setup` if the current context does not exist.
pub fn find_host() -> Result<String> {
    let under = |variable, path| Some(Path::new(&env::var_os(variable)?).join(path));
    let sockets = [
        Some(DOCKER_SOCKET.into()),
        under("XDG_RUNTIME_DIR", "docker.sock"),
        under("HOME", ".docker/run/docker.sock"),
        under("XDG_RUNTIME_DIR", "podman/podman.sock"),
        under("HOME", ".local/share/containers/podman/machine/podman.sock"),
        under("TMPDIR", "podman/podman-machine-default-api.sock"),
        Some("/run/podman/podman.sock".into()),
    ];
    let socket = sockets.into_iter().flatten().find(|socket| socket.exists());
    let socket = format!("unix://{}", socket.unwrap_or_else(|| DOCKER_SOCKET.into()).display());
    let otherwise = env::var("CONTAINER_HOST").ok().filter(|it| !it.is_empty()).unwrap_or(socket);
    context::resolve_host(&otherwise).map_err(|error| {
        Error::new(ErrorKind::Setup, format!("{error}; choose one with `docker context use`"))
    })
}

/// With the certificates of the current Docker context, if it has some and leads to `host`.
fn connect(host: &str) -> Result<Docker, bollard::errors::Error> {
    let is_it = |name: &String| context::host_for_context(name, "").is_ok_and(|it| it == host);
    let folder = context::current_context_name().filter(is_it).and_then(|name| {
        let own = env::var_os("DOCKER_CONFIG").map(PathBuf::from);
        let all = own.or(env::home_dir().map(|it| it.join(".docker")))?.join("contexts/tls");
        Some(all.join(hex::encode(Sha256::digest(name))).join("docker"))
    });
    let Some(folder) = folder.filter(|it| it.exists()) else {
        return Docker::connect_with_host(host);
    };
    let [key, own, authority] = ["key.pem", "cert.pem", "ca.pem"].map(|name| folder.join(name));
    let docker = Docker::connect_with_ssl(host, &key, &own, &authority, 120, VERSION)?;
    // As on every other connection, the engine chooses the version.
    Ok(docker.with_request_modifier(|mut request| {
        let bare = request.uri().to_string().replacen(&format!("/v{VERSION}/"), "/", 1);
        bare.parse().into_iter().for_each(|bare| *request.uri_mut() = bare);
        request
    }))
}

/// The settings of a [`DockerProvider`].
#[derive(derive_setters::Setters, derive_more::Debug, smart_default::SmartDefault)]
#[debug("DockerBuilder {{ host: {host:?}, .. }}")]
#[setters(prefix = "with_", strip_option)]
#[must_use]
pub struct DockerBuilder {
    #[setters(skip)]
    host: String,
    #[setters(skip)]
    programs: Vec<(String, PathBuf)>,
    /// Mounts programs through links in this folder, so that a parked container still starts after
    /// an update has removed the file that it was made with.
    #[setters(into)]
    state_dir: Option<PathBuf>,
    /// Has the proxy resolve and dial through `network`.
    #[default(Arc::new(SystemNetwork))]
    network: Arc<dyn Network>,
    /// Is told how far the pull of an image has come, in a few words. At its end they are empty.
    #[default(|_| {})]
    progress: fn(&str),
}

impl DockerProvider {
    /// For the engine at `host`, written as in `DOCKER_HOST`. See [`find_host`].
    pub fn builder(host: impl Into<String>) -> DockerBuilder {
        DockerBuilder { host: host.into(), ..DockerBuilder::default() }
    }
}

impl DockerBuilder {
    /// Mounts one of this machine's executables under `name`, for images that have none of that
    /// name. That needs an engine on this same Linux machine; elsewhere it is left out.
    pub fn with_program(mut self, name: impl Into<String>, path: impl Into<PathBuf>) -> Self {
        self.programs.push((name.into(), path.into()));
        self
    }

    /// It makes no request.
    ///
    /// # Errors
    /// `Setup` if the socket does not exist, or the host is no `unix://` or `tcp://` one.
    pub fn build(self) -> Result<DockerProvider> {
        let Self { host, mut programs, state_dir, network, progress } = self;
        let docker = connect(&host).map_err(|error| {
            let message = format!(
                "cannot use a Docker or Podman engine ({error}); start one, as with `systemctl \
                 --user start podman.socket` or `podman machine start`, or name its unix:// or tcp:// address in DOCKER_HOST"
            );
            Error::new(ErrorKind::Setup, message)
        })?;
        programs.retain(|_| cfg!(target_os = "linux") && host.starts_with("unix://"));
        if let Some(folder) = state_dir {
            crate::links::link(&folder, &mut programs).map_err(|error| {
                let message = format!("cannot write {}: {error}", folder.display());
                Error::new(ErrorKind::Storage, message)
            })?;
        }
        // A socket has several names, and a lease is swept only under the one that it was made under.
        let socket = host.strip_prefix("unix://").and_then(|it| Path::new(it).canonicalize().ok());
        let host = socket.map_or(host, |socket| format!("unix://{}", socket.display()));
        let mut capabilities = Capabilities::new(Place::new("docker", &host), NameRule::LOCAL);
        Relay::claim(&mut capabilities);
        (capabilities.confines, capabilities.images, capabilities.forks) = (true, true, true);
        capabilities.spec_limits = &["memory", "cpus", "processes", "disk"];
        capabilities.create_lag = CREATE_LAG;
        let engine = Engine { docker, host };
        let relay = Relay::new(Arc::new(engine.clone()), network);
        Ok(DockerProvider { engine, capabilities, relay, programs, progress })
    }
}
