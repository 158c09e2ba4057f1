/// Why a job could not be planned.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("--{option} {problem}")]
    Option { option: &'static str, problem: String },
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

pub(crate) fn refuse<T>(option: &'static str, problem: impl ToString) -> Result<T, Error> {
    Err(Error::Option { option, problem: problem.to_string() })
}

/// Refuses the first option that is given.
pub(crate) fn refuse_given(
    options: impl IntoIterator<Item = (&'static str, bool)>,
    problem: &str,
) -> Result<(), Error> {
    options.into_iter().find(|(_, is_given)| *is_given).map_or(Ok(()), |(option, _)| refuse(option, problem))
}
