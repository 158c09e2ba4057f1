use std::path::{Path, PathBuf};

/// Why data could not be prepared, or a run could not go on.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    File(#[from] tightfit_store::Error),
    #[error(transparent)]
    Model(#[from] tightfit_model::Error),
    #[error(transparent)]
    Tensor(#[from] tightfit_quant_core::Error),
    #[error("cannot calibrate `{tensor}`: {cause}")]
    Calibration { tensor: String, cause: tightfit_quant_core::Error },
    #[error(transparent)]
    Plan(#[from] tightfit_planner::Error),
    #[error(transparent)]
    Adapter(#[from] tightfit_lora::Error),
    #[error(transparent)]
    Optimizer(#[from] tightfit_optim4bit::Error),
    #[error(transparent)]
    Decoder(#[from] tightfit_transformer::Error),
    #[error("{}: {problem}", path.display())]
    Content { path: PathBuf, problem: String },
    #[error("{}, line {line}: {problem}", path.display())]
    Row { path: PathBuf, line: usize, problem: String },
    #[error("--{option} is {value}, but must be {needed}")]
    Setting { option: &'static str, value: String, needed: &'static str },
    #[error("the loss or its gradient was not finite for {steps} steps in a row. Try a lower --lr")]
    Diverged { steps: usize },
    #[error("{0}")]
    Export(String),
    #[error("the prompt cannot be used: {0}")]
    Prompt(String),
    #[error("the data has no token to learn from")]
    NoTargets,
}

impl Error {
    pub(crate) fn content(path: &Path, problem: impl ToString) -> Self {
        Self::Content { path: path.into(), problem: problem.to_string() }
    }
}
