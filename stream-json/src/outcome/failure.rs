use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Keeps each kind's code and hint beside it.
macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident = $code:literal, $hint:literal;)*) => {
        /// Why a run failed. It serialises as its [`code`](Self::code), and an
        /// unknown code deserialises as `Other`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, derive_more::Display)]
        #[display("{}", self.code())]
        #[non_exhaustive]
        pub enum FailureKind {
            $($(#[$doc])* $kind,)*
            /// A reason of the caller's own, for [`Outcome::into_failure`](crate::Outcome::into_failure).
            Caller {
                /// Its [`code`](Self::code).
                code: &'static str,
                /// Its [`hint`](Self::hint).
                hint: &'static str,
            },
        }

        impl FailureKind {
            /// A stable name for programs, such as `max_turns`.
            pub fn code(self) -> &'static str {
                match self {
                    $(Self::$kind => $code,)*
                    Self::Caller { code, .. } => code,
                }
            }

            /// What a person can try next.
            pub fn hint(self) -> &'static str {
                match self {
                    $(Self::$kind => $hint,)*
                    Self::Caller { hint, .. } => hint,
                }
            }
        }

        impl<'de> Deserialize<'de> for FailureKind {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Ok(match String::deserialize(deserializer)?.as_str() {
                    $($code => Self::$kind,)*
                    _ => Self::Other,
                })
            }
        }
    };
}

kinds! {
    /// The credential is missing or was refused.
    Auth = "auth", "check ANTHROPIC_API_KEY, CLAUDE_CODE_OAUTH_TOKEN or the cloud's login, or for Codex OPENAI_API_KEY";
    /// The account has no credit, or is on hold.
    Billing = "billing", "check the account's credit and billing";
    /// The API's rate limit was reached.
    RateLimit = "rate_limit", "wait a minute, or run fewer agents at once";
    /// A subscription's allowance is used up, or a spend cap was reached.
    UsageLimit = "usage_limit", "wait until the limit resets, raise it, or use another account";
    /// The API is at capacity.
    Overloaded = "overloaded", "try again shortly, or use another model";
    /// The API failed.
    ServerError = "server_error", "try again; if it lasts, check the API's status page";
    /// The API could not be reached.
    Connection = "connection", "check the network, any proxy, and ANTHROPIC_BASE_URL or the cloud's region, or for Codex OPENAI_BASE_URL";
    /// The model does not exist for this account.
    ModelNotFound = "model_not_found", "check the model's name and the account's access to it, on a cloud in this region";
    /// The conversation does not fit the model's context.
    PromptTooLong = "prompt_too_long", "shorten the prompt, or start a new conversation";
    /// The model declined.
    Refusal = "refusal", "rephrase the task, or use another model";
    /// An answer outgrew the output limit.
    MaxOutputTokens = "max_output_tokens",
        "ask for less at once, or for Claude Code raise CLAUDE_CODE_MAX_OUTPUT_TOKENS";
    /// The turn limit was reached.
    MaxTurns = "max_turns", "raise --max-turns, or split the task";
    /// The budget was spent.
    MaxBudget = "max_budget", "raise --max-budget-usd, or split the task";
    /// No answer matched the JSON schema.
    StructuredOutput = "structured_output", "simplify the schema, or describe it in the prompt";
    /// A signal or an interrupt request ended the turn.
    Interrupted = "interrupted", "run again, or resume the conversation";
    /// The conversation to resume does not exist.
    SessionNotFound = "session_not_found", "start a new conversation";
    /// The agent ended before its first turn.
    Startup = "startup", "read the agent's stderr, and check its flags and installation";
    /// The stream ends without a whole result for its last turn.
    NoResult = "no_result",
        "check whether the agent was killed, and that its output was read to the end";
    /// The input is one of Claude Code's own session logs, which has no result.
    SessionLog = "session_log", "save the output of `claude -p --output-format stream-json --verbose`";
    /// The caller's time limit passed. Only [`Outcome::into_failure`](crate::Outcome::into_failure) gives it.
    Timeout = "timeout", "raise the timeout, or split the task";
    /// The caller saw the agent repeat itself. Only [`Outcome::into_failure`](crate::Outcome::into_failure) gives it.
    Loop = "loop", "look at the repeated step, and say in the prompt how to get past it";
    /// Any other failure.
    Other = "other", "read the error message and the agent's stderr";
}

impl Serialize for FailureKind {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.code())
    }
}
