//! The settings that programs under `/usr` need, and those that must stay out of sight.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{Node, PROXY_PORT};

/// What shows of `/etc`. Never all of it: files that anyone may read hold passwords too.
const PUBLIC: &str = "
    alternatives ld.so.cache ld.so.conf ld.so.conf.d/* os-release lsb-release debian_version
    redhat-release protocols services localtime timezone locale.alias mime.types papersize
    ca-certificates/extracted crypto-policies pki/ca-trust pki/java pki/tls/cert.pem pki/tls/certs
    pki/tls/openssl.cnf ssl/cert.pem ssl/certs ssl/openssl.cnf
    fonts X11/rgb.txt groff/*.local texmf ghostscript ImageMagick* libreoffice xml/catalog xml/*.xml sgml/catalog
    chromium.d/* chromium/master_preferences firefox*/*.js
    gdb/gdbinit gdbinit clang ocamlfind.conf dotnet mono
    java java[-0-9]* ant.conf groovy m2.conf maven/m2.conf maven/toolchains.xml maven/logging/*
    python[23]*/sitecustomize.py python3/debian_config perl/XML
    php/*/cli php/*/mods-available php.ini php.d R/Renviron R/Makeconf R/ldpaths R/repositories";

/// Settings under `/usr` that may hold credentials, and what shows in their place.
const PRIVATE: [(&str, &str); 2] = [
    (
        "etc/npmrc local/etc/npmrc local/etc/yarnrc local/etc/gitconfig pip.conf local/pip.conf
         local/etc/pip.conf local/share/.yarnrc local/cargo/credentials local/cargo/credentials.toml
         local/cargo/config local/cargo/config.toml local/bundle/config",
        "",
    ),
    ("share/maven/conf/settings.xml local/*maven*/conf/settings.xml", "<settings/>\n"),
];

/// In place of the host's own users and hosts.
const OWN: [(&str, &str); 3] = [
    ("passwd", "agent:x:1000:1000::/home/agent:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n"),
    ("group", "agent:x:1000:\nnogroup:x:65534:\n"),
    ("hosts", "127.0.0.1 localhost sandbox\n::1 localhost\n"),
];

pub(super) fn nodes() -> Vec<(PathBuf, Node)> {
    let file = |text: &str| Node::File(text.into());
    let mut nodes: Vec<_> = matches("/etc", PUBLIC).filter_map(public).collect();
    nodes.extend(OWN.map(|(name, text)| (Path::new("/etc").join(name), file(text))));
    if Path::new("/etc/chromium.d").is_dir() {
        // Chromium's own sandbox needs a user namespace, which cannot be had inside ours.
        let flags = "export CHROMIUM_FLAGS=\"$CHROMIUM_FLAGS --no-sandbox\"\n";
        nodes.push(("/etc/chromium.d/sandlease".into(), file(flags)));
    }
    for (patterns, text) in PRIVATE {
        let real = matches("/usr", patterns).filter_map(|path| path.canonicalize().ok());
        nodes.extend(real.filter(|path| path.starts_with("/usr")).map(|path| (path, file(text))));
    }
    nodes.extend(jvm_proxies(matches("/usr", "lib/jvm/* lib64/jvm/* java/* local/*jdk*")));
    nodes
}

type Variables = [(String, OsString); 7];

/// One file with the system's certificates and these, and the variables that lead tools to it.
pub(super) fn trust(pem: &str) -> Option<((PathBuf, Node), Variables)> {
    const BUNDLE: &str = "/etc/sandlease/certificates.pem";
    if pem.is_empty() {
        return None;
    }
    let system = matches("/etc", "ssl/certs/ca-certificates.crt pki/tls/cert.pem ssl/cert.pem");
    let mut bundle = system.flat_map(std::fs::read).next().unwrap_or_default();
    bundle.extend(["\n", pem].concat().bytes());
    let names = sandlease_sandbox_core::ProxyConfig::BUNDLE_VARIABLES;
    Some(((BUNDLE.into(), Node::File(bundle)), names.map(|name| (name.into(), BUNDLE.into()))))
}

fn matches(base: &str, patterns: &str) -> impl Iterator<Item = PathBuf> {
    let found = patterns.split_whitespace().flat_map(move |it| glob::glob(&format!("{base}/{it}")));
    found.flatten().flatten()
}

fn public(inside: PathBuf) -> Option<(PathBuf, Node)> {
    let host = if inside.is_symlink() { inside.canonicalize().ok()? } else { inside.clone() };
    host.metadata().ok().filter(|found| found.mode() & 0o004 != 0)?;
    // A link costs least, and a time zone is known by the name that its link leads to.
    let node = if host.starts_with("/usr") { Node::Link(host) } else { Node::shown(host) };
    Some((inside, node))
}

/// A JVM ignores `HTTPS_PROXY`, and announces `JAVA_TOOL_OPTIONS` at every start. So each gets
/// network settings of ours, which also hide any proxy password in the host's.
pub(super) fn jvm_proxies(
    homes: impl Iterator<Item = PathBuf>,
) -> impl Iterator<Item = (PathBuf, Node)> {
    let settings = homes.flat_map(|home| {
        ["conf", "jre/lib", "lib"].map(|folder| home.join(folder).join("net.properties"))
    });
    let settings = settings.filter(|path| path.exists()).filter_map(|it| it.canonicalize().ok());
    let text = format!(
        "http.proxyHost=127.0.0.1\nhttp.proxyPort={PROXY_PORT}\n\
         https.proxyHost=127.0.0.1\nhttps.proxyPort={PROXY_PORT}\n\
         http.nonProxyHosts=localhost|*.localhost|sandbox|127.*|0.0.0.0|[::1]|[::0]\n"
    );
    let settings: std::collections::BTreeSet<_> = settings.collect();
    settings.into_iter().map(move |path| (path, Node::File(text.clone().into())))
}
