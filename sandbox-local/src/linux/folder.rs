//! A sandbox's folder on the host. Only `workspace`, `home` and `tmp` can be written from inside.
//!
//! `sandbox.json` is the first thing made and the last removed, so a folder that holds anything of
//! worth always says whose it is.
//!
//! In a fork that is an overlay, `workspace` and `home` are the upper layers.
//!
//! The sandbox's first process holds the FIFO `stop` open. So any process can tell whether it
//! runs, ask it to stop and see that it has, with no process id that could have been reused.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, DirEntryExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Errno;
use sandlease_sandbox_core::{
    Error, ErrorKind, Labels, NewSandbox, Result, Sandbox, SandboxName, Status, random_id, remote,
};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;

use super::User;
use super::error::storage_error;
use super::layout::Layout;
use crate::paths::{HOME, UPPER_LAYER, WORKSPACE, WRITABLE};

/// A folder that is no overlay still says 1, as it is the same.
const FORMAT_VERSION: u32 = 2;
/// What a fork gets of its snapshot.
pub(super) const FORKED: [&str; 2] = ["home", "workspace"];
const RECORD: &str = "sandbox.json";
const NEW_RECORD: &str = "sandbox.json.new";
const STOP: &str = "stop";
const STOP_PATIENCE: Duration = Duration::from_secs(30);

#[derive(Default, Deserialize, Serialize)]
pub(super) struct Record {
    version: u32,
    id: String,
    labels: Labels,
    /// The host's folder that the workspace is a copy of.
    pub(super) source: Option<PathBuf>,
    /// Where the workspace lies inside, unless at `/workspace`. It never moves, since what is
    /// installed in it names its path.
    workspace: Option<String>,
    /// The snapshot whose folders are its lower layers.
    lower: Option<SandboxName>,
}

impl Record {
    pub(super) fn workspace(&self) -> &str {
        self.workspace.as_deref().unwrap_or(WORKSPACE)
    }
}

#[derive(Clone, Debug)]
pub(super) struct Folder {
    pub(super) name: SandboxName,
    pub(super) path: PathBuf,
}

impl Folder {
    pub(super) fn new(root: &Path, name: &SandboxName) -> Self {
        Self { name: name.clone(), path: root.join(name.as_str()) }
    }

    pub(super) fn create(
        &self,
        new: &NewSandbox,
        layout: &Layout,
        lower: Option<SandboxName>,
    ) -> Result<Sandbox> {
        let (id, user) = (random_id()?, User::of_this_process()?);
        fs::DirBuilder::new().mode(0o700).create(&self.path).map_err(|error| {
            match error.kind() {
                io::ErrorKind::AlreadyExists => remote::taken(&self.name),
                _ => self.error(error),
            }
        })?;
        // JSON cannot hold every path, and the source is only a hint.
        let source = new.source.clone().filter(|path| path.to_str().is_some());
        let workspace = new.fork_of.as_ref().map(|it| it.workspace.clone());
        let workspace = workspace.or_else(|| layout.host_path(new.source.as_deref()?));
        let version = if lower.is_some() { FORMAT_VERSION } else { 1 };
        let record = Record { version, id, labels: new.labels.clone(), source, workspace, lower };
        self.write(&record).inspect_err(|_| self.remove_if_empty())?;
        for part in FORKED {
            user.create_folder(&self.path.join(part)).map_err(|error| self.error(error))?;
        }
        Ok(self.sandbox(record, Status::Running))
    }

    pub(super) fn relabel(&self, labels: Labels) -> Result<()> {
        self.record()?.map_or(Ok(()), |record| self.write(&Record { labels, ..record }))
    }

    fn write(&self, record: &Record) -> Result<()> {
        let write = || {
            let mut file = File::create(self.path.join(NEW_RECORD))?;
            file.write_all(&serde_json::to_vec(record)?)?;
            file.sync_data()?;
            fs::rename(self.path.join(NEW_RECORD), self.path.join(RECORD))
        };
        write().map_err(|error| self.error(error))
    }

    /// The snapshot's folder, if this is an overlay.
    pub(super) fn lower_of(&self, record: &Record) -> Option<PathBuf> {
        record.lower.as_ref().map(|name| self.path.with_file_name(name.as_str()))
    }

