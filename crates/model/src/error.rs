//! The crate's error.

use std::path::PathBuf;

/// Why a model could not be described, loaded or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message shows what its fields are")]
pub enum Error {
    /// A file could not be read or written, or it is damaged.
    #[error(transparent)]
    File(#[from] tightfit_store::Error),
    /// A tensor's shape or values do not suit a format.
    #[error(transparent)]
    Format(#[from] tightfit_quant_core::Error),
    /// A field of a config is missing, out of range or not supported.
    #[error("{}: `{field}` {problem}", path.display())]
    Config { path: PathBuf, field: String, problem: String },
    /// A folder lacks something that a model needs, or cannot take the output.
    #[error("{}: {problem}", path.display())]
    Folder { path: PathBuf, problem: String },
    /// A size or a list of shapes is not valid, or GGUF cannot express the model.
    #[error("{0}")]
    Description(String),
    /// Weights were asked for that are neither in memory nor streamed.
    #[error("the weights of {0} are not loaded")]
    NotLoaded(String),
    /// The caller asked for a stop while the weights were being read.
    #[error("stopped before the weights were read")]
    Stopped,
    /// The thread that reads streamed layers could not be started.
    #[error("cannot start the thread that reads weights: {0}")]
    Thread(std::io::Error),
}
