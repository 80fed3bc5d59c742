//! Typed views of a [`Line`](crate::Line).
//!
//! A view borrows its line and reads a field when asked. A field that is missing
//! or has an unexpected type reads as `None`, and `json()` reaches the fields that
//! have no method.

/// Defines views of JSON objects. Each method names the path of its field, or several of which
/// the first that is there counts. Those under `arrays` give the items that can be read. Its docs
/// name the path, so one whose name says all needs no more.
macro_rules! view {
    ($(
        $(#[$doc:meta])+ $name:ident {
            $($(#[$field_doc:meta])* $field:ident: $type:ty = $($($key:literal).+)|+,)*
        } $(arrays {
            $($(#[$array_doc:meta])* $array:ident: $item:ty = $array_key:literal,)*
        })?
    )*) => {$(
        $(#[$doc])+
        #[derive(Clone, Copy, Debug)]
        pub struct $name<'a>(pub(super) Json<'a>);

        impl<'a> $name<'a> {
            $(
                $(#[$field_doc])*
                #[doc = concat!("Reads", $(" `", $(".", $key,)+ "`",)+ ".")]
                #[inline]
                pub fn $field(self) -> Option<$type> {
                    None$(.or_else(|| super::Field::read(self.0$(.get($key)?)+)))+
                }
            )*
            $($(
                $(#[$array_doc])*
                #[doc = concat!("Reads `.", $array_key, "[]`.")]
                pub fn $array(self) -> impl Iterator<Item = $item> + use<'a> {
                    self.0.get($array_key).into_iter().flat_map(Json::items).filter_map(super::Field::read)
                }
            )*)?

            /// The whole object.
            pub fn json(self) -> Json<'a> {
                self.0
            }
        }

        impl<'a> super::Field<'a> for $name<'a> {
            fn read(json: Json<'a>) -> Option<Self> {
                Some(Self(json))
            }
        }
    )*};
}

mod control;
mod message;
mod notice;
mod partial;
mod result;
mod system;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use control::{CanUseTool, ControlRequest, ControlResponse};
pub use message::{Assistant, Block, ToolResult, ToolUse, User};
pub use notice::{BackgroundTasks, Notice, ToolDenied};
pub use partial::{Delta, Partial, ThinkingTokens};
pub use result::{ModelUsage, TurnResult};
pub use system::{ApiRetry, Init, RateLimit};

use crate::{Error, Json, Text};

/// Defines [`Event`] and [`Type`] from one table. Each row gives a line's `type`
/// and, for `system`, its `subtype`.
macro_rules! events {
    ($($(#[$doc:meta])* $variant:ident($view:ident) = $tags:pat,)*) => {
        /// What one line says.
        #[derive(Clone, Copy, Debug)]
        #[non_exhaustive]
        pub enum Event<'a> {
            $($(#[$doc])* $variant($view<'a>),)*
            /// Any other type or `system` subtype. Later versions may give it a variant.
            Other(Json<'a>),
            /// A line that could not be read. The stream goes on.
            Bad(&'a Error),
        }

        /// Which view a line has, worked out once.
        #[derive(Clone, Copy)]
        pub(crate) enum Type {
            $($variant,)*
            Other,
        }

        impl Type {
            #[inline(always)]
            pub(crate) fn of(line: Json<'_>) -> Option<Self> {
                let kind = line.text("type")?.bytes();
                let subtype = if *kind == *b"system" { line.text("subtype") } else { None };
                Some(match (&*kind, &*subtype.unwrap_or_default().bytes()) {
                    $($tags => Self::$variant,)*
                    _ => Self::Other,
                })
            }

            #[inline]
            pub(crate) fn event(self, line: Json<'_>) -> Event<'_> {
                match self {
                    $(Self::$variant => Event::$variant($view(line)),)*
                    Self::Other => Event::Other(line),
                }
            }
        }
    };
}

events! {
    /// `assistant`: part of a message from the model.
    Assistant(Assistant) = (b"assistant", _),
    /// `user`: tool results, or text that Claude Code sent to the model.
    User(User) = (b"user", _),
    /// `stream_event`: a piece of a message, under `--include-partial-messages`.
    Partial(Partial) = (b"stream_event", _),
    /// `result`: a turn ends. More lines and more turns may follow.
    Result(TurnResult) = (b"result", _),
    /// `system/init`: a turn begins.
    Init(Init) = (b"system", b"init"),
    /// `system/thinking_tokens`: the model is thinking.
    ThinkingTokens(ThinkingTokens) = (b"system", b"thinking_tokens"),
    /// `system/api_retry`: a call to the model failed and will be repeated.
    ApiRetry(ApiRetry) = (b"system", b"api_retry"),
    /// `rate_limit_event`: the state of a subscription's limit.
    RateLimit(RateLimit) = (b"rate_limit_event", _),
    /// `system/status`: Claude Code starts or stops something, such as compacting.
    Activity(Notice) = (b"system", b"status"),
    /// `system/session_state_changed`: idle, running, or waiting for you.
    SessionState(Notice) = (b"system", b"session_state_changed"),
    /// `system/compact_boundary`: the conversation was replaced by a summary.
    Compacted(Notice) = (b"system", b"compact_boundary"),
    /// `conversation_reset`: the conversation was cleared. Its id changes, and running totals restart.
    ConversationReset(Notice) = (b"conversation_reset", _),
    /// `system/hook_started`: a hook begins.
    HookStarted(Notice) = (b"system", b"hook_started"),
    /// `system/hook_progress`: a hook's output so far.
    HookProgress(Notice) = (b"system", b"hook_progress"),
    /// `system/hook_response`: a hook ends.
    HookEnded(Notice) = (b"system", b"hook_response"),
    /// `system/task_started`: a subagent or a background command begins.
    TaskStarted(Notice) = (b"system", b"task_started"),
    /// `system/task_progress`: what a subagent has done so far.
    TaskProgress(Notice) = (b"system", b"task_progress"),
    /// `system/task_updated`: a task's status or description changes.
    TaskUpdated(Notice) = (b"system", b"task_updated"),
    /// `system/task_notification`: a task ends.
    TaskEnded(Notice) = (b"system", b"task_notification"),
    /// `system/background_tasks_changed`: what is live now.
    BackgroundTasks(BackgroundTasks) = (b"system", b"background_tasks_changed"),
    /// `tool_progress`: a tool is still running.
    ToolProgress(Notice) = (b"tool_progress", _),
    /// `tool_use_summary`: what several calls did.
    ToolSummary(Notice) = (b"tool_use_summary", _),
    /// `system/permission_denied`: a call was refused.
    ToolDenied(ToolDenied) = (b"system", b"permission_denied"),
    /// `system/model_refusal_fallback`, `system/model_refusal_no_fallback`: the model refused.
    Refusal(Notice) = (b"system", b"model_refusal_fallback" | b"model_refusal_no_fallback"),
    /// `system/informational`, `system/notification`, `system/local_command_output`: text to show.
    Notice(Notice) = (b"system", b"informational" | b"notification" | b"local_command_output"),
    /// `auth_status`: the progress of a login.
    AuthStatus(Notice) = (b"auth_status", _),
    /// `system/session_writes_lost`: the session could not be saved.
    WritesLost(Notice) = (b"system", b"session_writes_lost"),
    /// `system/worker_shutting_down`: the process is about to end.
    ShuttingDown(Notice) = (b"system", b"worker_shutting_down"),
    /// `control_request`: Claude Code waits for an answer on stdin.
    ControlRequest(ControlRequest) = (b"control_request", _),
    /// `control_response`: the answer to a request of yours.
    ControlResponse(ControlResponse) = (b"control_response", _),
    /// `control_cancel_request`: a request needs no answer any more.
    ControlCancel(ControlRequest) = (b"control_cancel_request", _),
}

/// A type that a view's field can have.
trait Field<'a>: Sized {
    fn read(json: Json<'a>) -> Option<Self>;
}

macro_rules! fields {
    ($($type:ty = $read:expr;)*) => {$(
        impl<'a> Field<'a> for $type {
            #[inline(always)]
            fn read(json: Json<'a>) -> Option<Self> {
                $read(json)
            }
        }
    )*};
}

fields! {
    Json<'a> = |json: Self| (!json.is_null()).then_some(json);
    Text<'a> = Json::as_text;
    bool = Json::as_bool;
    f64 = Json::as_f64;
    u64 = |json: Json<'_>| json.as_u64().or_else(|| whole_number(json.as_f64()?));
    Duration = milliseconds;
}

/// A stream that passed through another tool may have `40.0` for 40.
fn whole_number(number: f64) -> Option<u64> {
    const EXACT: std::ops::Range<f64> = 0.0..(1_u64 << f64::MANTISSA_DIGITS) as f64;
    (number.fract() == 0.0 && EXACT.contains(&number)).then_some(number as u64)
}

/// They sometimes have a fraction.
fn milliseconds(json: Json<'_>) -> Option<Duration> {
    let fraction = || Duration::try_from_secs_f64(json.as_f64()? / 1000.0).ok();
    json.as_u64().map(Duration::from_millis).or_else(fraction)
}
