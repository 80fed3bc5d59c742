use std::{fmt, sync::Arc};

use hyper::http::request::Parts;
use serde_json::Value;

/// One request that a [`ScriptedModel`](super::ScriptedModel) received.
#[derive(Clone)]
pub struct ModelRequest(Arc<(Parts, Value)>);

impl ModelRequest {
    pub(super) fn new(head: Parts, body: Value) -> Self {
        Self(Arc::new((head, body)))
    }

    /// A header's value.
    pub fn header(&self, name: &str) -> Option<&str> {
        self.0.0.headers.get(name)?.to_str().ok()
    }

    /// The JSON body, or null if it was not JSON.
    pub fn body(&self) -> &Value {
        &self.0.1
    }

    /// The text of the user's messages so far, block by block. Claude Code adds some of its own.
    pub fn user_texts(&self) -> Vec<&str> {
        self.user_contents().flat_map(texts).collect()
    }

    /// What each tool call so far gave back, oldest first.
    pub fn tool_results(&self) -> Vec<String> {
        let blocks = self.user_contents().filter_map(Value::as_array).flatten();
        let results = blocks.filter(|block| block["type"] == "tool_result");
        results.map(|result| texts(&result["content"]).collect()).collect()
    }

    fn user_contents(&self) -> impl Iterator<Item = &Value> {
        let messages = self.body()["messages"].as_array().into_iter().flatten();
        messages.filter(|message| message["role"] == "user").map(|message| &message["content"])
    }
}

/// Content is a string or a list of blocks.
fn texts(content: &Value) -> impl Iterator<Item = &str> {
    let blocks = content.as_array().into_iter().flatten();
    content.as_str().into_iter().chain(blocks.filter_map(|block| block["text"].as_str()))
}

impl fmt::Debug for ModelRequest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ModelRequest").field("uri", &self.0.0.uri).finish_non_exhaustive()
    }
}
