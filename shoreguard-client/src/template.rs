use std::collections::BTreeMap;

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

/// The settings of a ready-made sandbox.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Template {
    /// Its image, or nothing for the gateway's default.
    pub image: String,
    /// Whether it has a GPU.
    pub gpu: bool,
    /// The credential providers it attaches.
    pub providers: Vec<String>,
    /// The presets it applies.
    pub presets: Vec<String>,
    /// The variables it sets.
    pub environment: BTreeMap<String, String>,
}

impl Template {
    /// A sandbox of this name with these settings.
    pub fn to_sandbox(&self, name: impl Into<String>) -> CreateSandbox {
        let new = CreateSandbox::new(name).with_image(&self.image);
        let new = if self.gpu { new.with_gpu() } else { new };
        let new = self.providers.iter().fold(new, CreateSandbox::with_provider);
        let new = self.presets.iter().fold(new, CreateSandbox::with_preset);
        self.environment.iter().fold(new, |new, (key, value)| new.with_env(key, value.as_str()))
    }
}

impl Client {
    /// The server's templates.
    ///
    /// # Errors
    /// If the server cannot be reached or refuses the key.
    pub async fn templates(&self) -> Result<Vec<Summary>> {
        self.call(Method::GET, &["api", "sandbox-templates"]).json().await
    }

    /// One template's settings.
    ///
    /// # Errors
    /// `NotFound` if there is none of this name.
    pub async fn template(&self, name: &str) -> Result<Template> {
        self.call(Method::GET, &["api", "sandbox-templates", name]).field("sandbox").await
    }
}
