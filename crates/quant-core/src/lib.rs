#![doc = include_str!("../README.md")]

#[cfg(target_endian = "big")]
compile_error!("tightfit reads packed bytes as little-endian");

mod block_type;
mod convert;
mod error;
mod format;
mod layout;
mod levels;
mod matmul;
mod observer;
mod pages;
mod parallel;
mod random;
mod recorder;
mod simd;
mod tensor;

pub use block_type::{BlockType, Blocks};
pub use convert::{Conversion, Float, convert};
pub use error::Error;
pub use format::{Code, Format, Grouping, Part, Scheme, Symmetry};
pub use matmul::{Matrix, Output, Precision, Product, Scratch, matmul};
pub use observer::Observer;
pub use random::Random;
pub use simd::Isa;
pub use tensor::{Calibration, Deviation, PackedTensor, Quantizer};
pub use {half, ndarray};

pub(crate) use internal::*;

/// What the other tightfit crates use. It is no part of the public interface, and may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::block_type::HeadOrder;
    pub use crate::dispatch;
    pub use crate::matmul::{SumOrder, Worker};
    pub use crate::pages::zero_matrix;
    pub use crate::tensor::Factor;
    pub use crate::{with_bf16_dot, with_byte_dot, with_simd};

    /// Splitting work among threads.
    pub mod parallel {
        pub use crate::parallel::*;
    }

    /// Timing the tasks of each phase of some work.
    pub mod recorder {
        pub use crate::recorder::*;
    }

    /// Vectors, over every instruction set.
    pub mod simd {
        pub use crate::simd::*;
    }
}
