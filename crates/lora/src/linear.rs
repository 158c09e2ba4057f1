//! The layer's forward and backward passes.

use tightfit_quant_core::internal::{parallel, recorder};
use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewMut1, Axis, aview1};
use tightfit_quant_core::{Error as TensorError, Matrix, Output, Precision, Product, Scratch, matmul};

use crate::dora::{self, Rescaling};
use crate::saved::{Saved, Stamp};
use crate::{AdapterView, Error, GradientsMut};

/// A frozen `[outputs, inputs]` weight with an adapter beside it, and perhaps a bias. Over a quantized weight this is
/// QLoRA.
///
/// It only borrows them, so any number of adapters can share one base.
#[derive(Clone, Copy, Debug)]
pub struct LoraLinear<'a> {
    pub(crate) base: Matrix<'a>,
    pub(crate) adapter: AdapterView<'a>,
    pub(crate) bias: Option<&'a [f32]>,
    pub(crate) precision: Precision,
}

impl<'a> LoraLinear<'a> {
    /// Pairs a packed tensor or dense view with an adapter of the same shape.
    ///
    /// # Errors
    /// If their shapes differ.
    pub fn new(base: impl Into<Matrix<'a>>, adapter: impl Into<AdapterView<'a>>) -> Result<Self, Error> {
        let layer = Self { base: base.into(), adapter: adapter.into(), bias: None, precision: Precision::F32 };
        let update_shape = [layer.adapter.b.nrows(), layer.adapter.a.ncols()];
        TensorError::check_shape("the adapter's update", &update_shape, &[layer.outputs(), layer.inputs()])?;
        Ok(layer)
    }

    /// Adds `bias` to every row of the output. As in PEFT, DoRA does not scale it, and a merge leaves it as it is.
    ///
    /// The bias is frozen unless a backward pass is given room for its gradient, with [`GradientsMut::with_bias`].
    ///
    /// # Errors
    /// Unless `bias` has one value for each output.
    pub fn with_bias(self, bias: &'a [f32]) -> Result<Self, Error> {
        TensorError::check_shape("the bias", &[bias.len()], &[self.outputs()])?;
        Ok(Self { bias: Some(bias), ..self })
    }

    /// Multiplies by the frozen weight in another arithmetic than f32, in both passes. The adapter stays in f32.
    ///
    /// A pass then returns an error if the CPU lacks that precision.
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The number of floats that a forward pass over `rows` rows saves for its backward pass.
    pub fn saved_len(&self, rows: usize) -> usize {
        self.adapter.saved_len(rows)
    }

    /// Writes the length of each row of `W + (α/r)·B·A`, without forming that matrix.
    ///
    /// # Errors
    /// Unless `lengths` has one value for each output.
    pub fn row_lengths(&self, lengths: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        TensorError::check_shape("the lengths", &[lengths.len()], &[self.outputs()])?;
        dora::row_lengths(self, lengths, scratch);
        Ok(())
    }

    /// For DoRA, the reciprocals of the [`row_lengths`](Self::row_lengths), which a caller may keep for later passes.
    #[doc(hidden)]
    pub fn inverse_lengths(&self, scratch: &mut Scratch) -> Option<Vec<f32>> {
        let mut inverses = vec![0.0; self.adapter.magnitudes?.len()];
        dora::inverse_lengths(self, &mut inverses, scratch);
        Some(inverses)
    }

