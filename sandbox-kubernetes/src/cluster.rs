//! The cluster's pods, errors and exec in our terms.

use std::error::Error as _;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use futures::{SinkExt, StreamExt};
use k8s_openapi::api::core::v1::Pod;
use kube::api::{AttachParams, DeleteParams, Patch, PatchParams, Preconditions, Request};
use kube::{Api, Client, Config, Resource};
use sandlease_sandbox_core::durable::Transport;
use sandlease_sandbox_core::{
    Ending, Error, ErrorKind, Execution, Result, Sandbox, Status, async_trait,
};
use serde_json::{Value, json};
use tokio::sync::Mutex;

use crate::pod;

/// A message's first byte names its stream.
const STDIN: u8 = 0;
const STDOUT: u8 = 1;
const STATUS: u8 = 3;
/// Longer than the pauses between the relay's pings.
const READ_TIME: Duration = Duration::from_secs(90);
const RENEW_EARLY: Duration = Duration::from_secs(30);

#[derive(derive_more::Debug)]
#[debug("Cluster({:?})", config.cluster_url)]
pub(crate) struct Cluster {
    config: Config,
    /// Made on first use, as that needs a runtime and may run the kubeconfig's login program.
    client: Mutex<Option<Client>>,
    has_connected: AtomicBool,
}

pub(crate) fn error(error: kube::Error) -> Error {
    use ErrorKind::{AlreadyExists, Denied, InvalidInput, NotFound, Unavailable};
    let (kind, message) = match &error {
        kube::Error::Api(status) => {
            let said = status.message.trim();
            let (kind, advice) = match status.code {
                403 if said.contains("exceeded quota") => {
                    (Unavailable, "raise the quota, lower the limits or remove sandboxes")
                }
                403 if said.contains(" cannot ") => {
                    (Denied, "bind the Role in sandlease's rbac.yaml to that user")
                }
                401 => (Denied, "log in to the cluster again"),
                404 => (NotFound, "check the namespace"),
                409 => (AlreadyExists, "use another name"),
                400 | 403 | 422 => (InvalidInput, "change the pod's settings"),
                _ => (Unavailable, "try again"),
            };
            (kind, format!("Kubernetes answered: {said}; {advice}"))
        }
        kube::Error::Auth(why) => {
            (Denied, format!("cannot log in to the cluster ({why}); try `kubectl get pods`"))
        }
        _ => {
            let cause = std::iter::successors(error.source(), |it| (*it).source()).last();
            let cause = cause.map_or_else(|| error.to_string(), ToString::to_string);
            (Unavailable, format!("cannot reach the cluster ({cause}); try `kubectl get pods`"))
        }
    };
    Error::new(kind, message).with_source(error)
}

impl Cluster {
    pub(crate) fn new(mut config: Config) -> Self {
        config.read_timeout = Some(READ_TIME);
        Self { config, client: Mutex::default(), has_connected: AtomicBool::new(false) }
    }

    pub(crate) async fn client(&self) -> Result<Client> {
        let mut known = self.client.lock().await;
        // It renews a login program's token by itself, but not its certificate.
        let soon = SystemTime::now() + RENEW_EARLY;
        match known
            .as_ref()
            .filter(|it| it.valid_until().is_none_or(|end| soon < SystemTime::from(end)))
        {
            Some(client) => Ok(client.clone()),
            None => Ok(known.insert(Client::try_from(self.config.clone()).map_err(error)?).clone()),
        }
    }

    pub(crate) async fn pods(&self) -> Result<Api<Pod>> {
        self.client().await.map(Api::default_namespaced)
    }

    pub(crate) async fn find(&self, sandbox: &Sandbox) -> Result<Pod> {
        let found = self.pods().await?.get_opt(sandbox.name.as_str()).await.map_err(error)?;
        found.filter(|pod| pod.metadata.uid.as_deref() == Some(&sandbox.id)).ok_or_else(|| {
            let message =
                format!("pod {} was deleted or evicted, and its files are gone", sandbox.name);
            Error::new(ErrorKind::NotFound, message)
        })
    }

    pub(crate) async fn find_running(&self, sandbox: &Sandbox) -> Result<Pod> {
        let pod = self.find(sandbox).await?;
        if pod::status(&pod) == Status::Deleting { Err(pod::ended(&pod)) } else { Ok(pod) }
    }

    pub(crate) async fn annotate(&self, sandbox: &Sandbox, annotations: Value) -> Result<()> {
        self.find(sandbox).await?;
        let patch = json!({"metadata": {"uid": sandbox.id, "annotations": annotations}});
        let (pods, name) = (self.pods().await?, sandbox.name.as_str());
        pods.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.map_err(error)?;
        Ok(())
    }

    pub(crate) async fn delete(&self, name: &str, uid: &str, grace_secs: u32) -> Result<()> {
        let only_it = Preconditions { uid: Some(uid.to_owned()), resource_version: None };
        let options = DeleteParams::background().grace_period(grace_secs).preconditions(only_it);
        match self.pods().await?.delete(name, &options).await {
            // 409 says that the name has passed to another.
            Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
            deleted => deleted.map(drop).map_err(error),
        }
    }
}

#[async_trait]
impl Transport for Cluster {
    async fn open(&self, sandbox: &Sandbox, argv: &[&str]) -> Result<Execution> {
        let options = AttachParams::default().container(pod::CONTAINER).stdin(true).stderr(false);
        let path = Pod::url_path(&(), Some(&self.config.default_namespace));
        let request = Request::new(path).exec(sandbox.name.as_str(), argv.to_vec(), &options);
        let attach = async {
            // An exec goes by name alone.
            self.find_running(sandbox).await?;
            // `Api::exec` would send input in messages of 4 KiB, which is several times slower.
            let request = request.map_err(|it| error(kube::Error::BuildRequest(it)))?;
            self.client().await?.connect(request).await.map_err(error)
        };
        let connection = attach.await.map_err(|error| match error.kind() {
            // An API server that has just restarted does not know the roles yet.
            ErrorKind::Denied if self.has_connected.load(Relaxed) => {
                Error::new(ErrorKind::Unavailable, error.to_string())
            }
            _ => error,
        })?;
        self.has_connected.store(true, Relaxed);
        let (mut input, mut output) = connection.into_stream().split();
        Ok(Execution::over_connection(
            |mut stdin| async move {
                while let Some(bytes) = stdin.chunk().await
                    && input.send([&[STDIN], &bytes[..]].concat().into()).await.is_ok()
                {
                }
            },
            |stdout, _| async move {
                while let Some(Ok(message)) = output.next().await {
                    let bytes = if message.is_binary() { message.into_data() } else { continue };
                    match bytes.first() {
                        Some(&STDOUT) => _ = stdout.write(bytes.slice(1..)).await,
                        Some(&STATUS) if bytes.len() > 1 => break,
                        _ => {}
                    }
                }
                Ending::Lost
            },
        ))
    }
}
