//! Dropout on an adapter's input, as PEFT applies it. The frozen weight sees all of `x`.

use tightfit_quant_core::internal::simd::{LANES, Simd};
use tightfit_quant_core::internal::{dispatch, parallel, recorder};
use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewMut2, Axis};
use tightfit_quant_core::{Output, Product, Random, Scratch, matmul};

use crate::saved::{Saved, Stamp};
use crate::{AdapterView, Error, GradientsMut, LoraLinear};

/// A [`LoraLinear`] in training, with its adapter's dropout. The same stream and keys give the same masks, so the
/// backward pass and any recomputation draw them again rather than keep them.
#[derive(Debug)]
pub struct DropoutLinear<'a> {
    layer: LoraLinear<'a>,
    rate: f32,
    random: Random,
    keys: &'a [u64],
    /// This `[rows, inputs]` buffer holds whatever the masks are applied to.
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
        let inputs = self.inputs();
        let too_short = Error::DropoutWork { len: work.len(), keys: keys.len(), inputs };
        let work = ArrayViewMut2::from_shape((keys.len(), inputs), work).map_err(|_| too_short)?;
        Ok(DropoutLinear { layer: self, rate, random, keys, work })
    }

    /// The layer with its adapter's dropout turned off, for gradients in which nothing is dropped.
    pub fn without_dropout(self) -> Self {
        Self { adapter: AdapterView { dropout: Some(0.0), ..self.adapter }, ..self }
    }
}

impl DropoutLinear<'_> {
    /// Does what [`LoraLinear::forward`] does, with some of the adapter's inputs dropped.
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
        let mut saved = self.split_saved(x, saved)?;
        self.layer.check_output(x, &mut y)?;
        self.compute_saved(x, &mut saved, scratch)?;
        self.layer.compute_output(x, &saved, y.reborrow(), scratch)?;
        if self.layer.adapter.magnitudes.is_some() {
            // DoRA has rescaled what the adapter sees. The rest of `x` passes through the weight unscaled.
            parallel::zip_mut(&mut self.work, &x, |kept, x| *kept = x - *kept);
            matmul(&[self.layer.through_base(self.work.view())], Output::Add(y.view_mut()), scratch)?;
        }
        self.layer.add_bias(y);
        Ok(())
    }

    /// Fills `saved` as [`forward`](Self::forward) does. Unless this is DoRA, that spares the cost of `y`.
    ///
    /// # Errors
    /// If a shape is wrong, or there is not one key for each row of `x`.
    pub fn save(&mut self, x: ArrayView2<'_, f32>, saved: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        let mut saved = self.split_saved(x, saved)?;
        self.compute_saved(x, &mut saved, scratch)
    }

    /// Does what [`LoraLinear::backward`] does, with the masks of the forward pass.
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
        self.layer.check_precision(scratch)?;
        let mut saved = self.split_saved(x, saved)?;
        saved.consume(self.stamp(x))?;
        self.apply_masks(Some(x));
        self.layer.compute_gradients(self.work.view(), dy, None, &mut saved, gradients, scratch)?;
        if let Some(dx) = dx {
            self.compute_dx(dy, dx, &mut saved, scratch)?;
        }
        Ok(())
    }

    /// Computes the gradient of `x`. By now `saved` holds the gradients of its parts.
    fn compute_dx(
        &mut self,
        dy: ArrayView2<'_, f32>,
        mut dx: Output<'_>,
        saved: &mut Saved<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        let layer = self.layer;
        let adapter = layer.adapter;

        // One part of the gradient reaches `x` only through the masks.
        let through_a = Product::new(saved.hidden.view(), adapter.a); // [rows, rank] · [rank, inputs]
        let out = Output::Set(self.work.view_mut());
        if adapter.magnitudes.is_some() {
            // That part includes the difference that DoRA's scaling makes to the frozen weight.
            parallel::zip_mut(&mut saved.unscaled, &dy, |d_unscaled, dy| *d_unscaled -= dy);
            let through_scaling = layer.back_through_base(saved.unscaled.view());
            matmul(&[through_a, through_scaling], out, scratch)?;
        } else {
            matmul(&[through_a], out, scratch)?;
        }
        self.apply_masks(None);

        // The other part goes through the frozen weight.
        matmul(&[layer.back_through_base(dy.view())], dx.reborrow(), scratch)?;
        parallel::add(&mut dx.view_mut(), &self.work);
        Ok(())
    }

    /// Checks that `x`, the keys and `saved` fit the layer, and divides `saved` into its parts.
    fn split_saved<'s>(&self, x: ArrayView2<'_, f32>, saved: &'s mut [f32]) -> Result<Saved<'s>, Error> {
        if self.keys.len() != x.nrows() {
            return Err(Error::DropoutKeys { keys: self.keys.len(), rows: x.nrows() });
        }
        self.layer.split_saved(x, saved)
    }

    fn stamp(&self, x: ArrayView2<'_, f32>) -> Stamp {
        Stamp::new(&self.layer.adapter, x).with_masks(self.rate, self.random, self.keys)
    }

    /// Leaves the masked `x` in `work`, and what follows from it in `saved`.
    fn compute_saved(
        &mut self,
        x: ArrayView2<'_, f32>,
        saved: &mut Saved<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        self.apply_masks(Some(x));
        self.layer.compute_saved(self.work.view(), saved, scratch)?;
        saved.set_stamp(self.stamp(x));
        Ok(())
    }

    /// Applies the masks to `work`, after copying `source` to it if there is one.
    fn apply_masks(&mut self, source: Option<ArrayView2<'_, f32>>) {
        let _phase = recorder::phase("Dropout");
        let Self { random, rate, keys, .. } = *self;
        let height = parallel::rows_per_task(self.work.dim());
        let tasks = self.work.axis_chunks_iter_mut(Axis(0), height);
        parallel::for_each(tasks.enumerate(), |(task, mut rows)| {
            for (offset, mut values) in rows.outer_iter_mut().enumerate() {
                let row = task * height + offset;
                if let Some(source) = source {
                    values.assign(&source.row(row));
                }
                let values = values.into_slice().expect("work is row-major");
                dispatch!(drop_out(random.fork(keys[row]), rate, values));
            }
        });
    }
}

/// Sets a share `rate` of `values` to zero, and scales up the others so that the mean stays the same.
#[inline(always)]
fn drop_out<S: Simd>(s: S, random: Random, rate: f32, values: &mut [f32]) {
    for (line, values) in values.chunks_mut(LANES).enumerate() {
        let draws = (random.lanes(s, line * LANES) >> 16).fraction();
        let kept = s.read(values) / (1.0 - rate);
        draws.if_greater(s.splat(rate), kept, s.splat(0.0)).write(values);
    }
}
