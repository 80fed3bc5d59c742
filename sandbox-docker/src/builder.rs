//! Finds an engine, and sets a provider up for it.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bollard::Docker;
use sandlease_gate::{Network, Relay, SystemNetwork};
use sandlease_sandbox_core::{Capabilities, Error, ErrorKind, NameRule, Place, Result};

use crate::engine::Engine;
use crate::{CREATE_LAG, DockerProvider};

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
        Some("/run/podman/podman.sock".into()),
    ];
    let socket = sockets.into_iter().flatten().find(|socket| socket.exists());
    let socket = format!("unix://{}", socket.unwrap_or_else(|| DOCKER_SOCKET.into()).display());
    let otherwise = env::var("CONTAINER_HOST").ok().filter(|it| !it.is_empty()).unwrap_or(socket);
    bollard::context::resolve_host(&otherwise).map_err(|error| {
        Error::new(ErrorKind::Setup, format!("{error}; choose one with `docker context use`"))
    })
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
        let docker = Docker::connect_with_host(&host).map_err(|error| {
            let message = format!(
                "cannot use a Docker or Podman engine ({error}); start one, as with `systemctl \
                 --user start podman.socket`, or name its unix:// or tcp:// address in DOCKER_HOST"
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
        capabilities.spec_limits = &["memory", "cpus", "processes"];
        capabilities.create_lag = CREATE_LAG;
        let engine = Engine { docker, host };
        let relay = Relay::new(Arc::new(engine.clone()), network);
        Ok(DockerProvider { engine, capabilities, relay, programs, progress })
    }
}
