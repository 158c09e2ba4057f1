use std::path::PathBuf;

/// Why a model could not be described or loaded.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    File(#[from] tightfit_store::Error),
    #[error(transparent)]
    Format(#[from] tightfit_quant_core::Error),
    #[error("{}: `{field}` {problem}", path.display())]
    Config { path: PathBuf, field: String, problem: String },
    #[error("{}: {problem}", path.display())]
    Folder { path: PathBuf, problem: String },
    #[error("{0}")]
    Description(String),
    #[error("the weights of {0} are not loaded")]
    NotLoaded(String),
    #[error("cannot write the streamed weights in {}: {cause}. Make room there, or allow more memory", folder.display())]
    Spill { folder: PathBuf, cause: std::io::Error },
    #[error("cannot start the thread that reads weights: {0}")]
    Thread(std::io::Error),
}
