//! Paperclip seeds a sandbox with Claude Code's settings or Codex's home, secrets and all. Those are
//! taken out of the archive here, so that they never reach the sandbox's disk.

use std::io::{self, Read};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandlease_runner::Credential;
use secrecy::ExposeSecret;
use serde_json::Value;

use super::wire::{Answer, Fault};
use super::{Params, Variables};

pub(super) const OPENAI_KEY: &str = "OPENAI_API_KEY";
pub(super) const OPENAI_URL: &str = "OPENAI_BASE_URL";
/// Among the variables, this says that Codex has a provider of its own, which is left as it is.
pub(super) const OWN_PROVIDER: &str = "model_provider";
const ARCHIVES: [&str; 2] = ["config-seed-upload.tar", "codex/home-upload.tar"];
/// Settings that hold a secret, or a command that prints one.
const SECRET_KEYS: [&str; 5] =
    ["env", "apiKeyHelper", "awsAuthRefresh", "awsCredentialExport", "otelHeadersHelper"];

/// If this command uploads the seed, cleans its input. Gives the variables that were in it.
pub(super) fn clean(params: &mut Params) -> Answer<Option<Variables>> {
    let mut uploads = params.args.iter().flatten().filter(|it| it.contains("base64 -d"));
    let is_upload = uploads.any(|it| ARCHIVES.iter().any(|name| it.contains(name)));
    let Some(input) = params.stdin.as_mut().filter(|_| is_upload) else { return Ok(None) };
    let archive = BASE64_STANDARD.decode(input.trim()).map_err(io::Error::other);
    let cleaned = archive.and_then(|it| clean_archive(&it));
    let (archive, variables) = cleaned.map_err(|_| {
        Fault::new(
            "the agent's settings cannot be checked for secrets; keep their folder under 3 MiB",
        )
    })?;
    *input = BASE64_STANDARD.encode(archive);
    Ok(Some(variables))
}

fn clean_archive(archive: &[u8]) -> io::Result<(Vec<u8>, Variables)> {
    let (mut cleaned, mut variables) = (tar::Builder::new(Vec::new()), Variables::new());
    let mut key_file = None;
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        let (path, mut header, mut content) =
            (entry.path()?.into_owned(), entry.header().clone(), Vec::new());
        if entry.read_to_end(&mut content)? as u64 != entry.size() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let name = path.strip_prefix(".").unwrap_or(&path).to_str().unwrap_or_default();
        if name.ends_with("credentials.json") {
            let login = Credential::of_login(&serde_json::from_slice(&content).unwrap_or_default());
            let secrets = login.iter().flat_map(|(token, _)| token.variables());
            variables.extend(secrets.map(|(name, it)| (name.into(), it.expose_secret().into())));
            continue;
        } else if name == "settings.json" {
            let mut settings: serde_json::Map<_, _> =
                serde_json::from_slice(&content).unwrap_or_default();
            let env = settings.get("env").and_then(Value::as_object).into_iter().flatten();
            variables
                .extend(env.filter_map(|(name, it)| Some((name.clone(), it.as_str()?.to_owned()))));
            settings.retain(|key, _| !SECRET_KEYS.contains(&key.as_str()));
            content = Value::from(settings).to_string().into();
            header.set_size(content.len() as u64);
        } else if name == "auth.json"
            && let Some(key) = serde_json::from_slice::<Value>(&content)?[OPENAI_KEY].as_str()
        {
            variables.insert(OPENAI_KEY.into(), key.into());
            key_file = Some((header, path, content));
            continue;
        } else if name == "config.toml" {
            let config: toml::Table = toml::from_slice(&content).unwrap_or_default();
            for (name, key) in [(OPENAI_URL, "openai_base_url"), (OWN_PROVIDER, OWN_PROVIDER)] {
                let value = config.get(key).and_then(|it| it.as_str()).filter(|it| *it != "openai");
                variables.extend(value.map(|it| (name.into(), it.into())));
            }
        }
        cleaned.append_data(&mut header, path, &content[..])?;
    }
    if let Some((mut header, path, content)) =
        key_file.filter(|_| variables.contains_key(OWN_PROVIDER))
    {
        cleaned.append_data(&mut header, path, &content[..])?;
    }
    Ok((cleaned.into_inner()?, variables))
}
