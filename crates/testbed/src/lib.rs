//! Tiny models, a naive device, and the checks that every device must pass.
#![allow(missing_docs, reason = "only tests use it")]

pub mod checks;
pub mod model;
mod naive;

pub use naive::Naive;
