#![doc = include_str!("../README.md")]

mod adapter;
mod context;
mod convert;
mod error;
mod free_memory;
mod kernels;
mod model;
mod packed;
mod rates;
mod tensor;
mod tuning;

pub use adapter::{Adapter, AdapterInfo, AdapterKind};
pub use context::{Counters, Gpu, Options};
pub use error::Error;
pub use tensor::GpuTensor;
pub use tightfit_quant_core::{self as quant, half, ndarray};

/// What the other tightfit crates use. It is no part of the public interface, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::kernels::Tile;
    pub use crate::model::{GpuBuffer, GpuModel, Placement};
    pub use crate::rates::{KernelRate, Peaks};
}
