//! Brings a machine to a state from any other.
//!
//! Each of these looks, takes one step and looks again, since a machine also wakes and sleeps by
//! itself, and what boxd reports may be stale.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sandlease_sandbox_core::Persistence;

use super::{HOME, WORKSPACE};
use crate::{ErrorKind, Exec, Machine, MachineInfo, Result, State};

pub(super) const READY_TIME: Duration = Duration::from_secs(120);
const CONFIRM_TIME: Duration = Duration::from_secs(60);
const FLUSH_TIME: Duration = Duration::from_secs(30);
/// Traffic from outside wakes a parked machine, which should then go back to sleep.
const PARKED_SUSPEND: Duration = Duration::from_secs(30);
const PARKED_HIBERNATE: Duration = Duration::from_secs(4 * 3600);
/// Longer than `PARKED_SUSPEND`, which tells a held machine from a parked one.
const SUSPEND_AFTER_ALARM: Duration = Duration::from_secs(60);

const PROBE: &str = include_str!("probe.sh");
const ALARM: &str = include_str!("alarm.pl");

/// Whether a command would reach it, if need be by waking it.
pub(super) fn is_on(info: &MachineInfo) -> bool {
    matches!(info.state, State::Running | State::Suspended | State::Hibernated)
}

pub(super) fn has_alarm(info: &MachineInfo) -> bool {
    is_on(info) && info.auto_suspend.is_some_and(|after| after > PARKED_SUSPEND)
}

/// Has the machine end its commands' processes after this long, and then sleep. boxd's idle timers
/// alone would not do, as any traffic of those processes puts them off.
pub(super) async fn set_alarm(machine: &Machine, after: Option<Duration>) -> Result<()> {
    let seconds = after.map_or(0, |after| after.as_secs().max(1)).to_string();
    let alarm = Exec::new(["perl", "-e", ALARM, &seconds]).with_timeout(FLUSH_TIME);
    // A failure part way must leave `has_alarm` true of any machine that has one.
    if let Some(after) = after {
        machine.set_auto_suspend(Some(after + SUSPEND_AFTER_ALARM)).await?;
    }
    machine.output(&alarm, &[]).await?;
    if after.is_none() {
        machine.set_auto_suspend(None).await?;
    }
    machine.set_auto_hibernate(after.map(|after| after + PARKED_HIBERNATE)).await
}

/// Makes the machine ready for commands, with its idle timers off.
pub(super) async fn wake(machine: &Machine) -> Result<Persistence> {
    let (booted, held) = (&AtomicBool::new(false), &AtomicBool::new(false));
    let step = |info: MachineInfo| async move {
        match info.state {
            State::Running if !held.load(Relaxed) => {
                machine.set_auto_suspend(None).await?;
                machine.set_auto_hibernate(None).await?;
                held.store(true, Relaxed);
            }
            State::Running => {
                let probe = Exec::new(["sh", "-c", PROBE, "sh", HOME, WORKSPACE]);
                let output = machine.output(&probe.with_timeout(CONFIRM_TIME), &[]).await;
                // The probe may have noted a new boot before its answer was lost.
                let said = output.inspect_err(|_| booted.store(true, Relaxed))?.stdout;
                if said.starts_with(b"no-workspace") {
                    let message = format!("the folder {WORKSPACE} cannot be made; check the image");
                    return Err(crate::Error::new(ErrorKind::Failed, message));
                }
                let same = said.ends_with(b"same-boot\n") && !booted.load(Relaxed);
                return Ok(Some(if same { Persistence::Processes } else { Persistence::Files }));
            }
            State::Suspended => machine.resume().await?,
            State::Hibernated => machine.wake().await?,
            State::Stopped => {
                machine.start().await?;
                booted.store(true, Relaxed);
            }
            State::Failed => return Err(machine.broken()),
            _ => {}
        }
        Ok(None)
    };
    machine.watch("ready", READY_TIME, step).await
}

/// Powers the machine off, which ends root's processes and containers too.
pub(super) async fn stop(machine: &Machine) -> Result<()> {
    let asked = &AtomicBool::new(false);
    let step = |info: MachineInfo| async move {
        match info.state {
            // Before we have asked, `stopped` may be stale.
            State::Stopped | State::Failed if asked.load(Relaxed) => return Ok(Some(())),
            State::Suspended => machine.resume().await?,
            State::Hibernated => machine.wake().await?,
            State::Stopping | State::Destroying | State::Migrating => {}
            _ => {
                if info.state == State::Running {
                    flush(machine).await;
                }
                match machine.stop().await {
                    Err(error) if error.kind() != ErrorKind::Conflict => return Err(error),
                    _ => asked.store(true, Relaxed),
                }
            }
        }
        Ok(None)
    };
    machine.watch("stopped", CONFIRM_TIME, step).await
}

/// boxd promises no clean shutdown. A machine that cannot even flush must still be stopped.
async fn flush(machine: &Machine) {
    let sync = Exec::new(["sync"]).with_timeout(FLUSH_TIME);
    let flushed =
        crate::machine::poll("it did not flush", FLUSH_TIME, || machine.output(&sync, &[]));
    if let Err(error) = flushed.await {
        tracing::warn!(%error, "the last edits may be lost");
    }
}

/// Suspends the machine, once it is up if it is still starting.
pub(super) async fn park(machine: &Machine) -> Result<()> {
    let step = |info: MachineInfo| async move {
        match info.state {
            State::Running => {
                machine.set_auto_suspend(Some(PARKED_SUSPEND)).await?;
                machine.set_auto_hibernate(Some(PARKED_HIBERNATE)).await?;
                machine.suspend().await.map(|()| None)
            }
            State::Suspended | State::Hibernated | State::Stopped | State::Failed => Ok(Some(())),
            _ => Ok(None),
        }
    };
    machine.watch("suspended", READY_TIME, step).await
}

/// Deletes the machine, and waits until boxd no longer knows it. It asks before it looks, as a
/// look may miss a young machine.
pub(super) async fn delete(machine: &Machine) -> Result<()> {
    match crate::machine::poll("it was not deleted", CONFIRM_TIME, || machine.delete()).await {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let machine = &Machine { second_looks: 0, ..machine.clone() };
    let step = |info: MachineInfo| async move {
        if info.state != State::Destroying {
            machine.delete().await?;
        }
        Ok(None)
    };
    match machine.watch("deleted", CONFIRM_TIME, step).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        other => other,
    }
}
