//! WebSockets, upgraded through the HTTP client so that both share TLS and proxy settings.

use futures::stream::BoxStream;
use futures::{Stream, StreamExt, stream};
use reqwest::{Method, StatusCode, Upgraded, header};
use secrecy::ExposeSecret;
use serde::Deserialize;
use serde_json::Value;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::handshake::client::generate_key;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{self, Message};

use crate::{Client, Error, ErrorKind, LogEntry, Result, Sandbox, SandboxInfo, wire};

const MAX_MESSAGE_BYTES: usize = 16 << 20;

pub(crate) type Socket = WebSocketStream<Upgraded>;

impl Sandbox {
    pub(crate) async fn connect(&self, path: &[&str]) -> Result<Socket> {
        let client = &self.gateway.client;
        let call = client.call(Method::GET, &["ws", self.gateway.name(), self.name()]).under(path);
        let mut url = call.url()?;
        // The server refuses the key in a header here.
        url.query_pairs_mut().append_pair("token", client.0.key.expose_secret());
        let nonce = generate_key();
        let request = client.0.http.get(url).timeout(client.0.timeout);
        let request = request
            .header(header::CONNECTION, "Upgrade")
            .header(header::UPGRADE, "websocket")
            .header(header::SEC_WEBSOCKET_VERSION, "13")
            .header(header::SEC_WEBSOCKET_KEY, &nonce);
        let response = request.send().await.map_err(|error| call.broken(error))?;
        if response.status() == StatusCode::FORBIDDEN {
            // An unknown key gets the same bare 403 as a role that is too low.
            client.role().await?;
        }
        if response.status() != StatusCode::SWITCHING_PROTOCOLS {
            return Err(call.refusal(response).await);
        }
        let accept = response.headers().get(header::SEC_WEBSOCKET_ACCEPT);
        if accept.is_none_or(|accept| *accept != derive_accept_key(nonce.as_bytes())) {
            return Err(wire::strange(&call.what()));
        }
        let stream = response.upgrade().await.map_err(|error| call.broken(error))?;
        let config = WebSocketConfig::default().max_message_size(Some(MAX_MESSAGE_BYTES));
        Ok(WebSocketStream::from_raw_socket(stream, Role::Client, Some(config)).await)
    }
}

/// The next JSON frame, or `None` after an orderly close. An `error` frame is an error.
pub(crate) async fn next_frame(
    socket: &mut (impl Stream<Item = tungstenite::Result<Message>> + Unpin),
    client: &Client,
) -> Result<Option<Value>> {
    let frame: Value = loop {
        match socket.next().await.transpose().map_err(|error| lost().with_source(error))? {
            Some(Message::Text(text)) => break wire::parse(text.as_bytes(), "a WebSocket")?,
            None | Some(Message::Close(_)) => return Ok(None),
            Some(_) => {}
        }
    };
    if frame["type"] != "error" {
        return Ok(Some(frame));
    }
    let why = client.quote(frame["data"]["message"].as_str().unwrap_or("no reason given"));
    let message = format!("ShoreGuard ended the stream ({why}); check the sandbox and its gateway");
    Err(Error::new(ErrorKind::of_gateway_text(&why), message))
}

pub(crate) fn lost() -> Error {
    Error::new(ErrorKind::Unavailable, "the WebSocket to ShoreGuard broke; connect again")
}

/// Something that happened in a sandbox.
#[derive(Clone, Debug, Deserialize)]
#[serde(tag = "type", content = "data", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// Its state, first as it is and then at each change. The labels are not filled in.
    Status(SandboxInfo),
    /// A line of its log.
    Log(LogEntry),
    /// Its [draft chunks](crate::Chunk) changed.
    #[serde(rename = "draft_policy_update")]
    Approvals {
        /// How many now wait for a decision.
        #[serde(rename = "total_pending")]
        pending: u64,
    },
    /// Nothing happened for a while.
    Heartbeat {
        /// How many events the server has dropped, as we read too slowly.
        #[serde(rename = "dropped_events")]
        dropped: u64,
    },
    /// Any other frame, whole.
    #[serde(untagged)]
    Other(Value),
}

impl Sandbox {
    /// Follows its events. The stream ends after its first error and does not reconnect.
    ///
    /// # Errors
    /// If the socket cannot be opened. A missing sandbox is the stream's first item.
    pub async fn events(&self) -> Result<BoxStream<'static, Result<Event>>> {
        let state = (self.connect(&[]).await?, self.gateway.client.clone());
        let events = stream::try_unfold(state, |(mut socket, client)| async move {
            let frame = next_frame(&mut socket, &client).await?;
            let event = frame.map(|frame| wire::decode(frame, "a WebSocket")).transpose()?;
            Ok(event.map(|event| (event, (socket, client))))
        });
        Ok(events.boxed())
    }
}
