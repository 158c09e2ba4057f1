use crate::Part;

/// Why a tensor could not be packed, read or multiplied.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("the value at position {position:?} is {value}; only finite values can be used")]
    NotFinite { position: Vec<usize>, value: f32 },
    #[error("the value at position {position:?} is {value}, which is too large for {format}")]
    TooLarge { position: Vec<usize>, value: f32, format: &'static str },
    #[error("a block size of {size} is impossible; use 1 to {max}")]
    BlockSize { size: usize, max: usize },
    #[error("the size of shape {shape:?} overflows")]
    ShapeOverflow { shape: Vec<usize> },
    #[error("{bytes} bytes of memory cannot be allocated")]
    OutOfMemory { bytes: usize },
    #[error("{name} is {value}, but must be {needed}")]
    Setting { name: &'static str, value: String, needed: &'static str },
    #[error("{reason}")]
    Unsupported { reason: &'static str },
    #[error("the {part} take {actual} bytes, but shape {shape:?} needs {expected}")]
    PartLength { part: Part, shape: Vec<usize>, expected: usize, actual: usize },
    #[error("entry {index} of the {part} is not valid")]
    PartValue { part: Part, index: usize },
    #[error("{what} has shape {actual:?}, but {expected:?} is needed")]
    Shape { what: &'static str, expected: Vec<usize>, actual: Vec<usize> },
    #[error("positions {start}..{end} lie outside the {len} that there are")]
    OutOfRange { start: usize, end: usize, len: usize },
}

impl Error {
    /// Fails with [`Error::Shape`] unless the shapes are equal.
    #[doc(hidden)]
    pub fn check_shape(what: &'static str, actual: &[usize], expected: &[usize]) -> Result<(), Error> {
        if actual == expected {
            return Ok(());
        }
        Err(Error::Shape { what, expected: expected.to_vec(), actual: actual.to_vec() })
    }

    pub(crate) fn check_range(start: usize, end: usize, len: usize) -> Result<(), Error> {
        if start <= end && end <= len { Ok(()) } else { Err(Error::OutOfRange { start, end, len }) }
    }
}
