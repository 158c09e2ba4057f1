//! Choosing a token from its logits.

use tightfit_quant_core::Random;
use tightfit_quant_core::internal::dispatch;

use crate::Error;
use crate::cpu::softmax::largest;

/// Tokens whose logits are this far below the best, at the temperature, are together less likely than a rounding error.
const NEGLIGIBLE: f32 = -30.0;

/// How tokens are chosen. The default takes the likeliest.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Logits are divided by this; 0 takes the likeliest token.
    pub temperature: f32,
    /// Only this many of the likeliest tokens can be drawn; 0 for all.
    pub top_k: usize,
    /// Of the `top_k` tokens, only the fewest that hold this share of the probability can be drawn.
    pub top_p: f32,
    /// The seed of the random draws.
    pub seed: u64,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, seed: 0 }
    }
}

impl Sampling {
    /// Refuses a value that makes no sense.
    ///
    /// # Errors
    /// If the temperature is negative or not finite, or `top_p` is not above 0 and at most 1.
    pub fn validate(&self) -> Result<(), Error> {
        if !(self.temperature >= 0.0 && self.temperature.is_finite()) {
            return Err(Error::Setting { name: "temperature", value: self.temperature, needed: "0 or more" });
        }
        if !(self.top_p > 0.0 && self.top_p <= 1.0) {
            return Err(Error::Setting { name: "top_p", value: self.top_p, needed: "above 0 and at most 1" });
        }
        Ok(())
    }
}

/// The memory to choose among one position's logits, on the host.
#[derive(Debug)]
pub(crate) struct Sampler {
    candidates: Vec<u32>,
}

impl Sampler {
    pub fn footprint(vocabulary: usize) -> usize {
        size_of::<u32>() * vocabulary
    }

    pub fn new(vocabulary: usize) -> Self {
        Self { candidates: Vec::with_capacity(vocabulary) }
    }

    /// Chooses the answer's token number `step`, and may overwrite `logits`. Of equal logits, that of the lowest id
    /// comes first.
    pub fn pick(&mut self, logits: &mut [f32], sampling: &Sampling, step: usize) -> Result<u32, Error> {
        let candidates = &mut self.candidates;
        // Unlike `all`, a loop with no early exit is vectorised.
        let mut are_finite = true;
        for logit in logits.iter() {
            are_finite &= logit.is_finite();
        }
        if !are_finite {
            return Err(Error::NotFinite);
        }
        let best = dispatch!(largest(logits));
        if sampling.temperature == 0.0 {
            let likeliest = logits.iter().position(|&logit| logit == best).expect("the largest logit is among them");
            return Ok(likeliest as u32);
        }

        let exponent = |logit: f32| (logit - best) / sampling.temperature;
        candidates.clear();
        candidates.extend((0..logits.len() as u32).filter(|&id| exponent(logits[id as usize]) > NEGLIGIBLE));
        let likeliest_first = |a: &u32, b: &u32| logits[*b as usize].total_cmp(&logits[*a as usize]).then(a.cmp(b));
        if (1..candidates.len()).contains(&sampling.top_k) {
            candidates.select_nth_unstable_by(sampling.top_k, likeliest_first);
            candidates.truncate(sampling.top_k);
        }
        if sampling.top_k > 0 || sampling.top_p < 1.0 {
            candidates.sort_unstable_by(likeliest_first);
        }

        // The candidates' logits become their probabilities, which are not normalised.
        let weights = logits;
        for &id in candidates.iter() {
            weights[id as usize] = exponent(weights[id as usize]).exp();
        }
        let cumulative = || {
            candidates.iter().scan(0.0, |sum, &id| {
                *sum += f64::from(weights[id as usize]);
                Some(*sum)
            })
        };
        let top_p_mass = f64::from(sampling.top_p) * cumulative().last().unwrap_or(0.0);
        let kept_mass = cumulative().find(|&sum| sum >= top_p_mass).unwrap_or(top_p_mass);
        let draw = kept_mass * f64::from(Random::new(sampling.seed).named("sampling").uniform(step as u64));
        Ok(candidates[cumulative().position(|sum| sum > draw).unwrap_or(0)])
    }
}

#[cfg(test)]
mod tests {
    use tightfit_testkit::{assert_close, assert_error};

    use super::*;

    fn shares(sampling: Sampling) -> [f32; 4] {
        let mut sampler = Sampler::new(4);
        let mut counts = [0.0; 4];
        for step in 0..20_000 {
            counts[sampler.pick(&mut [0.1, 0.4, 0.2, 0.3].map(f32::ln), &sampling, step).unwrap() as usize] += 1.0;
        }
        counts.map(|count| count / 20_000.0)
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
        assert_error(Sampler::new(2).pick(&mut [0.0, f32::NAN], &Sampling::default(), 0), &["not finite"]);
    }
}
