use crate::{Json, Text};

view! {
    /// A question to the caller. Claude Code waits until an [`Input`](crate::Input)
    /// answers it or stdin closes.
    ControlRequest {
        /// The id that the answer must repeat.
        request_id: Text<'a> = "request_id",
        /// What is asked, such as `can_use_tool`.
        subtype: Text<'a> = "request"."subtype",
    }
}

impl<'a> ControlRequest<'a> {
    /// The request, if it asks for permission to run a tool and is whole.
    /// Answer any other with [`Input::Error`](crate::Input::Error).
    pub fn can_use_tool(self) -> Option<CanUseTool<'a>> {
        self.subtype().filter(|subtype| *subtype == "can_use_tool")?;
        let request = self.0.get("request")?;
        Some(CanUseTool {
            request_id: self.request_id()?,
            tool_name: request.text("tool_name")?,
            input: request.get("input")?,
            tool_use_id: request.text("tool_use_id"),
        })
    }
}

/// A request for permission to run a tool, sent under `--permission-prompt-tool stdio`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct CanUseTool<'a> {
    /// The id that the answer must repeat.
    pub request_id: Text<'a>,
    /// The tool's name.
    pub tool_name: Text<'a>,
    /// What the tool would run with.
    pub input: Json<'a>,
    /// The id of the model's call.
    pub tool_use_id: Option<Text<'a>>,
}

view! {
    /// The answer to a request of yours, such as an interrupt.
    ControlResponse {
        /// The id that you gave the request.
        request_id: Text<'a> = "response"."request_id",
        /// `success` or `error`.
        subtype: Text<'a> = "response"."subtype",
        /// What a successful request gives back, if anything.
        body: Json<'a> = "response"."response",
        error: Text<'a> = "response"."error",
    }
}
