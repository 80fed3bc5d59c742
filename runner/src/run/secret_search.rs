//! Keeps a preparation's secrets out of its output, and looks for them in what it wrote.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};
use sandlease_sandbox_core::{Command, Lease, SecretString};
use secrecy::ExposeSecret;

use crate::Result;

/// A shorter value, such as `1` or `true`, is in too many files to be a secret.
const MIN_BYTES: usize = 6;
const FILES_IN_MESSAGE: usize = 5;
const ESCAPED_IN_URLS: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Each variable's name, with the texts that give its value away.
#[derive(Default)]
pub(super) struct Secrets(Vec<(String, Vec<String>)>);

impl Secrets {
    pub(super) fn add(&mut self, name: &str, value: &SecretString) {
        // The other lines of a key file, such as its first, are the same in every one.
        let lines = value.expose_secret().lines().rev().map(str::trim);
        let value = lines.max_by_key(|line| line.len()).unwrap_or_default();
        let login = value.split_once("://").and_then(|(_, rest)| rest.rsplit_once('@'));
        let password = login.and_then(|(login, _)| login.rsplit(':').next());
        let password = password.map(|it| percent_decode_str(it).decode_utf8_lossy());
        let plain = [value].into_iter().chain(password.as_deref());
        let forms = plain.filter(|it| it.len() >= MIN_BYTES).flat_map(|text| {
            let escaped = utf8_percent_encode(text, ESCAPED_IN_URLS).to_string();
            [text.to_owned(), escaped].into_iter().chain(in_base64(text.as_bytes()))
        });
        self.0.push((name.to_owned(), forms.collect()));
    }

    pub(super) fn mask(&self, text: &str) -> String {
        let forms = self.0.iter().flat_map(|(_, forms)| forms);
        forms.fold(text.to_owned(), |text, form| text.replace(form, "***"))
    }

    /// Says where a secret is, if one is in anything that has changed `since` a time of [`now`].
    pub(super) async fn find(&self, lease: &Lease, since: &str) -> Result<Option<String>> {
        for (name, forms) in self.0.iter().filter(|(_, forms)| !forms.is_empty()) {
            let search = Command::shell(include_str!("secret_search.sh")).arg(since);
            let search = search.arg(lease.capabilities().confines.to_string());
            let found = lease.exec(search).await?.capture(forms.join("\n")).await?.into_stdout()?;
            let found = self.mask(&String::from_utf8_lossy(&found));
            let mut files: Vec<_> = found.split_terminator('\0').collect();
            files.sort_unstable();
            files.dedup();
            files.truncate(FILES_IN_MESSAGE);
            if !files.is_empty() {
                return Ok(Some(format!(
                    "the preparation left the value of {name} in {files:?}, where the agent could \
                     read it; have the command remove that, or if it is no secret, give it as env"
                )));
            }
        }
        Ok(None)
    }
}

pub(super) async fn now(lease: &Lease) -> Result<String> {
    // A file's change time may lag the clock by a tick.
    let now = lease.output(Command::shell("date +%s.%N; sleep 0.011")).await?.into_stdout()?;
    Ok(String::from_utf8_lossy(&now).trim().to_owned())
}

/// What base64 makes of these bytes at each of the three places that they can have in a longer
/// text, as in `user:token`. Characters that depend on their neighbours are left out.
fn in_base64(bytes: &[u8]) -> impl Iterator<Item = String> {
    let whole_groups = |rest: &[u8]| BASE64_STANDARD_NO_PAD.encode(&rest[..rest.len() / 3 * 3]);
    (0..3).map(move |skipped| whole_groups(&bytes[skipped..])).filter(|it| it.len() >= 8)
}
