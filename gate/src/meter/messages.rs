//! Anthropic's Messages API.

use std::io;

use http::{Method, Response};
use serde::{Deserialize, Deserializer};

use super::BYTES_PER_TOKEN;
use super::protocol::{
    Activity, Endpoint, Part, Progress, Protocol, Reader, Request, Tier, TokenCounts,
};
use crate::refusal::Refusal;
use crate::server::Body;

/// Far above any real `usage` object, and any key or model name.
const MAX_USAGE_BYTES: usize = 64 * 1024;
const MAX_NAME_BYTES: usize = 256;
/// What the API adds to a prompt itself, as for tools.
const ADDED_TOKENS: u64 = 2_000;
/// No model has a larger context.
const MAX_TOKENS: u64 = 1_000_000;

#[derive(Debug)]
pub(super) struct Messages;

impl Protocol for Messages {
    fn endpoint(&self, method: &Method, path: &str) -> Endpoint {
        let segments: Vec<_> = path.split('/').collect();
        match (method.as_str(), &*segments) {
            ("POST", [.., "messages"]) => Endpoint::Metered,
            ("POST", [.., "messages", "count_tokens"]) => Endpoint::Free,
            ("GET", [.., "models"] | [.., "models", _]) => Endpoint::Free,
            _ => Endpoint::Refused,
        }
    }

    fn request(&self, _: &str, body: &[u8]) -> Request {
        let asked: Asked = serde_json::from_slice(body).unwrap_or_default();
        let (tier, bytes) = (tier(&asked.speed, &asked.inference_geo), body.len() as u64);
        let mut server_work = Vec::new();
        for tool in asked.tools {
            let Some(kind) = tool.r#type.filter(|it| it != "custom") else { continue };
            // The server fetches input of its own for these.
            let whole_context = Part::dearest(MAX_TOKENS, tier);
            if kind.starts_with("advisor") {
                // `max_tokens` does not bound an advisor.
                let model = Some(tool.model.unwrap_or_default());
                server_work.push(Part { model, ..whole_context }.with_output(MAX_TOKENS));
            } else if server_work.iter().all(|it| it.model.is_some()) {
                server_work.push(whole_context);
            }
        }
        Request {
            model: asked.model,
            tier,
            likely_input: bytes / BYTES_PER_TOKEN,
            max_input: (bytes + ADDED_TOKENS).min(MAX_TOKENS),
            max_output: asked.max_tokens.unwrap_or(u64::MAX).min(MAX_TOKENS),
            is_stream: asked.stream == Some(true),
            server_work,
        }
    }

    fn reader(&self, is_stream: bool) -> Box<dyn Reader> {
        Box::new(Scanner { is_stream, ..Scanner::default() })
    }

    fn refusal(&self, refusal: Refusal, why: &str) -> Response<Body> {
        refusal.because(why)
    }
}

/// What bears on a request's price.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Asked {
    model: String,
    max_tokens: Option<u64>,
    stream: Option<bool>,
    speed: Option<String>,
    inference_geo: Option<String>,
    tools: Vec<Tool>,
}

#[derive(Deserialize)]
struct Tool {
    r#type: Option<String>,
    model: Option<String>,
}

