//! `sandlease parse`.

use std::fs::File;
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use sandlease::runner::agent::{self, Control};
use sandlease::stream_json::{Decoder, Fold};

use crate::args::{Global, Parse};
use crate::failure::{FAILED, Failure, Outcome, SUCCESS};
use crate::render;
use crate::terminal::{harmless, print_json};

const MAX_STDERR_BYTES: u64 = 1 << 20;

pub(crate) fn parse(args: &Parse, global: &Global) -> Outcome {
    let mut stderr = Vec::new();
    if let Some(path) = &args.stderr {
        let read = open(path)?.take(MAX_STDERR_BYTES).read_to_end(&mut stderr);
        read.map_err(|error| unreadable(path, &error))?;
    }
    let path = args.file.as_deref().unwrap_or(Path::new("-"));
    let (mut fold, mut out) = (Fold::new(), BufWriter::with_capacity(1 << 16, io::stdout()));
    let (mut numbers, mut dialogue, mut control) = (1.., agent::saved(), Control::default());
    // Someone may be watching what comes down a pipe.
    let is_live = !path.is_file();
    let mut show = |text: &str| {
        out.write_all(harmless(text).as_bytes())?;
        out.write_all(b"\n")?;
        if is_live { out.flush() } else { Ok(()) }
    };
    for line in Decoder::new().decode_reader(open(path)?) {
        let line = line.map_err(|error| unreadable(path, &error))?;
        let Some(line) = dialogue.read(line, &mut control) else { continue };
        fold.push(&line);
        if !global.json {
            let ended =
                fold.ended_run().and_then(|it| Some(render::earlier_run(numbers.next()?, &it)));
            ended.iter().chain(&render::line(&line)).try_for_each(|text| show(text))?;
        }
    }
    let stderr = String::from_utf8_lossy(&stderr);
    let outcome = dialogue.finish(fold.finish(args.exit_code, &stderr), &stderr);
    if global.json {
        print_json(&outcome)?;
    } else {
        show(&format!("\n{}", render::outcome(&outcome)))?;
    }
    out.flush()?;
    Ok(if outcome.is_success() { SUCCESS } else { FAILED })
}

/// A file, or stdin for `-`, as UTF-8 even if PowerShell saved it as UTF-16.
pub(crate) fn open(path: &Path) -> Result<impl Read + use<>, Failure> {
    let bytes: Box<dyn Read> = if path != Path::new("-") {
        Box::new(File::open(path).map_err(|error| unreadable(path, &error))?)
    } else if io::stdin().is_terminal() {
        return Err(Failure::usage("there is nothing to read; name a file, or pipe one in"));
    } else {
        Box::new(io::stdin())
    };
    Ok(DecodeReaderBytesBuilder::new().build(bytes))
}

fn unreadable(path: &Path, error: &io::Error) -> Failure {
    Failure::usage(format!("cannot read {}: {error}", path.display()))
}
