use tightfit_quant_core::ndarray::ArrayView2;
use tightfit_quant_core::{Error as TensorError, Matrix, Output, Product, Scratch, matmul};

use crate::saved::{Saved, Stamp};
use crate::{AdapterView, Error, GradientsMut, dora};

/// A frozen `[outputs, inputs]` weight with an adapter beside it. Over a quantized weight this is QLoRA.
///
/// It only borrows the two, so any number of adapters can share one base.
#[derive(Clone, Copy, Debug)]
pub struct LoraLinear<'a> {
    pub(crate) base: Matrix<'a>,
    pub(crate) adapter: AdapterView<'a>,
}

impl<'a> LoraLinear<'a> {
    /// Pairs a packed tensor or dense view with an adapter of the same shape.
    ///
    /// # Errors
    /// If their shapes differ.
    pub fn new(base: impl Into<Matrix<'a>>, adapter: impl Into<AdapterView<'a>>) -> Result<Self, Error> {
        let (base, adapter) = (base.into(), adapter.into());
        let adapted = [adapter.b.nrows(), adapter.a.ncols()];
        TensorError::check_shape("the adapter's update", &adapted, &<[usize; 2]>::from(base.dim()))?;
        Ok(Self { base, adapter })
    }

    /// Floats that a forward pass over `rows` saves for its backward pass.
    pub fn saved_len(&self, rows: usize) -> usize {
        self.adapter.saved_len(rows)
    }

    /// Writes the length of each row of `W + (α/r)·B·A`, without forming it.
    ///
    /// # Errors
    /// Unless `lengths` has one value for each output.
    pub fn row_lengths(&self, lengths: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        TensorError::check_shape("the lengths", &[lengths.len()], &[self.base.dim().0])?;
        dora::row_lengths(self, lengths, scratch);
        Ok(())
    }

    /// `y = x·Wᵀ + (α/r)·x·Aᵀ·Bᵀ`, with DoRA scaled by each output's magnitude over its row's length. Nothing is
    /// dropped: to train an adapter that has a dropout rate, use [`with_dropout`](Self::with_dropout).
    /// `saved` has [`saved_len`](Self::saved_len) floats, and is for [`backward`](Self::backward).
    ///
    /// # Errors
    /// If `x`, `y` or `saved` has another shape than the layer needs.
    pub fn forward(
        &self,
        x: ArrayView2<'_, f32>,
        mut y: Output<'_>,
        saved: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        let mut saved = self.checked(x, saved)?;
        self.check_output(x, &mut y)?;
        self.fill(x, &mut saved, scratch)?;
        saved.stamp(Stamp::new(&self.adapter, x));
        match self.adapter.magnitudes {
            Some(magnitudes) => dora::scale(saved.unscaled.view(), magnitudes, saved.inverses, y),
            None => self.sum(x, saved.hidden.view(), y, scratch)?,
        }
        Ok(())
    }

    /// Fills `saved` as [`forward`](Self::forward) does. Unless this is DoRA, that spares the cost of `y`.
    ///
    /// # Errors
    /// If `x` or `saved` has another shape than the layer needs.
    pub fn save(&self, x: ArrayView2<'_, f32>, saved: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        let mut saved = self.checked(x, saved)?;
        self.fill(x, &mut saved, scratch)?;
        saved.stamp(Stamp::new(&self.adapter, x));
        Ok(())
    }

