use std::path::{Path, PathBuf};

use tightfit_planner::{Message, Setting, message};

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
    #[error("{}", self.message())]
    Content { path: PathBuf, problem: Message },
    #[error("{}", self.message())]
    Row { path: PathBuf, place: Place, problem: Message },
    #[error("{}", self.message())]
    Setting { option: &'static str, value: String, needed: &'static str },
    #[error("{}", self.message())]
    Diverged { steps: usize },
    #[error("cannot reach the other processes, one of which may have failed: {0}")]
    Peers(std::io::Error),
    #[error(
        "rank {rank} has another run than rank 0: {difference}. Give every process the same model, data and options"
    )]
    Disagreement { rank: usize, difference: String },
    /// The options are incomplete, out of range or at odds with each other.
    #[error("{0}")]
    Usage(Message),
    #[error("{0}")]
    Export(Message),
    #[error("{}", self.message())]
    Prompt(Message),
    #[error("the data has no token to learn from")]
    NoTargets,
}

impl Error {
    /// What it displays, with the settings that it names kept apart.
    pub fn message(&self) -> Message {
        match self {
            Self::Plan(error) => error.message(),
            Self::Content { path, problem } => message!("{}: {}", path.display().to_string(), problem.clone()),
            Self::Row { path, place, problem } => {
                message!("{}, {place}: {}", path.display().to_string(), problem.clone())
            }
            Self::Setting { option, value, needed } => {
                message!("{} is {value}, but must be {needed}", Setting::named(option))
            }
            Self::Diverged { steps } => {
                let when = if *steps == 1 { "in the only step".into() } else { format!("for {steps} steps in a row") };
                message!("the loss or its gradient was not finite {when}. Try a lower {}", Setting::named("lr"))
            }
            Self::Usage(problem) | Self::Export(problem) => problem.clone(),
            Self::Prompt(problem) => message!("the prompt cannot be used: {}", problem.clone()),
            other => other.to_string().into(),
        }
    }

    /// A file's content cannot be used. For a problem that names settings, use [`Self::in_file`].
    pub(crate) fn content(path: &Path, problem: impl ToString) -> Self {
        Self::in_file(path, problem.to_string().into())
    }

    pub(crate) fn row(path: &Path, place: Place, problem: impl Into<Message>) -> Self {
        Self::Row { path: path.into(), place, problem: problem.into() }
    }

    pub(crate) fn in_file(path: &Path, problem: Message) -> Self {
        Self::Content { path: path.into(), problem }
    }
}
