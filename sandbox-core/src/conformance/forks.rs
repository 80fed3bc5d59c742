//! Cases on snapshots and their forks. Each case's own sandbox becomes the snapshot.

use super::{Bench, HEARTBEAT, Verdict, cases, ensure_eq, kind, new_sandbox, require};
use crate::{Access, Command, ErrorKind, remote};

const FILL: &str = "mkdir d; echo 1 > d/a; echo 2 > b; echo 3 > ~/c";
const EDIT: &str = "rm -r d; echo x > b; echo y >> ~/c; echo z > new";
const READ: &str = "cat d/a b ~/c new 2> /dev/null; true";

async fn freeze(bench: &Bench, script: &str) -> Verdict<String> {
    require(bench.provider.capabilities().forks, "it does not claim forks")?;
    let said = bench.sh(script).await?;
    bench.provider.stop(&bench.sandbox).await?;
    bench.provider.snapshot(&bench.sandbox).await?;
    Ok(said)
}

/// Gives `check` a fork that is destroyed afterwards.
async fn in_fork<T, F>(snapshot: &Bench, check: impl FnOnce(Bench) -> F) -> Verdict<T>
where
    F: Future<Output = Verdict<T>>,
{
    let provider = &*snapshot.provider;
    let mut new = new_sandbox(provider, snapshot.new.spec.clone())?;
    new.fork_of = Some(provider.inspect(&snapshot.new.name).await?.ok_or("no snapshot was found")?);
    let sandbox = provider.create(&new).await?;
    let fork = Bench { new, sandbox: sandbox.clone(), ..snapshot.clone() };
    let checked = match provider.set_egress(&sandbox, &Access::default()).await {
        Ok(()) => check(fork).await,
        Err(error) => Err(error.into()),
    };
    remote::destroy(provider, &sandbox).await?;
    checked
}

cases!(
    /// Times count in whole seconds, which is all that an image keeps.
    async fn a_fork_has_the_snapshots_files_with_their_modes_and_times(bench: &Bench) -> Verdict {
        let look = "stat -c '%a %u %Y %F' d d/a b link ~/c; cat link ~/c";
        let vary = "ln -s d/a link; chmod 750 d/a; chmod 400 ~/c; touch -d @1000000000.9 d d/a ~/c";
        let before = freeze(bench, &format!("{FILL}; {vary}; {look}")).await?;
        ensure_eq!(in_fork(bench, |fork| async move { fork.sh(look).await }).await?, before)
    }

    async fn a_forks_writes_reach_no_other_fork_and_not_the_snapshot(bench: &Bench) -> Verdict {
        freeze(bench, FILL).await?;
        let beside = in_fork(bench, |reader| async move {
            let edit =
                |writer: Bench| async move { writer.sh(EDIT).await.and(reader.sh(READ).await) };
            in_fork(bench, edit).await
        });
        ensure_eq!(beside.await?, "1\n2\n3\n")?;
        ensure_eq!(in_fork(bench, |later| async move { later.sh(READ).await }).await?, "1\n2\n3\n")
    }

    async fn no_process_of_the_snapshot_runs_in_a_fork(bench: &Bench) -> Verdict {
        freeze(bench, HEARTBEAT).await?;
        in_fork(bench, |fork| async move {
            fork.stdout(Command::new("cat").arg("beats")).await?;
            ensure_eq!(fork.is_beating().await?, false)
        })
        .await
    }

    async fn a_fork_keeps_its_files_over_stop_and_wake(bench: &Bench) -> Verdict {
        freeze(bench, FILL).await?;
        in_fork(bench, |fork| async move {
            fork.sh(EDIT).await?;
            fork.provider.stop(&fork.sandbox).await?;
            fork.provider.wake(&fork.sandbox).await?;
            ensure_eq!(fork.sh(READ).await?, "x\n3\ny\nz\n")
        })
        .await
    }

    async fn a_snapshot_and_its_fork_are_each_found_by_their_own_labels(bench: &Bench) -> Verdict {
        freeze(bench, FILL).await?;
        in_fork(bench, |fork| async move {
            for Bench { provider, new, sandbox, .. } in [bench, &fork] {
                let listed = provider.list(&new.labels).await?;
                let found = listed.iter().map(|it| (&it.name, &it.id, &it.labels));
                ensure_eq!(Vec::from_iter(found), [(&new.name, &sandbox.id, &new.labels)])?;
            }
            Ok(())
        })
        .await
    }

    async fn a_destroyed_snapshot_is_gone(bench: &Bench) -> Verdict {
        freeze(bench, FILL).await?;
        // A caller repeats a call whose answer was lost.
        bench.provider.snapshot(&bench.sandbox).await?;
        in_fork(bench, |fork| async move { fork.sh("true").await }).await?;
        remote::destroy(&*bench.provider, &bench.sandbox).await?;
        ensure_eq!(bench.provider.list(&bench.new.labels).await?, [])
    }

    async fn a_snapshot_is_unsupported_unless_forks_are_claimed(bench: &Bench) -> Verdict {
        bench.provider.stop(&bench.sandbox).await?;
        let refusal = kind(bench.provider.snapshot(&bench.sandbox).await);
        let forks = bench.provider.capabilities().forks;
        ensure_eq!(refusal, (!forks).then_some(ErrorKind::Unsupported))
    }
);
