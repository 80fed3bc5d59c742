//! Reads a list of tasks: lines of text, JSON, or a folder of Markdown files.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use sha2::{Digest, Sha256};

use crate::settings::kinds::{number, scalar};
use crate::settings::{Base, Object, Stored, read_text};
use crate::{Error, Result, Settings, Task};

const MAX_TASKS: usize = 10_000;
const MAX_BYTES: usize = 64 << 20;
const MAX_ID_BYTES: usize = 100;
pub(super) const MAX_ATTEMPTS: u32 = 100;
const WORDS_IN_ID: usize = 24;
/// Lists come from trackers and repositories, so none of these gives a sandbox more files or hosts.
const SETTINGS: [&str; 9] = [
    "harness",
    "model",
    "review",
    "check",
    "checkRetries",
    "timeoutSec",
    "systemPrompt",
    "label",
    "maxBudgetUsd",
];

/// Up to 10,000 tasks, each with an id of its own. Their text is 64 MiB at most.
#[derive(Clone, Debug)]
pub struct TaskList {
    pub(super) path: Option<PathBuf>,
    pub(super) tasks: Vec<Listed>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Listed {
    pub(super) id: String,
    pub(super) prompt: String,
    pub(super) attempts: Option<u32>,
    pub(super) settings: Stored,
    /// Its line or its file.
    #[serde(skip)]
    pub(super) place: String,
}

impl TaskList {
    /// Reads a file, or a folder in which each Markdown file is a prompt and is named by its id.
    ///
    /// # Errors
    /// As [`parse`](Self::parse), and if it cannot be read.
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let list = match File::open(path) {
            Ok(_) if path.is_dir() => folder(path).and_then(Self::of),
            Ok(file) => Self::from_reader(file),
            Err(error) => Err(unreadable(error)),
        };
        let list = list.map_err(|error| error.at(path.display()))?;
        Ok(Self { path: path.canonicalize().ok(), ..list })
    }

    /// Reads a stream to its end.
    ///
    /// # Errors
    /// As [`read`](Self::read).
    pub fn from_reader(input: impl Read) -> Result<Self> {
        Self::parse(&read_text(input, MAX_BYTES).map_err(Error::invalid)?)
    }

    /// Reads a prompt on each line, or JSON objects as an array or as lines.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), naming the line.
    pub fn parse(text: &str) -> Result<Self> {
        let text = with_plain_line_ends(text.trim_start_matches('\u{feff}'));
        // A prompt may well start with a bracket, as in `[ENG-12] Fix it` or `[ ] Fix it`.
        let in_array = text.trim().strip_prefix('[').map(str::trim_start);
        let is_array = in_array.is_some_and(|it| it.starts_with(['{', '"']) || it == "]");
        if is_array || text.trim_start().starts_with('{') {
            return Self::of(json(&text, is_array)?);
        }
        let lines = text.lines().zip(1..).filter(|(line, _)| !line.trim().is_empty());
        let task = |(line, number): (&str, u32)| {
            let place = format!("line {number}");
            Listed::from_line(line.trim(), &place).map_err(|error| error.at(place))
        };
        Self::of(lines.take(MAX_TASKS + 1).map(task).collect::<Result<_>>()?)
    }

    /// The tasks' ids, in order.
    pub fn ids(&self) -> impl Iterator<Item = &str> {
        self.tasks.iter().map(|task| task.id.as_str())
    }

    fn of(tasks: Vec<Listed>) -> Result<Self> {
        if tasks.is_empty() {
            return Err(Error::invalid("there is no task; give prompts, or Markdown files"));
        } else if tasks.len() > MAX_TASKS {
            return Err(Error::invalid("there are over 10,000 tasks; split them into batches"));
        }
        let mut places = HashMap::new();
        for Listed { id, place, .. } in &tasks {
            // Some file systems would take two such branches for one.
            if let Some(first) = places.insert(id.to_lowercase(), place) {
                let message = format!("{first} has the id {id:?} too; remove one, or change it");
                return Err(Error::invalid(message).at(place));
            }
        }
        Ok(Self { path: None, tasks })
    }
}

impl Listed {
    fn new(prompt: &str, id: Option<String>, place: &str) -> Result<Self> {
        let prompt = with_plain_line_ends(prompt.trim());
        let id = id.map_or_else(
            || slug(&prompt, &prompt),
            |it| Vec::from_iter(it.split_whitespace()).join("-"),
        );
        if prompt.is_empty() {
            return Err(Error::invalid("there is no prompt; say what the agent should do"));
        } else if prompt.len() > Task::MAX_PROMPT_BYTES / 2 {
            return Err(Error::invalid("a prompt has up to 8 MiB; shorten it"));
        } else if prompt.contains('\0') {
            return Err(Error::invalid("the prompt has a NUL character; remove it"));
        }
        check_name("id", &id)?;
        Ok(Self { id, prompt, place: place.to_owned(), ..Self::default() })
    }

    /// Each line is paid for, so one that looks like a heading, a comment or JSON is refused.
    fn from_line(line: &str, place: &str) -> Result<Self> {
        let is_markup =
            ["# ", "##", "//", "```", "<!--", "{\""].iter().any(|it| line.starts_with(it));
        if is_markup || !line.contains(char::is_alphanumeric) {
            let why = "this does not look like a prompt; give only prompts, or only JSON";
            return Err(Error::invalid(why));
        }
        Self::new(line, None, place)
    }

