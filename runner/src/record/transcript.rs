//! A run's raw stream, and its conversation.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::time::Duration;

use super::layout::{self, Fields, TRANSCRIPTS, cannot};
use super::{Recorder, Records};
use crate::settings::Stored;
use crate::{Error, ErrorKind, Result};

const MAX_BYTES: usize = 256 << 20;
const POLL_EVERY: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(crate) struct TranscriptWriter {
    file: File,
    recorder: Recorder,
    /// `None` once it is cut.
    room: Option<usize>,
}

impl TranscriptWriter {
    pub(super) fn new(file: File, recorder: Recorder) -> Self {
        Self { file, recorder, room: Some(MAX_BYTES) }
    }

    pub(crate) fn push(&mut self, line: &[u8]) {
        let Some(room) = self.room else { return };
        let line = self.recorder.secrets.mask([line, b"\n"].concat());
        self.room =
            room.checked_sub(line.len()).filter(|_| layout::append(&self.file, &line).is_ok());
        if self.room.is_none() {
            self.recorder.set("transcript_cut", true);
        }
    }
}

pub(crate) struct KeptConversation {
    pub(crate) file: PathBuf,
    pub(crate) harness: String,
    /// Where that agent has it in a sandbox.
    pub(crate) folder: String,
}

/// The agent's output in a run, as stream-json. Reading it blocks.
#[derive(Debug)]
pub struct Transcript {
    file: File,
    record: PathBuf,
    follows: bool,
}

impl Transcript {
    /// Has a read wait for more while the run is live, in this process or another.
    #[must_use]
    pub fn follow(self) -> Self {
        Self { follows: true, ..self }
    }
}

impl Read for Transcript {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            // Asked first, so that nothing written before the end is missed.
            let may_grow = self.follows && !buffer.is_empty() && layout::is_live(&self.record);
            match self.file.read(buffer)? {
                0 if may_grow => std::thread::sleep(POLL_EVERY),
                count => return Ok(count),
            }
        }
    }
}

impl Records {
    /// A run's transcript, as far as it has been written.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if it has none, or if that has expired.
    pub fn transcript(&self, id: &str) -> Result<Transcript> {
        let missing = |why| {
            Error::new(ErrorKind::NotFound, format!("run {id:?} has no transcript, as {why}"))
        };
        let path = self.transcript_file(id, "jsonl")?;
        let path = path.ok_or_else(|| missing("it had no agent, or was told to keep none"))?;
        match File::open(&path) {
            Ok(file) => Ok(Transcript { file, record: self.link(id), follows: false }),
            Err(error) if layout::is_missing(&error) => Err(missing("that has expired")),
            Err(error) => Err(cannot("read", &path)(error)),
        }
    }

    /// Where a run's conversation is kept, if it keeps one. It goes with the transcript.
    pub(crate) fn conversation(&self, id: &str) -> Option<KeptConversation> {
        let record = layout::read(&self.link(id)).ok()??;
        // A record of an earlier release has neither key.
        let text = |key, old: &'static str| {
            record.get(key).map_or(Some(old), |it| it.as_str()).map(Into::into)
        };
        Some(KeptConversation {
            file: self.transcript_of(&record, "tar")?,
            harness: text("harness", crate::agent::DEFAULT)?,
            folder: text("conversations", crate::claude::CONVERSATIONS)?,
        })
    }

    /// The values of a run's private settings, for as long as its transcript is kept.
    pub(crate) fn private_settings(&self, id: &str) -> Stored {
        let read =
            || layout::read(&self.transcript_file(id, "json").ok()??).ok()??.remove("settings");
        read().and_then(|it| serde_json::from_value(it).ok()).unwrap_or_default()
    }

    fn transcript_file(&self, id: &str, extension: &str) -> Result<Option<PathBuf>> {
        Ok(layout::read(&self.link(id))?.and_then(|it| self.transcript_of(&it, extension)))
    }

    pub(super) fn transcript_of(&self, record: &Fields, extension: &str) -> Option<PathBuf> {
        let place = record.get("transcript_path")?.as_str()?;
        Some(self.folder.join(TRANSCRIPTS).join(place).with_extension(extension))
    }
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;
    use crate::ChangeStore;

    #[test]
    fn past_its_limit_it_ends_at_a_whole_line_and_the_record_says_so() {
        let folder = tempfile::tempdir().unwrap();
        let records = Records::new(ChangeStore::new(folder.path()));
        let run = records
            .create(
                layout::first_line("r", SystemTime::now(), serde_json::json!({"ended_at": null})),
                Default::default(),
            )
            .unwrap();
        let mut writer = run.transcript(&records, Duration::ZERO, &Default::default()).unwrap();
        let line = vec![b'x'; (1 << 20) - 2];
        (0..256).for_each(|_| writer.push(&line));
        assert!(!records.get("r").unwrap().transcript_cut);
        writer.push(&line);
        writer.push(b"short");
        assert!(records.get("r").unwrap().transcript_cut);
        let size = io::copy(&mut records.transcript("r").unwrap(), &mut io::sink()).unwrap();
        assert_eq!(size, 256 * ((1 << 20) - 1));
    }
}
