//! One line on stderr that says what a wait is for, once it has lasted a second. A batch has a row
//! above it for each run.

use std::io::{self, IsTerminal, Write};
use std::sync::Once;
use std::time::{Duration, Instant};

use humantime::format_duration;
use parking_lot::{Mutex, MutexGuard};

const DELAY: Duration = Duration::from_secs(1);
const REDRAW_EVERY: Duration = Duration::from_millis(200);
const ERASE: &str = "\r\x1b[K";

struct Line {
    wait: Option<(&'static str, Instant)>,
    detail: String,
    pauses: usize,
    rows: Vec<(String, Instant)>,
    drawn: usize,
}

static LINE: Mutex<Line> =
    Mutex::new(Line { wait: None, detail: String::new(), pauses: 0, rows: Vec::new(), drawn: 0 });

/// The line, taken off the screen.
fn erased() -> MutexGuard<'static, Line> {
    let mut line = LINE.lock();
    let _ = io::stderr().write_all(eraser(&mut line).as_bytes());
    line
}

fn eraser(line: &mut Line) -> String {
    vec![ERASE; std::mem::take(&mut line.drawn)].join("\x1b[A")
}

fn redraw_forever() {
    loop {
        std::thread::sleep(REDRAW_EVERY);
        let mut line = LINE.lock();
        let wait = line.wait.filter(|(_, since)| line.pauses == 0 && since.elapsed() >= DELAY);
        if let Some((what, since)) = wait {
            let (height, width) = console::Term::stderr().size();
            let what = if line.detail.is_empty() { what } else { &line.detail };
            let rows = line.rows.iter().take(usize::from(height).saturating_sub(2));
            let show = |(text, since): (&str, Instant)| {
                let time = format_duration(Duration::from_secs(since.elapsed().as_secs()));
                let text = format!("{text}… {time}");
                // A line that wraps or scrolls away could not be erased.
                console::truncate_str(&text, usize::from(width).saturating_sub(1), "").into_owned()
            };
            let rows = rows.map(|(text, since)| (&**text, *since)).chain([(what, since)]);
            let shown: Vec<_> = rows.map(show).collect();
            let text = eraser(&mut line) + &shown.join("\n");
            line.drawn = io::stderr().write_all(text.as_bytes()).map_or(0, |()| shown.len());
        }
    }
}

pub(crate) struct Guard(fn(&mut Line));

impl Drop for Guard {
    fn drop(&mut self) {
        (self.0)(&mut erased());
    }
}

pub(crate) fn show(what: &'static str) -> Guard {
    static DRAWING: Once = Once::new();
    DRAWING.call_once(|| {
        if io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|it| it != "dumb") {
            std::thread::spawn(redraw_forever);
        }
    });
    erased().wait = Some((what, Instant::now()));
    Guard(|line| line.wait = None)
}

/// Says more exactly what the wait is for, until it is given an empty text.
pub(crate) fn set_detail(detail: &str) {
    detail.clone_into(&mut LINE.lock().detail);
}

/// Each has the time since which it has lasted.
pub(crate) fn set_rows(rows: Vec<(String, Instant)>) {
    LINE.lock().rows = rows;
}

/// Keeps the line away while the user types.
pub(crate) fn pause() -> Guard {
    erased().pauses += 1;
    Guard(|line| line.pauses -= 1)
}

/// Writes to stderr without mixing with the line.
pub(crate) fn write_above(text: &str) {
    // Not held while writing: stderr may be full, which must hold up only this thread.
    let _quiet = pause();
    let _ = io::stderr().write_all(text.as_bytes());
}
