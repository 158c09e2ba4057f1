//! Choosing scales and codes that keep a layer's *outputs* close, on inputs like those it will see.
//!
//! Let `H = XᵀX`, where `X` is the observed inputs. If a row of the weight is off by `e`, the squared error of its
//! outputs is `eᵀHe`. Three steps keep that small:
//!
//! 1. `factor` computes the Cholesky factor of `H`.
//! 2. `search` chooses each group's scale, and weights each column by what its errors cost.
//! 3. `feedback` rounds the columns one at a time, starting with the one whose inputs are largest. Each column's error
//!    is made up for in those that remain, as in GPTQ.
//!
//! The result is an ordinary tensor of its format.

mod factor;
mod feedback;
mod search;

use ndarray::{Array2, ArrayView2, s};

use super::pack::{encode_chunks, encode_code_chunk};
use super::{PackedTensor, Quantizer, check_finite};
use crate::{Error, Output, Part, Product, Scratch, matmul, zero_matrix};
pub use factor::Factor;

/// The statistics of a linear layer's inputs, which are gathered a batch at a time. They take `inputs²` floats.
#[derive(Clone, Debug)]
pub struct Calibration {
    /// `XᵀX`, which is `[inputs, inputs]`. Only the diagonal and what lies above it are complete.
    gram: Array2<f32>,
}

impl Calibration {
    /// Starts a calibration for a layer with this many inputs.
    ///
    /// # Errors
    /// [`Error::ShapeOverflow`] or [`Error::OutOfMemory`] if `inputs²` floats cannot be allocated.
    pub fn new(inputs: usize) -> Result<Self, Error> {
        Ok(Self { gram: zero_matrix(inputs, inputs)? })
    }

    /// Takes in a batch of the layer's inputs, which is `[samples, inputs]`.
    ///
    /// # Errors
    /// [`Error::Shape`] if the batch has another number of inputs, and [`Error::NotFinite`] if it holds NaN or
    /// infinity. None of it is taken in then.
    pub fn observe(&mut self, x: ArrayView2<'_, f32>, scratch: &mut Scratch) -> Result<(), Error> {
        const BAND_ROWS: usize = 192;
        let inputs = self.gram.nrows();
        Error::check_shape("the samples", x.shape(), &[x.nrows(), inputs])?;
        check_finite(&x)?;
        // `XᵀX` is symmetric, so each band of its rows is computed only from the diagonal on.
        for start in (0..inputs).step_by(BAND_ROWS) {
            let end = inputs.min(start + BAND_ROWS);
            let lhs = x.slice(s![.., start..end]).reversed_axes(); // [band, samples]
            let rhs = x.slice(s![.., start..]); // [samples, inputs − start]
            let out = self.gram.slice_mut(s![start..end, start..]);
            matmul(&[Product::new(lhs, rhs)], Output::Add(out), scratch)?;
        }
        Ok(())
    }

    /// Turns the calibration, in its own memory, into the factor that [`Quantizer::pack_factored`] takes.
    ///
    /// # Errors
    /// [`Error::Unsupported`] if the samples were so large that their squares overflowed.
    #[doc(hidden)]
    pub fn into_factor(self, scratch: &mut Scratch) -> Result<Factor, Error> {
        Factor::new(self.gram, scratch)
    }
}

impl Quantizer {
    /// Packs a weight, which is `[outputs, inputs]`, so that its outputs on the observed inputs change least.
    ///
    /// If the layers before this one are quantized too, `drift` lets it make up for their errors. It is `Mᵀ·X`, where
    /// `X` is the observed inputs and `M` is the desired outputs minus `X·Wᵀ`.
    ///
    /// # Errors
    /// - Those of [`pack`](Self::pack).
    /// - [`Error::Unsupported`] if the format is a float format, or the squares of the samples overflowed.
    /// - [`Error::Shape`] if the weight does not fit the calibration, or the drift does not fit the weight.
    pub fn pack_calibrated(
        &self,
        weight: ArrayView2<'_, f32>,
        calibration: &Calibration,
        drift: Option<ArrayView2<'_, f32>>,
        scratch: &mut Scratch,
    ) -> Result<PackedTensor<'static>, Error> {
        let factor = Factor::new(row_major_copy(calibration.gram.view())?, scratch)?;
        self.pack_factored(row_major_copy(weight)?, &factor, drift)
    }

    /// Like [`pack_calibrated`](Self::pack_calibrated), but it makes no copies. `weight` must be row-major. Weights
    /// that have the same inputs can share one factor.
    ///
    /// # Errors
    /// The same as those of [`pack_calibrated`](Self::pack_calibrated).
    #[doc(hidden)]
    pub fn pack_factored(
        &self,
        mut weight: Array2<f32>,
        factor: &Factor,
        drift: Option<ArrayView2<'_, f32>>,
    ) -> Result<PackedTensor<'static>, Error> {
        let Some(scheme) = self.format.scheme() else {
            return Err(Error::Unsupported { reason: "only quantized formats can be calibrated" });
        };
        Error::check_shape("the weight", weight.shape(), &[weight.nrows(), factor.inputs()])?;
        check_finite(&weight)?;
        let layout = self.checked_layout(weight.shape())?;
        if weight.is_empty() {
            return self.pack(&weight);
        }
        if let Some(drift) = drift {
            Error::check_shape("the drift", drift.shape(), weight.shape())?;
            feedback::correct_drift(factor, drift, &mut weight);
            check_finite(&weight)?;
        }

        let mut tensor = PackedTensor::without_parts(weight.shape(), layout);
        let values = weight.as_slice_mut().expect("the weight is row-major");
        search::choose_scales(self, &mut tensor, scheme, values, &factor.importance())?;
        feedback::round(factor, &tensor, scheme, values);
        // Every value now lies on a level, so the ordinary encoder finds its code.
        let codes = encode_chunks(layout, |start, buffer, out| {
            buffer.copy_from_slice(&values[start..start + buffer.len()]);
            encode_code_chunk(&tensor, scheme, start, buffer, out);
            Ok::<(), Error>(())
        })?;
        tensor.set_part(Part::Codes, codes);
        tensor.check_values()?;
        Ok(tensor)
    }
}

/// Copies `matrix`, or returns an error if there is not enough memory.
fn row_major_copy(matrix: ArrayView2<'_, f32>) -> Result<Array2<f32>, Error> {
    let mut copy = zero_matrix(matrix.nrows(), matrix.ncols())?;
    copy.assign(&matrix);
    Ok(copy)
}
