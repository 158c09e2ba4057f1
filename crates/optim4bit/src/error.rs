/// Why an optimizer could not be set up, take a step, or be saved or loaded. After a failed step, nothing has changed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error(transparent)]
    File(#[from] tightfit_store::Error),
    #[error("{name} is {value}, but must be {needed}")]
    Setting { name: &'static str, value: String, needed: &'static str },
    #[error("the gradient of `{parameter}` is {value} at position {position}")]
    NotFinite { parameter: String, position: usize, value: f32 },
    #[error("the gradient of `{parameter}` has norm {norm:e}, whose square overflows; clip it")]
    Overflow { parameter: String, norm: f64 },
    #[error("`{parameter}` has {expected} values, but {weights} weights and {gradient} gradient values were given")]
    Length { parameter: String, expected: usize, weights: usize, gradient: usize },
    #[error("`{parameter}` was given twice")]
    Duplicate { parameter: String },
    #[error("this optimizer has no {what}")]
    Unknown { what: String },
    #[error("this {what} belongs to another optimizer")]
    Foreign { what: &'static str },
    #[error("the moments of `{parameter}` need {bytes} bytes, which cannot be allocated")]
    OutOfMemory { parameter: String, bytes: usize },
}

pub(crate) fn require(
    holds: bool,
    name: &'static str,
    value: impl ToString,
    needed: &'static str,
) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::Setting { name, value: value.to_string(), needed }) }
}
