//! The agent's settings that are JSON themselves: its MCP servers and its answer's schema.

use std::{collections::BTreeMap, fmt, path::Path};

use serde_json::Value;

use super::{Config, file};
use crate::{Error, Result};

/// Their settings may hold secrets, so `Debug` shows only their names.
#[derive(Clone, Default)]
pub(super) struct McpServers(pub(super) BTreeMap<String, Value>);

impl fmt::Debug for McpServers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.0.keys()).finish()
    }
}

impl Config {
    /// Adds the servers of an `.mcp.json`, given as its path or as its text, of up to 1 MiB.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) unless it is a JSON object with `mcpServers`.
    pub fn with_mcp_config(mut self, file_or_json: &str) -> Result<Self> {
        self.add_mcp_servers(&file_or_json.into(), Path::new("")).map(|()| self)
    }

    /// Sets [`json_schema`](Self::json_schema) from a file's path, or from text.
    ///
    /// # Errors
    /// [`Config`](crate::ErrorKind::Config) unless it is a JSON object.
    pub fn with_json_schema(mut self, file_or_json: &str) -> Result<Self> {
        self.json_schema = Some(self.object(&file_or_json.into(), Path::new(""))?);
        Ok(self)
    }

    pub(super) fn add_mcp_servers(&mut self, given: &Value, base: &Path) -> Result<()> {
        if let Some(all) = given.as_array() {
            return all.iter().try_for_each(|it| self.add_mcp_servers(it, base));
        }
        let object = self.object(given, base)?;
        let servers =
            object["mcpServers"].as_object().filter(|it| it.values().all(Value::is_object));
        let wrong = || Error::config(r#"expected {"mcpServers": {"NAME": {…}}}, as in .mcp.json"#);
        self.mcp_servers.0.extend(servers.ok_or_else(wrong)?.clone());
        Ok(())
    }

    /// An object, its text, or the path of a file that holds it.
    pub(super) fn object(&self, given: &Value, base: &Path) -> Result<Value> {
        let parse = |json: &str| {
            serde_json::from_str(json).map_err(|it| Error::config(format!("not valid JSON ({it})")))
        };
        let value = match given.as_str().map(str::trim) {
            Some(json) if json.starts_with(['{', '[']) => parse(json)?,
            Some(path) => {
                let path = self.host_path(path, base);
                file::read(&path)
                    .and_then(|it| parse(&it))
                    .map_err(|it| it.within(path.display()))?
            }
            None => given.clone(),
        };
        let wrong = || Error::config("expected a JSON object, or the path of a file with one");
        Some(value).filter(Value::is_object).ok_or_else(wrong)
    }
}
