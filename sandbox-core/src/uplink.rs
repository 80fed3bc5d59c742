use std::ffi::OsString;
use std::fs::File;
use std::io::Read;
use std::path::PathBuf;

use http::Uri;

use crate::{Error, ErrorKind, Result};

const MAX_PEM_BYTES: u64 = 4 << 20;
const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
const END: &str = "-----END CERTIFICATE-----";

/// How the host itself reaches other hosts: a company's proxy and certificates. The default is
/// directly, with the system's certificates. `Debug` hides the proxies, which may hold a password.
#[derive(Clone, Default, Eq, PartialEq, derive_more::Debug)]
#[non_exhaustive]
pub struct ProxyConfig {
    /// The proxy for `http` URLs, as `http://[USER:PASSWORD@]HOST:PORT`. Empty for none.
    #[debug(skip)]
    pub http_proxy: String,
    /// Likewise for `https` URLs.
    #[debug(skip)]
    pub https_proxy: String,
    /// The domains and address ranges that are reached directly, between commas.
    pub no_proxy: String,
    /// PEM files of up to 4 MiB, whose certificates are trusted beside the system's.
    pub certificate_files: Vec<PathBuf>,
}

impl ProxyConfig {
    /// The variables that lead common tools to a file of certificates.
    pub const BUNDLE_VARIABLES: [&str; 7] = [
        "SSL_CERT_FILE",
        "NODE_EXTRA_CA_CERTS",
        "CURL_CA_BUNDLE",
        "REQUESTS_CA_BUNDLE",
        "PIP_CERT",
        "GIT_SSL_CAINFO",
        "CARGO_HTTP_CAINFO",
    ];

    /// Reads `HTTP_PROXY`, `HTTPS_PROXY` and `NO_PROXY`, in either case, and `SSL_CERT_FILE` and
    /// `NODE_EXTRA_CA_CERTS`.
    pub fn from_variables(get: impl Fn(&str) -> Option<OsString>) -> Self {
        let get = |name: &str| get(name).filter(|value| !value.is_empty());
        let text = |name: &str| {
            let value = get(name).or_else(|| get(&name.to_lowercase())).unwrap_or_default();
            value.to_string_lossy().trim().to_owned()
        };
        let files = ["SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS"].into_iter().filter_map(get);
        let mut certificate_files: Vec<_> = files.map(PathBuf::from).collect();
        certificate_files.dedup();
        let [http_proxy, https_proxy, no_proxy] =
            ["HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"].map(text);
        Self { http_proxy, https_proxy, no_proxy, certificate_files }
    }

    /// Checks the proxies' URLs and the certificate files.
    ///
    /// # Errors
    /// `InvalidInput` for a proxy that is no `http` one, and as [`certificates`](Self::certificates).
    pub fn check(&self) -> Result<()> {
        let is_http =
            |url: Uri| url.host().is_some() && matches!(url.scheme_str(), None | Some("http"));
        for (name, url) in [("HTTP_PROXY", &self.http_proxy), ("HTTPS_PROXY", &self.https_proxy)] {
            if !url.is_empty() && !url.parse().is_ok_and(is_http) {
                return Err(Error::invalid(format!(
                    "{name} must be like http://[user:password@]host:port, with the password \
                     percent-encoded; correct it or unset it"
                )));
            }
        }
        self.certificates().map(drop)
    }

    /// The certificates of the files as PEM, without any private key beside them. This blocks.
    ///
    /// # Errors
    /// `Setup` for a file that cannot be read, is too large or has no certificate.
    pub fn certificates(&self) -> Result<String> {
        let mut pem = String::new();
        for path in &self.certificate_files {
            let unusable = |why: &dyn std::fmt::Display| {
                let message = format!(
                    "cannot use the certificates in {}: {why}; check SSL_CERT_FILE and \
                     NODE_EXTRA_CA_CERTS",
                    path.display()
                );
                Error::new(ErrorKind::Setup, message)
            };
            let mut bytes = Vec::new();
            let read =
                File::open(path).and_then(|it| it.take(MAX_PEM_BYTES).read_to_end(&mut bytes));
            if read.map_err(|error| unusable(&error))? as u64 == MAX_PEM_BYTES {
                return Err(unusable(&"it is over 4 MiB"));
            }
            let (text, before) = (String::from_utf8_lossy(&bytes), pem.len());
            for (body, _) in text.split(BEGIN).skip(1).filter_map(|rest| rest.split_once(END)) {
                let lines = [BEGIN].into_iter().chain(body.split_whitespace()).chain([END]);
                pem.extend(lines.flat_map(|line| [line, "\n"]));
            }
            if pem.len() == before {
                return Err(unusable(&"it has none in PEM form"));
            }
        }
        Ok(pem)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_certificates_are_read_and_no_password_is_shown() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let key = "-----BEGIN PRIVATE KEY-----\r\nhunter2\r\n-----END PRIVATE KEY-----";
        std::fs::write(&file, format!("\u{feff}{BEGIN}\r\nAA\r\n\r\n{END}\r\n{key}")).unwrap();
        let uplink = ProxyConfig::from_variables(|name| match name {
            "NODE_EXTRA_CA_CERTS" => Some(file.path().into()),
            "https_proxy" => Some("socks5://u:hunter2@proxy.test:1".into()),
            _ => None,
        });
        assert_eq!(uplink.certificates().unwrap(), format!("{BEGIN}\nAA\n{END}\n"));
        let said = format!("{uplink:?} {}", uplink.check().unwrap_err());
        assert!(said.contains("HTTPS_PROXY must be") && !said.contains("hunter2"), "{said}");
    }
}
