//! One metered call. It is a task of its own, so a caller that hangs up does not escape its cost.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures::stream;
use http::{Method, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use parking_lot::Mutex;
use sandlease_sandbox_core::ErrorKind;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, sleep, timeout_at};

use super::tally::Tally;
use super::{Meter, Protocol, Usage, protocol_of};
use crate::refusal::{Refusal, without_retry};
use crate::server::{Body, Failure};

/// How long a call whose caller has left is followed for its usage: the API's own longest wait.
const LINGER: Duration = Duration::from_secs(600);
const FRAMES_AHEAD: usize = 16;
/// How much of a stream's future is reserved, and how often that is renewed.
const SLICE: Duration = Duration::from_secs(8);
const RENEW_EVERY: Duration = Duration::from_secs(2);
/// How long the model may go on after its stream is dropped.
const STOP_LAG: Duration = Duration::from_secs(1);

/// Meters may share an account, so they share the numbering.
static CALLS: AtomicU64 = AtomicU64::new(1);

type Frames = mpsc::Sender<Result<Frame<Bytes>, Failure>>;

impl Meter {
    /// Awaits `send` once there is money for `body`, and passes its reply on.
    pub(crate) async fn call(
        &self,
        path: &str,
        body: &[u8],
        send: impl Future<Output = Response<Body>> + Send + 'static,
    ) -> Response<Body> {
        let protocol = protocol_of(&Method::POST, path);
        let request = protocol.request(path, body);
        let mut tally = Tally::new(self.clone(), CALLS.fetch_add(1, Relaxed), request);
        let quote = tally.quote(SLICE);

        let (meter, mut cut) = (self.clone(), self.cut.subscribe());
        let (reply, replied) = oneshot::channel();
        let (frames, mut passed) = mpsc::channel(FRAMES_AHEAD);
        tokio::spawn(async move {
            let gone = async {
                tokio::select! { () = frames.closed() => {}, _ = cut.changed() => {} }
            };
            match meter.admit(quote, gone).await {
                Ok(true) => {}
                Ok(false) => return,
                Err(error) => return drop(reply.send(Err(meter.refuse(protocol, &error)))),
            }
            tally.start();
            let (tally, mut is_unreachable) = (Mutex::new(tally), false);
            let follow = async {
                let response = send.await;
                tally.lock().open(protocol, &response);
                is_unreachable = matches!(response.extensions().get(), Some(&Refusal::UNREACHABLE));
                let (head, body) = response.into_parts();
                let _ = reply.send(Ok(head));
                pass_on(body, &tally, &frames).await;
            };
            tokio::select! {
                () = follow => {}
                () = async { frames.closed().await; sleep(LINGER).await } => {}
                () = meter.keep_covered(&tally), if quote.is_slice => {
                    drop(frames.try_send(Err("no money is left for this reply".into())));
                }
                _ = cut.changed() => drop(frames.try_send(Err("the run has ended".into()))),
            }
            drop(frames);
            let usage = tally.into_inner().close(STOP_LAG);
            meter.book(quote.call, Usage { is_unreachable, ..usage }).await;
            drop(cut);
        });
        match replied.await {
            Ok(Ok(head)) => {
                let frames = stream::poll_fn(move |context| passed.poll_recv(context));
                Response::from_parts(head, BodyExt::boxed(StreamBody::new(frames)))
            }
            Ok(Err(refusal)) => refusal,
            Err(_) => Refusal::UNREACHABLE.because("the run has ended, or its money has"),
        }
    }

    /// Reserves slice after slice, and ends when the last one that it got is used up.
    async fn keep_covered(&self, tally: &Mutex<Tally>) {
        let mut covered_from = Instant::now();
        loop {
            let renew = async {
                loop {
                    sleep(RENEW_EVERY).await;
                    let (now, quote) = (Instant::now(), tally.lock().quote(SLICE));
                    if self.renew(quote).await {
                        return now;
                    }
                }
            };
            match timeout_at(covered_from + SLICE - STOP_LAG, renew).await {
                Ok(renewed_at) => covered_from = renewed_at,
                Err(_) => return,
            }
        }
    }

    fn refuse(
        &self,
        protocol: &dyn Protocol,
        error: &sandlease_sandbox_core::Error,
    ) -> Response<Body> {
        if error.kind() != ErrorKind::Denied {
            return Refusal::UNBOOKED.because(&error.to_string());
        }
        self.state.send_modify(|state| state.usage.refusal = Some(error.to_string()));
        let mut refusal = without_retry(Refusal::SPENT.because(&error.to_string()));
        *refusal.status_mut() = protocol.spent_status();
        refusal
    }
}

/// A stream is dropped once its caller has left and its input is known, as that stops the model.
async fn pass_on(mut body: Body, tally: &Mutex<Tally>, frames: &Frames) {
    loop {
        let (may_drop, asked_at) = (tally.lock().may_drop(), Instant::now());
        let frame = tokio::select! {
            biased;
            frame = body.frame() => frame,
            () = frames.closed(), if may_drop => None,
        };
        let Some(frame) = frame else { return };
        let (data, is_cut) = (frame.as_ref().ok().and_then(Frame::data_ref), frame.is_err());
        data.inspect(|data| tally.lock().push(data, asked_at.elapsed()));
        if (frames.send(frame).await.is_err() && may_drop) || is_cut {
            return;
        }
    }
}
