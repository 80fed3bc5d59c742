use hmac::{Hmac, KeyInit, Mac};
use reqwest::Method;
use secrecy::{ExposeSecret, SecretString};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::Sha256;

use crate::wire::{self, Page};
use crate::{Client, Error, ErrorKind, Result, check};

const MAX_DELIVERY_BYTES: usize = 1 << 20;

/// A URL to which the server posts events.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Webhook {
    /// Its id.
    pub id: u64,
    /// Where it posts.
    pub url: String,
    /// The events it posts, such as `sandbox.deleted`, or `*`.
    #[serde(default)]
    pub event_types: Vec<String>,
    /// Whether it is switched on.
    #[serde(default)]
    pub is_active: bool,
}

/// An event that a webhook posted.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Delivery {
    /// Its type, such as `sandbox.deleted`.
    pub event: String,
    /// When it was sent. The signature does not prevent a replay, so check this.
    #[serde(default)]
    pub timestamp: String,
    /// Its details.
    #[serde(default)]
    pub data: Value,
}

impl Delivery {
    /// The header that carries the signature.
    pub const SIGNATURE_HEADER: &str = "x-shoreguard-signature";

    /// Reads a request's raw `body`, of up to 1 MiB, if `signature` proves that it was signed with
    /// `secret`. The comparison takes constant time.
    ///
    /// # Errors
    /// `BadSignature` if the signature is missing, malformed or wrong, or the secret is empty.
    pub fn verify(secret: &SecretString, signature: Option<&str>, body: &[u8]) -> Result<Self> {
        check::at_most("bytes in a delivery", body.len(), MAX_DELIVERY_BYTES)?;
        let verified = || {
            let secret = Some(secret.expose_secret()).filter(|secret| !secret.is_empty())?;
            let claimed = hex::decode(signature?.strip_prefix("sha256=")?).ok()?;
            let mac = Hmac::<Sha256>::new_from_slice(secret.as_bytes()).ok()?;
            mac.chain_update(body).verify_slice(&claimed).ok()
        };
        verified().ok_or_else(|| {
            let message = "the delivery is not signed with this webhook's secret; discard it";
            Error::new(ErrorKind::BadSignature, message)
        })?;
        wire::parse(body, "a webhook")
    }
}

/// Webhooks need an admin's key.
impl Client {
    /// The registered webhooks.
    ///
    /// # Errors
    /// `Forbidden` for a key that is not an admin's.
    pub async fn webhooks(&self) -> Result<Vec<Webhook>> {
        Ok(self.call(Method::GET, &["api", "webhooks"]).json::<Page<_>>().await?.items)
    }

    /// Registers a URL of up to 2048 bytes for up to 50 types of event. It also gives the secret
    /// for [`Delivery::verify`], which the server never shows again.
    ///
    /// # Errors
    /// `InvalidInput` for a private address that the server is not set up to allow.
    pub async fn create_webhook(
        &self,
        url: &str,
        events: &[&str],
    ) -> Result<(Webhook, SecretString)> {
        #[derive(Deserialize)]
        struct Reply {
            #[serde(flatten)]
            webhook: Webhook,
            secret: SecretString,
        }
        check::at_most("bytes in the URL", url.len(), 2048)?;
        check::at_most("types of event", events.len(), 50)?;
        let body = json!({"url": url, "event_types": events});
        let reply: Reply = self.call(Method::POST, &["api", "webhooks"]).body(&body).json().await?;
        Ok((reply.webhook, reply.secret))
    }

    /// Deletes a webhook.
    ///
    /// # Errors
    /// `NotFound` for an unknown id.
    pub async fn delete_webhook(&self, id: u64) -> Result<()> {
        self.call(Method::DELETE, &["api", "webhooks", &id.to_string()]).send().await.map(drop)
    }
}
