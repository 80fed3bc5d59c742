//! Starts the servers that sandlease is tested against. Every failure here is a panic.
#![allow(clippy::expect_used, clippy::panic, clippy::unwrap_used)]

mod boxd;
mod clouds;
mod cutting_proxy;
mod double;
mod http;
mod paperclip;
mod python;
mod shoreguard;

pub use boxd::{Boxd, Mode, When};
pub use clouds::Clouds;
pub use cutting_proxy::CuttingProxy;
pub use paperclip::Paperclip;
pub use shoreguard::ShoreGuard;