    /// Adds the adapter's gradients to `gradients`, and writes the gradient of `x` if `dx` is given.
    /// It uses up `saved`, which [`forward`](Self::forward) filled for the same `x`.
    ///
    /// # Errors
    /// Nothing changes if a shape is wrong, if `saved` was used up or is from another pass, or if the adapter has a
    /// dropout rate and neither [`with_dropout`](Self::with_dropout) nor [`without_dropout`](Self::without_dropout)
    /// was called.
    pub fn backward<'g>(
        &self,
        x: ArrayView2<'_, f32>,
        dy: ArrayView2<'_, f32>,
        mut dx: Option<Output<'_>>,
        saved: &mut [f32],
        gradients: impl Into<GradientsMut<'g>>,
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        let gradients = gradients.into();
        self.check_gradients(x, dy, dx.as_mut(), &gradients)?;
        let mut saved = self.checked(x, saved)?;
        if let Some(rate) = self.adapter.dropout
            && rate > 0.0
        {
            return Err(Error::DropoutNotApplied { rate });
        }
        saved.claim(Stamp::new(&self.adapter, x))?;
        Ok(self.propagate(x, dy, dx, &mut saved, gradients, scratch)?)
    }

    /// The parts of `saved`, once it and `x` are known to fit.
    pub(crate) fn checked<'s>(&self, x: ArrayView2<'_, f32>, saved: &'s mut [f32]) -> Result<Saved<'s>, Error> {
        TensorError::check_shape("x", x.shape(), &[x.nrows(), self.base.dim().1])?;
        Saved::new(&self.adapter, x.nrows(), saved)
    }

    pub(crate) fn check_output(&self, x: ArrayView2<'_, f32>, y: &mut Output<'_>) -> Result<(), TensorError> {
        TensorError::check_shape("y", y.view_mut().shape(), &[x.nrows(), self.base.dim().0])
    }

    pub(crate) fn check_gradients(
        &self,
        x: ArrayView2<'_, f32>,
        dy: ArrayView2<'_, f32>,
        dx: Option<&mut Output<'_>>,
        gradients: &GradientsMut<'_>,
    ) -> Result<(), TensorError> {
        let (outputs, inputs) = self.base.dim();
        TensorError::check_shape("dy", dy.shape(), &[x.nrows(), outputs])?;
        TensorError::check_shape("the gradient of A", gradients.a.shape(), self.adapter.a.shape())?;
        TensorError::check_shape("the gradient of B", gradients.b.shape(), self.adapter.b.shape())?;
        let given = gradients.magnitudes.as_deref().map_or(0, <[f32]>::len);
        let needed = self.adapter.magnitudes.map_or(0, <[f32]>::len);
        TensorError::check_shape("the magnitudes' gradient", &[given], &[needed])?;
        if let Some(dx) = dx {
            TensorError::check_shape("dx", dx.view_mut().shape(), &[x.nrows(), inputs])?;
        }
        Ok(())
    }

    /// Works out what is saved of the adapter's input `x`.
    pub(crate) fn fill(
        &self,
        x: ArrayView2<'_, f32>,
        saved: &mut Saved<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), TensorError> {
        let down = Product::new(x, self.adapter.a.reversed_axes()).scaled(self.adapter.scale);
        matmul(&[down], Output::Set(saved.hidden.view_mut()), scratch)?;
        if self.adapter.magnitudes.is_some() {
            self.sum(x, saved.hidden.view(), Output::Set(saved.unscaled.view_mut()), scratch)?;
            match self.adapter.inverse_lengths {
                Some(cached) => saved.inverses.copy_from_slice(cached),
                None => dora::inverse_lengths(self, saved.inverses, scratch),
            }
        }
        Ok(())
    }

    /// `x·Wᵀ + hidden·Bᵀ`.
    pub(crate) fn sum(
        &self,
        x: ArrayView2<'_, f32>,
        hidden: ArrayView2<'_, f32>,
        y: Output<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), TensorError> {
        matmul(&[Product::new(x, self.base.t()), Product::new(hidden, self.adapter.b.t())], y, scratch)
    }

    /// The arithmetic of the backward pass. It leaves in `saved` the gradients of what was there.
    pub(crate) fn propagate(
        &self,
        x: ArrayView2<'_, f32>,
        dy: ArrayView2<'_, f32>,
        dx: Option<Output<'_>>,
        Saved { hidden, unscaled, inverses, .. }: &mut Saved<'_>,
        gradients: GradientsMut<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), TensorError> {
        let AdapterView { a, b, scale, magnitudes, .. } = self.adapter;
        let dy = match magnitudes.zip(gradients.magnitudes) {
            Some((magnitudes, d_magnitudes)) => {
                dora::scale_backward(unscaled.view_mut(), dy, (magnitudes, inverses), d_magnitudes);
                unscaled.view()
            }
            None => dy.view(),
        };
        matmul(&[Product::new(dy.t(), hidden.view())], Output::Add(gradients.b), scratch)?;
        matmul(&[Product::new(dy, b).scaled(scale)], Output::Set(hidden.view_mut()), scratch)?;
        let d_hidden = hidden.view();
        matmul(&[Product::new(d_hidden.t(), x)], Output::Add(gradients.a), scratch)?;
        if let Some(dx) = dx {
            matmul(&[Product::new(dy, self.base), Product::new(d_hidden, a)], dx, scratch)?;
        }
        Ok(())
    }
}
