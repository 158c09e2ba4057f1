use crate::{Message, Setting, message};

/// Why a job could not be planned.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("{}", self.message())]
    Option { option: &'static str, problem: Message },
    #[error("the job is too large to plan: it needs more than an exabyte")]
    TooLarge,
    #[error(transparent)]
    Format(#[from] tightfit_quant_core::Error),
    #[error(transparent)]
    Model(#[from] tightfit_model::Error),
    #[error(transparent)]
    Adapter(#[from] tightfit_lora::Error),
    #[error(transparent)]
    Optimizer(#[from] tightfit_optim4bit::Error),
    #[error(transparent)]
    Decoder(#[from] tightfit_transformer::Error),
}

impl Error {
    /// What it displays, with the settings that it names kept apart.
    pub fn message(&self) -> Message {
        match self {
            Self::Option { option, problem } => message!("{} {}", Setting::named(option), problem.clone()),
            other => other.to_string().into(),
        }
    }
}

pub(crate) fn refuse<T>(option: &'static str, problem: impl Into<Message>) -> Result<T, Error> {
    Err(Error::Option { option, problem: problem.into() })
}

/// Refuses the first option that is given.
pub(crate) fn refuse_given(
    options: impl IntoIterator<Item = (&'static str, bool)>,
    problem: &str,
) -> Result<(), Error> {
    options.into_iter().find(|(_, is_given)| *is_given).map_or(Ok(()), |(option, _)| refuse(option, problem))
}
