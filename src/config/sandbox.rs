//! What a sandbox is given, and its limits.

use super::{Config, Provider};
use crate::runner::claude::CHOICES;
use crate::{Error, Result};

const LOCALE: &str = "LANG LANGUAGE LC_ALL LC_ADDRESS LC_COLLATE LC_CTYPE LC_IDENTIFICATION \
    LC_MEASUREMENT LC_MESSAGES LC_MONETARY LC_NAME LC_NUMERIC LC_PAPER LC_TELEPHONE LC_TIME";

impl Config {
    /// Refuses, by name, the settings that the provider cannot honour.
    pub(super) fn check_remote(&self) -> Result<()> {
        let has_snapshot = self.boxd.snapshot.is_some() || self.image.is_some();
        let honoured: &[&str] = match self.provider {
            Provider::Local => return Ok(()),
            Provider::Kubernetes => &["allowPrivate", "memory", "cpus", "disk"],
            Provider::ShoreGuard => &["allowPrivate"],
            Provider::Boxd if has_snapshot => &[],
            Provider::Boxd => &["cpus"],
            // Docker has all. For one of the program's own, its capabilities decide.
            _ => &["allowPrivate", "memory", "cpus", "processes", "disk"],
        };
        let others = [("mount", self.mounts.len()), ("allowPrivate", self.private_hosts.len())];
        let others = others.into_iter().filter_map(|(name, count)| (count > 0).then_some(name));
        let mut asked = others.chain(self.limits.names());
        let Some(name) = asked.find(|name| !honoured.contains(name)) else { return Ok(()) };
        let message = format!("the {} provider cannot honour {name:?}", self.provider);
        let remedy = "use the local provider, or leave it out";
        Err(Error::unsupported(format!("{message}; {remedy}")).about(name))
    }

    pub(super) fn passed(&self) -> impl Iterator<Item = (&str, &str)> {
        // An image lacks this machine's locales, and its programs would warn of that.
        let works = |name: &str| {
            self.provider == Provider::Local || LOCALE.split_whitespace().all(|it| it != name)
        };
        self.passed.iter().map(|(name, value)| (*name, &**value)).filter(move |it| works(it.0))
    }
}

/// The caller's variables that a sandbox gets. It is a list of harmless ones, since no list of
/// secret ones could be whole.
pub(super) fn passed_names() -> impl Iterator<Item = &'static str> {
    ["TZ"].into_iter().chain(LOCALE.split_whitespace()).chain(CHOICES)
}
