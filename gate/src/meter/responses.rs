//! OpenAI's Responses API.

use http::{Method, StatusCode};
use sandlease_stream_json::Tokens;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::protocol::{
    Activity, Endpoint, MAX_TOKENS, Part, Progress, Protocol, Reader, Request, Tier,
};

/// No model writes more in one reply. Requests need not state a limit.
const MAX_OUTPUT: u64 = 128_000;
/// The client runs these tools. For any other, the server fetches input of its own.
const CLIENT_TOOLS: [&str; 6] =
    ["function", "custom", "namespace", "tool_search", "local_shell", "apply_patch"];

pub(super) struct Responses;

/// What bears on a request's price.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Asked {
    model: String,
    max_output_tokens: Option<u64>,
    stream: Option<bool>,
    background: Option<bool>,
    service_tier: Option<String>,
    tools: Option<Vec<Value>>,
    /// Input that the server has kept.
    #[serde(alias = "conversation", alias = "prompt")]
    previous_response_id: Option<IgnoredAny>,
}

impl Protocol for Responses {
    fn endpoint(&self, method: &Method, path: &str) -> Endpoint {
        let is_call = method == Method::POST && path.ends_with("/responses");
        if is_call { Endpoint::Metered } else { Endpoint::Refused }
    }

    fn request(&self, _: &str, body: &[u8]) -> Request {
        let asked: Asked = serde_json::from_slice(body).unwrap_or_default();
        let tier = Tier {
            is_fast: asked.service_tier.is_some_and(|it| is_fast(it.as_bytes())),
            // Any part of the input may ask for that lifetime, and the usage does not tell.
            caches_long: memchr::memmem::find(body, br#""12h""#).is_some(),
            ..Tier::default()
        };
        let is_hosted = |tool: &Value| CLIENT_TOOLS.iter().all(|it| tool["type"] != *it);
        let has_more_input =
            asked.previous_response_id.is_some() || asked.tools.iter().flatten().any(is_hosted);
        Request {
            max_output: asked.max_output_tokens.unwrap_or(u64::MAX).min(MAX_OUTPUT),
            // In the background, the model goes on when its stream is dropped.
            is_stream: asked.stream == Some(true) && asked.background != Some(true),
            server_work: Vec::from_iter(has_more_input.then(|| Part::dearest(MAX_TOKENS, tier))),
            ..Request::of(asked.model, tier, body)
        }
    }

    fn reader(&self, request: &Request) -> Box<dyn Reader> {
        Box::new(Part { tier: request.tier, ..Part::default() })
    }

    /// Codex retries a 402 five times, whatever the headers say.
    fn spent_status(&self) -> StatusCode {
        StatusCode::BAD_REQUEST
    }
}

fn is_fast(service_tier: &[u8]) -> bool {
    service_tier == b"priority" || service_tier.ends_with(b"fast")
}

impl Reader for Part {
    fn output(&self, key: &[u8], now: Activity) -> Option<Activity> {
        // Later events repeat the whole text under other keys.
        (key == b"delta").then_some(if now == Activity::Thinking { now } else { Activity::Writing })
    }

    fn word(&mut self, key: &[u8], word: &[u8], _: usize, progress: &mut Progress) {
        match (key, word) {
            (b"service_tier", tier) if tier != b"auto" => self.tier.is_fast = is_fast(tier),
            (b"type", b"response.output_item.added") => progress.activity = Activity::Unknown,
            (b"type", b"reasoning") => progress.activity = Activity::Thinking,
            (b"type", b"response.web_search_call.completed") => self.searches += 1,
            _ => {}
        }
    }

    /// It comes once, at the end. Its details are parts of its totals.
    fn usage(&mut self, object: &[u8], _: usize, progress: &mut Progress) {
        let usage: Value = serde_json::from_slice(object).unwrap_or_default();
        let (Some(all), Some(output)) =
            (usage["input_tokens"].as_u64(), usage["output_tokens"].as_u64())
        else {
            return;
        };
        let detail = |key| usage["input_tokens_details"][key].as_u64().unwrap_or_default();
        let (cache_read, cache_creation) = (detail("cached_tokens"), detail("cache_write_tokens"));
        let input = all.saturating_sub(cache_read).saturating_sub(cache_creation);
        self.tokens = Tokens::new(input, output, cache_read, cache_creation);
        self.cached_long = if self.tier.caches_long { cache_creation } else { 0 };
        // A gateway may send zeros in the first event.
        if all > 0 {
            (progress.parts, progress.is_final) = (vec![self.clone()], true);
        }
    }
}
