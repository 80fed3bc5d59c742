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
        // The image may have its own, so only one that is named must be here.
        for (name, path) in [("claude", &self.claude), ("codex", &self.codex)] {
            path.as_ref().map(|_| self.find_agent(name)).transpose()?;
        }
        for (name, path) in self.all_programs() {
            builder = builder.with_program(name, path);
        }
        Ok(builder.build()?)
    }
}
