#![doc = include_str!("../README.md")]

#[cfg(target_endian = "big")]
compile_error!("tightfit reads packed bytes as little-endian");

mod convert;
mod error;
mod format;
mod levels;
mod matmul;
mod observer;
mod pages;
mod random;
mod tensor;

// Shared with the other tightfit crates, and free to change with them.
#[doc(hidden)]
pub mod parallel;
#[doc(hidden)]
#[allow(missing_docs)]
pub mod simd;

pub use convert::{Conversion, Float, convert};
pub use error::Error;
pub use format::{Code, Format, Grouping, Part, Scheme, Symmetry};
#[doc(hidden)]
pub use matmul::Worker;
pub use matmul::{Matrix, Output, Product, Scratch, matmul};
pub use observer::Observer;
#[doc(hidden)]
pub use pages::zero_matrix;
pub use random::Random;
pub use simd::Isa;
#[doc(hidden)]
pub use tensor::Factor;
pub use tensor::{Calibration, Deviation, PackedTensor, Quantizer};
pub use {half, ndarray};
