use futures::{StreamExt, stream, stream::BoxStream};
use serde_json::Value;

use crate::{LogEntry, Result, Sandbox, SandboxInfo, socket::next_frame, wire};

/// Something that happened in a sandbox.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// Its state, first as it is and then at each change. The labels are not filled in.
    Status(SandboxInfo),
    /// A line of its log.
    Log(LogEntry),
    /// Its [draft chunks](crate::Chunk) changed.
    Approvals {
        /// How many now wait for a decision.
        pending: u64,
    },
    /// Nothing happened for a while.
    Heartbeat {
        /// How many events the server has dropped, as we read too slowly.
        dropped: u64,
    },
    /// Any other frame, whole.
    Other(Value),
}

impl Event {
    fn read(frame: Value) -> Self {
        let data = &frame["data"];
        let known = match frame["type"].as_str() {
            Some("status") => wire::decode(data.clone(), "").ok().map(Self::Status),
            Some("log") => wire::decode(data.clone(), "").ok().map(Self::Log),
            Some("draft_policy_update") => {
                data["total_pending"].as_u64().map(|pending| Self::Approvals { pending })
            }
            Some("heartbeat") => {
                data["dropped_events"].as_u64().map(|dropped| Self::Heartbeat { dropped })
            }
            _ => None,
        };
        known.unwrap_or(Self::Other(frame))
    }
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
            Ok(frame.map(|frame| (Event::read(frame), (socket, client))))
        });
        Ok(events.boxed())
    }
}