fn tier(speed: &Option<String>, geography: &Option<String>) -> Tier {
    Tier {
        is_fast: speed.as_deref() == Some("fast"),
        is_regional: geography.as_deref() == Some("us"),
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ReportedUsage {
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    #[serde(deserialize_with = "or_default")]
    cache_creation: Details,
    #[serde(deserialize_with = "or_default")]
    server_tool_use: Details,
    speed: Option<String>,
    inference_geo: Option<String>,
    /// Each pass of a model. The counts above leave out an advisor's and a compaction's.
    iterations: Option<Vec<ReportedUsage>>,
    /// An iteration's, if it is not the call's.
    model: Option<String>,
}

#[derive(Default, Deserialize)]
struct Details {
    ephemeral_1h_input_tokens: Option<u64>,
    web_search_requests: Option<u64>,
}

fn or_default<'de, D: Deserializer<'de>>(from: D) -> Result<Details, D::Error> {
    Option::deserialize(from).map(Option::unwrap_or_default)
}

impl ReportedUsage {
    fn part(&self, tier: Tier) -> Part {
        Part {
            model: self.model.clone(),
            tier,
            tokens: TokenCounts {
                input: self.input_tokens.unwrap_or_default(),
                output: self.output_tokens.unwrap_or_default(),
                cache_read: self.cache_read_input_tokens.unwrap_or_default(),
                cache_creation: self.cache_creation_input_tokens.unwrap_or_default(),
            },
            cached_for_an_hour: self.cache_creation.ephemeral_1h_input_tokens.unwrap_or_default(),
            searches: self.server_tool_use.web_search_requests.unwrap_or_default(),
        }
    }

    fn parts(&self) -> Vec<Part> {
        let whole = self.part(tier(&self.speed, &self.inference_geo));
        let Some(iterations) = self.iterations.as_ref().filter(|it| !it.is_empty()) else {
            return vec![whole];
        };
        let each = iterations.iter().map(|it| {
            // The call's speed is not another model's.
            let is_fast = whole.tier.is_fast && it.model.is_none();
            let is_fast = is_fast || tier(&it.speed, &None).is_fast;
            Part { searches: 0, ..it.part(Tier { is_fast, ..whole.tier }) }
        });
        each.chain([Part { searches: whole.searches, ..Part::default() }]).collect()
    }

    /// A stream's counts are running totals, and an event may leave any out.
    fn merge(&mut self, later: Self) {
        let (cache, tools) = (&mut self.cache_creation, &mut self.server_tool_use);
        for (count, later) in [
            (&mut self.input_tokens, later.input_tokens),
            (&mut self.output_tokens, later.output_tokens),
            (&mut self.cache_read_input_tokens, later.cache_read_input_tokens),
            (&mut self.cache_creation_input_tokens, later.cache_creation_input_tokens),
            (&mut cache.ephemeral_1h_input_tokens, later.cache_creation.ephemeral_1h_input_tokens),
            (&mut tools.web_search_requests, later.server_tool_use.web_search_requests),
        ] {
            *count = later.max(*count);
        }
        self.iterations = later.iterations.or(self.iterations.take());
        self.speed = later.speed.or(self.speed.take());
        self.inference_geo = later.inference_geo.or(self.inference_geo.take());
    }
}

/// Reads a JSON message or its stream of events. Only the top two levels are the API's own words:
/// whatever the model chose lies deeper, or inside a string.
#[derive(Default)]
struct Scanner {
    is_stream: bool,
    usage: ReportedUsage,
    progress: Progress,
    /// The digits so far of an `estimated_tokens`.
    estimate: u64,
    depth: usize,
    is_in_string: bool,
    is_escaped: bool,
    string: Vec<u8>,
    key: Vec<u8>,
    /// The `usage` object so far, and the depth that it began at.
    object: Option<(Vec<u8>, usize)>,
}

impl Scanner {
    fn push(&mut self, byte: u8) {
        if let Some((object, _)) = self.object.as_mut().filter(|it| it.0.len() < MAX_USAGE_BYTES) {
            object.push(byte);
        }
        match byte {
            b'\n' if self.is_stream => {
                (self.depth, self.is_in_string, self.is_escaped) = (0, false, false);
                self.object = None;
            }
            _ if self.is_in_string => self.push_in_string(byte),
            b'"' => {
                self.is_in_string = true;
                self.string.clear();
                match &*self.key {
                    b"thinking" => self.progress.activity = Activity::Thinking,
                    b"text" | b"partial_json" => self.progress.activity = Activity::Writing,
                    _ => {}
                }
            }
            b':' if self.depth > 0 => std::mem::swap(&mut self.key, &mut self.string),
            b'0'..=b'9' if self.key == b"estimated_tokens" && self.depth == 2 => {
                self.estimate = (self.estimate * 10 + u64::from(byte - b'0')).min(MAX_TOKENS);
            }
            b',' => self.end_value(),
            b'{' | b'[' => {
                if self.key == b"usage" && self.depth <= 2 && self.object.is_none() {
                    self.object = Some((vec![byte], self.depth));
                }
                self.progress.is_error |= self.key == b"error" && self.depth == 1;
                self.key.clear();
                self.depth += 1;
            }
            b'}' | b']' => {
                self.end_value();
                self.depth = self.depth.saturating_sub(1);
                if let Some((object, _)) = self.object.take_if(|it| it.1 == self.depth)
                    && let Ok(usage) = serde_json::from_slice(&object)
                {
                    self.usage.merge(usage);
                    self.progress.parts = self.usage.parts();
                    // The last usage is the one at the top level, and only its iterations are whole.
                    self.progress.is_final |= self.depth == 1;
                    self.usage.iterations.take_if(|_| !self.progress.is_final);
                }
            }
            _ => {}
        }
    }

    fn end_value(&mut self) {
        self.key.clear();
        self.progress.thinking_tokens += std::mem::take(&mut self.estimate);
    }

    fn push_in_string(&mut self, byte: u8) {
        if byte == b'"' && !self.is_escaped {
            self.is_in_string = false;
            if self.key == b"model" && self.depth <= 2 {
                self.progress.model = String::from_utf8_lossy(&self.string).into_owned();
            } else if self.depth == 1 && self.string == b"content_block_stop" {
                self.progress.activity = Activity::Unknown;
            }
            return;
        }
        self.is_escaped = byte == b'\\' && !self.is_escaped;
        match &*self.key {
            b"text" | b"partial_json" => self.progress.shown_bytes += 1,
            b"thinking" => self.progress.thinking_bytes += 1,
            _ if self.string.len() < MAX_NAME_BYTES => self.string.push(byte),
            _ => {}
        }
    }
}

impl Reader for Scanner {
    fn progress(&self) -> &Progress {
        &self.progress
    }
}

impl io::Write for Scanner {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        bytes.iter().for_each(|byte| self.push(*byte));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
