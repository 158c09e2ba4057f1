//! The one error type of this crate.

use crate::{Message, Setting, message};

/// Why a job could not be planned.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is out of range, contradicts another one, or does not apply to this model or runtime.
    #[error("{}", self.message())]
    Option {
        /// The setting's name, such as `seq_len`.
        option: &'static str,
        /// What is wrong, as the rest of a sentence that starts with that name.
        problem: Message,
    },
    /// The job needs more bytes than a plan can count.
    #[error("the job is too large to plan: it needs more than an exabyte")]
    TooLarge,
    /// The quantization settings give no valid format.
    #[error(transparent)]
    Format(#[from] tightfit_quant_core::Error),
    /// The model's description cannot be used.
    #[error(transparent)]
    Model(#[from] tightfit_model::Error),
    /// An adapter cannot have the size that the job gives it.
    #[error(transparent)]
    Adapter(#[from] tightfit_lora::Error),
    /// The optimizer cannot hold the state of a trained tensor.
    #[error(transparent)]
    Optimizer(#[from] tightfit_optim4bit::Error),
    /// The decoder cannot run passes of this size.
    #[error(transparent)]
    Decoder(#[from] tightfit_transformer::Error),
}

impl Error {
    /// The text that the error displays, in a form that lets a program spell the settings in its own way.
    pub fn message(&self) -> Message {
        match self {
            Self::Option { option, problem } => message!("{} {}", Setting::named(option), problem.clone()),
            other => other.to_string().into(),
        }
    }
}

/// Returns the error that says `problem` of the setting called `option`.
pub(crate) fn refuse<T>(option: &'static str, problem: impl Into<Message>) -> Result<T, Error> {
    Err(Error::Option { option, problem: problem.into() })
}

/// Refuses the first of `options` that the user has set. Each is a name, and whether it is set.
pub(crate) fn refuse_if_set(options: &[(&'static str, bool)], problem: impl Into<Message>) -> Result<(), Error> {
    match options.iter().find(|(_, is_set)| *is_set) {
        Some((option, _)) => refuse(option, problem),
        None => Ok(()),
    }
}
