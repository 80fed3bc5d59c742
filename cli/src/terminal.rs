//! Writing for people. An agent's text must not be able to drive their terminal.

use std::borrow::{Borrow, Cow};
use std::fmt::Display;
use std::io::{self, Write};

use console::{Alignment, measure_text_width, pad_str, truncate_str};
pub(crate) use sandlease::runner::quoted;
use serde::Serialize;

use crate::Global;
use crate::failure::{Outcome, SUCCESS};

impl Global {
    /// Ends a command with its result: `json` if that is asked for, or else what `text` prints.
    pub(crate) fn report(
        &self,
        json: impl Serialize,
        text: impl FnOnce() -> io::Result<()>,
    ) -> Outcome {
        if self.json { print_json(&json) } else { text() }?;
        Ok(SUCCESS)
    }
}

/// Shows control characters, and those that reorder text, as escapes.
pub(crate) fn harmless(text: &str) -> Cow<'_, str> {
    if text.bytes().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~' | b'\n')) {
        return text.into();
    }
    escape(&text.replace("\r\n", "\n"), |it| it.escape_default().to_string()).into()
}

fn escape(text: &str, escaped: fn(char) -> String) -> String {
    let mut shown = String::with_capacity(text.len());
    for character in text.chars() {
        let reorders = matches!(character, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if reorders || (character.is_control() && !matches!(character, '\n' | '\t')) {
            shown += &escaped(character);
        } else {
            shown.push(character);
        }
    }
    shown
}

/// Progress, on stderr. A closed stderr must not end a run.
pub(crate) fn note(text: impl Display) {
    crate::progress::write_above(&harmless(&format!("{text}\n")));
}

/// A result, on stdout.
pub(crate) fn print(text: impl Display) -> io::Result<()> {
    io::stdout().write_all(harmless(&format!("{text}\n")).as_bytes())
}

pub(crate) fn print_json(value: &impl Serialize) -> io::Result<()> {
    // JSON escapes only some of them itself.
    let line = escape(&serde_json::to_string(value)?, |it| format!("\\u{:04x}", u32::from(it)));
    writeln!(io::stdout(), "{line}")
}

pub(crate) fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item: Borrow<[String; N]>>,
) -> io::Result<()> {
    print_table_within(usize::MAX, header, rows)
}

/// Cuts each line to `columns`.
pub(crate) fn print_table_within<const N: usize>(
    columns: usize,
    header: [&str; N],
    rows: impl IntoIterator<Item: Borrow<[String; N]>>,
) -> io::Result<()> {
    let cell = |text: &String| harmless(&text.replace(['\n', '\t'], " ")).into_owned();
    let rows = rows.into_iter().map(|row| row.borrow().each_ref().map(cell));
    let rows: Vec<_> = [header.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|at| {
        rows.iter().map(|row| measure_text_width(&row[at])).max().unwrap_or(0)
    });
    rows.iter().try_for_each(|row| {
        let cells =
            row.iter().zip(widths).map(|(cell, width)| pad_str(cell, width, Alignment::Left, None));
        print(truncate_str(cells.collect::<Vec<_>>().join("  ").trim_end(), columns, "…"))
    })
}

/// Passes lines of bytes on to a terminal, made harmless.
pub(crate) struct Harmless<W> {
    out: W,
    line: Vec<u8>,
}

impl<W: Write> Harmless<W> {
    pub(crate) fn new(out: W) -> Self {
        Self { out, line: Vec::new() }
    }
}

impl<W: Write> Write for Harmless<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // Whole lines, so that no character is cut in two.
        let end = bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1);
        self.line.extend_from_slice(&bytes[..end]);
        if end > 0 {
            self.flush()?;
        }
        self.line.extend_from_slice(&bytes[end..]);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        let line = std::mem::take(&mut self.line);
        self.out.write_all(harmless(&String::from_utf8_lossy(&line)).as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_are_shown_and_characters_survive_a_cut() {
        let mut terminal = Harmless::new(Vec::new());
        for byte in "é\x1b]0;x\x07\r\u{9b}\u{202e}\tok\r\n".bytes() {
            terminal.write_all(&[byte]).unwrap();
        }
        let shown = String::from_utf8(terminal.out).unwrap();
        assert_eq!(shown, "é\\u{1b}]0;x\\u{7}\\r\\u{9b}\\u{202e}\tok\n");
    }
}
