/// Why an optimizer could not be set up, take a step, or be saved or loaded. After a failed step, nothing has changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A state file could not be read or written, or is damaged.
    #[error(transparent)]
    File(#[from] tightfit_store::Error),
    /// A setting is out of its range.
    #[error("{name} is {value}, but must be {needed}")]
    Setting {
        /// The setting, in words.
        name: &'static str,
        /// The value that was given.
        value: String,
        /// The values that are allowed, in words.
        needed: &'static str,
    },
    /// A gradient holds NaN or infinity.
    #[error("the gradient of `{parameter}` is {value} at position {position}")]
    NotFinite {
        /// The parameter's name.
        parameter: String,
        /// The index of the first such value.
        position: usize,
        /// The value at that index.
        value: f32,
    },
    /// A gradient is so large that it would overflow the second moment.
    #[error("the gradient of `{parameter}` has norm {norm:e}, whose square overflows; clip it")]
    Overflow {
        /// The parameter's name.
        parameter: String,
        /// The gradient's norm, after any clipping.
        norm: f64,
    },
    /// The weights or the gradient have another length than the parameter was added with.
    #[error("`{parameter}` has {expected} values, but {weights} weights and {gradient} gradient values were given")]
    Length {
        /// The parameter's name.
        parameter: String,
        /// The length that it was added with.
        expected: usize,
        /// The length of the weights that were given.
        weights: usize,
        /// The length of the gradient that was given.
        gradient: usize,
    },
    /// A parameter was added twice, or comes twice in one step.
    #[error("`{parameter}` was given twice")]
    Duplicate {
        /// The parameter's name.
        parameter: String,
    },
    /// The optimizer has no such parameter or group.
    #[error("this optimizer has no {what}")]
    Unknown {
        /// The parameter or group, in words.
        what: String,
    },
    /// A handle or group is from another optimizer.
    #[error("this {what} belongs to another optimizer")]
    Foreign {
        /// Either "handle" or "group".
        what: &'static str,
    },
    /// There is not enough memory for a parameter's moments.
    #[error("the moments of `{parameter}` need {bytes} bytes, which cannot be allocated")]
    OutOfMemory {
        /// The parameter's name.
        parameter: String,
        /// The size of its moments.
        bytes: usize,
    },
}

/// Returns an [`Error::Setting`] unless `is_valid`.
pub(crate) fn require(
    is_valid: bool,
    name: &'static str,
    value: impl ToString,
    needed: &'static str,
) -> Result<(), Error> {
    if is_valid { Ok(()) } else { Err(Error::Setting { name, value: value.to_string(), needed }) }
}
