//! The suite that every provider must pass.

use std::sync::Arc;

use sandlease_peers::ShoreGuard;
use sandlease_sandbox_core::{Spec, conformance};

use crate::provider::provider;

#[tokio::test(flavor = "multi_thread")]
async fn it_conforms() {
    let report = conformance::run_with_host(
        Arc::new(provider(ShoreGuard::shared())),
        Spec::default(),
        "suite.test",
    )
    .await;
    assert!(report.passed(), "{report}");
}
