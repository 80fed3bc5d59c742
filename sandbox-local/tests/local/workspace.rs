use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use sandlease_sandbox_local::Mount;

use super::*;

async fn copy_of(leases: &Leases, source: impl AsRef<Path>) -> Lease {
    let mut request = LeaseRequest::default();
    request.source = Some(source.as_ref().into());
    leases.acquire(request).await.unwrap()
}

async fn assert_lies_at(lease: &Lease, path: &str) {
    assert_eq!(lease.sandbox().workspace, path);
    let said = sh(lease, "touch made; pwd -P; cd /workspace; pwd -P; ls").await;
    assert_eq!(said, format!("{path}\n{path}\nmade\n"));
}

#[tokio::test]
async fn the_workspace_lies_at_its_host_path_unless_the_sandbox_needs_that() {
    let (_folder, leases) = leases_with(|builder| builder);
    for source in ["/home/me/my code", "/tmp/repo", "/home/agent/repo", "/opt/repo"] {
        assert_lies_at(&copy_of(&leases, source).await, source).await;
    }
    let taken = "/ /home /home/agent /tmp /opt /usr/src/app /etc/nixos /var/tmp/repo /dev/shm/repo \
                 /workspace /workspace/repo /a/../usr /a:b relative";
    for source in taken.split(' ').map(OsStr::new).chain([OsStr::from_bytes(b"/caf\xe9")]) {
        assert_lies_at(&copy_of(&leases, source).await, "/workspace").await;
    }
}

#[tokio::test]
async fn a_link_that_the_agent_plants_on_the_way_does_not_redirect_the_workspace() {
    let outside = tempfile::tempdir().unwrap();
    fs::set_permissions(outside.path(), fs::Permissions::from_mode(0o777)).unwrap();
    let (_folder, leases) = leases_with(|builder| builder);
    for top in ["/tmp/a", "/home/agent/a"] {
        let source = format!("{top}/b/repo");
        let lease = copy_of(&leases, &source).await;
        // While bubblewrap sets up, the host's root is at /oldroot.
        let target = format!("/oldroot{}", outside.path().display());
        for link in [top, &format!("{top}/b"), &source] {
            let plant = format!("mv {top} $(mktemp -u {top}XXXX) && mkdir -p $(dirname {link})");
            sh(&lease, &format!("{plant} && ln -s {target} {link}")).await;
            lease.restart().await.unwrap();
            assert_lies_at(&lease, &source).await;
        }
    }
    assert_eq!(fs::read_dir(outside.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn a_mount_may_lie_above_the_workspace_but_never_in_it() {
    let shared = tempfile::tempdir().unwrap();
    fs::set_permissions(shared.path(), fs::Permissions::from_mode(0o755)).unwrap();
    fs::create_dir_all(shared.path().join("repo/of-the-host")).unwrap();
    let mount = Mount::new(shared.path(), "/a/code");
    let (folder, leases) = leases_with(|builder| builder.with_mount(mount));
    for source in ["/a", "/a/code", "/a/code/missing"] {
        assert_lies_at(&copy_of(&leases, source).await, "/workspace").await;
    }
    let lease = copy_of(&leases, "/a/code/repo").await;
    assert_lies_at(&lease, "/a/code/repo").await;

    leases.provider().stop(lease.sandbox()).await.unwrap();
    let within = Mount::new(shared.path(), "/a/code/repo/data");
    let later = LocalProvider::builder(folder.path()).with_mount(within).build().unwrap();
    assert_eq!(later.wake(lease.sandbox()).await.unwrap_err().kind(), ErrorKind::InvalidInput);
}
