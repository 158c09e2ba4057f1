//! What a tensor costs and how far it is from its original, from its buffers.

use ndarray::{AsArray, Dimension};

use super::quantizer::gather;
use super::{CHUNK, PackedTensor, position};
use crate::Error;

/// How far decoded values are from the originals.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Deviation {
    /// The root of the mean squared difference.
    pub rms: f64,
    /// That over the originals' root mean square; 0 if nothing differs.
    pub relative: f64,
    /// The largest difference.
    pub largest: f64,
}

impl PackedTensor<'_> {
    /// Bits for each value, scales included. NaN if there are no values.
    pub fn bits_per_weight(&self) -> f64 {
        if self.is_empty() { f64::NAN } else { 8.0 * self.bytes() as f64 / self.len() as f64 }
    }

    /// How many times smaller it is than the same values in f32.
    pub fn compression_ratio(&self) -> f64 {
        32.0 / self.bits_per_weight()
    }

    /// Compares the decoded values with `original`.
    pub fn deviation<'v, D: Dimension>(&self, original: impl AsArray<'v, f32, D>) -> Result<Deviation, Error> {
        let original = original.into().into_dyn();
        Error::check_shape("the original", original.shape(), self.shape())?;
        self.deviation_with(|start, out| {
            gather(&original, start, out);
            Ok(())
        })
    }

    /// Like [`deviation`](Self::deviation), for an original that is read as by
    /// [`Quantizer::pack_with`](crate::Quantizer::pack_with).
    pub fn deviation_with<E: From<Error>>(
        &self,
        mut read: impl FnMut(usize, &mut [f32]) -> Result<(), E>,
    ) -> Result<Deviation, E> {
        let (mut original, mut decoded) = ([0.0; CHUNK], [0.0; CHUNK]);
        let (mut error, mut size, mut largest) = (0.0, 0.0, 0.0f64);
        for start in (0..self.len()).step_by(CHUNK) {
            let len = CHUNK.min(self.len() - start);
            read(start, &mut original[..len])?;
            self.decode_span(start, &mut decoded[..len]);
            for (index, (&value, &decoded)) in original[..len].iter().zip(&decoded).enumerate() {
                if !value.is_finite() {
                    return Err(Error::NotFinite { position: position(self.shape(), start + index), value }.into());
                }
                let difference = (f64::from(value) - f64::from(decoded)).abs();
                (error, size) = (error + difference * difference, size + f64::from(value).powi(2));
                largest = if difference > largest { difference } else { largest };
            }
        }
        let relative = if error == 0.0 { 0.0 } else { (error / size).sqrt() };
        Ok(Deviation { rms: (error / self.len().max(1) as f64).sqrt(), relative, largest })
    }
}
