//! Comparisons and fixtures for tightfit's tests. It uses none of tightfit's code, so it can judge all of it.

mod compare;
mod files;
mod gpu;
mod matrices;
mod tensors;

pub use compare::{assert_close, assert_error, assert_relative, max_difference};
pub use files::{copy_fixture, edit_json, fixture, read_json};
pub use gpu::skip_without_gpu;
pub use matrices::{matrix, naive_product, values};
pub use tensors::Tensors;
