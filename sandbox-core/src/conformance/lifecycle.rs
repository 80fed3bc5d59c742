//! Cases on making, finding, parking and destroying sandboxes.

use std::time::SystemTime;

use super::{Bench, HEARTBEAT, TIMEOUT, TTL, Verdict, cases, ensure_eq, kind, new_sandbox};
use crate::{Access, Command, ErrorKind, Labels, Persistence, Route, Spec, Status};

async fn wake(bench: &Bench) -> Verdict<Persistence> {
    let survived = bench.provider.wake(&bench.sandbox).await?;
    bench.provider.set_egress(&bench.sandbox, &Access::default()).await?;
    Ok(survived)
}

async fn destroy(bench: &Bench) -> Verdict {
    crate::remote::destroy(&*bench.provider, &bench.sandbox).await?;
    ensure_eq!(bench.provider.inspect(&bench.sandbox.name).await?, None)
}

cases!(
    async fn inspect_finds_a_new_sandbox_with_its_labels(bench: &Bench) -> Verdict {
        let found = bench.provider.inspect(&bench.new.name).await?.ok_or("it was not found")?;
        ensure_eq!(&found.id, &bench.sandbox.id)?;
        ensure_eq!(found.status, Status::Running)?;
        ensure_eq!(&found.labels, &bench.new.labels)
    }

    async fn a_taken_name_is_refused(bench: &Bench) -> Verdict {
        bench.sh("echo mine > file").await?;
        ensure_eq!(kind(bench.provider.create(&bench.new).await), Some(ErrorKind::AlreadyExists))?;
        ensure_eq!(bench.sh("cat file").await?, "mine\n")
    }

    async fn what_cannot_be_enforced_is_refused(bench: &Bench) -> Verdict {
        let (provider, spec) = (&bench.provider, &bench.new.spec);
        let capabilities = provider.capabilities();
        let specs = [spec.clone().with_cpus(u32::MAX), spec.clone().with_gpu(), Spec::default()];
        for spec in specs.into_iter().filter(|spec| capabilities.check_spec(spec).is_err()) {
            let new = new_sandbox(&**provider, spec)?;
            let refusal = kind(provider.create(&new).await);
            if let Some(made) = provider.inspect(&new.name).await? {
                provider.destroy(&made).await?;
                return Err(format!("a sandbox was made for {:?}", new.spec).into());
            }
            ensure_eq!(refusal, Some(ErrorKind::Unsupported))?;
        }
        let host = Access::default().with_host("example.invalid".parse()?);
        if !capabilities.egress_rules {
            let set = provider.set_egress(&bench.sandbox, &host).await;
            ensure_eq!(kind(set), Some(ErrorKind::Unsupported))?;
        }
        if !capabilities.routes {
            let routes = [Route::new("URL", "https://example.invalid")?];
            let opened = provider.open_routes(&bench.sandbox, &routes).await;
            ensure_eq!(kind(opened), Some(ErrorKind::Unsupported))?;
        }
        Ok(())
    }

    async fn list_gives_only_sandboxes_with_all_the_labels(bench: &Bench) -> Verdict {
        let listed = bench.provider.list(&bench.new.labels).await?;
        ensure_eq!(listed.iter().map(|found| &found.id).collect::<Vec<_>>(), [&bench.sandbox.id])?;
        let mut more = bench.new.labels.clone();
        more.insert("absent".to_owned(), "yes".to_owned());
        ensure_eq!(bench.provider.list(&more).await?.len(), 0)
    }

    async fn renew_replaces_the_labels_if_it_claims_to(bench: &Bench) -> Verdict {
        let with = |key: &str| -> Labels {
            let extra = (key.to_owned(), "a b/ü".to_owned());
            bench.new.labels.clone().into_iter().chain([extra]).collect()
        };
        for labels in [with("first"), with("second")] {
            bench.provider.renew(&bench.sandbox, &labels, SystemTime::now() + TTL).await?;
            let found = bench.provider.inspect(&bench.new.name).await?.ok_or("it was not found")?;
            let relabels = bench.provider.capabilities().relabels;
            ensure_eq!(&found.labels, if relabels { &labels } else { &bench.new.labels })?;
        }
        Ok(())
    }

    async fn sandboxes_do_not_share_files(bench: &Bench) -> Verdict {
        bench.sh("touch file ~/file").await?;
        let new = new_sandbox(&*bench.provider, bench.new.spec.clone())?;
        let sandbox = bench.provider.create(&new).await?;
        let other = Bench { new, sandbox, ..bench.clone() };
        let seen = other.sh("ls file ~/file 2> /dev/null; true").await;
        destroy(&other).await?;
        ensure_eq!(seen?, "")
    }

    async fn stop_ends_every_process_and_keeps_files(bench: &Bench) -> Verdict {
        bench.sh(&format!("echo kept > file; echo kept > ~/file; {HEARTBEAT}")).await?;
        let running = bench.start(Command::shell("echo started; sleep 300")).await?;
        bench.provider.stop(&bench.sandbox).await?;
        wake(bench).await?;
        ensure_eq!(tokio::time::timeout(TIMEOUT, running.wait()).await?.is_success(), false)?;
        ensure_eq!(bench.is_beating().await?, false)?;
        ensure_eq!(bench.sh("cat file ~/file").await?, "kept\nkept\n")
    }

    async fn park_keeps_what_wake_reports(bench: &Bench) -> Verdict {
        bench.sh(&format!("echo kept > file; echo kept > ~/file; {HEARTBEAT}")).await?;
        bench.provider.park(&bench.sandbox).await?;
        let survived = wake(bench).await?;
        ensure_eq!(bench.sh("cat file ~/file").await?, "kept\nkept\n")?;
        ensure_eq!(bench.is_beating().await?, survived == Persistence::Processes)
    }

    async fn stop_park_and_wake_can_be_repeated(bench: &Bench) -> Verdict {
        let (provider, sandbox) = (&bench.provider, &bench.sandbox);
        for _ in 0..2 {
            provider.stop(sandbox).await?;
        }
        for _ in 0..2 {
            provider.park(sandbox).await?;
        }
        provider.stop(sandbox).await?;
        provider.wake(sandbox).await?;
        wake(bench).await?;
        ensure_eq!(bench.sh("echo awake").await?, "awake\n")
    }

    async fn destroy_is_confirmed_and_can_be_repeated(bench: &Bench) -> Verdict {
        bench
            .sh("mkdir -p locked/inner && touch locked/inner/file && chmod 500 locked/inner")
            .await?;
        destroy(bench).await?;
        bench.provider.destroy(&bench.sandbox).await?;
        ensure_eq!(bench.provider.list(&bench.new.labels).await?.len(), 0)?;
        ensure_eq!(kind(bench.provider.wake(&bench.sandbox).await), Some(ErrorKind::NotFound))
    }

    async fn destroy_ends_running_commands(bench: &Bench) -> Verdict {
        let running = bench.start(Command::shell("echo started; sleep 300")).await?;
        destroy(bench).await?;
        ensure_eq!(tokio::time::timeout(TIMEOUT, running.wait()).await?.is_success(), false)
    }

    async fn a_stale_id_touches_nothing(bench: &Bench) -> Verdict {
        let mut stale = bench.sandbox.clone();
        stale.id = "0123456789abcdef".into();
        let provider = &bench.provider;
        provider.destroy(&stale).await?;
        ensure_eq!(kind(provider.stop(&stale).await), Some(ErrorKind::NotFound))?;
        let renewed = provider.renew(&stale, &Labels::new(), SystemTime::now() + TTL).await;
        ensure_eq!(kind(renewed), Some(ErrorKind::NotFound))?;
        ensure_eq!(bench.sh("echo intact").await?, "intact\n")
    }

    async fn a_name_taken_again_starts_empty(bench: &Bench) -> Verdict {
        bench.sh("touch file").await?;
        destroy(bench).await?;
        let sandbox = bench.provider.create(&bench.new).await?;
        ensure_eq!(sandbox.id == bench.sandbox.id, false)?;
        let again = Bench { sandbox, ..bench.clone() };
        ensure_eq!(again.sh("ls -A").await?, "")
    }
);
