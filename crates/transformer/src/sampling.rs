//! Choosing a token from its logits.

use tightfit_quant_core::{Random, dispatch};

use crate::Error;
use crate::ops::softmax::largest;

/// Tokens this far below the best, at the temperature, together hold less than rounding does.
const NEGLIGIBLE: f32 = -30.0;

/// How tokens are chosen. The default takes the likeliest.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Logits are divided by this; 0 takes the likeliest token.
    pub temperature: f32,
    /// Only this many of the likeliest tokens can be drawn; 0 for all.
    pub top_k: usize,
    /// Of those, only the fewest that hold this share of the probability.
    pub top_p: f32,
    /// Decides the draws.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0 }
    }
}

impl Sampling {
    /// Refuses a value that makes no sense.
    pub fn validate(&self) -> Result<(), Error> {
        if !(self.temperature >= 0.0 && self.temperature.is_finite()) {
            return Err(Error::Setting { name: "temperature", value: self.temperature, needed: "0 or more" });
        }
        if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            return Err(Error::Setting { name: "top-p", value: self.top_p, needed: "above 0 and at most 1" });
        }
        Ok(())
    }
}

pub(crate) struct Sampler {
    logits: Vec<f32>,
    candidates: Vec<u32>,
}

impl Sampler {
    pub fn footprint(vocabulary: usize) -> usize {
        (size_of::<f32>() + size_of::<u32>()) * vocabulary
    }

    pub fn new(vocabulary: usize) -> Self {
        Self { logits: vec![0.0; vocabulary], candidates: Vec::with_capacity(vocabulary) }
    }

    pub fn logits_mut(&mut self) -> &mut [f32] {
        &mut self.logits
    }

    /// The answer's token number `step`. Of equal logits, the lowest id comes first.
    pub fn pick(&mut self, sampling: &Sampling, step: usize) -> Result<u32, Error> {
        let Self { logits, candidates } = self;
        // Without a way out early, this is vectorised.
        if !logits.iter().fold(true, |all, logit| all & logit.is_finite()) {
            return Err(Error::NotFinite);
        }
        let best = dispatch!(largest(logits));
        if sampling.temperature == 0.0 {
            return Ok(logits.iter().take_while(|&&logit| logit != best).count() as u32);
        }
        let exponent = |id: u32| (logits[id as usize] - best) / sampling.temperature;
        candidates.clear();
        candidates.extend((0..logits.len() as u32).filter(|&id| exponent(id) > NEGLIGIBLE));
        if sampling.top_k > 0 || sampling.top_p < 1.0 {
            candidates.sort_unstable_by(|&a, &b| logits[b as usize].total_cmp(&logits[a as usize]).then(a.cmp(&b)));
            candidates.truncate(if sampling.top_k > 0 { sampling.top_k } else { usize::MAX });
        }
        let running = || {
            candidates.iter().scan(0.0, |sum, &id| {
                *sum += f64::from(exponent(id).exp());
                Some(*sum)
            })
        };
        let wanted = f64::from(sampling.top_p) * running().last().unwrap_or(0.0);
        let kept = running().find(|&sum| sum >= wanted).unwrap_or(wanted);
        let draw = kept * f64::from(Random::new(sampling.seed).named("sampling").uniform(step as u64));
        Ok(candidates[running().position(|sum| sum > draw).unwrap_or(0)])
    }
}

#[cfg(test)]
mod tests {
    use tightfit_testkit::{assert_close, assert_error};

    use super::*;

    fn shares(sampling: Sampling) -> [f32; 4] {
        let (mut sampler, mut shares) = (Sampler::new(4), [0.0; 4]);
        sampler.logits_mut().copy_from_slice(&[0.1, 0.4, 0.2, 0.3].map(f32::ln));
        (0..20_000).for_each(|step| shares[sampler.pick(&sampling, step).unwrap() as usize] += 1.0);
        shares.map(|count| count / 20_000.0)
    }

    #[test]
    fn tokens_are_drawn_in_their_shares() {
        let warm = Sampling { temperature: 1.0, ..Sampling::default() };
        assert_eq!(shares(Sampling::default()), [0.0, 1.0, 0.0, 0.0]);
        assert_close("plain", &shares(warm), &[0.1, 0.4, 0.2, 0.3], 0.01);
        let cool = shares(Sampling { temperature: 0.5, ..warm });
        assert_close("cool", &cool, &[1.0, 16.0, 4.0, 9.0].map(|square| square / 30.0), 0.01);
        assert_close("top-k", &shares(Sampling { top_k: 3, ..warm }), &[0.0, 4.0 / 9.0, 2.0 / 9.0, 3.0 / 9.0], 0.01);
        assert_close("top-p", &shares(Sampling { top_p: 0.5, ..warm }), &[0.0, 4.0 / 7.0, 0.0, 3.0 / 7.0], 0.01);
        assert_ne!(shares(Sampling { seed: 1, ..warm }), shares(warm));
    }

    #[test]
    fn logits_that_are_not_finite_are_an_error() {
        let mut sampler = Sampler::new(2);
        sampler.logits_mut()[1] = f32::NAN;
        assert_error(sampler.pick(&Sampling::default(), 0), &["not finite"]);
    }
}
