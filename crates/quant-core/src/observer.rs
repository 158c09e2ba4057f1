//! Static ranges, from samples.

use ndarray::{AsArray, Dimension};

use crate::Error;
use crate::tensor::check_finite;

/// One for each value of a float's upper half, so a bin is under 1% wide at any scale.
const BINS: usize = 1 << 16;

/// Finds the range of values that arrive in batches, for [`Quantizer::with_ranges`](crate::Quantizer::with_ranges).
/// Its memory does not grow with them.
#[derive(Clone, Debug)]
pub struct Observer {
    extremes: Option<(f32, f32)>,
    /// The share to leave out at each end, and a histogram in ascending order.
    percentile: Option<(f64, Vec<u64>)>,
}

/// The bits of a float, changed so that they sort as the floats do.
fn ordered(value: f32) -> u32 {
    if value.is_sign_negative() { !value.to_bits() } else { value.to_bits() | 1 << 31 }
}

fn from_ordered(bits: u32) -> f32 {
    f32::from_bits(if bits >> 31 == 1 { bits & !(1 << 31) } else { !bits })
}

impl Observer {
    /// The range is from the least value seen to the greatest.
    pub fn min_max() -> Self {
        Self { extremes: None, percentile: None }
    }

    /// The range is from the `100 − percentile`th to the `percentile`th percentile, such as 99.9, widened by under 1%.
    pub fn percentile(percentile: f64) -> Result<Self, Error> {
        if !(percentile > 50.0 && percentile <= 100.0) {
            return Err(Error::Setting {
                name: "the percentile",
                value: percentile.to_string(),
                needed: "above 50 and at most 100",
            });
        }
        Ok(Self { extremes: None, percentile: Some(((100.0 - percentile) / 100.0, vec![0; BINS])) })
    }

    /// Takes in a batch of samples. If one is NaN or infinite, none is taken.
    pub fn observe<'v, D: Dimension>(&mut self, samples: impl AsArray<'v, f32, D>) -> Result<(), Error> {
        let samples = samples.into();
        check_finite(&samples)?;
        samples.for_each(|&value| {
            self.extremes = Some(self.extremes.map_or((value, value), |(low, high)| (low.min(value), high.max(value))));
            if let Some((_, histogram)) = &mut self.percentile {
                histogram[(ordered(value) >> 16) as usize] += 1;
            }
        });
        Ok(())
    }

    /// The low and high end, unless nothing has been seen.
    pub fn range(&self) -> Option<(f32, f32)> {
        let (least, greatest) = self.extremes?;
        let Some((share, histogram)) = &self.percentile else { return self.extremes };
        // The small addend keeps a product such as 9.9999999 from counting as 9.
        let left_out = (share * histogram.iter().sum::<u64>() as f64 + 1e-6) as u64;
        let is_past = || {
            let mut seen = 0;
            move |count: &u64| {
                seen += count;
                seen > left_out
            }
        };
        let (low, high) = (histogram.iter().position(is_past())? as u32, histogram.iter().rposition(is_past())? as u32);
        Some((from_ordered(low << 16).max(least), from_ordered(high << 16 | 0xFFFF).min(greatest)))
    }
}