    fn from_json(json: &str, place: &str) -> Result<Self> {
        let mut object = Object::parse(json)?;
        let (prompt, id, attempts) =
            (object.take("prompt")?, object.take("id")?, object.take("attempts")?);
        let mut settings = Stored::new();
        settings.extend(object.take("labels")?.map(|labels| ("label".to_owned(), labels)));
        for key in SETTINGS {
            settings.extend(object.take(key)?.map(|value| (key.to_owned(), value)));
        }
        object.finish().map_err(|error| {
            let keys = SETTINGS.join(", ");
            Error::invalid(format!("{error} A task has only prompt, id, attempts, {keys}"))
        })?;
        let attempts = attempts.map(|it| number(1..=MAX_ATTEMPTS).parse(&it, Base::default()));
        let attempts = attempts.transpose().map_err(|why| Error::invalid(why).at("attempts"))?;
        let prompt = prompt.as_ref().and_then(|it| it.as_str()).unwrap_or_default();
        let task =
            Self { attempts, settings, ..Self::new(prompt, id.as_ref().map(scalar), place)? };
        task.lay_over(&mut Settings::default()).map(|()| task)
    }

    pub(super) fn lay_over(&self, settings: &mut Settings) -> Result<()> {
        self.settings.iter().try_for_each(|(key, value)| settings.set(key, value, Base::default()))
    }
}

/// Refuses what cannot be one part of a branch's name.
pub(super) fn check_name(what: &str, name: &str) -> Result<()> {
    let is_plain = name.chars().all(|it| it.is_alphanumeric() || "._-#+".contains(it))
        && !name.starts_with(['.', '-'])
        && !(name.contains("..") || name.ends_with('.') || name.ends_with(".lock"));
    if is_plain && (1..=MAX_ID_BYTES).contains(&name.len()) {
        return Ok(());
    }
    Err(Error::invalid(format!(
        "the {what} {name:.100?} cannot be part of a branch's name; use up to {MAX_ID_BYTES} \
         letters, digits and dashes"
    )))
}

/// The first words of `text`, and a hash of `whole`.
pub(super) fn slug(text: &str, whole: &str) -> String {
    let mut slug = String::new();
    let words = text.split(|it: char| !it.is_ascii_alphanumeric()).filter(|it| !it.is_empty());
    for word in words {
        if slug.len() + word.len() > WORDS_IN_ID {
            break;
        }
        slug.extend([&word.to_ascii_lowercase(), "-"]);
    }
    let hash = hex::encode(&Sha256::digest(whole)[..4]);
    format!("{}{hash}", if slug.is_empty() { "task-" } else { &slug })
}

fn with_plain_line_ends(text: &str) -> String {
    text.replace("\r\n", "\n").replace('\r', "\n")
}

fn unreadable(error: std::io::Error) -> Error {
    Error::invalid(format!("cannot read it: {error}; name a file or a folder of tasks"))
}

fn json(text: &str, is_array: bool) -> Result<Vec<Listed>> {
    let objects: serde_json::Result<Vec<&RawValue>> = match is_array {
        true => serde_json::from_str(text),
        false => serde_json::Deserializer::from_str(text).into_iter().take(MAX_TASKS + 1).collect(),
    };
    let objects = objects.map_err(|error| {
        Error::invalid(format!("it starts as JSON, but is not valid ({error}); fix that"))
    })?;
    let (mut line, mut counted) = (1, 0);
    let task = |object: &RawValue| {
        let start = object.get().as_ptr().addr() - text.as_ptr().addr();
        line += text[counted..start].matches('\n').count();
        counted = start;
        let place = format!("line {line}");
        Listed::from_json(object.get(), &place).map_err(|error| error.at(place))
    };
    objects.into_iter().take(MAX_TASKS + 1).map(task).collect()
}

fn folder(path: &Path) -> Result<Vec<Listed>> {
    let entries = fs::read_dir(path).and_then(|all| all.map(|it| Ok(it?.file_name())).collect());
    let mut names: Vec<_> = entries.map_err(unreadable)?;
    names.sort();
    let (mut tasks, mut bytes) = (Vec::new(), 0);
    for name in names {
        let (file, name) = (path.join(&name), name.to_string_lossy());
        let (id, extension) = name.rsplit_once('.').unwrap_or_default();
        let is_markdown = ["md", "markdown"].iter().any(|it| extension.eq_ignore_ascii_case(it));
        if !is_markdown || name.starts_with('.') || tasks.len() > MAX_TASKS {
            continue;
        }
        // A repository's link could put any file of the user's into a prompt.
        if !file.symlink_metadata().is_ok_and(|it| it.is_file()) {
            return Err(
                Error::invalid("it is a link or a folder; put the prompt itself there").at(name)
            );
        }
        let text = File::open(file).map_err(unreadable);
        let text = text.and_then(|it| read_text(it, MAX_BYTES).map_err(Error::invalid));
        let text = text.map_err(|error| error.at(&name))?;
        bytes += text.len();
        if bytes > MAX_BYTES {
            return Err(Error::invalid("the prompts are over 64 MiB; split them into batches"));
        }
        tasks.push(Listed::new(&text, Some(id.to_owned()), &name).map_err(|error| error.at(name))?);
    }
    Ok(tasks)
}
