#![doc = include_str!("../README.md")]

#[cfg(target_endian = "big")]
compile_error!("tightfit reads packed bytes as little-endian");

mod convert;
mod error;
mod format;
mod layout;
mod levels;
mod matmul;
mod observer;
mod pages;
mod random;
mod tensor;

pub use convert::{Conversion, Float, convert};
pub use error::Error;
pub use format::{Code, Format, Grouping, Part, Scheme, Symmetry};
pub use matmul::{Matrix, Output, Product, Scratch, matmul};
pub use observer::Observer;
pub use random::Random;
pub use simd::Isa;
pub use tensor::{Calibration, Deviation, PackedTensor, Quantizer};
pub use {half, ndarray};

// The rest is shared with the other tightfit crates, and is free to change with them.
#[doc(hidden)]
pub mod parallel;
#[doc(hidden)]
pub mod simd;
#[doc(hidden)]
pub use {matmul::Worker, pages::zero_matrix, tensor::Factor};
