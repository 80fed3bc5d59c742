//! A create that ends with a running container that has its limits, or with none.

use std::collections::HashMap;
use std::path::PathBuf;

use bollard::body_full;
use bollard::errors::Error as Refusal;
use bollard::models::{
    ContainerCreateBody, HealthConfig, HostConfig, HostConfigLogConfig, ImageInspect, Mount,
    MountType,
};
use bollard::query_parameters::{
    CreateContainerOptions, CreateImageOptions, UploadToContainerOptions,
};
use futures::TryStreamExt;
use sandlease_sandbox_core::remote::{discard, refused, taken, unsure};
use sandlease_sandbox_core::{
    Error, ErrorKind, Limits, NewSandbox, Result, Sandbox, SandboxProvider,
};

use crate::engine::LABELS;
use crate::{DockerProvider, HOME, PROGRAMS, WORKSPACE};

/// For an image whose own user is root.
const USER: &str = "1000:1000";
const DEFAULT_MEMORY: u64 = 8 << 30;
const DEFAULT_PROCESSES: u32 = 4096;
const INIT: &str = include_str!("init.pl");

impl DockerProvider {
    pub(crate) async fn make(&self, new: &NewSandbox) -> Result<Sandbox> {
        self.capabilities.check_spec(&new.spec)?;
        let image = new.spec.image.as_deref().filter(|it| !it.is_empty()).ok_or_else(|| {
            refused(Error::new(ErrorKind::InvalidInput, "name an image, such as rust:1 or node:22"))
        })?;
        let snapshot = match &new.fork_of {
            Some(snapshot) => Some(self.engine.image_of(snapshot).await.map_err(refused)?),
            None => None,
        };
        let image = snapshot.as_ref().map_or(image, |it| &it.id);
        let user = self.image(image).await.map_err(refused)?.config.and_then(|it| it.user);
        let is_root = |user: &str| matches!(user.split(':').next(), Some("" | "0" | "root"));
        let user = user.filter(|it| !is_root(it)).unwrap_or(USER.into());
        let id = self.add(new, image, &user).await?;
        let mut sandbox = Sandbox::new(new.name.clone(), id, WORKSPACE, HOME);
        sandbox.labels.clone_from(&new.labels);
        match self.start(&sandbox, &user, new).await {
            Ok(()) => Ok(sandbox),
            Err(error) => Err(discard(&new.name, error, self.destroy(&sandbox)).await),
        }
    }

    /// A missing one is pulled.
    pub(crate) async fn image(&self, name: &str) -> Result<ImageInspect> {
        if let Some(image) = self.engine.inspect_image(name).await? {
            return Ok(image);
        }
        self.pull(name).await?;
        Ok(self.engine.inspect_image(name).await?.unwrap_or_default())
    }

    /// Gives the id of a container that is not started yet.
    async fn add(&self, new: &NewSandbox, image: &str, user: &str) -> Result<String> {
        let mount = |(name, path): &(String, PathBuf)| Mount {
            typ: Some(MountType::BIND),
            source: Some(path.display().to_string()),
            target: Some(format!("{PROGRAMS}/{name}")),
            read_only: Some(true),
            ..Default::default()
        };
        let mounted = if has_selinux() { &[] } else { &self.programs[..] };
        let mut mounts = Vec::from_iter(mounted.iter().map(mount));
        loop {
            let name = Some(new.name.to_string());
            let options = Some(CreateContainerOptions { name, ..Default::default() });
            let created =
                self.engine.docker.create_container(options, body(new, image, user, &mounts));
            let error = match created.await {
                Ok(created) => return Ok(created.id),
                Err(error) => error,
            };
            let Refusal::DockerResponseServerError { message, .. } = &error else {
                let is_unsent =
                    matches!(&error, Refusal::HyperLegacyError { err } if err.is_connect());
                let error = self.engine.error(error);
                return Err(if is_unsent { refused(error) } else { unsure(&new.name, error) });
            };
            if mounts.iter().flat_map(|it| &it.source).any(|path| message.contains(path)) {
                // The socket leads to an engine with other files than ours.
                mounts.clear();
            } else if message.contains("already in use") {
                return Err(taken(&new.name));
            } else {
                return Err(refused(self.engine.error(error)));
            }
        }
    }

    async fn pull(&self, image: &str) -> Result<()> {
        // With no tag, the engine would pull them all.
        let has_tag = image.rsplit('/').next().is_some_and(|name| name.contains([':', '@']));
        let from_image = Some(if has_tag { image.to_owned() } else { format!("{image}:latest") });
        let options = CreateImageOptions { from_image, ..Default::default() };
        let steps = self.engine.docker.create_image(Some(options), None, None);
        let mut layers = HashMap::new();
        (self.progress)("pulling the image, 0 MB");
        let pulled = steps.try_for_each(|step| {
            if step.status.as_deref() == Some("Downloading") {
                layers.extend(step.id.zip(step.progress_detail.and_then(|it| it.current)));
            }
            let megabytes = layers.values().sum::<i64>() / 1_000_000;
            (self.progress)(&format!("pulling the image, {megabytes} MB"));
            std::future::ready(Ok(()))
        });
        let pulled = pulled.await;
        (self.progress)("");
        pulled.map_err(|error| {
            let why = match &error {
                Refusal::DockerStreamError { error } => error.clone(),
                error => error.to_string(),
            };
            let message = format!(
                "cannot pull the image {image:?} ({why}); check its name, and if it needs a login, \
                 pull it yourself first"
            );
            Error::new(ErrorKind::InvalidInput, message).with_source(error)
        })
    }

