use std::path::{Path, PathBuf};

/// Where a row is in its file, counted from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Place {
    /// The line on which it starts.
    Line(usize),
    /// Its number, in a file that is not text.
    Row(usize),
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Line(number) => write!(f, "line {number}"),
            Self::Row(number) => write!(f, "row {number}"),
        }
    }
}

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
    #[error("{}, {place}: {problem}", path.display())]
    Row { path: PathBuf, place: Place, problem: String },
    #[error("--{option} is {value}, but must be {needed}")]
    Setting { option: &'static str, value: String, needed: &'static str },
    #[error(
        "the loss or its gradient was not finite {}. Try a lower --lr",
        if *steps == 1 { "in the only step".into() } else { format!("for {steps} steps in a row") }
    )]
    Diverged { steps: usize },
    #[error("cannot reach the other processes, one of which may have failed: {0}")]
    Peers(std::io::Error),
    #[error(
        "rank {rank} has another run than rank 0: {difference}. Give every process the same model, data and options"
    )]
    Disagreement { rank: usize, difference: String },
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
