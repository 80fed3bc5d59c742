//! Paperclip seeds a sandbox with the server user's Claude Code settings, secrets and all. They are
//! taken out of the archive here, so that they never reach the sandbox's disk.

use std::io::{self, Read};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use sandlease_runner::Credential;
use secrecy::ExposeSecret;
use serde_json::Value;

use super::wire::{Answer, Fault};
use super::{Params, Variables};

const ARCHIVE: &str = "config-seed-upload.tar";
/// Settings that hold a secret, or a command that prints one.
const SECRET_KEYS: [&str; 5] =
    ["env", "apiKeyHelper", "awsAuthRefresh", "awsCredentialExport", "otelHeadersHelper"];

/// If this command uploads the seed, cleans its input. Gives the variables that were in it.
pub(super) fn clean(params: &mut Params) -> Answer<Option<Variables>> {
    let is_upload =
        params.args.iter().flatten().any(|it| it.contains(ARCHIVE) && it.contains("base64 -d"));
    let Some(input) = params.stdin.as_mut().filter(|_| is_upload) else { return Ok(None) };
    let archive = BASE64_STANDARD.decode(input.trim()).map_err(io::Error::other);
    let cleaned = archive.and_then(|it| clean_archive(&it));
    let (archive, variables) = cleaned.map_err(|_| {
        Fault::new("Claude Code's settings cannot be checked for secrets; keep them and CLAUDE.md under 3 MiB")
    })?;
    *input = BASE64_STANDARD.encode(archive);
    Ok(Some(variables))
}

fn clean_archive(archive: &[u8]) -> io::Result<(Vec<u8>, Variables)> {
    let (mut cleaned, mut variables) = (tar::Builder::new(Vec::new()), Variables::new());
    for entry in tar::Archive::new(archive).entries()? {
        let mut entry = entry?;
        let (path, mut header, mut content) =
            (entry.path()?.into_owned(), entry.header().clone(), Vec::new());
        if entry.read_to_end(&mut content)? as u64 != entry.size() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let name = path.file_name().and_then(|it| it.to_str()).unwrap_or_default();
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
        }
        cleaned.append_data(&mut header, path, &content[..])?;
    }
    Ok((cleaned.into_inner()?, variables))
}
