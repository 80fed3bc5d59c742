//! Anthropic's Messages API, also in the forms that Bedrock and Vertex give it.

use http::{Method, StatusCode};
use sandlease_stream_json::Tokens;
use serde::{Deserialize, Deserializer};

use super::protocol::{
    Activity, Endpoint, MAX_TOKENS, Part, Progress, Protocol, Reader, Request, Tier,
};

pub(super) struct Messages;

impl Protocol for Messages {
    fn endpoint(&self, method: &Method, path: &str) -> Endpoint {
        let segments: Vec<_> = path.split('/').collect();
        match (method.as_str(), &*segments) {
            ("POST", [.., "messages"]) => Endpoint::Metered,
            ("POST", [.., "messages", "count_tokens"]) => Endpoint::Free,
            ("GET", [.., "models"] | [.., "models", _]) => Endpoint::Free,
            ("POST", [.., "models", "count-tokens:rawPredict"]) => Endpoint::Free,
            ("POST", _) if named_in(path).is_some() => Endpoint::Metered,
            _ => Endpoint::Refused,
        }
    }

    fn request(&self, path: &str, body: &[u8]) -> Request {
        let asked: Asked = serde_json::from_slice(body).unwrap_or_default();
        let (model, is_stream) =
            named_in(path).unwrap_or((asked.model, asked.stream == Some(true)));
        let tier = tier(&asked.speed, &asked.inference_geo);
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
        let request = Request::of(model, tier, body);
        let location = path.split('/').skip_while(|it| *it != "locations").nth(1);
        Request {
            is_regional: location.map_or(request.is_regional, |it| it != "global"),
            max_output: asked.max_tokens.unwrap_or(u64::MAX).min(MAX_TOKENS),
            is_stream,
            server_work,
            ..request
        }
    }

    fn reader(&self, _: &Request) -> Box<dyn Reader> {
        Box::new(ReportedUsage::default())
    }

    fn spent_status(&self) -> StatusCode {
        StatusCode::PAYMENT_REQUIRED
    }
}

/// The model that a cloud's path names, and whether it asks for a stream.
fn named_in(path: &str) -> Option<(String, bool)> {
    let (model, action) = match path.split('/').collect::<Vec<_>>()[..] {
        [.., "publishers", "anthropic", "models", call] => call.rsplit_once(':')?,
        // Without the feature, its streams cannot be read.
        [.., "model", model, action] if cfg!(feature = "bedrock") => (model, action),
        _ => return None,
    };
    let is_stream = ["streamRawPredict", "invoke-with-response-stream"].contains(&action);
    let model = percent_encoding::percent_decode_str(model).decode_utf8_lossy().into();
    (is_stream || ["rawPredict", "invoke"].contains(&action)).then_some((model, is_stream))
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
        caches_long: false,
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
            tokens: Tokens::new(
                self.input_tokens.unwrap_or_default(),
                self.output_tokens.unwrap_or_default(),
                self.cache_read_input_tokens.unwrap_or_default(),
                self.cache_creation_input_tokens.unwrap_or_default(),
            ),
            cached_long: self.cache_creation.ephemeral_1h_input_tokens.unwrap_or_default(),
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

impl Reader for ReportedUsage {
    fn output(&self, key: &[u8], _: Activity) -> Option<Activity> {
        match key {
            b"thinking" => Some(Activity::Thinking),
            b"text" | b"partial_json" => Some(Activity::Writing),
            _ => None,
        }
    }

    fn word(&mut self, _: &[u8], word: &[u8], depth: usize, progress: &mut Progress) {
        if depth == 1 && word == b"content_block_stop" {
            progress.activity = Activity::Unknown;
        }
    }

    fn usage(&mut self, object: &[u8], depth: usize, progress: &mut Progress) {
        let Ok(usage) = serde_json::from_slice(object) else { return };
        self.merge(usage);
        progress.parts = self.parts();
        // The last usage is the one at the top level, and only its iterations are whole.
        progress.is_final |= depth == 1;
        self.iterations.take_if(|_| !progress.is_final);
    }
}
