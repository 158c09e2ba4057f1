//! Choosing scales and codes to keep a layer's *outputs* close, on inputs like those it will see.
//!
//! With `H = XᵀX` over the inputs, a row of errors `e` costs `eᵀHe`. Scales are searched with each column weighted by
//! its share of that. Columns are then rounded one at a time, the most active first, and each one's error is made up
//! for in those that remain, as in GPTQ. The result is an ordinary tensor of its format.

mod factor;
mod feedback;
mod search;

use ndarray::{Array2, ArrayView2, IxDyn, s};

use super::quantizer::{encode_chunks, encode_code_chunk};
use super::{PackedTensor, Quantizer, check_finite};
use crate::format::Layout;
use crate::{Error, Output, Part, Product, Scratch, matmul, zero_matrix};
pub use factor::Factor;

/// What a linear layer's inputs look like, gathered a batch at a time. It takes `inputs²` floats.
#[derive(Clone, Debug)]
pub struct Calibration {
    /// `XᵀX`, on and above the diagonal.
    gram: Array2<f32>,
}

impl Calibration {
    /// For a layer with this many inputs.
    ///
    /// # Errors
    /// If there is not enough memory.
    pub fn new(inputs: usize) -> Result<Self, Error> {
        Ok(Self { gram: zero_matrix(inputs, inputs)? })
    }

    /// Takes in `[samples, inputs]` values. If one is NaN or infinite, none is taken.
    pub fn observe(&mut self, x: ArrayView2<'_, f32>, scratch: &mut Scratch) -> Result<(), Error> {
        const BAND: usize = 192;
        let inputs = self.gram.nrows();
        Error::check_shape("the samples", x.shape(), &[x.nrows(), inputs])?;
        check_finite(&x)?;
        for start in (0..inputs).step_by(BAND) {
            let band = start..inputs.min(start + BAND);
            let product = Product::new(x.slice(s![.., band.clone()]).reversed_axes(), x.slice(s![.., start..]));
            matmul(&[product], Output::Add(self.gram.slice_mut(s![band, start..])), scratch)?;
        }
        Ok(())
    }

    /// Turns it, in its own memory, into what [`Quantizer::pack_factored`] takes.
    #[doc(hidden)]
    pub fn into_factor(self, scratch: &mut Scratch) -> Result<Factor, Error> {
        Factor::new(self.gram, scratch)
    }
}

impl Quantizer {
    /// Packs an `[outputs, inputs]` weight so that its outputs on the observed inputs change least.
    ///
    /// If the layers before it are quantized too, its outputs should also make up for their errors. For that, `drift`
    /// is `Mᵀ·X`, where `X` is what was observed and `M` is the wanted outputs less `X·Wᵀ`.
    pub fn pack_calibrated(
        &self,
        weight: ArrayView2<'_, f32>,
        calibration: &Calibration,
        drift: Option<ArrayView2<'_, f32>>,
        scratch: &mut Scratch,
    ) -> Result<PackedTensor<'static>, Error> {
        let copy = |matrix: ArrayView2<'_, f32>| -> Result<Array2<f32>, Error> {
            let mut copy = zero_matrix(matrix.nrows(), matrix.ncols())?;
            copy.assign(&matrix);
            Ok(copy)
        };
        let factor = Factor::new(copy(calibration.gram.view())?, scratch)?;
        self.pack_factored(copy(weight)?, &factor, drift)
    }

    /// The same without copies, for a `weight` in standard layout. Weights with the same inputs share one factor.
    #[doc(hidden)]
    pub fn pack_factored(
        &self,
        mut weight: Array2<f32>,
        factor: &Factor,
        drift: Option<ArrayView2<'_, f32>>,
    ) -> Result<PackedTensor<'static>, Error> {
        let scheme =
            self.format.scheme().ok_or(Error::Unsupported { reason: "only quantized formats can be calibrated" })?;
        Error::check_shape("the weight", weight.shape(), &[weight.nrows(), factor.order.len()])?;
        check_finite(&weight)?;
        let layout = Layout::new(self.format, weight.shape())?;
        self.check_ranges(layout)?;
        if weight.is_empty() {
            return self.pack(&weight);
        }
        if let Some(drift) = drift {
            Error::check_shape("the drift", drift.shape(), weight.shape())?;
            feedback::add_solution(factor, drift, &mut weight);
            check_finite(&weight)?;
        }

        let mut tensor = PackedTensor { shape: IxDyn(weight.shape()), layout, parts: Default::default() };
        let values = weight.as_slice_mut().expect("in standard layout");
        search::choose_scales(self, &mut tensor, scheme, values, &factor.importance())?;
        feedback::round(factor, &tensor, scheme, values);
        // Every value now lies on a level, so the ordinary encoder finds its code.
        let codes = encode_chunks(layout, |start, buffer, out| {
            buffer.copy_from_slice(&values[start..start + buffer.len()]);
            encode_code_chunk(&tensor, scheme, start, buffer, out);
            Ok::<(), Error>(())
        })?;
        tensor.parts[Part::Codes as usize] = codes.into();
        tensor.validate()?;
        Ok(tensor)
    }
}
