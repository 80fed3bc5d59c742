//! A create that ends with a running pod that is cut off, or with none.

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::api::PostParams;
use sandlease_sandbox_core::remote::{destroy, discard, refused, taken, unsure};
use sandlease_sandbox_core::{Error, ErrorKind, NewSandbox, Result, Sandbox, Status};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::cluster::error;
use crate::{KubernetesProvider, pod};

/// For an image whose own user cannot be had.
const USER: u32 = 1000;
const LISTEN: &str = include_str!("listen.pl");
/// A large image can take this long to pull.
const START_TIME: Duration = Duration::from_secs(600);

impl KubernetesProvider {
    pub(crate) async fn make(&self, new: &NewSandbox) -> Result<Sandbox> {
        self.capabilities.check_spec(&new.spec)?;
        let image = new.spec.image.as_deref().filter(|it| !it.is_empty()).ok_or_else(|| {
            let message = "name an image, such as one built from sandlease's Containerfile";
            refused(Error::new(ErrorKind::InvalidInput, message))
        })?;
        self.deny_all().await.map_err(refused)?;
        // Only its node knows the image's user, and refuses root or one that has no number.
        match self.start(new, image, None).await {
            Err(error) if error.to_string().contains("has runAsNonRoot and image") => {
                self.start(new, image, Some(USER)).await
            }
            started => started,
        }
    }

    async fn start(&self, new: &NewSandbox, image: &str, user: Option<u32>) -> Result<Sandbox> {
        let mut sandbox = match self.add(self.settings.sandbox(new, image, user)).await {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => return Err(taken(&new.name)),
            Err(error) if error.may_have_made() => return Err(unsure(&new.name, error)),
            added => added.map_err(refused)?,
        };
        let ready = async {
            let placed = json!(self.until(&sandbox, "PodScheduled").await?);
            let resources = &placed["spec"]["containers"][0]["resources"];
            self.prove_cut_off(&sandbox, self.settings.restricted(image, LISTEN, user), resources)
                .await?;
            let disk = resources["limits"]["ephemeral-storage"].as_str();
            if let Some(size) = disk.filter(|_| new.spec.limits.disk.is_none()) {
                tracing::warn!(
                    "the cluster gives a pod {size} of disk, and past that its work is lost; set `disk` for more"
                );
            }
            if user.is_none() { self.relay.link_home(&sandbox).await } else { Ok(()) }
        };
        if let Err(error) = ready.await {
            return Err(discard(&new.name, error, destroy(self, &sandbox)).await);
        }
        sandbox.status = Status::Running;
        Ok(sandbox)
    }

    pub(crate) async fn add(&self, pod: Value) -> Result<Sandbox> {
        let invalid = |why: String| Error::new(ErrorKind::InvalidInput, why).nothing_made();
        let pod: Pod = serde_json::from_value(pod).map_err(|it| invalid(it.to_string()))?;
        let added = self.cluster.pods().await?.create(&PostParams::default(), &pod).await;
        let added = added.map_err(|refusal| match &refusal {
            kube::Error::Api(status) if status.code < 500 => error(refusal).nothing_made(),
            _ => error(refusal),
        })?;
        pod::describe(&added).ok_or_else(|| Error::new(ErrorKind::Unavailable, "the pod has no id"))
    }

    /// Waits until a pod has the condition `kind`, or shows that it never will.
    pub(crate) async fn until(&self, sandbox: &Sandbox, kind: &str) -> Result<Pod> {
        let start = Instant::now();
        loop {
            let pod = self.cluster.find(sandbox).await?;
            if let Some(error) = self.obstacle(&pod, start.elapsed()) {
                return Err(error);
            } else if pod::condition(&pod, kind).is_some_and(|it| it.status == "True") {
                return Ok(pod);
            }
            sleep((start.elapsed() / 10).clamp(Duration::from_millis(100), Duration::from_secs(2)))
                .await;
        }
    }

    fn obstacle(&self, pod: &Pod, waited: Duration) -> Option<Error> {
        use ErrorKind::{InvalidInput, Unavailable};
        if pod::status(pod) == Status::Deleting {
            return Some(Error::new(ErrorKind::Unavailable, pod::ended(pod).to_string()));
        }
        let unplaced = pod::condition(pod, "PodScheduled").filter(|it| it.status == "False");
        let container = pod.status.as_ref().and_then(|it| it.container_statuses.as_ref()?.first());
        let state = container.and_then(|it| it.state.clone()).unwrap_or_default();
        let waiting = state.waiting.unwrap_or_default();
        let (reason, said) =
            (waiting.reason.unwrap_or_default(), waiting.message.unwrap_or_default());
        let crash = state.terminated.or(container.and_then(|it| it.last_state.clone()?.terminated));
        let fault = |kind, what: &str, advice| Some(Error::new(kind, format!("{what}; {advice}")));
        if let Some(it) = unplaced.filter(|_| waited > self.settings.schedule_timeout) {
            let what = format!("no node takes it ({})", it.message.as_deref().unwrap_or_default());
            fault(Unavailable, &what, "change its node selector or requests, or let it wait longer")
        } else if reason.contains("Image") {
            let what = format!("its image cannot be pulled ({said})");
            fault(InvalidInput, &what, "check the name and the pull secrets")
        } else if crash.is_some() || reason.ends_with("Error") {
            let said = crash.and_then(|it| it.message).unwrap_or(said);
            let what = format!("its container did not start ({said})");
            fault(InvalidInput, &what, "its image needs Perl, as in the Containerfile")
        } else if waited > START_TIME {
            fault(Unavailable, "it did not start in 10 minutes", "see `kubectl get events`")
        } else {
            None
        }
    }
}
