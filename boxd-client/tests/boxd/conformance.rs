//! The contract that every provider keeps.

use std::env;
use std::sync::Arc;

use sandlease_boxd_client::{BoxdProvider, Client, ClientBuilder};
use sandlease_peers::{Boxd, Mode};
use sandlease_sandbox_core::{Spec, conformance};

use crate::builder;

fn provider(builder: ClientBuilder) -> Arc<BoxdProvider> {
    Arc::new(BoxdProvider::new(builder.build().unwrap()))
}

async fn conforms_on(mode: Mode) {
    let server = Boxd::start(mode);
    let provider = provider(builder(&server).with_root_certificate(server.ca_pem()));
    let report = conformance::run_with_host(provider, Spec::default(), "suite.test").await;
    assert!(report.passed(), "{report}");
    assert_eq!(server.machine_names(), [""; 0]);
}

/// All at once, since they mostly wait for machines.
#[tokio::test(flavor = "multi_thread")]
async fn in_plaintext_over_tls_and_on_an_old_server() {
    tokio::join!(conforms_on(Mode::Current), conforms_on(Mode::Tls), conforms_on(Mode::Old));
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "rents real machines; needs BOXD_API_KEY and BOXD_BASE_URL"]
async fn live() {
    let variable = |name| env::var(name).unwrap_or_else(|_| panic!("set {name}"));
    let key = variable("BOXD_API_KEY").into();
    let provider = provider(Client::builder(key).with_url(variable("BOXD_BASE_URL")));
    let report = conformance::run(provider, Spec::default()).await;
    assert!(report.passed(), "{report}");
}
