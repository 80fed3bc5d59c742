//! What the meter has to know of a model API, in terms that fit them all.

use http::{Method, StatusCode};
use sandlease_stream_json::Tokens;

use super::BYTES_PER_TOKEN;

/// No model has a larger context.
pub(super) const MAX_TOKENS: u64 = 1_000_000;
/// What an API adds to a prompt itself, as for tools.
const ADDED_TOKENS: u64 = 2_000;

/// One model API's endpoints, requests, replies and errors.
pub(super) trait Protocol: Sync {
    /// `path` is the whole path upstream.
    fn endpoint(&self, method: &Method, path: &str) -> Endpoint;

    /// What cannot be read gets the worst case of all.
    fn request(&self, path: &str, body: &[u8]) -> Request;

    fn reader(&self, request: &Request) -> Box<dyn Reader>;

    /// The status of a refusal for money, which this API's clients do not retry.
    fn spent_status(&self) -> StatusCode;
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Endpoint {
    Metered,
    Free,
    /// It may cost money that the meter would not see.
    Refused,
}

/// What bounds a call's cost before it is made.
#[derive(Default)]
pub(super) struct Request {
    pub(super) model: String,
    pub(super) tier: Tier,
    /// Whether a cloud keeps it within a region, which costs more.
    pub(super) is_regional: bool,
    pub(super) likely_input: u64,
    pub(super) max_input: u64,
    pub(super) max_output: u64,
    /// Only a stream can be stopped.
    pub(super) is_stream: bool,
    /// The most that the API's own tools can add.
    pub(super) server_work: Vec<Part>,
}

impl Request {
    /// As far as its body tells of its input.
    pub(super) fn of(model: String, tier: Tier, body: &[u8]) -> Self {
        let bytes = body.len() as u64;
        let id = model.rsplit('/').next().unwrap_or_default().to_ascii_lowercase();
        Self {
            is_regional: id.contains("anthropic.") && !id.starts_with("global."),
            model,
            tier,
            likely_input: bytes / BYTES_PER_TOKEN,
            max_input: (bytes + ADDED_TOKENS).min(MAX_TOKENS),
            ..Self::default()
        }
    }
}

/// What changes a model's rates.
#[derive(Clone, Copy, Default)]
pub(super) struct Tier {
    pub(super) is_fast: bool,
    pub(super) is_regional: bool,
    pub(super) caches_long: bool,
}

/// Work that is billed at one model's rates.
#[derive(Clone, Default)]
pub(super) struct Part {
    /// `None` for the model of the call.
    pub(super) model: Option<String>,
    pub(super) tier: Tier,
    pub(super) tokens: Tokens,
    /// How many of those written to the cache stay for the longer time.
    pub(super) cached_long: u64,
    pub(super) searches: u64,
}

/// Knows what the parts of one reply mean.
pub(super) trait Reader: Send {
    /// What the string under this key is, if it is the model's output.
    fn output(&self, key: &[u8], now: Activity) -> Option<Activity>;

    /// Takes another string of the top two levels.
    fn word(&mut self, key: &[u8], word: &[u8], depth: usize, progress: &mut Progress);

    fn usage(&mut self, object: &[u8], depth: usize, progress: &mut Progress);
}

/// What a reply has said so far.
#[derive(Default)]
pub(super) struct Progress {
    pub(super) model: String,
    /// The usage as reported.
    pub(super) parts: Vec<Part>,
    /// Whether that is the last usage.
    pub(super) is_final: bool,
    /// Whether it is an error, though its status said otherwise.
    pub(super) is_error: bool,
    pub(super) activity: Activity,
    /// Of text and tool calls, which come in full.
    pub(super) shown_bytes: u64,
    /// Of thinking, which may be a summary.
    pub(super) thinking_bytes: u64,
    /// The API's own estimate, if it gives one.
    pub(super) thinking_tokens: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Activity {
    #[default]
    Unknown,
    Thinking,
    Writing,
}

impl Part {
    /// This much input at its dearest, which is cached for the longer time.
    pub(super) fn dearest(input: u64, tier: Tier) -> Self {
        let tokens = Tokens::new(0, 0, 0, input);
        Self { tier, tokens, cached_long: input, ..Self::default() }
    }

    /// With at least this much output.
    pub(super) fn with_output(mut self, tokens: u64) -> Self {
        self.tokens.output = self.tokens.output.max(tokens);
        self
    }
}
