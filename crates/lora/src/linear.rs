use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewMut2};
use tightfit_quant_core::{Error as TensorError, Matrix, Output, Product, Scratch, matmul};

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
    pub fn row_lengths(&self, lengths: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        TensorError::check_shape("the lengths", &[lengths.len()], &[self.base.dim().0])?;
        dora::row_lengths(self, lengths, scratch);
        Ok(())
    }

    /// `y = x·Wᵀ + (α/r)·x·Aᵀ·Bᵀ`, with DoRA scaled by each output's magnitude over its row's length.
    /// `saved` has [`saved_len`](Self::saved_len) floats, and is for [`backward`](Self::backward).
    pub fn forward(
        &self,
        x: ArrayView2<'_, f32>,
        mut y: Output<'_>,
        saved: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        TensorError::check_shape("y", y.view_mut().shape(), &[x.nrows(), self.base.dim().0])?;
        self.save(x, saved, scratch)?;
        let Saved { hidden, unscaled, inverses } = self.checked(x, saved)?;
        match self.adapter.magnitudes {
            Some(magnitudes) => dora::scale(unscaled.view(), magnitudes, inverses, y),
            None => self.sum(x, hidden.view(), y, scratch)?,
        }
        Ok(())
    }

    /// Fills `saved` as [`forward`](Self::forward) does. Unless this is DoRA, that spares the cost of `y`.
    pub fn save(&self, x: ArrayView2<'_, f32>, saved: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        let Saved { mut hidden, unscaled, inverses } = self.checked(x, saved)?;
        let down = Product::new(x, self.adapter.a.reversed_axes()).scaled(self.adapter.scale);
        matmul(&[down], Output::Set(hidden.view_mut()), scratch)?;
        if self.adapter.magnitudes.is_some() {
            self.sum(x, hidden.view(), Output::Set(unscaled), scratch)?;
            match self.adapter.inverse_lengths {
                Some(cached) => inverses.copy_from_slice(cached),
                None => dora::inverse_lengths(self, inverses, scratch),
            }
        }
        Ok(())
    }

    pub(crate) fn sum(
        &self,
        x: ArrayView2<'_, f32>,
        hidden: ArrayView2<'_, f32>,
        y: Output<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), TensorError> {
        matmul(&[Product::new(x, self.base.t()), Product::new(hidden, self.adapter.b.t())], y, scratch)
    }

    /// Adds the adapter's gradients to `gradients`, and writes the gradient of `x` if `dx` is given.
    /// It uses up `saved`, which [`forward`](Self::forward) filled for the same `x`.
    pub fn backward<'g>(
        &self,
        x: ArrayView2<'_, f32>,
        dy: ArrayView2<'_, f32>,
        mut dx: Option<Output<'_>>,
        saved: &mut [f32],
        gradients: impl Into<GradientsMut<'g>>,
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        let (a, b, gradients) = (self.adapter.a, self.adapter.b, gradients.into());
        let Saved { mut hidden, mut unscaled, inverses } = self.checked(x, saved)?;
        TensorError::check_shape("dy", dy.shape(), &[x.nrows(), b.nrows()])?;
        TensorError::check_shape("the gradient of A", gradients.a.shape(), a.shape())?;
        TensorError::check_shape("the gradient of B", gradients.b.shape(), b.shape())?;
        let magnitudes = gradients.magnitudes.as_deref().map_or(0, <[f32]>::len);
        TensorError::check_shape("the magnitudes' gradient", &[magnitudes], &[inverses.len()])?;
        if let Some(dx) = &mut dx {
            TensorError::check_shape("dx", dx.view_mut().shape(), x.shape())?;
        }

        let dy = match self.adapter.magnitudes.zip(gradients.magnitudes) {
            Some((magnitudes, d_magnitudes)) => {
                dora::scale_backward(unscaled.view_mut(), dy, (magnitudes, inverses), d_magnitudes);
                unscaled.view()
            }
            None => dy.view(),
        };
        matmul(&[Product::new(dy.t(), hidden.view())], Output::Add(gradients.b), scratch)?;
        matmul(&[Product::new(dy, b).scaled(self.adapter.scale)], Output::Set(hidden.view_mut()), scratch)?;
        let d_hidden = hidden.view();
        matmul(&[Product::new(d_hidden.t(), x)], Output::Add(gradients.a), scratch)?;
        if let Some(dx) = dx {
            matmul(&[Product::new(dy, self.base), Product::new(d_hidden, a)], dx, scratch)?;
        }
        Ok(())
    }

    /// The parts of `saved`, once it and `x` are known to fit.
    pub(crate) fn checked<'s>(&self, x: ArrayView2<'_, f32>, saved: &'s mut [f32]) -> Result<Saved<'s>, TensorError> {
        let (rows, inputs, rank) = (x.nrows(), self.base.dim().1, self.adapter.a.nrows());
        TensorError::check_shape("x", x.shape(), &[rows, inputs])?;
        TensorError::check_shape("saved", &[saved.len()], &[self.adapter.saved_len(rows)])?;
        let (hidden, rest) = saved.split_at_mut(rows * rank);
        let (inverses, unscaled) = rest.split_at_mut(rest.len() / (rows + 1));
        let matrix = |width, values| ArrayViewMut2::from_shape((rows, width), values).expect("the length was checked");
        Ok(Saved { hidden: matrix(rank, hidden), unscaled: matrix(inverses.len(), unscaled), inverses })
    }
}

/// What a forward pass saves, and the backward pass replaces with gradients. Without DoRA, all but the first are empty.
pub(crate) struct Saved<'a> {
    /// Between `A` and `B`.
    pub hidden: ArrayViewMut2<'a, f32>,
    pub unscaled: ArrayViewMut2<'a, f32>,
    /// The reciprocal of each row's length.
    inverses: &'a mut [f32],
}
