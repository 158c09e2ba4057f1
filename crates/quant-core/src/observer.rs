//! Finding a static quantization range from samples.

use ndarray::{AsArray, Dimension};

use crate::Error;
use crate::tensor::check_finite;

/// The histogram has a bin for each value of a float's upper 16 bits, so a bin is under 1% wide at any magnitude.
const BINS: usize = 1 << 16;

/// Finds the range of values that arrive in batches, for [`Quantizer::with_ranges`](crate::Quantizer::with_ranges).
/// Its memory does not grow with the number of values.
#[derive(Clone, Debug)]
pub struct Observer {
    /// The least and the greatest value so far.
    extremes: Option<(f32, f32)>,
    percentiles: Option<Percentiles>,
}

impl Observer {
    /// An observer whose range runs from the least value seen to the greatest.
    pub fn min_max() -> Self {
        Self { extremes: None, percentiles: None }
    }

    /// An observer that leaves out the outliers. With a `percentile` of 99.9, its range runs from the 0.1th percentile
    /// to the 99.9th. Each end is moved outwards by less than 1%.
    ///
    /// # Errors
    /// [`Error::Setting`] unless `percentile` is above 50 and at most 100.
    pub fn percentile(percentile: f64) -> Result<Self, Error> {
        if !(percentile > 50.0 && percentile <= 100.0) {
            return Err(Error::Setting {
                name: "the percentile",
                value: percentile.to_string(),
                needed: "above 50 and at most 100",
            });
        }
        let percentiles = Percentiles { tail_share: (100.0 - percentile) / 100.0, histogram: vec![0; BINS] };
        Ok(Self { extremes: None, percentiles: Some(percentiles) })
    }

    /// Takes in a batch of samples.
    ///
    /// # Errors
    /// [`Error::NotFinite`] if a sample is NaN or infinite. None of the batch is taken in then.
    pub fn observe<'v, D: Dimension>(&mut self, samples: impl AsArray<'v, f32, D>) -> Result<(), Error> {
        let samples = samples.into();
        check_finite(&samples)?;
        samples.for_each(|&value| {
            let (least, greatest) = self.extremes.unwrap_or((value, value));
            self.extremes = Some((least.min(value), greatest.max(value)));
            if let Some(percentiles) = &mut self.percentiles {
                percentiles.count(value);
            }
        });
        Ok(())
    }

    /// The low and the high end of the range, or `None` if no value has been seen.
    pub fn range(&self) -> Option<(f32, f32)> {
        let (least, greatest) = self.extremes?;
        let Some(percentiles) = &self.percentiles else { return Some((least, greatest)) };
        let (low, high) = percentiles.range()?;
        Some((low.max(least), high.min(greatest)))
    }
}

#[derive(Clone, Debug)]
struct Percentiles {
    /// The share of the samples to leave out at each end.
    tail_share: f64,
    /// The number of samples in each bin, in ascending order of value.
    histogram: Vec<u64>,
}

impl Percentiles {
    fn count(&mut self, value: f32) {
        let bin = to_ordered_bits(value) >> 16;
        self.histogram[bin as usize] += 1;
    }

    /// The outer edges of the two bins in which the percentiles lie.
    fn range(&self) -> Option<(f32, f32)> {
        let samples: u64 = self.histogram.iter().sum();
        // The small addend keeps a product such as 9.9999999 from counting as 9.
        let tail = (self.tail_share * samples as f64 + 1e-6) as u64;
        let low_bin = self.first_bin_past(tail, 0..BINS)?;
        let high_bin = self.first_bin_past(tail, (0..BINS).rev())?;
        Some((from_ordered_bits(low_bin << 16), from_ordered_bits(high_bin << 16 | 0xFFFF)))
    }

    /// Goes through `bins`, and returns the one in which the count of samples passes `tail`.
    fn first_bin_past(&self, tail: u64, bins: impl Iterator<Item = usize>) -> Option<u32> {
        let mut seen = 0;
        for bin in bins {
            seen += self.histogram[bin];
            if seen > tail {
                return Some(bin as u32);
            }
        }
        None
    }
}

const SIGN_BIT: u32 = 1 << 31;

/// The bits of a float, changed so that they sort as the floats do.
fn to_ordered_bits(value: f32) -> u32 {
    if value.is_sign_negative() { !value.to_bits() } else { value.to_bits() | SIGN_BIT }
}

fn from_ordered_bits(bits: u32) -> f32 {
    f32::from_bits(if bits & SIGN_BIT == 0 { !bits } else { bits & !SIGN_BIT })
}
