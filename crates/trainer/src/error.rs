//! The one error type of this crate.

use std::path::{Path, PathBuf};

use tightfit_planner::internal::message;
use tightfit_planner::{Message, Setting};

use crate::RefusedPlan;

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

/// Why a job could not start or go on.
///
/// It names a setting as the [options](crate::options) do. [`message`](Self::message) lets a program spell those in
/// its own way, and [`kind`](Self::kind) sorts the variants into four groups.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file could not be read or written.
    #[error(transparent)]
    File(#[from] tightfit_store::Error),
    /// The model's config or weights cannot be used.
    #[error(transparent)]
    Model(#[from] tightfit_model::Error),
    /// A tensor has the wrong shape, or cannot be quantized.
    #[error(transparent)]
    Tensor(#[from] tightfit_quant_core::Error),
    /// A tensor could not be calibrated.
    #[error("cannot calibrate `{tensor}`: {cause}")]
    Calibration {
        /// Its name in the checkpoint.
        tensor: String,
        /// What went wrong.
        cause: tightfit_quant_core::Error,
    },
    /// The job cannot be planned, as its options make no sense for this model.
    #[error(transparent)]
    Plan(#[from] tightfit_planner::Error),
    /// An adapter cannot be made, read or written.
    #[error(transparent)]
    Adapter(#[from] tightfit_lora::Error),
    /// The optimizer refused its settings or its state.
    #[error(transparent)]
    Optimizer(#[from] tightfit_optim4bit::Error),
    /// A pass through the model failed.
    #[error(transparent)]
    Decoder(#[from] tightfit_transformer::Error),
    /// What a file holds cannot be used.
    #[error("{}", self.message())]
    Content {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        problem: Message,
    },
    /// A row of a data file cannot be used.
    #[error("{}", self.message())]
    Row {
        /// The file.
        path: PathBuf,
        /// Where the row is.
        place: Place,
        /// What is wrong with it.
        problem: Message,
    },
    /// The data has no token to learn from.
    #[error("the data has no token to learn from")]
    NoTargets,
    /// A setting's value is out of range.
    #[error("{}", self.message())]
    Setting {
        /// The setting's name.
        option: &'static str,
        /// The value that it was given.
        value: String,
        /// What it must be.
        needed: &'static str,
    },
    /// The options are incomplete or at odds with each other.
    #[error("{0}")]
    Usage(Message),
    /// The job needs more memory than it may use, or more disk space than is free. Nothing has been written.
    #[error("{problem}")]
    WillNotFit {
        /// How much it needs, and what would help.
        problem: Message,
        /// Its plan, unless it was refused before there was one.
        plan: Option<RefusedPlan>,
    },
    /// The machine's free memory is unknown, or its threads could not be started.
    #[error("{0}")]
    Machine(Message),
    /// The model that the options name cannot be found or downloaded.
    #[error("{0}")]
    ModelSource(Message),
    /// The adapter was trained on other weights than it is to be used with.
    #[error("{0}")]
    OtherBase(Message),
    /// The model never learned the token that ends the data's answers.
    #[error("{0}")]
    UntrainedStop(Message),
    /// The output cannot be written where the options say, or would replace something.
    #[error("{0}")]
    Output(Message),
    /// The rows that a run held out cannot be found again.
    #[error("{0}")]
    HeldOut(Message),
    /// A run cannot go on from its checkpoint.
    #[error("{0}")]
    Resume(Message),
    /// The model cannot be written in the format that is asked for.
    #[error("{0}")]
    Export(Message),
    /// A prompt cannot be turned into tokens.
    #[error("{}", self.message())]
    Prompt(Message),
    /// A prompt has more tokens than the model has positions.
    #[error("{0}")]
    PromptTooLong(Message),
    /// An evaluation's loss is not finite.
    #[error("the loss is {loss}: the model's activations overflow on this data")]
    Overflow {
        /// The loss.
        loss: f64,
    },
    /// A [`Trainer`](crate::Trainer)'s loss or gradient was not finite in several steps in a row.
    #[error("{}", self.message())]
    Diverged {
        /// How many steps.
        steps: usize,
    },
    /// A [`Runner`](crate::Runner)'s updates ruined the weights. It has gone back to its last good checkpoint.
    #[error("{0}")]
    RunDiverged(Message),
    /// The job was told to stop. A run has saved its work.
    #[error("{0}")]
    Stopped(Message),
    /// A run failed, after saving the steps that it had taken.
    #[error("{}", self.message())]
    Interrupted {
        /// How far it got, and how to go on.
        progress: Message,
        /// Why it failed.
        cause: Box<Error>,
    },
    /// The other processes of a run cannot be reached.
    #[error("cannot reach the other processes, one of which may have failed: {0}")]
    Peers(std::io::Error),
    /// A process was given another run than rank 0.
    #[error("{}", self.message())]
    Disagreement {
        /// That process.
        rank: usize,
        /// The first thing that differs.
        difference: Message,
    },
}

/// What a caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Change the options.
    Usage,
    /// Allow more memory or disk space, or ask for a smaller job.
    WillNotFit,
    /// Nothing: it asked for the stop.
    Stopped,
    /// Mend what the message names.
    Failed,
}

impl Error {
    /// The group that it belongs to.
    pub fn kind(&self) -> ErrorKind {
        match self {
            Self::Usage(_) | Self::Setting { .. } | Self::Plan(_) => ErrorKind::Usage,
            Self::WillNotFit { .. } => ErrorKind::WillNotFit,
            Self::Stopped(_) => ErrorKind::Stopped,
            _ => ErrorKind::Failed,
        }
    }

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
            Self::Prompt(problem) => message!("the prompt cannot be used: {}", problem.clone()),
            Self::Diverged { steps } => {
                let when = if *steps == 1 { "in the only step".into() } else { format!("for {steps} steps in a row") };
                message!("the loss or its gradient was not finite {when}. Try a lower {}", Setting::named("lr"))
            }
            Self::Interrupted { progress, cause } => message!("{}: {}", progress.clone(), cause.message()),
            Self::Disagreement { rank, difference } => message!(
                "rank {rank} has another run than rank 0: {}. Give every process the same model, data and options",
                difference.clone()
            ),
            Self::Usage(problem)
            | Self::WillNotFit { problem, .. }
            | Self::Machine(problem)
            | Self::ModelSource(problem)
            | Self::OtherBase(problem)
            | Self::UntrainedStop(problem)
            | Self::Output(problem)
            | Self::HeldOut(problem)
            | Self::Resume(problem)
            | Self::Export(problem)
            | Self::PromptTooLong(problem)
            | Self::RunDiverged(problem)
            | Self::Stopped(problem) => problem.clone(),
            Self::File(_) => self.shortage_message().unwrap_or_else(|| self.to_string().into()),
            // These name no setting, so they have their own text.
            Self::Model(_)
            | Self::Tensor(_)
            | Self::Calibration { .. }
            | Self::Adapter(_)
            | Self::Optimizer(_)
            | Self::Decoder(_)
            | Self::NoTargets
            | Self::Overflow { .. }
            | Self::Peers(_) => self.to_string().into(),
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
