//! The double of Bedrock, Vertex and Foundry.

use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::double::Double;
use crate::python;

/// A proxy that answers for the clouds' hosts, and for their logins at `login.test`.
///
/// It ends when dropped, or with this process. This crate's README has its rules.
#[derive(Debug)]
pub struct Clouds {
    url: String,
    double: Double,
    folder: TempDir,
}

impl Clouds {
    /// Every secret that it takes or hands out holds this. Alone, it is a good key of any kind.
    pub const MARK: &str = "cloud-marker-31c9";

    /// Starts one whose model is the Messages API at `model_url`.
    pub fn start(model_url: &str) -> Self {
        let folder = tempfile::Builder::new().prefix("sandlease-peer-").tempdir().unwrap();
        let (double, hello) = Double::start("clouds_double", folder.path(), &[model_url]);
        Self { url: hello["url"].as_str().unwrap().to_owned(), double, folder }
    }

    /// For `HTTPS_PROXY`. It also serves a gateway's calls, as Foundry, and tokens at `/token`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// The authority behind its certificate.
    pub fn ca(&self) -> PathBuf {
        self.folder.path().join("ca.pem")
    }

    /// Plays `logged_out`, `not_enabled`, `wrong_region`, `throttled` or `throttled_in_stream`.
    pub fn play(&mut self, fault: &str) {
        self.double.ask(&json!(fault));
    }

    /// Each request's `host`, `path`, `headers` and `status`, oldest first.
    pub fn journal(&self) -> Vec<Value> {
        python::read_journal(&self.folder.path().join("journal"))
    }
}
