//! What the model API charges.

use std::collections::BTreeMap;

use sandlease_sandbox_core::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use super::Part;

const WEB_SEARCH_USD: f64 = 0.01;
const FAST_FACTOR: f64 = 2.0;
const REGIONAL_FACTOR: f64 = 1.1;
/// These cost the same in every region.
const BEFORE_REGIONS: &str = "opus-4 opus-4-0 opus-4-1 sonnet-4 sonnet-4-0 3-7-sonnet 3-5-haiku";

/// The published dollars for a million tokens: input, output and cache reads. Claude's names lack
/// their `claude-`.
const PUBLISHED: [(&str, f64, f64, f64); 17] = [
    ("fable-5-2 mythos-5-2", 8.0, 40.0, 0.2),
    ("fable-5-1 mythos-5-1", 10.0, 50.0, 0.25),
    ("fable-5 mythos-5", 10.0, 50.0, 1.0),
    ("opus-5-5 opus-5-6", 4.0, 20.0, 0.2),
    ("opus-4-5 opus-4-6 opus-4-7 opus-4-8 opus-5", 5.0, 25.0, 0.5),
    ("opus-4 opus-4-0 opus-4-1", 15.0, 75.0, 1.5),
    ("sonnet-5-5 sonnet-5-6", 2.0, 10.0, 0.1),
    ("sonnet-5", 2.0, 10.0, 0.2),
    ("sonnet-4 sonnet-4-0 sonnet-4-5 sonnet-4-6", 3.0, 15.0, 0.3),
    ("3-7-sonnet", 3.0, 15.0, 0.3),
    ("haiku-5-5", 0.1, 0.5, 0.01),
    ("haiku-4-5", 1.0, 5.0, 0.1),
    ("3-5-haiku", 0.8, 4.0, 0.08),
    ("gpt-6.3-astra", 8.0, 40.0, 0.4),
    ("gpt-6.2-sol", 2.0, 10.0, 0.1),
    ("gpt-6.1-terra", 1.0, 5.0, 0.05),
    ("gpt-6-luna", 0.1, 0.5, 0.01),
];
/// Past this many tokens of prompt, these models multiply a call's input and output rates.
const LONG_PROMPTS: [(&str, u64, f64, f64); 2] =
    [("claude-haiku-5-5", 100_000, 5.0, 5.0), ("gpt-", 272_000, 2.0, 1.5)];

/// One model's dollars for a million tokens.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
#[non_exhaustive]
pub struct Price {
    /// For input.
    pub input: f64,
    /// For output.
    pub output: f64,
    /// For input read from the cache. By default a tenth of `input`.
    pub cache_read: Option<f64>,
    /// For input cached for five minutes. By default 1.25 times `input`. An hour costs 1.6 times this.
    pub cache_write: Option<f64>,
}

impl Price {
    /// A price with the usual rates for the cache.
    pub const fn new(input: f64, output: f64) -> Self {
        Self { input, output, cache_read: None, cache_write: None }
    }

    fn rates(self) -> [f64; 5] {
        let write = self.cache_write.unwrap_or(self.input * 1.25);
        [self.input, self.output, self.cache_read.unwrap_or(self.input / 10.0), write, write * 1.6]
    }
}

/// Prices by model: the published ones, and yours in front of them.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Prices(BTreeMap<String, Price>);

impl Prices {
    /// These, with `other` in front of them.
    #[must_use]
    pub fn and(mut self, other: &Self) -> Self {
        self.0.extend(other.0.clone());
        self
    }

