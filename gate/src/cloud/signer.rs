//! Keeps a login that expires, and signs each call with it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use backon::{ExponentialBuilder, Retryable};
use futures::future::BoxFuture;
use http::request::Parts;
use tokio::sync::Mutex;

use crate::server::Failure;
use crate::upstream::describe;

const LOGIN_TIME: Duration = Duration::from_secs(60);
/// After a failure, so that an agent's repeats of a call start no login each.
const PAUSE: Duration = Duration::from_secs(30);
/// A login is renewed this long before its end, or this often if it tells of none.
const MARGIN: Duration = Duration::from_secs(3 * 60);

/// A cloud's credential.
pub(super) trait Login: Send + Sync {
    fn sign(&self, head: &mut Parts, body: &[u8]) -> Result<(), Failure>;
}

impl Login for http::HeaderMap {
    fn sign(&self, head: &mut Parts, _: &[u8]) -> Result<(), Failure> {
        head.headers.extend(self.clone());
        Ok(())
    }
}

/// Why there is none.
impl Login for String {
    fn sign(&self, _: &mut Parts, _: &[u8]) -> Result<(), Failure> {
        Err(self.as_str().into())
    }
}

/// A login, and its end if that is known.
pub(super) type Fetched = Result<(Box<dyn Login>, Option<SystemTime>), Failure>;
/// A login, and when to renew it.
type Held = Option<(Box<dyn Login>, SystemTime)>;

/// Gives each call to a [`Cloud`](super::Cloud) its credential. It logs in at the first call, and
/// again when that login is about to expire or is refused. Clones share the login.
#[derive(Clone, derive_more::Debug)]
#[debug("Signer")]
pub struct Signer {
    fetch: Arc<dyn Fn() -> BoxFuture<'static, Fetched> + Send + Sync>,
    held: Arc<Mutex<Held>>,
}

impl Signer {
    #[cfg(any(feature = "bedrock", feature = "foundry", feature = "vertex"))]
    pub(super) fn new(
        fetch: impl Fn() -> BoxFuture<'static, Fetched> + Send + Sync + 'static,
    ) -> Self {
        Self { fetch: Arc::new(fetch), held: Arc::default() }
    }

    pub(super) async fn sign(&self, head: &mut Parts, body: &[u8]) -> Result<(), Failure> {
        let mut held = self.held.lock().await;
        if held.as_ref().is_none_or(|(_, renew_at)| *renew_at <= SystemTime::now()) {
            let fetch = (|| (self.fetch)()).retry(ExponentialBuilder::new());
            let fetched = tokio::time::timeout(LOGIN_TIME, fetch).await;
            let now = SystemTime::now();
            *held = Some(match fetched.unwrap_or_else(|_| Err("it took over a minute".into())) {
                Ok((login, end)) => (login, end.map_or(now + MARGIN, |it| it - MARGIN)),
                // An old one serves until the cloud refuses it.
                Err(error) => {
                    (held.take().map_or(Box::new(describe(&*error)), |it| it.0), now + PAUSE)
                }
            });
        }
        held.iter().try_for_each(|(login, _)| login.sign(head, body))
    }

    pub(super) async fn forget(&self) {
        *self.held.lock().await = None;
    }
}
