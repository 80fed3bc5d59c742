//! Files in a machine. An old machine lacks the `Fs*` calls, so each has a fallback.

use std::{sync::Arc, time::Duration};

use futures::stream;

use crate::{
    Error, ErrorKind, Exec, Machine, Result, check,
    error::printable,
    rpc::Wire,
    wire::{Method, pb},
};

const MAX_FILE_BYTES: usize = 256 << 20;
const PIECE_BYTES: usize = 1 << 20;
/// A write gets the time of one request for each of these.
const BYTES_PER_TIMEOUT: usize = 8 << 20;

/// The old upload sets no mode, and would leave a private file readable for a while. The size
/// tells a cut connection from the end of the input.
const WRITE_WITH_MODE: &str = r#"mkdir -p "${1%/*}/" && part=$(mktemp "${1%/*}/.write.XXXXXX") || exit
cat > "$part" && [ "$(wc -c < "$part")" -eq "$2" ] && chmod "$3" "$part" && mv -fT "$part" "$1" && exit
rm -f "$part"; exit 1"#;

/// A file as it arrives, and the size that the machine gave for it.
#[derive(Default)]
struct Incoming {
    content: Vec<u8>,
    size: Option<u64>,
}

impl Incoming {
    fn add(&mut self, data: Vec<u8>, size: Option<u64>) -> Result<()> {
        if self.content.len() + data.len() > MAX_FILE_BYTES {
            let message = "the file is over 256 MiB; read it as a stream with `exec`";
            return Err(Error::new(ErrorKind::TooLarge, message));
        }
        self.content.extend(data);
        self.size = self.size.or(size);
        Ok(())
    }
}

fn is_too_old<T>(result: &Result<T>) -> bool {
    result.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unsupported)
}

fn whole(path: &str, moved: Option<u64>, size: usize) -> Result<()> {
    if moved == Some(size as u64) {
        return Ok(());
    }
    let message = format!("only a part of {path:?} was transferred; try again");
    Err(Error::new(ErrorKind::Unavailable, message))
}

/// Paths are absolute, and 4096 bytes at most. These calls wake a machine that sleeps.
impl Machine {
    /// Writes a file of up to 256 MiB, making its folders. The default mode is `0o644`.
    ///
    /// # Errors
    /// `File` if the path cannot be written.
    pub async fn write_file(&self, path: &str, content: &[u8], mode: Option<u32>) -> Result<()> {
        check::path(path)?;
        check::ensure(
            content.len() <= MAX_FILE_BYTES && mode.is_none_or(|it| it <= 0o7777),
            || "a file may be 256 MiB at most, and its mode 0o7777".to_owned(),
        )?;
        let (vm_id, size) = (self.checked_id()?, content.len() as u64);
        self.client.settle_bearer().await?;
        let header = pb::FsWriteChunk {
            vm_id: vm_id.clone(),
            path: path.into(),
            mode,
            expected_size: Some(size),
            data: Vec::new(),
        };
        let sent = self.upload(pb::FS_WRITE, path, header, content, |it| &mut it.data).await;
        if !is_too_old(&sent) {
            return whole(path, Some(sent?.bytes_written), content.len());
        }
        if let Some(mode) = mode {
            let (size, mode) = (size.to_string(), format!("{mode:o}"));
            let argv = ["sh", "-c", WRITE_WITH_MODE, "sh", path, &size, &mode];
            return self.by_command(path, &argv, content).await;
        }
        let header =
            pb::UploadFileChunk { vm_id, path: path.into(), total_size: size, data: Vec::new() };
        let sent = self.upload(pb::UPLOAD_FILE_STREAM, path, header, content, |it| &mut it.data);
        whole(path, Some(sent.await?.bytes_written), content.len())
    }

    /// Reads a whole file of up to 256 MiB.
    ///
    /// # Errors
    /// `File` if the path cannot be read, and `TooLarge` over the limit.
    pub async fn read_file(&self, path: &str) -> Result<Vec<u8>> {
        check::path(path)?;
        let vm_id = self.checked_id()?;
        let request = pb::FsReadRequest { vm_id: vm_id.clone(), path: path.into() };
        let add = |file: &mut Incoming, chunk: pb::FsReadChunk| {
            file.add(chunk.data, chunk.eof.then_some(chunk.bytes_read))
        };
        let mut read = self.client.call(pb::FS_READ, path).fold(request, add).await;
        if is_too_old(&read) {
            let request = pb::DownloadFileRequest { vm_id, path: path.into() };
            let add = |file: &mut Incoming, chunk: pb::DownloadFileChunk| {
                file.add(chunk.data, Some(chunk.total_size))
            };
            let old = self.client.call(pb::DOWNLOAD_FILE_STREAM, path).fold(request, add).await;
            // The old call need not send any chunk for an empty file.
            read = self.blame(old).await.map(|it| Incoming { size: it.size.or(Some(0)), ..it });
        }
        let Incoming { content, size } = read?;
        whole(path, size, content.len()).map(|()| content)
    }

