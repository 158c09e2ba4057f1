use std::path::PathBuf;

/// Why an adapter could not be made, run, read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    Tensor(#[from] tightfit_quant_core::Error),
    #[error(transparent)]
    File(#[from] tightfit_store::Error),
    #[error("{name} is {value}, but must be {needed}")]
    Setting { name: &'static str, value: String, needed: &'static str },
    #[error("{}: `{field}` {problem}", path.display())]
    Config { path: PathBuf, field: String, problem: String },
    #[error(
        "{} is a pickle file, which can run code and is never loaded. Load it with PEFT and call `save_pretrained` \
         to convert it",
        path.display()
    )]
    Pickle { path: PathBuf },
    #[error("the adapter for `{module}` holds NaN or infinity, so nothing was written")]
    NotFinite { module: String },
}
