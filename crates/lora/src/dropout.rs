//! Dropout on an adapter's input, as PEFT applies it. The frozen weight sees all of `x`.

use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewMut2, Axis};
use tightfit_quant_core::simd::{LANES, Simd};
use tightfit_quant_core::{Error as TensorError, Output, Product, Random, Scratch, dispatch, matmul, parallel};

use crate::{Error, GradientsMut, LoraLinear};

const ROWS_PER_TASK: usize = 16;

/// A [`LoraLinear`] in training, with its adapter's dropout. The same stream and keys give the same masks, so the
/// backward pass and any recomputation draw them again rather than keep them.
#[derive(Debug)]
pub struct DropoutLinear<'a> {
    layer: LoraLinear<'a>,
    random: Random,
    keys: &'a [u64],
    work: ArrayViewMut2<'a, f32>,
}

impl<'a> LoraLinear<'a> {
    /// The layer with dropout. A row's mask comes from `random` and its entry in `keys`, such as its position in the
    /// run. `work` has room for `x`, and need not be kept between calls.
    pub fn with_dropout(
        self,
        random: Random,
        keys: &'a [u64],
        work: &'a mut [f32],
    ) -> Result<DropoutLinear<'a>, Error> {
        let (shape, len) = ((keys.len(), self.base.dim().1), work.len());
        let too_small = TensorError::OutOfRange { start: 0, end: shape.0.saturating_mul(shape.1), len };
        let work = ArrayViewMut2::from_shape(shape, work).map_err(|_| too_small)?;
        Ok(DropoutLinear { layer: self, random, keys, work })
    }
}

impl DropoutLinear<'_> {
    /// As [`LoraLinear::forward`].
    pub fn forward(
        &mut self,
        x: ArrayView2<'_, f32>,
        mut y: Output<'_>,
        saved: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        self.mask(Some(x))?;
        if self.layer.adapter.magnitudes.is_none() {
            self.layer.save(self.work.view(), saved, scratch)?;
            return Ok(self.layer.sum(x, self.layer.checked(x, saved)?.hidden.view(), y, scratch)?);
        }
        // DoRA rescales what the adapter sees, and the rest of `x` passes through the weight unscaled.
        self.layer.forward(self.work.view(), y.reborrow(), saved, scratch)?;
        self.work.zip_mut_with(&x, |kept, x| *kept = x - *kept);
        Ok(matmul(&[Product::new(self.work.view(), self.layer.base.t())], Output::Add(y.view_mut()), scratch)?)
    }

    /// As [`LoraLinear::save`].
    pub fn save(&mut self, x: ArrayView2<'_, f32>, saved: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        self.mask(Some(x))?;
        self.layer.save(self.work.view(), saved, scratch)
    }

    /// As [`LoraLinear::backward`].
    pub fn backward<'g>(
        &mut self,
        x: ArrayView2<'_, f32>,
        dy: ArrayView2<'_, f32>,
        mut dx: Option<Output<'_>>,
        saved: &mut [f32],
        gradients: impl Into<GradientsMut<'g>>,
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        if let Some(dx) = &mut dx {
            TensorError::check_shape("dx", dx.view_mut().shape(), x.shape())?;
        }
        self.mask(Some(x))?;
        self.layer.backward(self.work.view(), dy, None, saved, gradients, scratch)?;
        let Some(mut dx) = dx else { return Ok(()) };

        let (LoraLinear { base, adapter }, mut left) = (self.layer, self.layer.checked(x, saved)?);
        let (through_a, out) = (Product::new(left.hidden.view(), adapter.a), Output::Set(self.work.view_mut()));
        if adapter.magnitudes.is_some() {
            left.unscaled -= &dy;
            matmul(&[through_a, Product::new(left.unscaled.view(), base)], out, scratch)?;
        } else {
            matmul(&[through_a], out, scratch)?;
        }
        self.mask(None)?;
        matmul(&[Product::new(dy, base)], dx.reborrow(), scratch)?;
        let (mut dx, masked) = (dx.view_mut(), self.work.axis_chunks_iter(Axis(0), ROWS_PER_TASK));
        parallel::for_each(dx.axis_chunks_iter_mut(Axis(0), ROWS_PER_TASK).zip(masked), |(mut dx, masked)| {
            dx += &masked
        });
        Ok(())
    }

    /// Applies the masks to `work`, after copying `source` to it if there is one.
    fn mask(&mut self, source: Option<ArrayView2<'_, f32>>) -> Result<(), TensorError> {
        source.map_or(Ok(()), |x| TensorError::check_shape("x", x.shape(), self.work.shape()))?;
        let (random, rate) = (self.random, self.layer.adapter.dropout as f32);
        let tasks = self.work.axis_chunks_iter_mut(Axis(0), ROWS_PER_TASK).zip(self.keys.chunks(ROWS_PER_TASK));
        parallel::for_each(tasks.enumerate(), |(task, (mut rows, keys))| {
            for (row, (mut values, &key)) in (task * ROWS_PER_TASK..).zip(rows.outer_iter_mut().zip(keys)) {
                source.iter().for_each(|x| values.assign(&x.row(row)));
                dispatch!(drop_out(random.fork(key), rate, values.into_slice().expect("work is row-major")));
            }
        });
        Ok(())
    }
}

#[inline(always)]
fn drop_out<S: Simd>(s: S, random: Random, rate: f32, values: &mut [f32]) {
    for (line, values) in values.chunks_mut(LANES).enumerate() {
        let draws = (random.lanes(s, line * LANES) >> 16).fraction();
        draws.if_greater(s.splat(rate), s.read(values) / (1.0 - rate), s.splat(0.0)).write(values);
    }
}
