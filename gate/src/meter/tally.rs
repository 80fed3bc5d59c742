//! What a call has cost so far: most likely, and at most.

use std::io::Write;
use std::time::Duration;

use flate2::write::MultiGzDecoder;
use http::{Response, header};
use sandlease_stream_json::Tokens;
use tokio::time::Instant;

use super::protocol::{Activity, Part, Progress, Protocol, Request};
use super::scanner::Scanner;
use super::{BYTES_PER_TOKEN, Meter, Quote, Usage};
use crate::refusal::WasSent;
use crate::server::Body;

/// The output tokens a second that no model is taken to pass. Caps and budgets rest on this.
const CEILING: f64 = 400.0;
const FAST_CEILING: f64 = 1_000.0;
/// Tokens a second, for thinking that the API neither shows nor counts.
const LIKELY_PACE: f64 = 60.0;

#[derive(Default)]
enum Reply {
    /// It may be on its way, or lost, and is billed all the same.
    #[default]
    Unseen,
    /// The API bills no error.
    Error,
    Plain(Box<Scanner>),
    Gzip(Box<MultiGzDecoder<Scanner>>),
    #[cfg(feature = "bedrock")]
    Frames(super::frames::Frames, Box<Scanner>),
}

#[derive(Default)]
pub(super) struct Tally {
    meter: Meter,
    call: u64,
    request: Request,
    reply: Reply,
    is_stream: bool,
    sent_at: Option<Instant>,
    /// Time in which all output was seen, so that its bytes bound it.
    shown_time: Duration,
    thinking_time: Duration,
    thinking_since: Option<Instant>,
}

impl Tally {
    pub(super) fn new(meter: Meter, call: u64, request: Request) -> Self {
        Self { meter, call, is_stream: request.is_stream, request, ..Self::default() }
    }

    pub(super) fn start(&mut self) {
        self.sent_at = Some(Instant::now());
    }

    pub(super) fn open(&mut self, protocol: &dyn Protocol, response: &Response<Body>) {
        let says = |name, word: &str| {
            let value = response.headers().get(name).and_then(|it| it.to_str().ok());
            value.is_some_and(|value| value.to_ascii_lowercase().contains(word))
        };
        if response.extensions().get::<WasSent>().is_some() {
            return;
        }
        let has_frames = says(header::CONTENT_TYPE, "vnd.amazon.eventstream");
        self.is_stream = has_frames || says(header::CONTENT_TYPE, "text/event-stream");
        let reader = Scanner::new(protocol.reader(&self.request), self.is_stream);
        // A web page is no model's answer, but that of a wrong URL.
        let is_answer = response.status().is_success() && !says(header::CONTENT_TYPE, "text/html");
        self.reply = match (is_answer, says(header::CONTENT_ENCODING, "gzip")) {
            (false, _) => Reply::Error,
            #[cfg(feature = "bedrock")]
            _ if has_frames => Reply::Frames(Default::default(), reader.into()),
            (true, false) => Reply::Plain(reader.into()),
            (true, true) => Reply::Gzip(MultiGzDecoder::new(reader).into()),
        };
    }

    /// Reads bytes that took `waited` to come. What cannot be read is estimated in the end.
    pub(super) fn push(&mut self, bytes: &[u8], waited: Duration) {
        let look = |it: &Self| it.progress().map(|it| (it.activity, it.shown_bytes));
        let (was, shown_before) = look(self).unwrap_or_default();
        let _ = match &mut self.reply {
            Reply::Plain(reader) => reader.write_all(bytes),
            Reply::Gzip(decoder) => decoder.write_all(bytes).and_then(|()| decoder.flush()),
            #[cfg(feature = "bedrock")]
            Reply::Frames(frames, reader) => frames.push(bytes, reader),
            Reply::Unseen | Reply::Error => Ok(()),
        };
        let (is, shown) = look(self).unwrap_or_default();
        if was == Activity::Writing && shown > shown_before {
            self.shown_time += waited;
        }
        self.thinking_time = self.time_thinking();
        self.thinking_since = (is == Activity::Thinking).then(Instant::now);
    }

    fn time_thinking(&self) -> Duration {
        self.thinking_time + self.thinking_since.map(|it| it.elapsed()).unwrap_or_default()
    }

    fn progress(&self) -> Option<&Progress> {
        match &self.reply {
            Reply::Plain(reader) => Some(&reader.progress),
            Reply::Gzip(decoder) => Some(&decoder.get_ref().progress),
            #[cfg(feature = "bedrock")]
            Reply::Frames(_, reader) => Some(&reader.progress),
            Reply::Unseen | Reply::Error => None,
        }
    }

