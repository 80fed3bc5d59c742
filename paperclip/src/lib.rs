//! sandlease in [Paperclip](https://github.com/paperclipai/paperclip): [`serve`] is the worker of a
//! sandbox-provider plugin, a [`Board`] has people decide network requests there, and
//! [`BridgePreset`] lets an agent of your own runs call it.

mod board;
mod bridge;
mod worker;

pub use board::Board;
pub use bridge::BridgePreset;
pub use worker::{Backend, Environments, Settings, serve};
