use tightfit_model::internal::Slot;

/// Why a pass or an update could not run.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A tensor has the wrong shape or format.
    #[error(transparent)]
    Tensor(#[from] tightfit_quant_core::Error),
    /// An adapter does not fit its weight.
    #[error(transparent)]
    Adapter(#[from] tightfit_lora::Error),
    /// A weight is not loaded, or a streamed one could not be read.
    #[error(transparent)]
    Weights(#[from] tightfit_model::Error),
    /// The optimizer refused a setting or a gradient, or its state could not be read.
    #[error(transparent)]
    Optimizer(#[from] tightfit_optim4bit::Error),
    /// A temporary file could not be read or written.
    #[error(transparent)]
    File(#[from] tightfit_store::Error),
    /// A device other than the CPU failed, or lacks what the work needs.
    #[error(transparent)]
    Device(Box<dyn std::error::Error + Send + Sync>),
    /// An update of streamed adapters failed part of the way through, so they belong to no step.
    #[error("an earlier update was left unfinished, so the adapters are of no further use")]
    UnfinishedUpdate,
    /// The caller's progress callback ended the work.
    #[error("the work was stopped")]
    Stopped,
    /// Something is larger than the decoder has room for.
    #[error("{what} is {actual}, but the most is {most}")]
    TooLarge {
        /// What was measured.
        what: &'static str,
        /// Its size.
        actual: usize,
        /// The largest size that there is room for.
        most: usize,
    },
    /// A tensor that the model's description names is not there.
    #[error("the {what} for {slot:?} is missing")]
    Missing {
        /// The kind of tensor.
        what: &'static str,
        /// Its place in the model.
        slot: Slot,
    },
    /// The decoder was asked for work that it has no memory for.
    #[error("the decoder has not allocated {what}")]
    NotAllocated {
        /// The memory that the work needs.
        what: &'static str,
    },
    /// A setting for sampling is out of its range.
    #[error("`{name}` is {value}, but must be {needed}")]
    Setting {
        /// The setting's name.
        name: &'static str,
        /// The value that it has.
        value: f32,
        /// The values that it may have.
        needed: &'static str,
    },
    /// Generation was given nothing to continue.
    #[error("the prompt has no tokens")]
    EmptyPrompt,
    /// Generation was planned for prompts that all start alike, and this one does not.
    #[error("the prompt does not go on from the {tokens} tokens that all prompts were to start with")]
    OtherPrefix {
        /// The length of that start.
        tokens: usize,
    },
    /// A logit is NaN or infinite, so no token can be chosen.
    #[error("the model's logits are not finite: its activations overflow on this text")]
    NotFinite,
}

pub(crate) fn check_at_most(what: &'static str, actual: usize, most: usize) -> Result<(), Error> {
    if actual <= most { Ok(()) } else { Err(Error::TooLarge { what, actual, most }) }
}
