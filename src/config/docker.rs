//! The settings of the Docker provider.

use crate::runner::settings::key;
use crate::runner::settings::kinds::word;

sandlease_runner::declare_settings! {
    /// Which Docker or Podman engine makes the containers.
    DockerConfig {
        /// Is told how far the pull of an image has come. At its end the text is empty.
        pub progress: Option<fn(&str)>,
    }
    /// Its address, in place of the one that its own command would find.
    host: Option<String> => [key("dockerHost", word("URL"))];
}

#[cfg(feature = "docker")]
impl super::Config {
    pub(super) fn docker_provider(&self) -> crate::Result<crate::docker::DockerProvider> {
        use crate::docker::{DockerBuilder, DockerProvider, find_host};
        let host = self.docker.host.clone().map_or_else(find_host, Ok)?;
        let mut builder = DockerProvider::builder(host).with_network(self.network.clone());
        builder = builder.with_state_dir(self.state()?.join("programs"));
        builder = self.docker.progress.into_iter().fold(builder, DockerBuilder::with_progress);
        for (name, path) in &self.programs {
            builder = builder.with_program(name, path);
        }
        match self.find_claude() {
            Ok(claude) => builder = builder.with_program("claude", claude),
            Err(error) if self.claude.is_some() => return Err(error),
            // The image may have its own.
            Err(_) => {}
        }
        Ok(builder.build()?)
    }
}
