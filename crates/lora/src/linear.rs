use tightfit_quant_core::ndarray::{Array2, ArrayView2, ArrayViewMut2};
use tightfit_quant_core::{Error as TensorError, Matrix, Output, Product, Scratch, matmul};

use crate::{Adapter, Error, Gradients};

/// A frozen `[outputs, inputs]` weight with an adapter beside it. Over a quantized weight this is QLoRA.
///
/// It only borrows the two, so any number of adapters can share one base.
#[derive(Clone, Copy, Debug)]
pub struct LoraLinear<'a> {
    base: Matrix<'a>,
    adapter: &'a Adapter,
}

impl<'a> LoraLinear<'a> {
    /// Pairs a packed tensor or dense view with an adapter of the same shape.
    pub fn new(base: impl Into<Matrix<'a>>, adapter: &'a Adapter) -> Result<Self, Error> {
        let base = base.into();
        let adapted = [adapter.b().nrows(), adapter.a().ncols()];
        TensorError::check_shape("the adapter's update", &adapted, &<[usize; 2]>::from(base.dim()))?;
        Ok(Self { base, adapter })
    }

    /// `y = x·Wᵀ + (α/r)·x·Aᵀ·Bᵀ`. `saved` has [`Adapter::saved_len`] floats, and is for [`backward`](Self::backward).
    pub fn forward(
        &self,
        x: ArrayView2<'_, f32>,
        mut y: Output<'_>,
        saved: &mut [f32],
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        TensorError::check_shape("y", y.view_mut().shape(), &[x.nrows(), self.base.dim().0])?;
        self.save(x, saved, scratch)?;
        let hidden = self.checked_hidden(x, saved)?;
        Ok(matmul(&[Product::new(x, self.base.t()), Product::new(hidden.view(), self.adapter.b().t())], y, scratch)?)
    }

    /// Fills `saved` as [`forward`](Self::forward) does, without the cost of `y`.
    pub fn save(&self, x: ArrayView2<'_, f32>, saved: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        let down = Product::new(x, self.adapter.a().reversed_axes()).scaled(self.adapter.scale());
        Ok(matmul(&[down], Output::Set(self.checked_hidden(x, saved)?), scratch)?)
    }

    /// Adds the adapter's gradients to `gradients`, and writes the gradient of `x` if `dx` is given.
    /// It uses up `saved`, which [`forward`](Self::forward) filled for the same `x`.
    pub fn backward(
        &self,
        x: ArrayView2<'_, f32>,
        dy: ArrayView2<'_, f32>,
        mut dx: Option<Output<'_>>,
        saved: &mut [f32],
        gradients: &mut Gradients,
        scratch: &mut Scratch,
    ) -> Result<(), Error> {
        let (a, b) = (self.adapter.a(), self.adapter.b());
        let mut hidden = self.checked_hidden(x, saved)?;
        TensorError::check_shape("dy", dy.shape(), &[x.nrows(), b.nrows()])?;
        TensorError::check_shape("the gradient of A", gradients.a().shape(), a.shape())?;
        TensorError::check_shape("the gradient of B", gradients.b().shape(), b.shape())?;
        if let Some(dx) = &mut dx {
            TensorError::check_shape("dx", dx.view_mut().shape(), x.shape())?;
        }

        matmul(&[Product::new(dy.t(), hidden.view())], Output::Add(gradients.0.b.view_mut()), scratch)?;
        matmul(&[Product::new(dy, b).scaled(self.adapter.scale())], Output::Set(hidden.view_mut()), scratch)?;
        let d_hidden = hidden.view();
        matmul(&[Product::new(d_hidden.t(), x)], Output::Add(gradients.0.a.view_mut()), scratch)?;
        if let Some(dx) = dx {
            matmul(&[Product::new(dy, self.base), Product::new(d_hidden, a)], dx, scratch)?;
        }
        Ok(())
    }

    /// `W + (α/r)·B·A` as floats. Quantizing the sum again would round most of the update away.
    pub fn merge(&self, scratch: &mut Scratch) -> Result<Array2<f32>, Error> {
        let mut merged = Array2::zeros(self.base.dim());
        for (index, row) in merged.rows_mut().into_iter().enumerate() {
            self.base.read_row(index, row.into_slice().expect("a new array is row-major"))?;
        }
        let update = Product::new(self.adapter.b(), self.adapter.a()).scaled(self.adapter.scale());
        matmul(&[update], Output::Add(merged.view_mut()), scratch)?;
        Ok(merged)
    }

    /// `saved` as the `[rows, rank]` matrix between `A` and `B`, once it and `x` are known to fit.
    fn checked_hidden<'s>(
        &self,
        x: ArrayView2<'_, f32>,
        saved: &'s mut [f32],
    ) -> Result<ArrayViewMut2<'s, f32>, TensorError> {
        let (rows, inputs) = (x.nrows(), self.base.dim().1);
        TensorError::check_shape("x", x.shape(), &[rows, inputs])?;
        TensorError::check_shape("saved", &[saved.len()], &[self.adapter.saved_len(rows)])?;
        Ok(ArrayViewMut2::from_shape((rows, self.adapter.rank()), saved).expect("the length was checked"))
    }
}