    /// Makes a folder and its parents. One that exists is no error.
    ///
    /// # Errors
    /// `File` if it cannot be made.
    pub async fn create_dir_all(&self, path: &str) -> Result<()> {
        check::path(path)?;
        let request = pb::FsMkdirRequest { vm_id: self.checked_id()?, path: path.into() };
        let made = self.client.call(pb::FS_MKDIR, path).send(request).await.map(drop);
        if is_too_old(&made) {
            self.by_command(path, &["mkdir", "-p", path], &[]).await
        } else {
            made
        }
    }

    /// Removes a file or an empty folder.
    ///
    /// # Errors
    /// `File` if it is missing or cannot be removed.
    pub async fn remove(&self, path: &str) -> Result<()> {
        let removed = self.fs_remove(path, pb::FsRemoveRequest::default()).await;
        // The old call cannot be told to spare a folder's contents.
        if is_too_old(&removed) {
            self.by_command(path, &["rm", "-d", path], &[]).await
        } else {
            removed
        }
    }

    /// Removes a file, or a folder with all that it holds.
    ///
    /// # Errors
    /// `File` if it cannot be removed.
    pub async fn remove_all(&self, path: &str) -> Result<()> {
        let recursive = pb::FsRemoveRequest { recursive: true, ..Default::default() };
        let removed = self.fs_remove(path, recursive).await;
        if !is_too_old(&removed) {
            return removed;
        }
        let request = pb::DeletePathRequest { vm_id: self.checked_id()?, path: path.into() };
        self.blame(self.client.call(pb::DELETE_PATH, path).send(request).await.map(drop)).await
    }

    async fn fs_remove(&self, path: &str, how: pb::FsRemoveRequest) -> Result<()> {
        check::path(path)?;
        let request = pb::FsRemoveRequest { vm_id: self.checked_id()?, path: path.into(), ..how };
        self.client.call(pb::FS_REMOVE, path).send(request).await.map(drop)
    }

    /// Sends `content` in pieces, the first of them with the header.
    async fn upload<Q: Wire, R: Wire>(
        &self,
        method: Method<Q, R>,
        path: &str,
        header: Q,
        content: &[u8],
        data: fn(&mut Q) -> &mut Vec<u8>,
    ) -> Result<R> {
        let content = Arc::<[u8]>::from(content);
        let pieces = || {
            let (content, mut header) = (content.clone(), Some(header.clone()));
            stream::iter((0..content.len().max(1)).step_by(PIECE_BYTES).map(move |start| {
                let mut chunk = header.take().unwrap_or_default();
                *data(&mut chunk) = content[start..content.len().min(start + PIECE_BYTES)].to_vec();
                chunk
            }))
        };
        let deadline = self.time_to_write(&content);
        self.client.call(method, path).with_deadline(deadline).send_all(pieces).await
    }

    fn time_to_write(&self, content: &[u8]) -> Duration {
        let shares = u32::try_from(1 + content.len() / BYTES_PER_TIMEOUT).unwrap_or(1);
        self.client.settings.timeout * shares
    }

    /// The old calls do not say whether the file or the machine is missing.
    async fn blame<T>(&self, result: Result<T>) -> Result<T> {
        match result {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                self.get().await?;
                Err(error.restate(ErrorKind::File, "").with_reason("not_found"))
            }
            other => other,
        }
    }

    async fn by_command(&self, path: &str, argv: &[&str], input: &[u8]) -> Result<()> {
        let exec = Exec::new(argv.iter().copied()).with_timeout(self.time_to_write(input));
        let output = self.output(&exec, input).await?;
        if output.exit_code == 0 {
            return Ok(());
        }
        let why = printable(&String::from_utf8_lossy(&output.stderr));
        let error =
            Error::new(ErrorKind::File, format!("cannot change {path:?}: {why}; check the path"));
        Err(if why.contains("No such file") { error.with_reason("not_found") } else { error })
    }
}
