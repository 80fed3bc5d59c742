use std::os::unix::net::UnixListener;

use sandlease_sandbox_local::Mount;

use super::*;

fn shared_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o777)).unwrap();
    fs::write(folder.path().join("file"), "shown\n").unwrap();
    folder
}

#[tokio::test]
async fn a_mount_is_read_only_and_its_sockets_lead_nowhere() {
    let (shared, bin) = (shared_folder(), shared_folder());
    let _listener = UnixListener::bind(shared.path().join("socket")).unwrap();
    fs::set_permissions(shared.path().join("socket"), fs::Permissions::from_mode(0o777)).unwrap();
    // As bubblewrap before 0.11 answers. By `install`, since a file open for writing cannot be run.
    let old = "#!/bin/sh\ncase $* in *--ro-overlay*) exit 1;; esac\nexec /usr/bin/bwrap \"$@\"";
    fs::write(bin.path().join("file"), old).unwrap();
    let mut install = std::process::Command::new("install");
    assert!(install.current_dir(&bin).args(["file", "bwrap"]).status().unwrap().success());

    for bwrap in ["/usr/bin/bwrap".into(), bin.path().join("bwrap")] {
        let (_folder, leases) = leases_with(|builder| {
            let one_file = Mount::new(shared.path().join("file"), "/opt/one");
            builder
                .with_bwrap(bwrap)
                .with_mount(Mount::new(shared.path(), "/a/b"))
                .with_mount(one_file)
        });
        let lease = leases.acquire(LeaseRequest::default()).await.unwrap();
        let script = r#"cat /a/b/file /opt/one; touch /a/b/new && echo written
            perl -MIO::Socket::UNIX -e 'print "connected" if IO::Socket::UNIX->new("/a/b/socket")'"#;
        assert_eq!(sh(&lease, script).await, "shown\nshown\n");
    }
}

#[tokio::test]
async fn a_link_left_in_the_home_does_not_redirect_a_mount() {
    let (shared, outside) = (shared_folder(), shared_folder());
    let mount = Mount::new(shared.path(), "/home/agent/.cache/tool");
    let (folder, leases) = leases_with(|builder| builder.with_mount(mount));
    let lease = leases.acquire(LeaseRequest::default()).await.unwrap();
    sh(&lease, "touch ~/.cache/mine").await;
    leases.provider().stop(lease.sandbox()).await.unwrap();
    let cache = folder.path().join(lease.sandbox().name.as_str()).join("home/.cache");
    fs::remove_dir_all(&cache).unwrap();
    std::os::unix::fs::symlink(outside.path(), cache).unwrap();

    lease.restart().await.unwrap();
    assert_eq!(sh(&lease, "[ -L ~/.cache ] || cat ~/.cache/tool/file").await, "shown\n");
    assert!(!outside.path().join("tool").exists());
}

#[test]
fn a_bad_mount_is_refused_by_name() {
    let (state, shared) = (shared_folder(), shared_folder());
    let (state, shared) = (state.path(), shared.path());
    for (host, inside, why) in [
        (&*shared.join("missing"), "/data", "No such file"),
        (state, "/data", "sandlease's state"),
        (shared, "/", "the workspace"),
        (shared, "/workspace/", "the workspace"),
        (shared, "/workspace/data", "the workspace"),
        (shared, "/opt/../workspace", "no `..`"),
        (shared, "data", "start with /"),
        (shared, "/home", "own folders"),
        (shared, "/usr/no-such-folder", "read-only"),
        ("/dev/null".as_ref(), "/data", "neither"),
    ] {
        let builder =
            LocalProvider::builder(state.join("boxes")).with_mount(Mount::new(host, inside));
        let error = builder.build().unwrap_err().to_string();
        assert!(error.contains(host.to_str().unwrap()) && error.contains(why), "{error}");
    }
}
