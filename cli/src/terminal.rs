//! Writing for people. An agent's text must not be able to drive their terminal.

use std::borrow::{Borrow, Cow};
use std::fmt::Display;
use std::io::{self, BufRead, Write};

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
    if is_plain(text) {
        return text.into();
    }
    escape(&text.replace("\r\n", "\n"), |it| it.escape_default().to_string()).into()
}

fn is_plain(text: &str) -> bool {
    text.bytes().fold(true, |plain, byte| plain & matches!(byte, b' '..=b'~' | b'\n'))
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

pub(crate) fn print(text: impl Display) -> io::Result<()> {
    io::stdout().write_all(harmless(&format!("{text}\n")).as_bytes())
}

fn harmless_json(value: &impl Serialize) -> io::Result<String> {
    let json = serde_json::to_string(value)?;
    // JSON escapes only some of them itself.
    Ok(if is_plain(&json) { json } else { escape(&json, |it| format!("\\u{:04x}", u32::from(it))) })
}

pub(crate) fn print_json(value: &impl Serialize) -> io::Result<()> {
    writeln!(io::stdout(), "{}", harmless_json(value)?)
}

/// With one item in memory at a time.
pub(crate) fn print_json_list(items: impl Iterator<Item: Serialize>) -> io::Result<()> {
    write!(io::stdout(), "[")?;
    for (at, item) in items.enumerate() {
        write!(io::stdout(), "{}{}", if at == 0 { "" } else { "," }, harmless_json(&item)?)?;
    }
    writeln!(io::stdout(), "]")
}

pub(crate) fn print_table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item: Borrow<[String; N]>>,
) -> io::Result<()> {
    print_table_within(usize::MAX, header, rows)
}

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

/// Prints what `write` writes, in whole lines, so that no character is cut in two.
pub(crate) fn print_from<T>(write: impl FnOnce(io::PipeWriter) -> T) -> io::Result<T> {
    let (from, to) = io::pipe()?;
    let mut lines = io::BufReader::new(from).split(b'\n');
    std::thread::scope(|scope| {
        let show = move || lines.try_for_each(|line| print(String::from_utf8_lossy(&line?)));
        let (printer, written) = (scope.spawn(show), write(to));
        printer.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map(|()| written)
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn escapes_are_shown() {
        let shown = super::harmless("é\x1b]0;x\x07\r\u{9b}\u{202e}\tok\r\n");
        assert_eq!(shown, "é\\u{1b}]0;x\\u{7}\\r\\u{9b}\\u{202e}\tok\n");
    }
}