    /// Computes `y = x·Wᵀ + (α/r)·x·Aᵀ·Bᵀ`, where `x` is `[rows, inputs]` and `y` is `[rows, outputs]`. DoRA then
    /// multiplies each output by its magnitude over its row's length, and any bias is added last.
    ///
    /// `saved` has [`saved_len`](Self::saved_len) floats, and is filled for [`backward`](Self::backward). Nothing is
    /// dropped: to train an adapter that has a dropout rate, use [`with_dropout`](Self::with_dropout).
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
        let mut saved = self.split_saved(x, saved)?;
        self.check_output(x, &mut y)?;
        self.compute_saved(x, &mut saved, scratch)?;
        saved.set_stamp(Stamp::new(&self.adapter, x));
        self.compute_output(x, &saved, y.reborrow(), scratch)?;
        self.add_bias(y);
        Ok(())
    }

    /// Fills `saved` as [`forward`](Self::forward) does. Unless this is DoRA, that spares the cost of `y`.
    ///
    /// # Errors
    /// If `x` or `saved` has another shape than the layer needs.
    pub fn save(&self, x: ArrayView2<'_, f32>, saved: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        let mut saved = self.split_saved(x, saved)?;
        self.compute_saved(x, &mut saved, scratch)?;
        saved.set_stamp(Stamp::new(&self.adapter, x));
        Ok(())
    }

    /// Adds the gradients of the trained tensors to `gradients`, and writes the gradient of `x` if `dx` is given.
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
        self.check_precision(scratch)?;
        let mut saved = self.split_saved(x, saved)?;
        if let Some(rate) = self.adapter.dropout
            && rate > 0.0
        {
            return Err(Error::DropoutNotApplied { rate });
        }
        saved.consume(Stamp::new(&self.adapter, x))?;
        Ok(self.compute_gradients(x, dy, dx, &mut saved, gradients, scratch)?)
    }

    pub(crate) fn inputs(&self) -> usize {
        self.base.dim().1
    }

    pub(crate) fn outputs(&self) -> usize {
        self.base.dim().0
    }

    /// `x·Wᵀ`: `[rows, inputs] · [inputs, outputs]`.
    pub(crate) fn through_base<'p>(&'p self, x: ArrayView2<'p, f32>) -> Product<'p> {
        Product::new(x, self.base.t()).with_precision(self.precision)
    }

    /// `dy·W`: `[rows, outputs] · [outputs, inputs]`.
    pub(crate) fn back_through_base<'p>(&'p self, dy: ArrayView2<'p, f32>) -> Product<'p> {
        Product::new(dy, self.base).with_precision(self.precision)
    }

    /// Refuses a precision that the CPU lacks, before a pass changes anything.
    pub(crate) fn check_precision(&self, scratch: &Scratch) -> Result<(), TensorError> {
        scratch.isa().require(self.precision)
    }

    /// Checks that `x` and `saved` fit the layer, and divides `saved` into its parts.
    pub(crate) fn split_saved<'s>(&self, x: ArrayView2<'_, f32>, saved: &'s mut [f32]) -> Result<Saved<'s>, Error> {
        TensorError::check_shape("x", x.shape(), &[x.nrows(), self.inputs()])?;
        Saved::new(&self.adapter, x.nrows(), saved)
    }

    pub(crate) fn check_output(&self, x: ArrayView2<'_, f32>, y: &mut Output<'_>) -> Result<(), TensorError> {
        TensorError::check_shape("y", y.view_mut().shape(), &[x.nrows(), self.outputs()])
    }

    pub(crate) fn check_gradients(
        &self,
        x: ArrayView2<'_, f32>,
        dy: ArrayView2<'_, f32>,
        dx: Option<&mut Output<'_>>,
        gradients: &GradientsMut<'_>,
    ) -> Result<(), Error> {
        TensorError::check_shape("dy", dy.shape(), &[x.nrows(), self.outputs()])?;
        TensorError::check_shape("the gradient of A", gradients.a.shape(), self.adapter.a.shape())?;
        TensorError::check_shape("the gradient of B", gradients.b.shape(), self.adapter.b.shape())?;
        let d_magnitudes = gradients.magnitudes.as_deref().unwrap_or_default();
        TensorError::check_shape("the magnitudes' gradient", &[d_magnitudes.len()], &[self.adapter.magnitudes_len()])?;
        if let Some(d_bias) = &gradients.bias {
            let bias = self.bias.ok_or(Error::NoBias)?;
            TensorError::check_shape("the bias's gradient", &[d_bias.len()], &[bias.len()])?;
        }
        if let Some(dx) = dx {
            TensorError::check_shape("dx", dx.view_mut().shape(), &[x.nrows(), self.inputs()])?;
        }
        Ok(())
    }

    /// The first half of the forward pass: computes all that the backward pass needs from the adapter's input `x`.
    pub(crate) fn compute_saved(
        &self,
        x: ArrayView2<'_, f32>,
        saved: &mut Saved<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), TensorError> {
        self.check_precision(scratch)?;
        // hidden = (α/r)·x·Aᵀ: [rows, inputs] · [inputs, rank]
        let down = Product::new(x, self.adapter.a.reversed_axes()).scaled(self.adapter.scale);
        narrow_product(down, Output::Set(saved.hidden.view_mut()), scratch)?;
        if self.adapter.magnitudes.is_some() {
            self.base_plus_update(x, saved.hidden.view(), Output::Set(saved.unscaled.view_mut()), scratch)?;
            match self.adapter.inverse_lengths {
                Some(cached) => saved.inverse_lengths.copy_from_slice(cached),
                None => dora::inverse_lengths(self, saved.inverse_lengths, scratch),
            }
        }
        Ok(())
    }

    /// The second half of the forward pass: computes `y`, without the bias, from what was saved.
    pub(crate) fn compute_output(
        &self,
        x: ArrayView2<'_, f32>,
        saved: &Saved<'_>,
        y: Output<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), TensorError> {
        let Some(magnitudes) = self.adapter.magnitudes else {
            return self.base_plus_update(x, saved.hidden.view(), y, scratch);
        };
        let rescaling = Rescaling { magnitudes, inverse_lengths: saved.inverse_lengths };
        rescaling.forward(saved.unscaled.view(), y);
        Ok(())
    }

    /// Computes `y = x·Wᵀ + hidden·Bᵀ` in one pass over `y`.
    fn base_plus_update(
        &self,
        x: ArrayView2<'_, f32>,
        hidden: ArrayView2<'_, f32>,
        y: Output<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), TensorError> {
        let through_b = Product::new(hidden, self.adapter.b.t()); // [rows, rank] · [rank, outputs]
        matmul(&[self.through_base(x.view()), through_b], y, scratch)
    }

    pub(crate) fn add_bias(&self, mut y: Output<'_>) {
        if let Some(bias) = self.bias {
            parallel::add(&mut y.view_mut(), &aview1(bias).insert_axis(Axis(0))); // [rows, outputs] + [outputs]
        }
    }

    /// The arithmetic of the backward pass. It replaces the values in `saved` with their gradients.
    pub(crate) fn compute_gradients(
        &self,
        x: ArrayView2<'_, f32>,
        dy: ArrayView2<'_, f32>,
        dx: Option<Output<'_>>,
        saved: &mut Saved<'_>,
        gradients: GradientsMut<'_>,
        scratch: &mut Scratch,
    ) -> Result<(), TensorError> {
        let AdapterView { a, b, scale, .. } = self.adapter;
        if let Some(d_bias) = gradients.bias {
            add_rows(dy, d_bias); // [outputs]
        }

        // From here on, `dy` is the gradient of the outputs before DoRA scaled them.
        let dy = if let Some(magnitudes) = self.adapter.magnitudes
            && let Some(d_magnitudes) = gradients.magnitudes
        {
            let rescaling = Rescaling { magnitudes, inverse_lengths: saved.inverse_lengths };
            rescaling.backward(saved.unscaled.view_mut(), dy, d_magnitudes);
            saved.unscaled.view()
        } else {
            dy.view()
        };

        // dB += dyᵀ·hidden: [outputs, rows] · [rows, rank]
        narrow_product(Product::new(dy.t(), saved.hidden.view()), Output::Add(gradients.b), scratch)?;
        // d_hidden = (α/r)·dy·B: [rows, outputs] · [outputs, rank]
        narrow_product(Product::new(dy, b).scaled(scale), Output::Set(saved.hidden.view_mut()), scratch)?;
        let d_hidden = saved.hidden.view();
        // dA += d_hiddenᵀ·x: [rank, rows] · [rows, inputs]
        narrow_product(Product::new(d_hidden.t(), x), Output::Add(gradients.a), scratch)?;
        if let Some(dx) = dx {
            let through_a = Product::new(d_hidden, a); // [rows, rank] · [rank, inputs]
            matmul(&[self.back_through_base(dy.view()), through_a], dx, scratch)?;
        }
        Ok(())
    }
}

/// Computes a product whose output is as narrow as the adapter's rank.
fn narrow_product(product: Product<'_>, out: Output<'_>, scratch: &mut Scratch) -> Result<(), TensorError> {
    let _phase = recorder::phase("Adapters' narrow products");
    matmul(&[product], out, scratch)
}

/// Adds each row of `matrix` to `sums`, in order.
fn add_rows(matrix: ArrayView2<'_, f32>, sums: &mut [f32]) {
    let width = parallel::columns_per_task(matrix.dim());
    parallel::for_each(matrix.axis_chunks_iter(Axis(1), width).zip(sums.chunks_mut(width)), |(columns, sums)| {
        let mut sums = ArrayViewMut1::from(sums);
        for row in columns.rows() {
            sums += &row;
        }
    });
}
