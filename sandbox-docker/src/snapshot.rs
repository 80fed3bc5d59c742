//! A snapshot is an image that takes its container's place, under the same name, id and labels. So
//! a sweep finds it as it would the container, even if the commit outlived its caller.

use std::collections::HashMap;
use std::time::Duration;

use backon::Retryable;
use bollard::Docker;
use bollard::models::{ContainerConfig, ImageInspect};
use bollard::query_parameters::{
    CommitContainerOptions, InspectImageOptions, ListImagesOptions, RemoveImageOptions,
};
use sandlease_sandbox_core::remote::found;
use sandlease_sandbox_core::{Error, ErrorKind, Result, Sandbox, SandboxName};

use crate::engine::{Engine, describe};

/// Each image's tag is its sandbox's name.
const REPOSITORY: &str = "localhost/sandlease-snapshot";
/// The label with the id of the container that was committed.
const ORIGIN: &str = "sandlease.snapshot";
/// The engine answers only once it has copied every file.
const COPY_TIME: Duration = Duration::from_secs(3600);

pub(crate) struct Image {
    pub(crate) id: String,
    pub(crate) sandbox: Sandbox,
}

impl Image {
    fn of(id: String, name: &str, mut labels: HashMap<String, String>) -> Option<Self> {
        let origin = labels.remove(ORIGIN)?;
        Some(Self { id, sandbox: describe(name, origin, labels, "exited")? })
    }
}

impl Engine {
    fn patient(&self) -> Docker {
        self.docker.clone().with_timeout(COPY_TIME)
    }

    pub(crate) async fn inspect_image(&self, name: &str) -> Result<Option<ImageInspect>> {
        found(self.answer(self.docker.inspect_image(name, None::<InspectImageOptions>).await))
    }

    pub(crate) async fn image(&self, name: &SandboxName) -> Result<Option<Image>> {
        let image = self.inspect_image(&format!("{REPOSITORY}:{name}")).await?;
        Ok(image.and_then(|it| Image::of(it.id?, name.as_str(), it.config?.labels?)))
    }

    pub(crate) async fn image_of(&self, sandbox: &Sandbox) -> Result<Image> {
        let image = self.image(&sandbox.name).await?.filter(|it| it.sandbox.id == sandbox.id);
        image.ok_or_else(|| {
            let message = format!("the image of {} is gone; remove its lease", sandbox.name);
            Error::new(ErrorKind::NotFound, message)
        })
    }

    pub(crate) async fn snapshots(&self) -> Result<Vec<Sandbox>> {
        let filters = Some(HashMap::from([("label".to_owned(), vec![ORIGIN.to_owned()])]));
        let options = ListImagesOptions { filters, ..Default::default() };
        let list = || async { self.answer(self.docker.list_images(Some(options.clone())).await) };
        // Podman fails the listing if any image is removed meanwhile.
        let is_race = |error: &Error| error.to_string().contains("image not known");
        let listed = list.retry(backon::ConstantBuilder::new()).when(is_race).await?;
        let sandboxes = listed.into_iter().filter_map(|image| {
            let mut tags = image.repo_tags.iter();
            let name = tags.find_map(|it| it.strip_prefix(REPOSITORY)?.strip_prefix(':'))?;
            Some(Image::of(image.id, name, image.labels)?.sandbox)
        });
        Ok(sandboxes.collect())
    }

    /// Gives the size of the image's own layer.
    pub(crate) async fn commit(&self, sandbox: &Sandbox) -> Result<u64> {
        if found(self.image_of(sandbox).await)?.is_none() {
            let options = CommitContainerOptions {
                container: Some(sandbox.id.to_string()),
                repo: Some(REPOSITORY.to_owned()),
                tag: Some(sandbox.name.to_string()),
                changes: Some(format!("LABEL {ORIGIN}={}", sandbox.id)),
                ..Default::default()
            };
            let config = ContainerConfig::default();
            self.answer(self.patient().commit_container(options, config).await)?;
        }
        let image = self.image_of(sandbox).await?;
        self.remove_container(sandbox).await?;
        let layers = self.answer(self.docker.image_history(&image.id).await)?;
        Ok(layers.first().and_then(|it| it.size.try_into().ok()).unwrap_or(0))
    }

    pub(crate) async fn remove_image(&self, sandbox: &Sandbox) -> Result<()> {
        if found(self.image_of(sandbox).await)?.is_none() {
            return Ok(());
        }
        // Its parent is the user's, even if it has no tag.
        let options = Some(RemoveImageOptions { noprune: true, ..Default::default() });
        let tag = format!("{REPOSITORY}:{}", sandbox.name);
        found(self.answer(self.patient().remove_image(&tag, options, None).await)).map(drop)
    }
}
