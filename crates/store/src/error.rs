//! The crate's error.

use std::io;
use std::path::{Path, PathBuf};

/// Why a file could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows what its fields are")]
pub enum Error {
    /// The operating system could not read a file.
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    /// The operating system could not write a file.
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
    /// The operating system could not make, lengthen or write a temporary file.
    #[error("cannot write a temporary file in {}: {cause}. Make room there, or allow more memory", folder.display())]
    Temporary { folder: PathBuf, cause: io::Error },
    /// A file is shorter than its header says.
    #[error(
        "{} is cut off inside {inside}: it has {actual} of {expected} bytes. Download or copy it again",
        path.display()
    )]
    CutOff { path: PathBuf, inside: String, expected: u64, actual: u64 },
    /// A file's contents are not valid.
    #[error("{} is damaged or not in {format} format: {reason}", path.display())]
    Malformed { path: PathBuf, format: &'static str, reason: String },
    /// A file was written to after it had been opened for reading.
    #[error("{} was changed while it was in use. Put it back as it was, or start again", path.display())]
    Changed { path: PathBuf },
    /// A tensor is missing, or has the wrong type, shape or values.
    #[error("{}: tensor `{tensor}` {problem}", path.display())]
    Tensor { path: PathBuf, tensor: String, problem: String },
}

impl Error {
    /// A function for `map_err` that reports a failure to read `path`.
    #[doc(hidden)]
    pub fn reading(path: &Path) -> impl Fn(io::Error) -> Error + Copy {
        move |cause| Error::Read { path: path.into(), cause }
    }

    /// A function for `map_err` that reports a failure to write `path`.
    #[doc(hidden)]
    pub fn writing(path: &Path) -> impl Fn(io::Error) -> Error + Copy {
        move |cause| Error::Write { path: path.into(), cause }
    }
}
