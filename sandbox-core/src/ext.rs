use std::path::Path;

use async_trait::async_trait;
use bytes::Bytes;

use crate::{Captured, Command, Result, Sandbox, SandboxProvider};

/// Shortcuts that every provider gets from its `exec`. Cancelling one kills its command.
#[async_trait]
pub trait SandboxProviderExt: SandboxProvider {
    /// Runs a command with no input and collects its output.
    ///
    /// # Errors
    /// As `exec` and [`Execution::capture`](crate::Execution::capture). A command that fails is
    /// no error.
    async fn output(&self, sandbox: &Sandbox, command: Command) -> Result<Captured> {
        self.exec(sandbox, command).await?.capture(Bytes::new()).await
    }

    /// Writes a file whole or not at all, readable by its owner only, making its folders. A
    /// relative path is taken from the workspace.
    ///
    /// # Errors
    /// As `exec`, and `CommandFailed` if the file could not be written.
    async fn upload(&self, sandbox: &Sandbox, path: &Path, content: Bytes) -> Result<()> {
        // The size tells a cut connection from the end of the input.
        const SCRIPT: &str = r#"mkdir -p "${1%/*}/" && part=$(mktemp "${1%/*}/.upload.XXXXXX") || exit
            cat > "$part" && [ "$(wc -c < "$part")" -eq "$2" ] && [ ! -d "$1" ] &&
                mv -f "$part" "$1" && exit
            rm -f "$part"; printf 'cannot write %s\n' "$1" >&2; exit 1"#;
        let path = Path::new(&sandbox.workspace).join(path);
        let command = Command::shell(SCRIPT).arg(path).arg(content.len().to_string());
        self.exec(sandbox, command).await?.capture(content).await?.into_stdout().map(drop)
    }

    /// Reads a file of up to 64 MiB. A relative path is taken from the workspace.
    ///
    /// # Errors
    /// As [`output`](Self::output), and `CommandFailed` if the file could not be read.
    async fn download(&self, sandbox: &Sandbox, path: &Path) -> Result<Vec<u8>> {
        let command = Command::new("cat").arg(Path::new(&sandbox.workspace).join(path));
        self.output(sandbox, command).await?.into_stdout()
    }
}

impl<P: SandboxProvider + ?Sized> SandboxProviderExt for P {}
