//! Typed views of a [`Line`](crate::Line).
//!
//! A view borrows its line and reads a field when asked. A field that is missing
//! or has an unexpected type reads as `None`, and `json()` reaches the fields that
//! have no method.

/// Defines a view of one JSON object. Each method names the path of its field.
macro_rules! view {
    (
        $(#[$doc:meta])* $name:ident {
            $($(#[$field_doc:meta])* $field:ident: $type:ty = $($key:literal).+,)*
        }
    ) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub struct $name<'a>(pub(super) Json<'a>);

        impl<'a> $name<'a> {
            $(
                $(#[$field_doc])*
                pub fn $field(self) -> Option<$type> {
                    super::Field::read(self.0$(.get($key)?)+)
                }
            )*

            /// The whole object.
            pub fn json(self) -> Json<'a> {
                self.0
            }
        }
    };
}

mod control;
mod message;
mod result;
mod system;

use std::time::Duration;

pub use control::{CanUseTool, ControlRequest};
pub use message::{Assistant, Block, ToolResult, ToolUse, User};
pub use result::{ModelUsage, PermissionDenial, TurnResult};
pub use system::{ApiRetry, BackgroundTask, BackgroundTasks, Init, RateLimit};

use crate::{Error, Json, Text};

/// What one line says.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event<'a> {
    /// `system/init`: a turn begins.
    Init(Init<'a>),
    /// `system/api_retry`: a call to the model failed and will be repeated.
    ApiRetry(ApiRetry<'a>),
    /// `system/background_tasks_changed`.
    BackgroundTasks(BackgroundTasks<'a>),
    /// `assistant`: part of a message from the model.
    Assistant(Assistant<'a>),
    /// `user`: tool results, or text that Claude Code sent to the model.
    User(User<'a>),
    /// `result`: a turn ends. More lines and more turns may follow.
    Result(TurnResult<'a>),
    /// `rate_limit_event`: the state of a subscription's limit.
    RateLimit(RateLimit<'a>),
    /// `control_request`: Claude Code waits for an answer on stdin.
    ControlRequest(ControlRequest<'a>),
    /// Any other type or `system` subtype. Later versions may give it a variant.
    Other(Json<'a>),
    /// A line that could not be read. The stream goes on.
    Bad(&'a Error),
}

/// Which view a line has, worked out once.
#[derive(Clone, Copy)]
pub(crate) enum Type {
    Init,
    ApiRetry,
    BackgroundTasks,
    Assistant,
    User,
    Result,
    RateLimit,
    ControlRequest,
    Other,
}

impl Type {
    pub(crate) fn of(line: Json<'_>) -> Option<Self> {
        Some(match &*line.text("type")?.bytes() {
            b"assistant" => Self::Assistant,
            b"user" => Self::User,
            b"result" => Self::Result,
            b"rate_limit_event" => Self::RateLimit,
            b"control_request" => Self::ControlRequest,
            b"system" => match &*line.text("subtype").unwrap_or_default().bytes() {
                b"init" => Self::Init,
                b"api_retry" => Self::ApiRetry,
                b"background_tasks_changed" => Self::BackgroundTasks,
                _ => Self::Other,
            },
            _ => Self::Other,
        })
    }

    pub(crate) fn event(self, line: Json<'_>) -> Event<'_> {
        match self {
            Self::Init => Event::Init(Init(line)),
            Self::ApiRetry => Event::ApiRetry(ApiRetry(line)),
            Self::BackgroundTasks => Event::BackgroundTasks(BackgroundTasks(line)),
            Self::Assistant => Event::Assistant(Assistant(line)),
            Self::User => Event::User(User(line)),
            Self::Result => Event::Result(TurnResult(line)),
            Self::RateLimit => Event::RateLimit(RateLimit(line)),
            Self::ControlRequest => Event::ControlRequest(ControlRequest(line)),
            Self::Other => Event::Other(line),
        }
    }
}

/// A type that a view's field can have.
trait Field<'a>: Sized {
    fn read(json: Json<'a>) -> Option<Self>;
}

impl<'a> Field<'a> for Json<'a> {
    fn read(json: Json<'a>) -> Option<Self> {
        (!json.is_null()).then_some(json)
    }
}

impl<'a> Field<'a> for Text<'a> {
    fn read(json: Json<'a>) -> Option<Self> {
        json.as_text()
    }
}

impl Field<'_> for bool {
    fn read(json: Json<'_>) -> Option<Self> {
        json.as_bool()
    }
}

impl Field<'_> for u64 {
    fn read(json: Json<'_>) -> Option<Self> {
        json.as_u64()
    }
}

impl Field<'_> for f64 {
    fn read(json: Json<'_>) -> Option<Self> {
        json.as_f64()
    }
}

/// Durations are in milliseconds, sometimes with a fraction.
impl Field<'_> for Duration {
    fn read(json: Json<'_>) -> Option<Self> {
        let fraction = || Self::try_from_secs_f64(json.as_f64()? / 1000.0).ok();
        json.as_u64().map(Self::from_millis).or_else(fraction)
    }
}

/// The items of a field that should be an array.
fn items<'a>(array: Option<Json<'a>>) -> impl Iterator<Item = Json<'a>> + use<'a> {
    array.into_iter().flat_map(Json::items)
}
