//! A sandbox's folder on the host. Only `workspace` and `home` can be written from inside.
//!
//! `sandbox.json` is the first thing made and the last removed, so a folder that holds anything of
//! worth always says whose it is.
//!
//! The sandbox's first process holds the FIFO `stop` open. So any process can tell whether it
//! runs, ask it to stop and see that it has, with no process id that could have been reused.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::{
        fd::OwnedFd,
        unix::fs::{DirBuilderExt, DirEntryExt, PermissionsExt},
    },
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::{
    fs::{CWD, Mode, OFlags},
    io::Errno,
};
use sandlease_sandbox_core::{Error, ErrorKind, Labels, Result, Sandbox, SandboxName, Status};
use serde::{Deserialize, Serialize};
use tokio::io::Interest;

use super::{
    bwrap::{HOME, WORKSPACE},
    storage_error,
};

const FORMAT_VERSION: u32 = 1;
const RECORD: &str = "sandbox.json";
const NEW_RECORD: &str = "sandbox.json.new";
const STOP: &str = "stop";
const STOP_PATIENCE: Duration = Duration::from_secs(30);

/// What `/etc` holds in place of the host's own users and hosts.
pub(super) const ETC_FILES: [(&str, &str); 3] = [
    ("passwd", "agent:x:1000:1000::/home/agent:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n"),
    ("group", "agent:x:1000:\nnogroup:x:65534:\n"),
    ("hosts", "127.0.0.1 localhost sandbox\n::1 localhost\n"),
];

#[derive(Deserialize, Serialize)]
struct Record {
    version: u32,
    id: String,
    labels: Labels,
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

    pub(super) fn create(&self, id: String, labels: Labels) -> Result<Sandbox> {
        match fs::DirBuilder::new().mode(0o700).create(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                let message = format!("a sandbox named {} exists; choose another name", self.name);
                return Err(Error::new(ErrorKind::AlreadyExists, message));
            }
            made => made.map_err(|error| self.error(error))?,
        }
        self.write(id.clone(), labels.clone()).inspect_err(|_| self.remove_husk())?;
        let fill = || {
            for (name, content) in ETC_FILES {
                fs::write(self.path.join(name), content)?;
            }
            fs::create_dir(self.path.join("home"))?;
            fs::create_dir(self.path.join("workspace"))
        };
        fill().map_err(|error| self.error(error))?;
        Ok(self.sandbox(id, labels, Status::Running))
    }

    pub(super) fn write(&self, id: String, labels: Labels) -> Result<()> {
        let write = || {
            let mut file = File::create(self.path.join(NEW_RECORD))?;
            file.write_all(&serde_json::to_vec(&Record { version: FORMAT_VERSION, id, labels })?)?;
            file.sync_data()?;
            fs::rename(self.path.join(NEW_RECORD), self.path.join(RECORD))
        };
        write().map_err(|error| self.error(error))
    }

    pub(super) fn read(&self) -> Result<Option<Sandbox>> {
        use io::ErrorKind::{NotADirectory, NotFound};
        let path = self.path.join(RECORD);
        let json = match fs::read(&path) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory) => return Ok(None),
            json => json.map_err(|error| self.error(error))?,
        };
        let record = serde_json::from_slice::<Record>(&json).ok();
        let record = record.filter(|record| record.version <= FORMAT_VERSION).ok_or_else(|| {
            let message = format!(
                "{} is damaged or from a newer version; upgrade sandlease, or save what you need \
                 from that folder and delete it",
                path.display()
            );
            Error::new(ErrorKind::Storage, message)
        })?;
        let status = if !["workspace", "home"].iter().all(|part| self.path.join(part).is_dir()) {
            Status::Failed
        } else if self.is_running() {
            Status::Running
        } else {
            Status::Asleep
        };
        Ok(Some(self.sandbox(record.id, record.labels, status)))
    }

    fn sandbox(&self, id: String, labels: Labels, status: Status) -> Sandbox {
        let mut sandbox = Sandbox::new(self.name.clone(), id, WORKSPACE, HOME);
        (sandbox.labels, sandbox.status) = (labels, status);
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
    pub(super) fn claim(&self) -> Result<OwnedFd> {
        let claim = || -> io::Result<_> {
            let turn = File::open(&self.path)?;
            turn.lock()?;
            let mut claimed = None;
            if self.stop_writer()?.is_none() {
                // An agent that locked itself out must not lock out the fetching of its work.
                for part in ["workspace", "home"] {
                    fs::set_permissions(self.path.join(part), Permissions::from_mode(0o755))?;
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

    /// Ends every process in the sandbox, whichever process started it.
    pub(super) async fn stop(&self) -> Result<()> {
        let stop = async {
            let Some(writer) = self.stop_writer()? else { return Ok(()) };
            let writer = super::sys::register(writer, Interest::ERROR)?;
            let _ = rustix::io::write(&writer, b"\n");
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
            let mut folders = Vec::new();
            for entry in fs::read_dir(&self.path)? {
                let entry = entry?;
                if entry.file_type()?.is_dir() {
                    folders.push(entry.path());
                } else if entry.file_name() != RECORD {
                    fs::remove_file(entry.path())?;
                }
            }
            while let Some(folder) = folders.pop() {
                self.empty(&folder, &mut folders)?;
                fs::remove_dir(folder)?;
            }
            fs::remove_file(self.path.join(RECORD))?;
            fs::remove_dir(&self.path)
        };
        remove().or_else(|error| if self.path.exists() { Err(self.error(error)) } else { Ok(()) })
    }

    /// Moves subfolders up in place of descending, so that no path or stack grows with depth.
    fn empty(&self, folder: &Path, pending: &mut Vec<PathBuf>) -> io::Result<()> {
        let unlock = |folder: &Path| fs::set_permissions(folder, Permissions::from_mode(0o700));
        unlock(folder)?;
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                let moved = self.path.join(format!("removing-{}", entry.ino()));
                unlock(&entry.path())?;
                fs::rename(entry.path(), &moved)?;
                pending.push(moved);
            } else {
                fs::remove_file(entry.path())?;
            }
        }
        Ok(())
    }

    /// Removes the empty shell that a killed create or destroy can leave. A fuller folder stays.
    pub(super) fn remove_husk(&self) {
        let _ = fs::remove_file(self.path.join(NEW_RECORD));
        let _ = fs::remove_dir(&self.path);
    }

    fn error(&self, error: io::Error) -> Error {
        storage_error(&self.path, error)
    }
}