    async fn start(&self, sandbox: &Sandbox, user: &str, new: &NewSandbox) -> Result<()> {
        let (engine, asked) = (&self.engine, new.spec.limits);
        if new.fork_of.is_none() {
            let options = Some(UploadToContainerOptions { path: "/".into(), ..Default::default() });
            let home = home(user, &self.programs)
                .map_err(|error| Error::new(ErrorKind::Storage, error.to_string()))?;
            let home = body_full(home.into());
            engine.answer(engine.docker.upload_to_container(&sandbox.id, options, home).await)?;
        }
        let needs_perl = "its image needs Perl; see the Containerfile";
        engine.start(&sandbox.id).await.map_err(|error| {
            match error.to_string().contains("perl") {
                true => error.context(ErrorKind::InvalidInput, needs_perl),
                false => error,
            }
        })?;

        self.relay.link_home(sandbox).await?;

        // An engine that cannot enforce a limit may take it all the same.
        let got = engine.inspect(&sandbox.id).await?.host_config.unwrap_or_default();
        let wanted = host_config(asked, &[]);
        let is_kept = |name: &&str| match *name {
            "memory" => got.memory == wanted.memory,
            "cpus" => got.nano_cpus == wanted.nano_cpus,
            "processes" => got.pids_limit == wanted.pids_limit,
            _ => true,
        };
        asked.names().find(|name| !is_kept(name)).map_or(Ok(()), |name| {
            let message = format!(
                "the engine does not enforce the {name} limit, as when it is rootless on cgroup v1; \
                 leave that limit out, or use cgroup v2"
            );
            Err(Error::new(ErrorKind::Unsupported, message))
        })
    }
}

fn body(new: &NewSandbox, image: &str, user: &str, mounts: &[Mount]) -> ContainerCreateBody {
    let env = [&format!("HOME={HOME}"), "USER=sandbox", "LOGNAME=sandbox"];
    let disk = new.spec.limits.disk.unwrap_or(u64::MAX).to_string();
    ContainerCreateBody {
        image: Some(image.to_owned()),
        entrypoint: Some(["perl", "-e", INIT, &disk].map(Into::into).into()),
        user: Some(user.to_owned()),
        env: Some(env.map(Into::into).into()),
        working_dir: Some("/".to_owned()),
        labels: Some([(LABELS.to_owned(), serde_json::json!(new.labels).to_string())].into()),
        healthcheck: Some(HealthConfig { test: Some(vec!["NONE".into()]), ..Default::default() }),
        stop_signal: Some("SIGKILL".to_owned()),
        host_config: Some(host_config(new.spec.limits, mounts)),
        ..Default::default()
    }
}

fn host_config(limits: Limits, mounts: &[Mount]) -> HostConfig {
    let memory = i64::try_from(limits.memory.unwrap_or(DEFAULT_MEMORY)).ok();
    HostConfig {
        network_mode: Some("none".to_owned()),
        cap_drop: Some(vec!["ALL".to_owned()]),
        security_opt: Some(vec!["no-new-privileges".to_owned()]),
        memory,
        memory_swap: memory,
        nano_cpus: limits.cpus.map(|cpus| i64::from(cpus) * 1_000_000_000),
        pids_limit: Some(limits.processes.unwrap_or(DEFAULT_PROCESSES).into()),
        // A process could fill the host's disk through process 1's output.
        log_config: Some(HostConfigLogConfig { typ: Some("none".to_owned()), config: None }),
        mounts: Some(mounts.to_vec()),
        ..Default::default()
    }
}

/// An archive of the home folder, which most images lack and only the engine may make, and of a
/// script for login shells, which reset `PATH`.
fn home(user: &str, programs: &[(String, PathBuf)]) -> std::io::Result<Vec<u8>> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut add = |path: &str, kind, mode, owner, content: &str| {
        let mut header = tar::Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_size(content.len() as u64);
        archive.append_data(&mut header, path.trim_start_matches('/'), content.as_bytes())
    };
    // The number of a user with a name is not known here.
    let uid = user.split(':').next().and_then(|it| it.parse().ok());
    add(HOME, tar::EntryType::Directory, uid.map_or(0o777, |_| 0o755), uid.unwrap_or(0), "")?;
    let script = format!("PATH=$PATH:{PROGRAMS}\n");
    add("/etc/profile.d/sandlease.sh", tar::EntryType::Regular, 0o644, 0, &script)?;
    for (name, path) in if has_selinux() { programs } else { &[] } {
        archive.append_path_with_name(path, format!("{}/{name}", &PROGRAMS[1..]))?;
    }
    archive.into_inner()
}

/// It lets no container run a mounted file of ours, so those are copied in.
fn has_selinux() -> bool {
    std::fs::read("/sys/fs/selinux/enforce").is_ok_and(|it| it.starts_with(b"1"))
}
