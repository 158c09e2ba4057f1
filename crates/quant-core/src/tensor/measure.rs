//! Measuring what a packed tensor costs, and how far it is from its original.

use ndarray::{AsArray, Dimension};

use super::dense::{copy_span, unravel_index};
use super::{CHUNK_LEN, PackedTensor};
use crate::Error;

/// How far decoded values are from the originals.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Deviation {
    /// The root of the mean squared difference.
    pub rms: f64,
    /// `rms` divided by the root mean square of the originals. It is 0 if nothing differs.
    pub relative: f64,
    /// The largest absolute difference.
    pub largest: f64,
}

impl PackedTensor<'_> {
    /// The bits that a value takes on average, with its share of the scales. It is NaN if there are no values.
    pub fn bits_per_weight(&self) -> f64 {
        if self.is_empty() { f64::NAN } else { 8.0 * self.bytes() as f64 / self.len() as f64 }
    }

    /// How many times smaller the tensor is than the same values in f32.
    pub fn compression_ratio(&self) -> f64 {
        32.0 / self.bits_per_weight()
    }

    /// Compares the decoded values with `original`.
    ///
    /// # Errors
    /// [`Error::Shape`] if `original` has another shape, and [`Error::NotFinite`] if it holds NaN or infinity.
    pub fn deviation<'v, D: Dimension>(&self, original: impl AsArray<'v, f32, D>) -> Result<Deviation, Error> {
        let original = original.into().into_dyn();
        Error::check_shape("the original", original.shape(), self.shape())?;
        self.deviation_with(|start, out| {
            copy_span(&original, start, out);
            Ok(())
        })
    }

    /// Like [`deviation`](Self::deviation), for an original that is never all in memory. `read(start, out)` must fill
    /// `out` with its values from row-major position `start`.
    ///
    /// # Errors
    /// [`Error::NotFinite`] if the original holds NaN or infinity, and any that `read` returns.
    pub fn deviation_with<E: From<Error>>(
        &self,
        mut read: impl FnMut(usize, &mut [f32]) -> Result<(), E>,
    ) -> Result<Deviation, E> {
        let mut original = [0.0; CHUNK_LEN];
        let mut decoded = [0.0; CHUNK_LEN];
        let mut squared_differences = 0.0;
        let mut squared_originals = 0.0;
        let mut largest = 0.0;
        for start in (0..self.len()).step_by(CHUNK_LEN) {
            let len = CHUNK_LEN.min(self.len() - start);
            read(start, &mut original[..len])?;
            self.decode_span(start, &mut decoded[..len]);
            for (index, (&value, &decoded)) in original[..len].iter().zip(&decoded).enumerate() {
                if !value.is_finite() {
                    let position = unravel_index(self.shape(), start + index);
                    return Err(Error::NotFinite { position, value }.into());
                }
                let difference = (f64::from(value) - f64::from(decoded)).abs();
                squared_differences += difference * difference;
                squared_originals += f64::from(value).powi(2);
                if difference > largest {
                    largest = difference;
                }
            }
        }
        let rms = (squared_differences / self.len().max(1) as f64).sqrt();
        let relative = if squared_differences == 0.0 { 0.0 } else { (squared_differences / squared_originals).sqrt() };
        Ok(Deviation { rms, relative, largest })
    }
}
