//! Starts the servers that sandlease is tested against. Every failure here is a panic.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod cutting_proxy;
mod double;
mod http;
mod python;
mod shoreguard;

pub use cutting_proxy::CuttingProxy;
pub use shoreguard::ShoreGuard;
