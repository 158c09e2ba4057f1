use tightfit_model::Slot;

/// Why a pass could not run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    Tensor(#[from] tightfit_quant_core::Error),
    #[error(transparent)]
    Adapter(#[from] tightfit_lora::Error),
    #[error(transparent)]
    Weights(#[from] tightfit_model::Error),
    #[error("{what} is {actual}, but the most is {most}")]
    TooLarge { what: &'static str, actual: usize, most: usize },
    #[error("the {what} for {slot:?} is missing")]
    Missing { what: &'static str, slot: Slot },
    #[error("--{name} is {value}, but must be {needed}")]
    Setting { name: &'static str, value: f32, needed: &'static str },
    #[error("the prompt has no tokens")]
    EmptyPrompt,
    #[error("the model's logits are not finite: its activations overflow on this text")]
    NotFinite,
}

pub(crate) fn check_at_most(what: &'static str, actual: usize, most: usize) -> Result<(), Error> {
    if actual <= most { Ok(()) } else { Err(Error::TooLarge { what, actual, most }) }
}
