use std::time::Duration;

use http::{Extensions, HeaderName, HeaderValue, Method, Uri};
use secrecy::{ExposeSecret, SecretString};

use crate::{Error, ProxyConfig, Result, Target};

/// A loopback URL inside the sandbox that leads to one upstream, with a credential added on
/// the host. Only the listed endpoints are forwarded.
#[derive(Clone, Debug, Default, derive_setters::Setters)]
#[setters(prefix = "with_", generate = false)]
#[non_exhaustive]
pub struct Route {
    /// The variable that holds the loopback URL inside the sandbox.
    pub url_variable: String,
    /// The upstream's base URL. Its path, if any, goes in front of each request's.
    pub upstream: Uri,
    /// The methods and whole paths that are forwarded. `*` stands for a segment or a part of one.
    pub endpoints: Vec<(Method, String)>,
    /// Those that never are, in any letter case, whatever `endpoints` says.
    pub denied: Vec<(Method, String)>,
    /// If set, requests must bear a random token, which the sandbox gets in this variable.
    pub token_variable: Option<String>,
    /// If set, requests must bear this token, which the holder hands over itself.
    pub token: Option<SecretString>,
    /// If set, the only headers that pass: first in, then out.
    pub passed_headers: Option<(Vec<HeaderName>, Vec<HeaderName>)>,
    /// If set, bodies are held whole, within these bounds. Otherwise they are streamed.
    pub bounds: Option<Bounds>,
    /// The headers that the host adds, marked sensitive so that `Debug` hides them.
    pub added_headers: Vec<(HeaderName, HeaderValue)>,
    /// If set, this is a [forward](Self::forward) from that port inside.
    pub forwarded_port: Option<u16>,
    /// How the host reaches the upstream. A lease puts its own here.
    #[setters(generate)]
    pub uplink: ProxyConfig,
    /// What other crates attach for whoever serves the route, such as a meter.
    pub extensions: Extensions,
}

/// The limits of a [`Route`] that holds bodies whole.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub struct Bounds {
    /// The largest body, each way.
    pub max_bytes: usize,
    /// How long the upstream has to answer.
    pub timeout: Duration,
}

impl Route {
    /// A route to `upstream` that forwards nothing until it is given endpoints.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) unless `upstream` is an `http` or
    /// `https` URL with no user and no query. The message does not repeat it, as it may hold a
    /// password.
    pub fn new(url_variable: impl Into<String>, upstream: &str) -> Result<Self> {
        let url_variable = url_variable.into();
        let upstream = upstream.trim().parse().ok().filter(is_base_url).ok_or_else(|| {
            Error::invalid(format!(
                "the URL for {url_variable} must be like https://host[:port][/path], \
                 with no user, password or query"
            ))
        })?;
        Ok(Self { url_variable, upstream, ..Self::default() })
    }

    /// Reads `[PORT:]HOST:PORT`: a port on the sandbox's loopback whose bytes go, unread, to a TCP
    /// service that the host can reach. The port inside is by default the service's own.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for any other text, or a port inside that
    /// is below 1024.
    pub fn forward(text: &str) -> Result<Self> {
        let own = text.trim().split_once(':').and_then(|(port, to)| Some((port.parse().ok()?, to)));
        let target = Target::parse(own.map_or(text.trim(), |it| it.1), 0).ok();
        let target = target.filter(|it| it.port() != 0).ok_or_else(|| {
            Error::invalid("write a forward as [PORT:]HOST:PORT, like localhost:5432")
        })?;
        let port = own.map_or(target.port(), |it| it.0);
        if port < 1024 {
            let message = format!("a sandbox has no port below 1024; write it like 8080:{target}");
            return Err(Error::invalid(message));
        }
        Ok(Self { forwarded_port: Some(port), ..Self::new("", &format!("http://{target}"))? })
    }

    /// Forwards requests with this method and this whole path.
    #[must_use]
    pub fn with_endpoint(mut self, method: Method, path: impl Into<String>) -> Self {
        self.endpoints.push((method, path.into()));
        self
    }

    /// Adds this header on the host, in place of any credential that the sandbox sent.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `value` cannot be a header's.
    pub fn with_credential(mut self, header: HeaderName, value: &SecretString) -> Result<Self> {
        let mut value = HeaderValue::from_str(value.expose_secret()).map_err(|_| {
            Error::invalid("the credential holds a line break or control character; copy it again")
        })?;
        value.set_sensitive(true);
        self.added_headers.push((header, value));
        Ok(self)
    }
}

fn is_base_url(url: &Uri) -> bool {
    matches!(url.scheme_str(), Some("http" | "https"))
        && url.query().is_none()
        && url.authority().is_some_and(|authority| {
            let host = authority.host();
            // `Uri` takes any text for a port, and a client would then dial the default one.
            let plain = authority.as_str() == host || authority.port().is_some();
            plain && !host.is_empty() && !authority.as_str().contains('@')
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forward_has_its_own_port_or_the_services() {
        let read =
            |text| Route::forward(text).map(|it| (it.forwarded_port, it.upstream.to_string()));
        assert_eq!(read("DB:5432").unwrap(), (Some(5432), "http://db:5432/".into()));
        assert_eq!(read(" 8080:[::1]:80").unwrap(), (Some(8080), "http://[::1]:80/".into()));
        for text in ["db", "db:80", "5432", "5432:db", "1:2:3:4", "*.a.test:5432", "70000:db:5432"]
        {
            assert!(read(text).is_err(), "{text}");
        }
    }

    #[test]
    fn an_upstream_that_is_no_base_url_is_refused_without_echoing_it() {
        for url in ["a.com", "ftp://a", "https://u:hunter2@a:1", "http://a?k=hunter2", "http://a:x"]
        {
            let error = Route::new("URL", url).unwrap_err();
            assert!(!error.to_string().contains("hunter2"));
        }
        assert!(Route::new("URL", "http://[::1]:8080/prefix/").is_ok());
    }
}
