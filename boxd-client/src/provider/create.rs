//! A create that ends with one ready, confined machine, or with none.

use std::time::{Duration, Instant};

use sandlease_sandbox_core::remote::{discard, found, refused, taken, unsure};
use sandlease_sandbox_core::{Error, ErrorKind, NewSandbox, Result};

use super::timer::{self, Timer};
use super::{egress, own_labels, power};
use crate::{Client, CreateMachine, Egress, ErrorKind as Cause, Machine, MachineInfo};

/// For this long, boxd may answer NOT_FOUND for a machine that it has made.
pub(super) const YOUNG: Duration = Duration::from_secs(60);
const ATTEMPTS: u32 = 3;
pub(super) const PAUSE: Duration = Duration::from_millis(500);

pub(super) async fn make(client: &Client, new: &NewSandbox) -> Result<MachineInfo> {
    let request = request(new).map_err(Error::nothing_made)?;
    // With the name known to be free, a machine that has it and our labels later is ours.
    if found(client.machine(new.name.as_str()).get().await).map_err(refused)?.is_some() {
        return Err(taken(&new.name));
    }
    let timer = Timer::until(new.deadline);
    let info = send(client, new, &request).await?;
    let machine = client.machine(&info.id);
    let born = Instant::now();
    let start = async || {
        if info.delete_at.is_none() || !timer.is_in_time() {
            timer::set(&machine, new.deadline).await?;
        }
        confine(&machine, new).await?;
        power::wake(&machine).await
    };
    let error = loop {
        match start().await {
            Ok(_) => return Ok(info),
            Err(error) if error.kind() == Cause::NotFound && born.elapsed() < YOUNG => {}
            Err(error) => break error,
        }
        tokio::time::sleep(PAUSE).await;
    };
    Err(discard(&new.name, error, power::delete(&machine)).await)
}

fn request(new: &NewSandbox) -> Result<CreateMachine> {
    let mut request = CreateMachine::new(new.name.as_str())
        .isolated()
        .without_ssh()
        .with_auto_suspend(None)
        .with_labels(new.labels.clone())
        .with_egress(Egress::Blocked);
    request = new.spec.image.iter().fold(request, CreateMachine::with_snapshot);
    request = new.spec.cpus.into_iter().fold(request, CreateMachine::with_vcpu);
    request.check()?;
    if !Timer::until(new.deadline).is_in_time() {
        let message = "the lease would end within a second; give it a later expiry";
        return Err(Error::new(ErrorKind::InvalidInput, message));
    }
    Ok(request)
}

/// Names are unique, so sending again after a lost reply cannot make a second machine.
async fn send(client: &Client, new: &NewSandbox, request: &CreateMachine) -> Result<MachineInfo> {
    let mut attempt = 0;
    loop {
        attempt += 1;
        let request = request.clone().with_delete_after(Timer::until(new.deadline).after);
        let error = match client.create(&request).await {
            Ok(info) => return Ok(info),
            Err(error) if attempt > 1 || error.is_transient() => error,
            Err(error) if error.kind() == Cause::Protocol => error,
            Err(error) if error.kind() == Cause::AlreadyExists => return Err(taken(&new.name)),
            Err(error) => return Err(refused(error)),
        };
        let left = found(client.machine(new.name.as_str()).get().await);
        match left.map_err(|error| unsure(&new.name, error))? {
            Some(info) if is_ours(&info, new) => return Ok(info),
            Some(info) if info.labels.is_empty() && !new.labels.is_empty() => {
                let message = format!(
                    "machine {} has no labels, as when a server ignores them and its reply is \
                     lost; if it is new, delete it in boxd",
                    new.name
                );
                return Err(Error::new(ErrorKind::AlreadyExists, message));
            }
            Some(_) => return Err(taken(&new.name)),
            None if error.is_transient() && attempt < ATTEMPTS => tokio::time::sleep(PAUSE).await,
            // An earlier attempt made it, and it cannot be seen yet.
            None if error.kind() == Cause::AlreadyExists && PAUSE * attempt < YOUNG => {
                tokio::time::sleep(PAUSE).await;
            }
            None => return Err(unsure(&new.name, error)),
        }
    }
}

fn is_ours(info: &MachineInfo, new: &NewSandbox) -> bool {
    // Without labels, nothing tells our machine from a stranger's.
    !new.labels.is_empty() && new.labels.iter().all(|(key, it)| info.labels.get(key) == Some(it))
}

/// Corrects what a restore inherited or an old server ignored, without waiting for the boot.
async fn confine(machine: &Machine, new: &NewSandbox) -> crate::Result<()> {
    let step = |info: MachineInfo| async move {
        if !info.isolated {
            let message = "this boxd server did not isolate it; use a newer server";
            return Err(crate::Error::new(Cause::Unsupported, message));
        }
        let relabel = async {
            match own_labels(info.labels.clone()) == new.labels {
                true => Ok(()),
                false => machine.set_labels(&new.labels).await,
            }
        };
        let leave_networks = async {
            if info.networks.is_empty() || machine.set_networks(Vec::new()).await?.is_empty() {
                return Ok(());
            }
            let message = "boxd kept it on its snapshot's networks; use a snapshot that has none";
            Err(crate::Error::new(Cause::Unsupported, message))
        };
        tokio::try_join!(leave_networks, egress::enforce(machine, &info, &Egress::Blocked), relabel)
            .map(|_| Some(()))
    };
    machine.watch("confined", power::READY_TIME, step).await
}
