//! Microsoft Entra's tokens.

use std::time::Duration;

use azure_core::credentials::TokenCredential;
use azure_identity::*;
use http::HeaderMap;
use http::header::AUTHORIZATION;

use super::signer::{Fetched, Signer};

const VARIABLES: [&str; 5] =
    ["TENANT_ID", "CLIENT_ID", "CLIENT_SECRET", "FEDERATED_TOKEN_FILE", "TOKEN_CREDENTIALS"];
/// Outside Azure, nothing answers for a managed identity.
const MACHINE_TIME: Duration = Duration::from_secs(5);

impl Signer {
    /// Adds a token for the client secret or the workload identity among `variables`, or else from
    /// Azure's commands, or else for this machine's managed identity.
    pub fn azure(variables: impl Fn(&str) -> Option<String>) -> Self {
        let given = VARIABLES.map(|name| variables(&format!("AZURE_{name}")));
        Self::new(move || Box::pin(fetch(given.clone())))
    }
}

/// Azure's crate has each way to log in, and no chain of them.
async fn fetch(given: [Option<String>; 5]) -> Fetched {
    match given {
        [Some(tenant), Some(client), Some(secret), ..] => {
            token_of(&*ClientSecretCredential::new(&tenant, client, secret.into(), None)?).await
        }
        [.., Some(_), _] => token_of(&*WorkloadIdentityCredential::new(None)?).await,
        [_, client, .., only] => {
            let own = token_of(&*DeveloperToolsCredential::new(None)?).await;
            let admits_machine = |it: &str| it == "prod" || it.starts_with("managed");
            if own.is_ok() || only.is_some_and(|it| !admits_machine(&it.to_lowercase())) {
                return own;
            }
            let user_assigned_id = client.map(UserAssignedId::ClientId);
            let options =
                ManagedIdentityCredentialOptions { user_assigned_id, ..Default::default() };
            let machine = ManagedIdentityCredential::new(Some(options))?;
            let fetched = tokio::time::timeout(MACHINE_TIME, token_of(&*machine)).await;
            fetched.ok().filter(Result::is_ok).unwrap_or(own)
        }
    }
}

async fn token_of(login: &dyn TokenCredential) -> Fetched {
    let given = login.get_token(&["https://cognitiveservices.azure.com/.default"], None).await?;
    let bearer = (AUTHORIZATION, format!("Bearer {}", given.token.secret()).parse()?);
    Ok((Box::new(HeaderMap::from_iter([bearer])), Some(given.expires_on.into())))
}