    /// Prices this model, named as in requests.
    ///
    /// # Errors
    /// `InvalidInput` unless each rate is from 0 to a million.
    pub fn with(mut self, model: &str, price: Price) -> Result<Self> {
        if !price.rates().iter().all(|rate| (0.0..=1e6).contains(rate)) {
            let message = "a price is from 0 to a million dollars, for a million tokens";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        self.0.insert(plain(model), price);
        Ok(self)
    }

    /// The models that have a published price.
    pub fn published() -> impl Iterator<Item = String> {
        let maker = |name: &str| if name.starts_with("gpt-") { "" } else { "claude-" };
        PUBLISHED.iter().flat_map(|row| row.0.split(' ')).map(move |it| [maker(it), it].concat())
    }

    /// Whether this model has a price.
    pub fn has(&self, model: &str) -> bool {
        self.rates(model, 0).is_some()
    }

    fn rates(&self, model: &str, prompt_tokens: u64) -> Option<[f64; 5]> {
        let listed = listed_name(model);
        let own = self.0.get(&plain(model)).or_else(|| self.0.get(&listed));
        own.map(|own| own.rates()).or_else(|| {
            let openai =
                Some(listed.trim_start_matches("openai/")).filter(|it| it.starts_with("gpt-"));
            let name = listed.strip_prefix("claude-").or(openai)?;
            let row = PUBLISHED.iter().find(|row| row.0.split(' ').any(|it| it == name))?;
            let long = LONG_PROMPTS.iter().find(|it| listed.contains(it.0) && prompt_tokens > it.1);
            let (input, output) = long.map_or((1.0, 1.0), |it| (it.2, it.3));
            let mut rates = rates_of(&(row.0, row.1 * input, row.2 * output, row.3 * input));
            // OpenAI's longer lifetime in the cache costs double.
            rates[4] = openai.map_or(rates[4], |_| rates[3] * 2.0);
            Some(rates)
        })
    }

    /// Whether a cloud takes more for this model within a region. A price of your own is final.
    fn has_surcharge(&self, model: &str) -> bool {
        let listed = listed_name(model);
        !BEFORE_REGIONS.split(' ').any(|it| listed.strip_prefix("claude-") == Some(it))
            && !self.0.contains_key(&plain(model))
    }

    /// The name to price a call by. A gateway may answer with another model, or under a name of its
    /// own. A deployment or an ARN is whichever model answers, unless it has a price of your own.
    pub(super) fn billed_name<'a>(&self, asked: &'a str, answered: &'a str) -> &'a str {
        let is_another = self.has(answered) && listed_name(answered) != listed_name(asked);
        let is_own = self.0.contains_key(&plain(asked)) && !Self::default().has(asked);
        if is_another && !is_own { answered } else { asked }
    }

    fn highest(&self) -> [f64; 5] {
        let all = PUBLISHED.iter().map(rates_of).chain(self.0.values().map(|it| it.rates()));
        all.fold([0.0; 5], |most, rates| std::array::from_fn(|at| rates[at].max(most[at])))
    }

    /// The dollars, at the highest rates if the model has no price.
    pub(super) fn cost(&self, model: &str, part: &Part, is_regional: bool) -> f64 {
        let (tokens, hour) = (part.tokens, part.cached_long.min(part.tokens.cache_creation));
        let counts =
            [tokens.input, tokens.output, tokens.cache_read, tokens.cache_creation - hour, hour];
        let rates = self.rates(model, tokens.prompt()).unwrap_or_else(|| self.highest());
        let mut micros: f64 = counts.iter().zip(rates).map(|(it, rate)| *it as f64 * rate).sum();
        if part.tier.is_fast {
            micros *= FAST_FACTOR;
        }
        if part.tier.is_regional || (is_regional && self.has_surcharge(model)) {
            micros *= REGIONAL_FACTOR;
        }
        micros / 1e6 + part.searches as f64 * WEB_SEARCH_USD
    }
}

fn rates_of(&(_, input, output, read): &(&str, f64, f64, f64)) -> [f64; 5] {
    Price { cache_read: Some(read), ..Price::new(input, output) }.rates()
}

/// Without a release's date, which never changes the price.
fn plain(model: &str) -> String {
    let is_release = |it: &str| it == "latest" || (it.len() == 8 && it.parse::<u32>().is_ok());
    let name = model.trim().rsplit_once('-').filter(|(_, last)| is_release(last));
    name.map_or(model.trim(), |(name, _)| name).to_ascii_lowercase()
}

/// Anthropic's own name for a gateway's or a cloud's id, such as `anthropic/claude-haiku-4.5`,
/// `us.anthropic.claude-haiku-4-5-20251001-v1:0` or `claude-haiku-4-5@20251001`.
fn listed_name(model: &str) -> String {
    let model = model.trim().to_ascii_lowercase();
    let id = model.rsplit('/').next().unwrap_or_default();
    let id = id.rsplit("anthropic.").next().unwrap_or_default();
    let id = id.split(['@', ':', '[']).next().unwrap_or_default();
    let unversioned = id.rsplit_once("-v").filter(|(_, version)| version.parse::<u8>().is_ok());
    let name = plain(&unversioned.map_or(id, |(name, _)| name).replace('.', "-"));
    // Another maker's suffix may well change the price.
    if name.starts_with("claude-") { name } else { plain(&model) }
}
