use derive_setters::Setters;
use serde::{Deserialize, Serialize};

use crate::labels::value_fault;
use crate::{Error, ErrorKind};

/// Whom a sandbox works for. Every field is optional.
///
/// The ids tell sandboxes apart. The two names only make a sandbox's name
/// readable: they are not part of its hash.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize, Setters)]
#[setters(prefix = "with_", into, strip_option)]
#[non_exhaustive]
pub struct Identity {
    /// The company's id.
    pub company: Option<String>,
    /// Shown in a sandbox's name in place of the company's id.
    pub company_name: Option<String>,
    /// The agent's id.
    pub agent: Option<String>,
    /// Shown in a sandbox's name in place of the agent's id.
    pub agent_name: Option<String>,
    /// The issue's id.
    pub issue: Option<String>,
    /// The run's id.
    pub run: Option<String>,
}

impl Identity {
    /// Checks that every provider can store each field as a label's value.
    ///
    /// # Errors
    /// If an id is empty, or any field is over 253 bytes or has a control character.
    pub fn check(&self) -> Result<(), Error> {
        let ids = [
            ("company id", &self.company),
            ("agent id", &self.agent),
            ("issue id", &self.issue),
            ("run id", &self.run),
        ];
        let names = [("company name", &self.company_name), ("agent name", &self.agent_name)];
        let refuse = |message| Err(Error::new(ErrorKind::InvalidIdentity, message));

        if let Some((field, _)) = ids.iter().find(|(_, id)| id.as_deref() == Some("")) {
            return refuse(format!("the {field} is empty; give a value or leave it out"));
        }
        for (field, value) in ids.into_iter().chain(names) {
            if let Some(fault) = value.as_deref().and_then(value_fault) {
                return refuse(format!("the {field} {fault}"));
            }
        }
        Ok(())
    }
}
