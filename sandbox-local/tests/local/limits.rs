//! As root these get cgroups where the machine has any, and as an ordinary user the watchdog.

use sandlease_sandbox_core::{Exceeded, Limits};

use super::*;

const MIB: u64 = 1 << 20;

pub(super) fn small() -> Limits {
    let mut limits = Limits::default();
    (limits.memory, limits.processes, limits.disk) = (Some(128 * MIB), Some(40), Some(32 * MIB));
    limits.cpus = Some(1);
    limits
}

fn limited() -> (TempDir, Leases) {
    leases_with(|builder| builder.with_limits(small()))
}

/// Each hog stops by itself at a few times its limit, and then waits to be ended.
#[tokio::test]
async fn a_hog_ends_its_own_sandbox_and_keeps_its_files() {
    let (memory, disk) = (Exceeded::Memory(128 * MIB), Exceeded::Disk(32 * MIB));
    let (_folder, leases) = limited();
    let beside = leases.acquire(LeaseRequest::default()).await.unwrap();
    for (hog, exceeded) in [
        (r#"perl -e 'push @a, "x" x 1e6 for 1..400; sleep 60'"#, memory),
        (r#"for i in 1 2 3 4 5 6; do perl -e '$a = "x"; $a x= 5e7; sleep 60' & done"#, memory),
        ("for i in $(seq 100); do sleep 60 & done", Exceeded::Processes(40)),
        ("head -c 100M /dev/zero > big", disk),
        ("head -c 100M /dev/zero > /tmp/big", disk),
        ("fallocate -l 100M ~/big", disk),
        ("exec 3> gone; rm gone; head -c 100M /dev/zero >&3", disk),
        ("mkdir many; cd many; seq 12000 | xargs touch", disk),
    ] {
        let lease = leases.acquire(LeaseRequest::default()).await.unwrap();
        let script = format!("echo edit > work; {hog}\nexec sleep 60");
        let ended = lease.output(Command::shell(script)).await.unwrap();
        assert!(!ended.ending.is_success(), "{hog}");
        assert_eq!(lease.exceeded().await, Some(exceeded), "{hog}");

        lease.restart().await.unwrap();
        assert_eq!(sh(&lease, "touch more; sleep 0.2; cat work").await, "edit\n", "{hog}");
        assert_eq!(lease.exceeded().await, None, "{hog}");
        lease.release().await.unwrap();
    }
    assert_eq!(
        (sh(&beside, "echo alive").await, beside.exceeded().await),
        ("alive\n".into(), None)
    );
}

#[tokio::test]
async fn shared_pages_cached_files_and_hard_links_count_once() {
    let (_folder, leases) = limited();
    let lease = leases.acquire(LeaseRequest::default()).await.unwrap();
    let script = r#"perl -e '$a = "x"; $a x= 5e7; fork; fork; fork; sleep 1'
        head -c 20M /dev/zero > a; ln a b; for i in $(seq 9); do head -c 8M a > c; sync c; rm c; done"#;
    sh(&lease, script).await;
    assert_eq!(lease.exceeded().await, None);
}

#[tokio::test]
async fn by_default_tmp_is_on_disk_and_no_call_can_take_the_whole_disk() {
    let (folder, lease) = lease().await;
    assert_eq!(sh(&lease, "stat -c %d /tmp . | uniq | wc -l").await, "1\n");
    assert_eq!(sh(&lease, "cat /proc/self/oom_score_adj").await, "1000\n");
    assert_eq!(
        sh(
            &lease,
            "touch /dev/x 2> /dev/null; touch /dev/shm/x; ls /dev/x /dev/shm/x 2> /dev/null; true"
        )
        .await,
        "/dev/shm/x\n"
    );
    // A pipe has no space to take, so that a broken filter does no harm.
    let free = rustix::fs::statvfs(folder.path()).map(|it| it.f_bavail * it.f_frsize).unwrap();
    let call = format!("perl -e 'syscall({}, 1, 0, 0, {free}); print $! + 0'", libc::SYS_fallocate);
    assert_eq!(sh(&lease, &call).await, libc::ENOSPC.to_string());
}

#[tokio::test]
async fn the_cpu_limit_holds_and_no_cgroup_is_left() {
    let (folder, leases) = limited();
    let lease = leases.acquire(LeaseRequest::default()).await.unwrap();
    let list = folder.path().join(lease.sandbox().name.as_str()).join("cgroups");
    let groups = fs::read_to_string(list).unwrap_or_default();
    let read = |name| groups.lines().find_map(|it| fs::read_to_string(format!("{it}/{name}")).ok());
    let cpus = match read("cpu.max").or(read("cpu.cfs_quota_us")) {
        Some(quota) => quota.split_whitespace().next().unwrap().parse::<u32>().unwrap() / 100_000,
        None => sh(&lease, "nproc").await.trim().parse().unwrap(),
    };
    assert_eq!(cpus, 1);
    lease.release().await.unwrap();
    assert_eq!(groups.lines().find(|group| fs::exists(group).unwrap()), None);
}
