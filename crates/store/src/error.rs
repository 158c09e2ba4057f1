use std::io;
use std::path::{Path, PathBuf};

/// Why a file could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
    #[error(
        "{} is cut off inside {inside}: it has {actual} of {expected} bytes. Download or copy it again",
        path.display()
    )]
    CutOff { path: PathBuf, inside: String, expected: u64, actual: u64 },
    #[error("{} is damaged or not in {format} format: {reason}", path.display())]
    Malformed { path: PathBuf, format: &'static str, reason: String },
    #[error("{} was changed while it was in use. Put it back as it was, or start again", path.display())]
    Changed { path: PathBuf },
    #[error("{}: tensor `{tensor}` {problem}", path.display())]
    Tensor { path: PathBuf, tensor: String, problem: String },
}

impl Error {
    /// For `map_err`: a failure to read `path`.
    #[doc(hidden)]
    pub fn reading(path: &Path) -> impl Fn(io::Error) -> Error + Copy {
        move |cause| Error::Read { path: path.into(), cause }
    }

    /// For `map_err`: a failure to write `path`.
    #[doc(hidden)]
    pub fn writing(path: &Path) -> impl Fn(io::Error) -> Error + Copy {
        move |cause| Error::Write { path: path.into(), cause }
    }
}
