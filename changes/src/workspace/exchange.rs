//! One command in the sandbox, fed and read by blocking code as it runs.

use std::cell::Cell;
use std::io::{BufRead, BufReader, BufWriter, Read, Write};

use sandlease_sandbox_core::{Command, Ending, Execution, Lease};
use tokio_util::io::{InspectReader, SyncIoBridge};

use crate::error::{Context, Error, ErrorKind, Result, blocking};
use crate::set::{Sink, one_line};

const CHUNK: usize = 64 * 1024;
pub(super) const MAX_NAME: u64 = 64 << 10;

/// Runs `command` while `feed` writes its input and `read` takes its output. `doing` completes
/// "cannot ...". Cancelling kills the command, which ends both closures.
pub(super) async fn exchange<T: Send + 'static>(
    lease: &Lease,
    doing: &str,
    command: Command,
    feed: impl FnOnce(&mut dyn Write) -> Result<()> + Send + 'static,
    read: impl FnOnce(&mut dyn BufRead) -> Result<T> + Send + 'static,
) -> Result<T> {
    let Execution { stdin, stdout, stderr, process } = lease.exec(command).await?;
    let fed = blocking(move || {
        let (mut stdin, has_ended) = (SyncIoBridge::new(stdin), Cell::new(false));
        let send = Sink(|bytes: &[u8]| stdin.write_all(bytes).inspect_err(|_| has_ended.set(true)));
        let mut out = BufWriter::with_capacity(CHUNK, send);
        let fed = feed(&mut out);
        let _ = out.flush();
        // If the command stopped reading, its ending tells why.
        if has_ended.get() { Ok(()) } else { fed }
    });
    let taken = blocking(move || {
        let mut has_ended = false;
        let stdout = InspectReader::new(stdout, |bytes| has_ended = bytes.is_empty());
        let taken = read(&mut BufReader::with_capacity(CHUNK, SyncIoBridge::new(stdout)));
        Ok((taken, has_ended))
    });
    let take = async {
        let (taken, ended) = taken.await.unwrap_or_else(|error| (Err(error), false));
        let refused = taken.is_err() && !ended;
        if refused {
            process.kill();
        }
        (taken, refused)
    };
    let (fed, (taken, refused), said, ending) =
        tokio::join!(fed, take, stderr.tail(2000), process.wait());

    fed?;
    // Output that stops short is explained by the ending; output that we refused is not.
    if refused || ending == Ending::Exited(0) {
        return taken;
    }
    let said = one_line(&said);
    let said = if said.is_empty() { said } else { format!(": {said}") };
    let message = format!("cannot {doing}: the command in the sandbox {ending}{said}");
    Err(Error::new(ErrorKind::Sandbox, message))
}

/// Input that is at hand.
pub(super) fn bytes(input: Vec<u8>) -> impl FnOnce(&mut dyn Write) -> Result<()> {
    move |stdin| stdin.write_all(&input).on("write to", "the sandbox")
}

pub(super) fn field(input: &mut dyn BufRead, limit: u64) -> Result<Vec<u8>> {
    let mut field = Vec::new();
    input.take(limit).read_until(0, &mut field).map_err(garbled)?;
    let is_whole = field.pop() == Some(0);
    is_whole.then_some(field).ok_or_else(|| garbled("a listing that is cut short or too long"))
}

/// The next field of a list, or `None` at its end.
pub(super) fn item(input: &mut dyn BufRead) -> Result<Option<Vec<u8>>> {
    field(input, MAX_NAME).map(|field| (!field.is_empty()).then_some(field))
}

/// The error for output that our scripts would never print.
pub(super) fn garbled(what: impl std::fmt::Display) -> Error {
    let what = one_line(what.to_string().as_bytes());
    let message = format!(
        "the sandbox sent {what}, so nothing was taken from it; check that it has GNU tar, \
         coreutils and findutils, and that nothing still runs there"
    );
    Error::new(ErrorKind::Sandbox, message)
}
