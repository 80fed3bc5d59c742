use reqwest::Method;
use serde::{Deserialize, Serialize};

use crate::{Client, CreateSandbox, Result};

/// A template or a preset in a list.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Summary {
    /// Its name.
    pub name: String,
    /// What it is for.
    #[serde(default)]
    pub description: String,
}

impl Client {
    /// The server's templates.
    #[expect(clippy::missing_errors_doc, reason = "it adds none to those of any call")]
    pub async fn templates(&self) -> Result<Vec<Summary>> {
        self.call(Method::GET, &["api", "sandbox-templates"]).json().await
    }

    /// One template's settings. [Name](CreateSandbox::with_name) them to make a sandbox.
    ///
    /// # Errors
    /// `NotFound` if there is no such template.
    pub async fn template(&self, name: &str) -> Result<CreateSandbox> {
        self.call(Method::GET, &["api", "sandbox-templates", name]).field("sandbox").await
    }
}