    /// Whether dropping the reply loses nothing: it stops the model, and the input is known.
    pub(super) fn may_drop(&self) -> bool {
        self.progress().is_none_or(|it| self.is_stream && !it.parts.is_empty())
    }

    /// Some gateways report no input until the end.
    fn reported_input(&self) -> Option<Part> {
        self.progress()?.parts.first().filter(|it| it.tokens.prompt() > 0).cloned()
    }

    fn likely_output(&self) -> u64 {
        let Some(progress) = self.progress() else { return 0 };
        let thinking = match progress.thinking_tokens {
            0 => (self.time_thinking().as_secs_f64() * LIKELY_PACE) as u64,
            tokens => tokens,
        };
        let thinking = thinking.max(progress.thinking_bytes / BYTES_PER_TOKEN);
        thinking.saturating_add(progress.shown_bytes / BYTES_PER_TOKEN).min(self.request.max_output)
    }

    /// The most output that there can be once `ahead` has passed.
    fn most_output(&self, ahead: Duration) -> u64 {
        if !self.request.is_stream {
            return self.request.max_output;
        }
        let ceiling = if self.request.tier.is_fast { FAST_CEILING } else { CEILING };
        let most_in = |time: Duration| (time.as_secs_f64() * ceiling).ceil() as u64;
        let spent = self.sent_at.map(|it| it.elapsed()).unwrap_or_default();
        let shown = self.progress().map_or(0, |it| it.shown_bytes);
        let so_far = most_in(spent).min(most_in(spent.saturating_sub(self.shown_time)) + shown);
        so_far.max(self.likely_output()).saturating_add(most_in(ahead)).min(self.request.max_output)
    }

    /// The dollars, and whether each model has a price.
    fn cost(&self, parts: &[Part]) -> (f64, bool) {
        let (prices, answered) = (&self.meter.prices, self.progress().map_or("", |it| &it.model));
        parts.iter().fold((0.0, true), |(sum, are_priced), part| {
            let model = match &part.model {
                Some(model) => model,
                None => prices.billed_name(&self.request.model, answered),
            };
            (
                sum + prices.cost(model, part, self.request.is_regional),
                are_priced && prices.has(model),
            )
        })
    }

    fn likely(&self) -> Part {
        let part = self.reported_input().unwrap_or_else(|| {
            let tokens = Tokens::new(self.request.likely_input, 0, 0, 0);
            Part { tier: self.request.tier, tokens, ..Part::default() }
        });
        part.with_output(self.likely_output())
    }

    /// What to set aside so that the call can go on for `ahead`.
    pub(super) fn quote(&self, ahead: Duration) -> Quote {
        let Request { max_input, max_output, tier, .. } = self.request;
        let input = self.reported_input().unwrap_or_else(|| Part::dearest(max_input, tier));
        let with_output = |tokens| self.cost(&[input.clone().with_output(tokens)]).0;
        let (likely_usd, most_usd) =
            (self.cost(&[self.likely()]).0, with_output(self.most_output(ahead)));
        // A cut bounds such a call's cost, so it need not reserve its worst case.
        let is_slice = self.request.is_stream && self.request.server_work.is_empty();
        let worst_usd = match is_slice {
            true => most_usd,
            false => with_output(max_output) + self.cost(&self.request.server_work).0,
        };
        let unconfirmed_usd = (most_usd - likely_usd).max(0.0);
        Quote { call: self.call, is_slice, worst_usd, likely_usd, unconfirmed_usd }
    }

    /// What to book, now that the call has ended. It may take the API `lag` to notice.
    pub(super) fn close(&self, lag: Duration) -> Usage {
        let never_began = |it: &Progress| it.is_error && it.parts.is_empty() && it.model.is_empty();
        if self.progress().is_some_and(never_began) || matches!(self.reply, Reply::Error) {
            return Usage::default();
        }
        let reported = self.progress().filter(|it| it.is_final).map(|it| it.parts.clone());
        let is_partial = reported.is_none();
        let parts = reported.unwrap_or_else(|| vec![self.likely()]);
        let (cost_usd, is_priced) = self.cost(&parts);
        Usage {
            cost_usd,
            unconfirmed_usd: if is_partial { self.quote(lag).unconfirmed_usd } else { 0.0 },
            tokens: parts.iter().fold(Tokens::default(), |sum, it| sum + it.tokens),
            is_unpriced: !is_priced,
            is_partial,
            model: Some(self.request.model.clone()).filter(|it| (1..=256).contains(&it.len())),
            ..Usage::default()
        }
    }
}
