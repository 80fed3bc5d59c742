//! Installs the plugin in a Paperclip server on this machine, or repairs it.

use std::os::unix::fs::symlink;
use std::path::Path;
use std::{fs, io};

use http::Method;
use sandlease_sandbox_core::{Error, ErrorKind, Result, SecretString};
use serde_json::json;

use crate::api::Api;

const ID: &str = "sandlease.sandbox-provider";
const FILES: [(&str, &str); 4] = [
    ("manifest.js", include_str!("../plugin/manifest.js")),
    ("package.json", include_str!("../plugin/package.json")),
    ("ui/index.js", include_str!("../plugin/ui/index.js")),
    ("worker.js", include_str!("../plugin/worker.js")),
];

/// Writes the plugin into `folder`, with a link to the `sandlease` at `executable`. Then it has the
/// server at `url` load that afresh, and turns its environments on. The token must be an instance
/// admin's, unless the server is in `local_trusted` mode.
///
/// A plugin that was running is restarted, which ends the runs in its sandboxes.
///
/// # Errors
/// `Storage` if the folder cannot be written. `Unavailable` if the server refuses a step.
pub async fn install(
    url: &str,
    token: Option<&SecretString>,
    folder: &Path,
    executable: &Path,
) -> Result<()> {
    let api = Api::new(url, token)?;
    let call = async |method: Method, path: &str, body| {
        api.call(method.clone(), path, body).await.map_err(|error| {
            let message = format!("Paperclip at {url} failed {method} /api/{path} ({error}); check its URL, the key and its log");
            Error::new(ErrorKind::Unavailable, message)
        })
    };
    let plugins = call(Method::GET, "plugins", None).await?;
    let folder = write(folder, executable).map_err(|error| {
        let message = format!("cannot write the plugin to {}: {error}", folder.display());
        Error::new(ErrorKind::Storage, message)
    })?;
    let plugin = format!("plugins/{ID}");
    // Only a new install reads the manifest again, in whatever state it was. Its settings stay.
    if plugins.as_array().into_iter().flatten().any(|it| it["pluginKey"] == ID) {
        call(Method::DELETE, &plugin, None).await?;
    }
    let package = json!({"packageName": folder, "isLocalPath": true});
    call(Method::POST, "plugins/install", Some(package)).await?;
    let switch = json!({"enableEnvironments": true});
    call(Method::PATCH, "instance/settings/experimental", Some(switch)).await?;
    // Only for a company with saved settings may the worker ask, by itself, whether an agent is gone.
    for company in call(Method::GET, "companies", None).await?.as_array().into_iter().flatten() {
        let settings = json!({"companyId": company["id"], "configJson": {}});
        call(Method::POST, &format!("{plugin}/config"), Some(settings)).await?;
    }
    Ok(())
}

fn write(folder: &Path, executable: &Path) -> io::Result<String> {
    fs::create_dir_all(folder.join("ui"))?;
    FILES.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?;
    let link = folder.join("sandlease");
    let _ = fs::remove_file(&link);
    symlink(executable, link)?;
    Ok(folder.canonicalize()?.to_string_lossy().into_owned())
}
