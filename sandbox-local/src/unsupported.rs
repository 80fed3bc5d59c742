//! Lets a program that names the local provider build on any Unix.

use sandlease_sandbox_core::{
    Capabilities, Command, Error, ErrorKind, Execution, Labels, NewSandbox, Result, Sandbox,
    SandboxName, SandboxProvider, async_trait,
};

use crate::LocalBuilder;

/// The bubblewrap provider, which cannot be built on this system.
#[derive(Debug)]
pub enum LocalProvider {}

impl LocalProvider {
    pub(crate) fn open(builder: LocalBuilder) -> Result<Self> {
        drop((builder.folder, builder.location, builder.network));
        let message = "the local provider needs Linux; use a Linux VM, or a remote provider";
        Err(Error::new(ErrorKind::Unsupported, message))
    }
}

#[async_trait]
impl SandboxProvider for LocalProvider {
    fn capabilities(&self) -> &Capabilities {
        match *self {}
    }
    async fn create(&self, _: &NewSandbox) -> Result<Sandbox> {
        match *self {}
    }
    async fn inspect(&self, _: &SandboxName) -> Result<Option<Sandbox>> {
        match *self {}
    }
    async fn list(&self, _: &Labels) -> Result<Vec<Sandbox>> {
        match *self {}
    }
    async fn exec(&self, _: &Sandbox, _: Command) -> Result<Execution> {
        match *self {}
    }
    async fn stop(&self, _: &Sandbox) -> Result<()> {
        match *self {}
    }
    async fn destroy(&self, _: &Sandbox) -> Result<()> {
        match *self {}
    }
}
