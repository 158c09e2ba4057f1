//! The crate's error type.

use crate::{Isa, Part, Precision};

/// Why a tensor could not be packed, read or multiplied.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message shows what its fields mean")]
pub enum Error {
    /// A value is NaN or infinite. `position` is its index along each axis.
    #[error("the value at position {position:?} is {value}; only finite values can be used")]
    NotFinite { position: Vec<usize>, value: f32 },
    /// A finite value would become infinite in f16 or bf16.
    #[error("the value at position {position:?} is {value}, which is too large for {format}")]
    TooLarge { position: Vec<usize>, value: f32, format: &'static str },
    /// A scheme's block size is zero or too large.
    #[error("a block size of {size} is impossible; use 1 to {max}")]
    BlockSize { size: usize, max: usize },
    /// A shape has too many values to count its bytes.
    #[error("the size of shape {shape:?} overflows")]
    ShapeOverflow { shape: Vec<usize> },
    /// The allocator refused a buffer.
    #[error("{bytes} bytes of memory cannot be allocated")]
    OutOfMemory { bytes: usize },
    /// An argument is outside the values that it may take.
    #[error("{name} is {value}, but must be {needed}")]
    Setting { name: &'static str, value: String, needed: &'static str },
    /// The format and the other settings or inputs cannot be used together.
    #[error("{reason}")]
    Unsupported { reason: &'static str },
    /// The instruction set has no arithmetic in this precision.
    #[error("this CPU ({}) has no {precision} arithmetic; it has {}", .isa.name(), .isa.precision_names())]
    Precision { precision: Precision, isa: Isa },
    /// A buffer's length does not fit the tensor's shape and format.
    #[error("the {part} take {actual} bytes, but shape {shape:?} needs {expected}")]
    PartLength { part: Part, shape: Vec<usize>, expected: usize, actual: usize },
    /// A scale or an offset is not finite, lies outside the levels, or makes a value infinite.
    #[error("entry {index} of the {part} is not valid")]
    PartValue { part: Part, index: usize },
    /// An array or a slice has the wrong shape.
    #[error("{what} has shape {actual:?}, but {expected:?} is needed")]
    Shape { what: &'static str, expected: Vec<usize>, actual: Vec<usize> },
    /// A range of values or rows runs backwards or past the end.
    #[error("positions {start}..{end} lie outside the {len} that there are")]
    OutOfRange { start: usize, end: usize, len: usize },
}

impl Error {
    /// Checks the shape of an array, which the message calls `what`.
    ///
    /// # Errors
    /// [`Error::Shape`] unless the two shapes are equal.
    #[doc(hidden)]
    pub fn check_shape(what: &'static str, actual: &[usize], expected: &[usize]) -> Result<(), Error> {
        if actual == expected {
            return Ok(());
        }
        Err(Error::Shape { what, expected: expected.to_vec(), actual: actual.to_vec() })
    }

    /// Checks that `start..end` lies within `0..len`.
    pub(crate) fn check_range(start: usize, end: usize, len: usize) -> Result<(), Error> {
        if start <= end && end <= len { Ok(()) } else { Err(Error::OutOfRange { start, end, len }) }
    }
}
