//! Dropout on an adapter's input, as PEFT applies it. The frozen weight sees all of `x`.

use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewMut2, Axis};
use tightfit_quant_core::simd::{LANES, Simd};
use tightfit_quant_core::{Output, Product, Random, Scratch, dispatch, matmul, parallel};

use crate::saved::{Saved, Stamp};
use crate::{AdapterView, Error, GradientsMut, LoraLinear, dora};

const ROWS_PER_TASK: usize = 16;

/// A [`LoraLinear`] in training, with its adapter's dropout. The same stream and keys give the same masks, so the
/// backward pass and any recomputation draw them again rather than keep them.
#[derive(Debug)]
pub struct DropoutLinear<'a> {
    layer: LoraLinear<'a>,
    rate: f32,
    random: Random,
    keys: &'a [u64],
    work: ArrayViewMut2<'a, f32>,
}

impl<'a> LoraLinear<'a> {
    /// The layer for training at its adapter's dropout rate. A row's mask comes from `random` and its entry in `keys`,
    /// such as its position in the run. `work` has room for `x`, and need not be kept between calls.
    ///
    /// # Errors
    /// If the adapter was never given a rate, or `work` is too short.
    pub fn with_dropout(
        self,
        random: Random,
        keys: &'a [u64],
        work: &'a mut [f32],
    ) -> Result<DropoutLinear<'a>, Error> {
        let rate = self.adapter.dropout.ok_or(Error::NoDropoutRate)? as f32;
        let inputs = self.base.dim().1;
        let len = work.len();
        let work = ArrayViewMut2::from_shape((keys.len(), inputs), work).map_err(|_| Error::DropoutWork {
            len,
            keys: keys.len(),
            inputs,
        })?;
        Ok(DropoutLinear { layer: self, rate, random, keys, work })
    }

    /// The layer with its adapter's dropout turned off, for gradients in which nothing is dropped.
    pub fn without_dropout(self) -> Self {
        Self { adapter: AdapterView { dropout: Some(0.0), ..self.adapter }, ..self }
    }
}

impl DropoutLinear<'_> {
    /// As [`LoraLinear::forward`].
    ///
    /// # Errors
    /// If a shape is wrong, or there is not one key for each row of `x`.
    pub fn forward(
        &mut self,
        x: ArrayView2<'_, f32>,
        mut y: Output<'_>,
        saved: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        let mut saved = self.checked(x, saved)?;
        self.layer.check_output(x, &mut y)?;
        self.fill(x, &mut saved, scratch)?;
        let Some(magnitudes) = self.layer.adapter.magnitudes else {
            return Ok(self.layer.sum(x, saved.hidden.view(), y, scratch)?);
        };
        // DoRA rescales what the adapter sees, and the rest of `x` passes through the weight unscaled.
        dora::scale(saved.unscaled.view(), magnitudes, saved.inverses, y.reborrow());
        self.work.zip_mut_with(&x, |kept, x| *kept = x - *kept);
        Ok(matmul(&[Product::new(self.work.view(), self.layer.base.t())], Output::Add(y.view_mut()), scratch)?)
    }

    /// As [`LoraLinear::save`].
    ///
    /// # Errors
    /// If a shape is wrong, or there is not one key for each row of `x`.
    pub fn save(&mut self, x: ArrayView2<'_, f32>, saved: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        let mut saved = self.checked(x, saved)?;
        self.fill(x, &mut saved, scratch)
    }

    /// As [`LoraLinear::backward`].
    ///
    /// # Errors
    /// Nothing changes if a shape is wrong, if `saved` was used up or is from another pass, or if that pass had another
    /// rate, stream or keys.
    pub fn backward<'g>(
        &mut self,
        x: ArrayView2<'_, f32>,
        dy: ArrayView2<'_, f32>,
        mut dx: Option<Output<'_>>,
        saved: &mut [f32],
        gradients: impl Into<GradientsMut<'g>>,
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        let gradients = gradients.into();
        self.layer.check_gradients(x, dy, dx.as_mut(), &gradients)?;
        let mut saved = self.checked(x, saved)?;
        saved.claim(self.stamp(x))?;
        self.mask(Some(x));
        self.layer.propagate(self.work.view(), dy, None, &mut saved, gradients, scratch)?;
        let Some(mut dx) = dx else { return Ok(()) };

        let LoraLinear { base, adapter } = self.layer;
        let through_a = Product::new(saved.hidden.view(), adapter.a);
        let out = Output::Set(self.work.view_mut());
        if adapter.magnitudes.is_some() {
            saved.unscaled -= &dy;
            matmul(&[through_a, Product::new(saved.unscaled.view(), base)], out, scratch)?;
        } else {
            matmul(&[through_a], out, scratch)?;
        }
        self.mask(None);
        matmul(&[Product::new(dy, base)], dx.reborrow(), scratch)?;
        let mut dx = dx.view_mut();
        let masked = self.work.axis_chunks_iter(Axis(0), ROWS_PER_TASK);
        parallel::for_each(dx.axis_chunks_iter_mut(Axis(0), ROWS_PER_TASK).zip(masked), |(mut dx, masked)| {
            dx += &masked
        });
        Ok(())
    }

    fn checked<'s>(&self, x: ArrayView2<'_, f32>, saved: &'s mut [f32]) -> Result<Saved<'s>, Error> {
        if self.keys.len() != x.nrows() {
            return Err(Error::DropoutKeys { keys: self.keys.len(), rows: x.nrows() });
        }
        self.layer.checked(x, saved)
    }

    fn stamp(&self, x: ArrayView2<'_, f32>) -> Stamp {
        Stamp::new(&self.layer.adapter, x).with_masks(self.rate, self.random, self.keys)
    }

    /// Leaves the masked `x` in `work`, and what follows from it in `saved`.
    fn fill(&mut self, x: ArrayView2<'_, f32>, saved: &mut Saved<'_>, scratch: &mut Scratch) -> Result<(), Error> {
        self.mask(Some(x));
        self.layer.fill(self.work.view(), saved, scratch)?;
        saved.stamp(self.stamp(x));
        Ok(())
    }

    /// Applies the masks to `work`, after copying `source` to it if there is one.
    fn mask(&mut self, source: Option<ArrayView2<'_, f32>>) {
        let Self { random, rate, .. } = *self;
        let tasks = self.work.axis_chunks_iter_mut(Axis(0), ROWS_PER_TASK).zip(self.keys.chunks(ROWS_PER_TASK));
        parallel::for_each(tasks.enumerate(), |(task, (mut rows, keys))| {
            for (row, (mut values, &key)) in (task * ROWS_PER_TASK..).zip(rows.outer_iter_mut().zip(keys)) {
                source.iter().for_each(|x| values.assign(&x.row(row)));
                dispatch!(drop_out(random.fork(key), rate, values.into_slice().expect("work is row-major")));
            }
        });
    }
}

#[inline(always)]
fn drop_out<S: Simd>(s: S, random: Random, rate: f32, values: &mut [f32]) {
    for (line, values) in values.chunks_mut(LANES).enumerate() {
        let draws = (random.lanes(s, line * LANES) >> 16).fraction();
        draws.if_greater(s.splat(rate), s.read(values) / (1.0 - rate), s.splat(0.0)).write(values);
    }
}