    pub(super) fn record(&self) -> Result<Option<Record>> {
        use io::ErrorKind::{NotADirectory, NotFound};
        let path = self.path.join(RECORD);
        let json = match fs::read(&path) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(None),
            json => json.map_err(|error| self.error(error))?,
        };
        let record = serde_json::from_slice::<Record>(&json).ok();
        record.filter(|record| record.version <= FORMAT_VERSION).map(Some).ok_or_else(|| {
            let message = format!(
                "{} is damaged or from a newer version; upgrade sandlease, or save what you need \
                 from that folder and delete it",
                path.display()
            );
            Error::new(ErrorKind::Storage, message)
        })
    }

    pub(super) fn read(&self) -> Result<Option<Sandbox>> {
        let Some(record) = self.record()? else { return Ok(None) };
        let is_whole = |folder: &PathBuf| FORKED.iter().all(|part| folder.join(part).is_dir());
        let status = if !self.lower_of(&record).iter().chain([&self.path]).all(is_whole) {
            Status::Failed
        } else if self.is_running() {
            Status::Running
        } else {
            Status::Asleep
        };
        Ok(Some(self.sandbox(record, status)))
    }

    fn sandbox(&self, record: Record, status: Status) -> Sandbox {
        let mut sandbox = Sandbox::new(self.name.clone(), &record.id, record.workspace(), HOME);
        (sandbox.labels, sandbox.status) = (record.labels, status);
        sandbox.upper_layer = record.lower.map(|_| UPPER_LAYER.to_owned());
        sandbox
    }

    fn stop_writer(&self) -> io::Result<Option<OwnedFd>> {
        let flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        match rustix::fs::open(self.path.join(STOP), flags, Mode::empty()) {
            Ok(writer) => Ok(Some(writer)),
            Err(Errno::NXIO | Errno::NOENT) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    pub(super) fn is_running(&self) -> bool {
        matches!(self.stop_writer(), Ok(Some(_)))
    }

    /// Marks the sandbox as running for as long as the descriptor is open anywhere.
    pub(super) fn claim(&self, user: User) -> Result<OwnedFd> {
        let claim = || -> io::Result<_> {
            let turn = File::open(&self.path)?;
            turn.lock()?;
            let mut claimed = None;
            if self.stop_writer()?.is_none() {
                let tmp = self.path.join("tmp");
                if !tmp.is_dir() {
                    user.create_folder(&tmp)?;
                }
                // An agent that locked itself out must not lock out the fetching of its work.
                for (part, _) in WRITABLE {
                    fs::set_permissions(self.path.join(part), Permissions::from_mode(0o755))?;
                    user.take_over(&self.path.join(part))?;
                }
                // A new FIFO each time, so that a stop aimed at the last run cannot hit this one.
                let path = self.path.join(STOP);
                let _ = fs::remove_file(&path);
                rustix::fs::mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR)?;
                claimed = Some(File::options().read(true).write(true).open(path)?.into());
            }
            turn.unlock()?;
            Ok(claimed)
        };
        claim().map_err(|error| self.error(error))?.ok_or_else(|| {
            let message = format!("sandbox {} is running for another caller; stop it", self.name);
            Error::new(ErrorKind::Busy, message)
        })
    }

    /// Asks the sandbox to end, and gives the FIFO unless it has ended already.
    pub(super) fn ask_to_stop(&self) -> io::Result<Option<OwnedFd>> {
        let writer = self.stop_writer()?;
        let _ = writer.as_ref().map(|writer| rustix::io::write(writer, b"\n"));
        Ok(writer)
    }

    /// Ends every process in the sandbox, whichever process started it.
    pub(super) async fn stop(&self) -> Result<()> {
        let stop = async {
            let Some(writer) = self.ask_to_stop()? else { return Ok(()) };
            let writer = super::sys::register(writer, Interest::ERROR)?;
            // A FIFO's writer is told of an error once the last reader has gone.
            writer.ready(Interest::ERROR).await.map(drop)
        };
        let stopped = tokio::time::timeout(STOP_PATIENCE, stop).await.map_err(|_| {
            let message = format!(
                "sandbox {} did not stop in 30 seconds; look for a frozen process or a hung disk",
                self.name
            );
            Error::new(ErrorKind::Unavailable, message)
        })?;
        stopped.map_err(|error| self.error(error))
    }

    /// Removes a stopped sandbox, whatever modes and depth of folders were left in it.
    pub(super) fn remove(&self) -> Result<()> {
        let remove = || {
            // Another process may be removing it too.
            let turn = File::open(&self.path)?;
            turn.lock()?;
            self.remove_parts(&[])?;
            fs::remove_file(self.path.join(RECORD))?;
            fs::remove_dir(&self.path)
        };
        remove().or_else(|error| if self.path.exists() { Err(self.error(error)) } else { Ok(()) })
    }

    /// Removes all but its record and the parts that are `kept`. It moves subfolders up in place of
    /// descending, so that no path or stack grows with depth.
    pub(super) fn remove_parts(&self, kept: &[&str]) -> io::Result<()> {
        let mut folders = vec![self.path.clone()];
        while let Some(folder) = folders.pop() {
            let is_top = folder == self.path;
            for entry in fs::read_dir(&folder)? {
                let entry = entry?;
                let mut path = entry.path();
                if is_top && kept.iter().chain([&RECORD]).any(|name| path.ends_with(name)) {
                    continue;
                } else if !entry.file_type()?.is_dir() {
                    fs::remove_file(path)?;
                    continue;
                }
                fs::set_permissions(&path, Permissions::from_mode(0o700))?;
                if !is_top {
                    path = self.path.join(format!("removing-{}", entry.ino()));
                    fs::rename(entry.path(), &path)?;
                }
                folders.push(path);
            }
            if !is_top {
                fs::remove_dir(folder)?;
            }
        }
        Ok(())
    }

    /// Removes the empty shell that a killed create or destroy can leave. A fuller folder stays.
    pub(super) fn remove_if_empty(&self) {
        let _ = fs::remove_file(self.path.join(NEW_RECORD));
        let _ = fs::remove_dir(&self.path);
    }

    pub(super) fn error(&self, error: io::Error) -> Error {
        storage_error(&self.path, error)
    }
}
