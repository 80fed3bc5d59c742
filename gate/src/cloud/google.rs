//! Google's Application Default Credentials.

use google_cloud_auth::credentials::{Builder, CacheableResource};

use super::signer::{Fetched, Signer};

impl Signer {
    /// Adds a token from this process's Application Default Credentials.
    pub fn google() -> Self {
        Self::new(|| Box::pin(fetch()))
    }
}

async fn fetch() -> Fetched {
    let builder =
        Builder::default().with_scopes(["https://www.googleapis.com/auth/cloud-platform"]);
    match builder.build()?.headers(http::Extensions::new()).await? {
        CacheableResource::New { data, .. } => Ok((Box::new(data), None)),
        CacheableResource::NotModified => Err("Google's library gave no token".into()),
    }
}
