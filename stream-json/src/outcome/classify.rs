//! Names a failure. Fields are trusted first; wording is read only where a version
//! gives nothing else, or gives one tag for several causes.

use super::FailureKind as Kind;
use crate::Text;
use crate::event::TurnResult;

const NO_SESSION: &str = "No conversation found";
const SPEND_CAP: [&str; 8] = [
    "spend_limit_reached",
    "spend limit reached",
    "spend cap",
    "spending cap",
    "api usage limit",
    "monthly spend",
    "monthly usage",
    "monthly limit",
];

/// A gateway's words for an account or a key that has no money left, under whatever status.
const NO_CREDIT: [&str; 17] = [
    // LiteLLM and Bifrost
    "budget_exceeded",
    "budget exceeded",
    "budget has been exceeded",
    "exceededbudget",
    "exceeded budget",
    "crossed budget",
    // OpenRouter and Vercel
    "budget limit exceeded",
    "key limit exceeded",
    "insufficient credits",
    "more credits",
    "insufficient funds",
    "insufficient_funds",
    // Portkey
    "key usage limit exceeded",
    "workspace usage limit exceeded",
    // Those that copy OpenAI or DeepSeek
    "insufficient_quota",
    "exceeded your current quota",
    "insufficient balance",
];

/// What the lines before a result say about its failure.
#[derive(Clone, Debug, Default)]
pub(super) struct Clues {
    /// The `error` of the last main-thread message.
    pub(super) tag: Option<Kind>,
    pub(super) interrupted: bool,
    pub(super) limit_reached: bool,
    pub(super) limit_resets_at: Option<u64>,
}

impl Kind {
    /// [`UsageLimit`](Self::UsageLimit) or [`Billing`](Self::Billing), if an API's error says that
    /// the money is spent. That comes under any status, and waiting a minute does not lift it.
    pub fn of_spent_account(error: &str) -> Option<Self> {
        let error = error.to_ascii_lowercase();
        let says = |phrases: &[&str]| phrases.iter().any(|words| error.contains(words));
        says(&SPEND_CAP).then_some(Self::UsageLimit).or(says(&NO_CREDIT).then_some(Self::Billing))
    }
}

/// A run that ended before any turn.
pub(super) fn unstarted(exit_code: Option<i32>, stderr: &str) -> Kind {
    match exit_code {
        _ if stderr.contains(NO_SESSION) => Kind::SessionNotFound,
        // From 129 a signal ended it, which says nothing about start-up.
        Some(1..=128) => Kind::Startup,
        None if !stderr.is_empty() => Kind::Startup,
        _ => Kind::NoResult,
    }
}

pub(super) fn failed_result(result: TurnResult<'_>, message: &str, clues: &Clues) -> Kind {
    let subtype = result.subtype().unwrap_or_default().decode();
    let reason = result.terminal_reason().unwrap_or_default().decode();
    match (&*subtype, &*reason) {
        ("error_max_turns", _) | (_, "max_turns") => return Kind::MaxTurns,
        ("error_max_budget_usd", _) | (_, "budget_exhausted") => return Kind::MaxBudget,
        ("error_max_structured_output_retries", _) => return Kind::StructuredOutput,
        (_, "prompt_too_long") => return Kind::PromptTooLong,
        _ if reason.starts_with("aborted") => return Kind::Interrupted,
        _ => {}
    }
    match result.startup_failure_reason() {
        Some(reason) if reason == "resume_target_not_found" => return Kind::SessionNotFound,
        Some(_) => return Kind::Startup,
        None => {}
    }
    if subtype == "error_during_execution" {
        if message.contains(NO_SESSION) {
            return Kind::SessionNotFound;
        }
        // 1.0 and 2.0 report an interrupt with no reason at all.
        if clues.interrupted || (message.is_empty() && result.is_error() == Some(false)) {
            return Kind::Interrupted;
        }
    }
    api_failure(result, &message.to_ascii_lowercase(), clues)
}

