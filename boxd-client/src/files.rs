use std::sync::Arc;

use futures::stream;

use crate::wire::pb;
use crate::{Error, ErrorKind, Machine, Result, check};

const MAX_FILE_BYTES: usize = 256 << 20;
const PIECE_BYTES: usize = 1 << 20;
/// A write gets the time of one request for each of these.
const BYTES_PER_TIMEOUT: usize = 8 << 20;

fn whole(path: &str, moved: Option<u64>, size: usize) -> Result<()> {
    if moved == Some(size as u64) {
        return Ok(());
    }
    let message = format!("only a part of {path:?} was transferred; try again");
    Err(Error::new(ErrorKind::Unavailable, message))
}

/// Paths are absolute, and 4096 bytes at most. These calls wake a machine that sleeps, and are
/// `Unsupported` on one whose agent is outdated: [reboot](Self::reboot) it.
impl Machine {
    /// Writes a file of up to 256 MiB, making its folders. The default mode is `0o644`.
    ///
    /// # Errors
    /// `File` if the path cannot be written.
    pub async fn write_file(&self, path: &str, content: &[u8], mode: Option<u32>) -> Result<()> {
        check::path(path)?;
        let fits = content.len() <= MAX_FILE_BYTES && mode.is_none_or(|it| it <= 0o7777);
        check::ensure(fits, || "a file may be 256 MiB at most, and its mode 0o7777".to_owned())?;
        let (vm_id, expected_size) = (self.checked_id()?, Some(content.len() as u64));
        let (first, rest) = content.split_at(content.len().min(PIECE_BYTES));
        let (data, rest) = (first.to_vec(), Arc::<[u8]>::from(rest));
        let first = pb::FsWriteChunk { vm_id, path: path.into(), mode, expected_size, data };
        let pieces = || {
            let rest = rest.clone();
            stream::iter((0..rest.len()).step_by(PIECE_BYTES).map(move |start| {
                let data = rest[start..rest.len().min(start + PIECE_BYTES)].to_vec();
                pb::FsWriteChunk { data, ..Default::default() }
            }))
        };
        let mut call = self.client.call(path, first);
        call.deadline *= u32::try_from(1 + content.len() / BYTES_PER_TIMEOUT).unwrap_or(1);
        whole(path, Some(call.send_with(pieces).await?.bytes_written), content.len())
    }

    /// Reads a whole file of up to 256 MiB.
    ///
    /// # Errors
    /// `File` if the path cannot be read, and `TooLarge` over the limit.
    pub async fn read_file(&self, path: &str) -> Result<Vec<u8>> {
        check::path(path)?;
        let request = pb::FsReadRequest { vm_id: self.checked_id()?, path: path.into() };
        let call = &self.client.call(path, request);
        // The deadline is for each piece, so a long file is no failure.
        let read = |bearer| async move {
            let mut pieces = call.in_time(call.open(&bearer, stream::empty(), None)).await?;
            let (mut content, mut size) = (Vec::new(), None);
            while let Some(piece) = call.in_time(async { Ok(pieces.message().await?) }).await? {
                if content.len() + piece.data.len() > MAX_FILE_BYTES {
                    let message = "the file is over 256 MiB; read it as a stream with `exec`";
                    return Err(Error::new(ErrorKind::TooLarge, message).into());
                }
                content.extend(piece.data);
                size = size.or(piece.eof.then_some(piece.bytes_read));
            }
            Ok((content, size))
        };
        let (content, size) = call.repeat(read).await?;
        whole(path, size, content.len()).map(|()| content)
    }
}
