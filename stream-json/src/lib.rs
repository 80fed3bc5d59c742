//! Reads the output of `claude --print --output-format stream-json --verbose`.
//!
//! A [`Decoder`] turns chunks of bytes into [`Line`]s, each line gives a borrowed
//! [`Event`], and a [`Fold`] turns the lines into one [`Outcome`].
//!
//! # Follow a run
//!
//! ```
//! use sandlease_stream_json::{Block, Decoder, Event, Fold};
//!
//! let stdout = br#"{"type":"system","subtype":"init","session_id":"s1"}
//! a stray log line
//! {"type":"assistant","message":{"content":[{"type":"text","text":"Done."}]}}
//! {"type":"result","subtype":"success","is_error":false,"result":"Done.","total_cost_usd":0.01}
//! "#;
//!
//! let mut fold = Fold::new();
//! let mut said = String::new();
//! for line in Decoder::new().decode_slice(stdout) {
//!     if let Event::Assistant(message) = line.event() {
//!         for block in message.blocks() {
//!             if let Block::Text(text) = block {
//!                 said += &text.decode();
//!             }
//!         }
//!     }
//!     fold.push(&line);
//! }
//! let outcome = fold.finish(Some(0), "");
//!
//! assert_eq!(said, "Done.");
//! assert!(outcome.is_success());
//! assert_eq!((outcome.cost_usd, outcome.bad_lines), (Some(0.01), 1));
//! ```
//!
//! # Find out why a saved run failed
//!
//! The same calls read `--output-format json`, and [a log of several runs](Fold).
//!
//! ```
//! use sandlease_stream_json::{Decoder, FailureKind, Fold};
//!
//! let saved = br#"[
//!   {"type": "system", "subtype": "init", "session_id": "s1"},
//!   {"type": "result", "subtype": "success", "is_error": true, "result": "Credit balance is too low"}
//! ]"#;
//! let outcome = Fold::from_iter(Decoder::new().decode_slice(saved)).finish(Some(1), "");
//! assert_eq!(outcome.error_kind, Some(FailureKind::Billing));
//! assert_eq!(outcome.cause(), Some("Credit balance is too low"));
//! ```
//!
//! # Read a field that has no method
//!
//! ```
//! use sandlease_stream_json::{Decoder, Json};
//!
//! let line = Decoder::new().decode_slice(br#"{"type":"novel","count":3}"#).next().unwrap();
//! assert_eq!(line.json().and_then(|json| json.get("count")).and_then(Json::as_u64), Some(3));
//! ```
//!
//! # Bad lines and other sources
//!
//! Nothing in a stream ends it. A line that cannot be read is an [`Event::Bad`],
//! and whatever has no type here is reachable as [`Json`]. [`Input`] writes the
//! lines that go the other way.
//!
//! The `futures` feature adds `Decoder::decode_stream` and `decode_try_stream`.
#![cfg_attr(doctest, doc = include_str!("../README.md"))]

mod adapters;
mod decoder;
mod document;
mod error;
pub mod event;
mod input;
mod json;
mod line;
mod outcome;
#[cfg(feature = "futures")]
mod stream;

pub use decoder::Decoder;
pub use error::{Error, ErrorKind};
#[doc(no_inline)]
pub use event::{Block, Event};
pub use input::Input;
pub use json::{Json, SharedText, Text};
pub use line::Line;
pub use outcome::{FailureKind, Fold, Outcome, Status, Tokens};
