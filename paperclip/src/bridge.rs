//! The callback bridge's preset.

use sandlease_gate::Bridge;
use sandlease_sandbox_core::{Error, ErrorKind, Result, SecretString};

/// Paperclip's names and routes, for a [`Bridge`].
pub trait BridgePreset: Sized {
    /// A bridge to Paperclip, in `PAPERCLIP_API_URL` and `PAPERCLIP_API_KEY`, with its routes for
    /// agents but for those that [need a person's word](Self::with_opt_in).
    ///
    /// # Errors
    /// As [`Bridge::new`].
    fn paperclip(upstream: &str, token: &SecretString) -> Result<Self>;

    /// Adds one of Paperclip's groups: `github-credentials`, `email`, `hiring` or `interactions`.
    ///
    /// # Errors
    /// `InvalidInput` for any other name.
    fn with_opt_in(self, group: &str) -> Result<Self>;
}

impl BridgePreset for Bridge {
    fn paperclip(upstream: &str, token: &SecretString) -> Result<Self> {
        let upstream = upstream.trim().trim_end_matches('/');
        Self::new(upstream.strip_suffix("/api").unwrap_or(upstream), token)?
            .with_variables("PAPERCLIP_API_URL", "PAPERCLIP_API_KEY")?
            .with_run_header("x-paperclip-run-id")?
            .with_opt_in("default")
    }

    fn with_opt_in(self, group: &str) -> Result<Self> {
        let group = group.to_ascii_lowercase();
        let lines = include_str!("routes.txt").lines().filter_map(|line| line.split_once(' '));
        let routes: Vec<_> = lines.filter(|(name, _)| *name == group && *name != "#").collect();
        if routes.is_empty() {
            let message = "the groups are github-credentials, email, hiring and interactions";
            return Err(Error::new(ErrorKind::InvalidInput, message));
        }
        let bridge = match &*group {
            "github-credentials" => self.with_header("x-paperclip-github-capability")?,
            _ => self,
        };
        routes.into_iter().try_fold(bridge, |bridge, (_, route)| bridge.with_route(route))
    }
}
