//! What belongs to the whole account. These calls go to the home endpoint.

use std::sync::Arc;

use secrecy::{ExposeSecret, SecretString};
use serde::Serialize;

use crate::wire::pb;
use crate::{Client, Endpoint, Error, ErrorKind, Result, check};

const MAX_SECRET_BYTES: usize = 64 * 1024;

/// The owner of the key.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct User {
    /// boxd's id for them.
    pub id: String,
    /// Their name, which may be empty.
    pub display_name: String,
}

/// A cluster with its own endpoint, machines and snapshots.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Region {
    /// Its id, such as `nyc`.
    pub id: String,
    /// Its name for people.
    pub name: String,
    /// Its API endpoint.
    pub endpoint: String,
    /// Whether it is the home region.
    pub home: bool,
    /// boxd's word for whether the org may use it.
    pub org_state: String,
}

/// The machines that get a secret.
#[derive(Clone, Copy, Debug, Eq, PartialEq, strum::Display)]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum SecretScope {
    /// The org's machines at large, isolated ones too.
    Shared,
    /// Only those that [ask for it](crate::CreateMachine::with_secret).
    Unattached,
}

impl Client {
    /// Whose key this is.
    ///
    /// # Errors
    /// `Unauthenticated` if boxd does not know the key.
    pub async fn whoami(&self) -> Result<User> {
        let reply = self.at_home().call("", pb::WhoamiRequest {}).send().await?;
        Ok(User { id: reply.user_id, display_name: reply.display_name })
    }

    /// Every region.
    ///
    /// # Errors
    /// `Unsupported` on a server from before regions.
    pub async fn regions(&self) -> Result<Vec<Region>> {
        let request = pb::ListRegionsRequest { org_id: self.settings.org.clone() };
        let reply = self.at_home().call("", request).send().await?;
        let read = |pb::Region { id, name, api_endpoint: endpoint, home, org_state }| Region {
            id,
            name,
            endpoint,
            home,
            org_state,
        };
        Ok(reply.regions.into_iter().map(read).collect())
    }

    /// A client for the machines and snapshots of another region. It shares this one's token.
    ///
    /// # Errors
    /// `NotFound` if there is no such region, and `InvalidInput` if its endpoint lacks TLS.
    pub async fn in_region(&self, id: &str) -> Result<Self> {
        check::reference("a region's id", id)?;
        let Some(region) = self.regions().await?.into_iter().find(|region| region.id == id) else {
            let message = format!("boxd has no region {id:?}; see `Client::regions`");
            return Err(Error::new(ErrorKind::NotFound, message));
        };
        let endpoint = Arc::new(Endpoint::parse(&region.endpoint)?);
        Ok(Self { settings: self.settings.clone(), endpoint })
    }

    /// Stores a secret of up to 64 KiB, which cannot be read back.
    ///
    /// With `domains`, a machine sees a placeholder that boxd swaps for the value on requests to
    /// those hosts. They are then reachable whatever the machine's egress list says.
    ///
    /// # Errors
    /// `InvalidInput` for a name or a value that boxd refuses.
    pub async fn set_secret(
        &self,
        name: &str,
        value: &SecretString,
        scope: SecretScope,
        domains: &[&str],
    ) -> Result<()> {
        let value = value.expose_secret();
        let domains: Vec<_> = domains.iter().map(|domain| (*domain).to_owned()).collect();
        check::reference("a secret's name", name)?;
        check::references("a secret's domain", &domains)?;
        check::ensure(value.len() <= MAX_SECRET_BYTES, || {
            format!("the secret {name:?} is over 64 KiB; store it as a file")
        })?;
        let request = pb::SetVarRequest {
            org: self.settings.org.clone(),
            kind: "secret".to_owned(),
            name: name.to_owned(),
            value: value.to_owned(),
            scope: scope.to_string(),
            domains,
        };
        let home = self.at_home();
        let mut call = home.call(name, request);
        call.hidden = value;
        call.send().await.map(drop)
    }

    /// Removes a secret.
    ///
    /// # Errors
    /// `NotFound` if there is none in that scope.
    pub async fn remove_secret(&self, name: &str, scope: SecretScope) -> Result<()> {
        check::reference("a secret's name", name)?;
        let request = pb::RemoveVarRequest {
            org: self.settings.org.clone(),
            kind: "secret".to_owned(),
            name: name.to_owned(),
            scope: scope.to_string(),
        };
        self.at_home().call(name, request).send().await.map(drop)
    }
}
