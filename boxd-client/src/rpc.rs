//! One call: its bearer, its deadline and its retries.

use std::time::Duration;

use backon::{ExponentialBuilder, Retryable};
use futures::{Stream, StreamExt, stream};
use secrecy::ExposeSecret;
use tokio::time::{Instant, timeout};
use tonic::client::Grpc;
use tonic::{Status, Streaming};
use tonic_prost::ProstCodec;

use crate::auth::Bearer;
use crate::wire::Request;
use crate::{Client, Error, ErrorKind, Result};

const MAX_SENT_BYTES: usize = 4 << 20;
const MAX_RECEIVED_BYTES: usize = 64 << 20;
const PAUSES: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(Duration::from_secs(8));

pub(crate) struct Call<'a, Q> {
    client: &'a Client,
    /// Its request, or the first of a stream of them.
    request: Q,
    subject: &'a str,
    /// A part of the request to keep out of errors.
    pub(crate) hidden: &'a str,
    retries: u32,
    pub(crate) deadline: Duration,
}

#[derive(derive_more::From)]
pub(crate) enum Failure {
    Status(Status),
    Ours(Error),
}

impl Client {
    /// `subject` is what errors say the call was for.
    pub(crate) fn call<'a, Q>(&'a self, subject: &'a str, request: Q) -> Call<'a, Q> {
        let (retries, deadline) = (self.settings.retries, self.settings.timeout);
        Call { client: self, request, subject, hidden: "", retries, deadline }
    }
}

impl<Q: Request> Call<'_, Q> {
    /// For a call that would do its work twice if it were repeated.
    pub(crate) fn once(self) -> Self {
        Self { retries: 0, ..self }
    }

    pub(crate) async fn send(&self) -> Result<Q::Reply> {
        self.send_with(stream::empty).await
    }

    /// Sends further requests after the first, made anew for each attempt, for one reply.
    pub(crate) async fn send_with<S>(&self, more: impl Fn() -> S) -> Result<Q::Reply>
    where
        S: Stream<Item = Q> + Send + 'static,
    {
        let more = &more;
        self.repeat(|bearer| async move {
            let exchange = async {
                let mut replies = self.open(&bearer, more(), Some(self.deadline)).await?;
                let reply = replies.message().await?;
                replies.trailers().await?;
                Ok(reply.ok_or_else(|| self.cut_short())?)
            };
            self.in_time(exchange).await
        })
        .await
    }

    /// Every kind of gRPC call is a pair of streams on the wire.
    pub(crate) async fn open(
        &self,
        bearer: &Bearer,
        more: impl Stream<Item = Q> + Send + 'static,
        deadline: Option<Duration>,
    ) -> Result<Streaming<Q::Reply>, Failure> {
        let channel = self.client.endpoint.channel(&self.client.settings.roots).await?;
        let mut grpc = Grpc::new(channel)
            .max_encoding_message_size(MAX_SENT_BYTES)
            .max_decoding_message_size(MAX_RECEIVED_BYTES);
        grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
        let mut request = tonic::Request::new(stream::iter([self.request.clone()]).chain(more));
        request.metadata_mut().insert("authorization", bearer.header.clone());
        if let Some(deadline) = deadline {
            request.set_timeout(deadline);
        }
        let path = Q::PATH.parse().map_err(|_| Status::internal("bad method path"))?;
        Ok(grpc.streaming(request, path, ProstCodec::default()).await?.into_inner())
    }

    /// The clock decides what is a timeout: tonic reports its own as a cancellation.
    pub(crate) async fn in_time<T>(
        &self,
        step: impl Future<Output = Result<T, Failure>>,
    ) -> Result<T, Failure> {
        let start = Instant::now();
        match timeout(self.deadline, step).await {
            Ok(done) if done.is_ok() || start.elapsed() < self.deadline => done,
            _ => {
                let (what, deadline) = (self.what(), self.deadline);
                let message = format!("boxd did not answer {what} in {deadline:?}; try again");
                Err(Error::new(ErrorKind::TimedOut, message).into())
            }
        }
    }

    pub(crate) async fn repeat<T, F>(&self, attempt: impl Fn(Bearer) -> F) -> Result<T>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let settings = &self.client.settings;
        let authorized = || async {
            let mut bearer = settings.bearer().await;
            let mut done = attempt(bearer.clone()).await;
            // A refused call did nothing, so even a create may go again.
            if matches!(&done, Err(Failure::Status(status)) if bearer.is_outdated_by(status)) {
                settings.replace_bearer(&bearer).await?;
                bearer = settings.bearer().await;
                done = attempt(bearer.clone()).await;
            }
            done.map_err(|failure| self.explain(failure, &bearer))
        };
        authorized
            .retry(PAUSES.with_max_times(self.retries as usize))
            .when(|error| error.kind() == ErrorKind::Unavailable)
            .notify(|error, _| tracing::debug!(%error, "trying again"))
            .await
    }

    pub(crate) fn explain(&self, failure: Failure, bearer: &Bearer) -> Error {
        let key = self.client.settings.key.secret.expose_secret();
        let secrets = [key, bearer.secret.expose_secret(), self.hidden];
        match failure {
            Failure::Status(it) => Error::of_status(it, &self.what(), self.client.url(), &secrets),
            Failure::Ours(error) => error,
        }
    }

    pub(crate) fn cut_short(&self) -> Error {
        let message = format!("boxd's reply to {} was cut short; try again", self.what());
        Error::new(ErrorKind::Unavailable, message)
    }

    fn what(&self) -> String {
        match self.subject {
            "" => Q::METHOD.to_owned(),
            subject => format!("{} for {subject:?}", Q::METHOD),
        }
    }
}
