//! Programs under `/usr` work as on the host.

use std::os::unix::fs::MetadataExt;

use super::*;

fn on_host(script: &str) -> String {
    let mut sh = std::process::Command::new("/bin/sh");
    let output = sh.args(["-c", script]).env_clear().env("PATH", "/usr/bin:/bin").output().unwrap();
    assert!(output.status.success(), "{script}: {output:?}; run scripts/test");
    String::from_utf8(output.stdout).unwrap()
}

#[tokio::test]
async fn fonts_maven_and_the_time_zone_are_the_hosts() {
    let (_folder, lease) = lease().await;
    for script in [
        "fc-match monospace; fc-match serif",
        "readlink -f /etc/localtime; date -d @0",
        "set -e; version=$(mvn -B -v 2>&1); echo \"$version\" | head -3",
    ] {
        assert_eq!(sh(&lease, script).await, on_host(script));
    }
}

#[tokio::test]
async fn a_jvm_has_its_settings_and_reaches_the_proxy_without_a_word() {
    let (_folder, lease) = lease().await;
    let program = r#"class A { public static void main(String[] a) throws Exception {
        System.out.println(java.security.MessageDigest.getInstance("SHA-256").digest().length);
        try { java.net.URI.create("https://denied.test/").toURL().openStream(); }
        catch (java.io.IOException e) { System.out.println(e.getMessage().contains(" 403 ")); } } }"#;
    lease.upload("A.java", program).await.unwrap();
    assert_eq!(sh(&lease, "java A.java 2>&1").await, "32\ntrue\n");
    let maven = sh(&lease, "mvn -B a:b:1:c 2>&1; true").await;
    assert!(maven.contains("403"), "{maven}");
}

#[tokio::test]
async fn sanitizers_and_debuggers_work() {
    let (_folder, lease) = lease().await;
    let script =
        "echo 'int main(void) { return 0; }' > a.c; cc -g -fsanitize=address a.c && ./a.out &&
        gdb -q -batch -ex 'break main' -ex run ./a.out | grep -c '^Breakpoint 1, main'";
    assert_eq!(sh(&lease, script).await, "1\n");
}

#[tokio::test]
async fn no_private_file_or_settings_with_credentials_show() {
    let (_folder, lease) = lease().await;
    let script = "find /etc /usr/etc /usr/local/etc /usr/share/maven/conf/ -type f -size +0 \\( ! -perm -o=r -readable \\
        -o -name settings.xml -o -name pip.conf -o -name npmrc -o -name gitconfig -o -name environment \\); true";
    assert_eq!(sh(&lease, script).await, "");
}

#[tokio::test]
async fn the_agent_is_never_root_to_the_kernel() {
    let (folder, lease) = lease().await;
    // The mode that it has already, so that a failure does no harm.
    let script = "chmod 666 /dev/null && echo changed; touch mine; echo out > /dev/stdout";
    assert_eq!(sh(&lease, script).await, "out\n");
    let workspace = folder.path().join(lease.sandbox().name.as_str()).join("workspace");
    let made = fs::metadata(workspace.join("mine")).unwrap();
    assert!(made.uid() != 0 && made.gid() != 0);

    // Files that belong to the caller, as in a restored copy, become the agent's.
    LocalProvider::builder(folder.path()).build().unwrap().stop(lease.sandbox()).await.unwrap();
    on_host(&format!("chown -R $(id -u):$(id -g) {}", workspace.display()));
    lease.restart().await.unwrap();
    assert_eq!(sh(&lease, "echo more >> mine; cat mine").await, "more\n");
}

#[tokio::test]
async fn the_hosts_path_of_the_workspace_leads_to_the_copy() {
    let mount = sandlease_sandbox_local::Mount::new("/usr/share", "/opt/venv");
    let (_folder, leases) = leases_with(|builder| builder.with_mount(mount));
    let mut request = LeaseRequest::default();
    request.source = Some("/srv/my project".into());
    let lease = leases.acquire(request).await.unwrap();
    lease.restart().await.unwrap();
    assert_eq!(sh(&lease, "echo copy > a; cat '/srv/my project/a'").await, "copy\n");
}