fn api_failure(result: TurnResult<'_>, message: &str, clues: &Clues) -> Kind {
    if result.stop_reason().is_some_and(|reason| reason == "refusal") {
        return Kind::Refusal;
    }
    let code = result.api_error().unwrap_or_default().decode();
    if code == "usage_limit_reached" {
        return Kind::UsageLimit;
    } else if let Some(kind) = Kind::of_spent_account(&format!("{code} {message}")) {
        return kind;
    }
    let status = result.api_error_status().or_else(|| status_in(message));
    let worded = from_wording(message);
    let kind = clues.tag.or(status.and_then(from_status)).or(worded);
    match (kind, worded) {
        (Some(Kind::RateLimit), _) if clues.limit_reached => Kind::UsageLimit,
        (Some(Kind::RateLimit), Some(Kind::UsageLimit)) => Kind::UsageLimit,
        (Some(Kind::ServerError), _) if status == Some(529) => Kind::Overloaded,
        (Some(Kind::ServerError), Some(Kind::Overloaded)) => Kind::Overloaded,
        (Some(Kind::ServerError), Some(Kind::Connection)) if status.is_none() => Kind::Connection,
        (kind, _) => kind.unwrap_or(Kind::Other),
    }
}

/// `invalid_request` and `unknown` cover many causes, so they give none.
pub(super) fn from_tag(tag: Text<'_>) -> Option<Kind> {
    Some(match &*tag.decode() {
        "authentication_failed"
        | "oauth_org_not_allowed"
        | "verification_required"
        | "cloud_credential_error" => Kind::Auth,
        "billing_error" | "account_on_hold" => Kind::Billing,
        "rate_limit" => Kind::RateLimit,
        "overloaded" => Kind::Overloaded,
        "server_error" => Kind::ServerError,
        "model_not_found" => Kind::ModelNotFound,
        "max_output_tokens" => Kind::MaxOutputTokens,
        _ => return None,
    })
}

fn from_status(status: u64) -> Option<Kind> {
    Some(match status {
        401 | 403 => Kind::Auth,
        402 => Kind::Billing,
        404 => Kind::ModelNotFound,
        413 => Kind::PromptTooLong,
        429 => Kind::RateLimit,
        500..=599 => Kind::ServerError,
        _ => return None,
    })
}

/// The status in `api error: 500 ...` or `api error (model): 404 ...`.
fn status_in(message: &str) -> Option<u64> {
    let (_, rest) = message.strip_prefix("api error")?.split_once(": ")?;
    rest.split(' ').next()?.parse().ok()
}

fn from_wording(message: &str) -> Option<Kind> {
    // The first match wins: "rate limit reached" is no subscription's limit.
    const PHRASES: &[(Kind, &[&str])] = &[
        (Kind::PromptTooLong, &["prompt is too long", "exceed context limit"]),
        (Kind::MaxOutputTokens, &["output token maximum", "reason: max_output_tokens"]),
        (Kind::Refusal, &["usage policy", "/legal/aup", "reason: content_filter"]),
        (Kind::Billing, &["credit balance"]),
        (
            Kind::ModelNotFound,
            &["access to the model", "model identifier is invalid", "not servable"],
        ),
        (Kind::Auth, &["credential_refused"]),
        (Kind::Auth, &["invalid api key", "/login", "authentication_error", "oauth token"]),
        (Kind::RateLimit, &["rate limit", "rate_limit", "(429)"]),
        (Kind::UsageLimit, &["hit your", "limit reached", "usage limit", "out of extra usage"]),
        (Kind::Overloaded, &["overloaded", "high load"]),
        (Kind::ModelNotFound, &["selected model", "invalid model", "model_not_routed"]),
        (Kind::Connection, &["connect", "econn", "enotfound", "timed out", "certificate"]),
    ];
    let matches = |phrases: &[&str]| phrases.iter().any(|phrase| message.contains(phrase));
    PHRASES.iter().find(|(_, phrases)| matches(phrases)).map(|&(kind, _)| kind)
}
