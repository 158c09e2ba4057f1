//! The options that say how an answer's tokens are chosen.

use tightfit_transformer::Sampling;

use super::checks::check_not_zero;
use super::named::{Field, NamedOptions};
use crate::Error;

/// How an answer's tokens are chosen, and how many there may be.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct SamplingOptions {
    /// The most tokens in an answer. The default is 256.
    pub max_tokens: usize,
    /// The default of 0 takes the likeliest token, and a higher temperature draws at random.
    pub temperature: f32,
    /// Draws from only this many of the likeliest tokens. The default of 0 means all of them.
    pub top_k: usize,
    /// Draws from only the fewest tokens that hold this share of the probability. The default is 1.
    pub top_p: f32,
    /// The seed of the draws.
    pub seed: u64,
}

impl Default for SamplingOptions {
    fn default() -> Self {
        let Sampling { temperature, top_k, top_p, seed, .. } = Sampling::default();
        Self { max_tokens: 256, temperature, top_k, top_p, seed }
    }
}

impl SamplingOptions {
    pub(crate) fn sampling(&self) -> Sampling {
        let mut sampling = Sampling::default();
        sampling.temperature = self.temperature;
        sampling.top_k = self.top_k;
        sampling.top_p = self.top_p;
        sampling.seed = self.seed;
        sampling
    }

    pub(super) fn validate(&self) -> Result<(), Error> {
        check_not_zero("max_tokens", Some(self.max_tokens))?;
        self.sampling().validate().map_err(|error| match error {
            tightfit_transformer::Error::Setting { name, value, needed } => {
                Error::Setting { option: name, value: value.to_string(), needed }
            }
            other => other.into(),
        })
    }
}

impl NamedOptions for SamplingOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        vec![
            Field::new("max_tokens", &mut self.max_tokens),
            Field::new("temperature", &mut self.temperature),
            Field::new("top_k", &mut self.top_k),
            Field::new("top_p", &mut self.top_p),
            Field::new("seed", &mut self.seed),
        ]
    }
}
