//! Parses a stream as it arrives, with no sandbox and no async runtime.
//!
//! `claude --print --verbose --output-format stream-json "Hi" | cargo run --example parse_live`
#![allow(clippy::print_stdout)]

use sandlease::stream_json::{Block, Decoder, Event, Fold};

fn main() -> std::io::Result<()> {
    let mut fold = Fold::new();
    for line in Decoder::new().decode_reader(std::io::stdin()) {
        let line = line?;
        match line.event() {
            Event::Assistant(message) => {
                for block in message.blocks() {
                    match block {
                        Block::Text(text) => println!("says {:?}", text.decode()),
                        Block::ToolUse(call) => {
                            println!("calls {:?}", call.name().unwrap_or_default().decode());
                        }
                        _ => {}
                    }
                }
            }
            Event::Bad(error) => println!("skipped: {error}"),
            _ => {}
        }
        fold.push(&line);
    }
    println!("{:#?}", fold.finish(None, ""));
    Ok(())
}
