#![doc = include_str!("../README.md")]

#[macro_use]
mod terminal;

mod args;
mod catalog;
mod commands;
mod entry;
mod flags;
mod hub;
mod progress;
mod report;
mod signals;

use std::ffi::OsString;

pub use hub::HuggingFaceHub;

/// What the other tightfit crates use. It is no part of the public interface, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::catalog::{list_devices, list_models};
    pub use crate::entry::{Host, check_arguments, run_in};
    pub use crate::progress::Progress;
    pub use crate::signals::{StopOnSignal, leave_no_partial_files};
    pub use crate::terminal::{inert, set_quiet};
}

/// Runs the command, whose name is the first argument, and returns its exit code: 0 done, 1 failed, 2 bad usage,
/// 3 will not fit, and 128 plus its number if a signal stopped training.
pub fn run(arguments: impl IntoIterator<Item = impl Into<OsString>>) -> u8 {
    entry::run_in(arguments.into_iter().map(Into::into).collect(), entry::Host::default())
}
