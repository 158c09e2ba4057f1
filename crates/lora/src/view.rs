//! An adapter and its gradients in buffers that someone else owns, such as a framework's tensors.

use tightfit_quant_core::Error as TensorError;
use tightfit_quant_core::ndarray::{ArrayBase, ArrayView2, ArrayViewMut2, Ix2, ViewRepr};

use crate::adapter::{check_dropout, check_rank_and_alpha};
use crate::saved::saved_len;
use crate::{Adapter, Error, Gradients};

/// A view of a matrix. ndarray's own aliases leave the element type to its default, which would make a struct that holds
/// one invariant in its lifetime.
type Borrowed<T> = ArrayBase<ViewRepr<T>, Ix2, f32>;

/// What a [`LoraLinear`](crate::LoraLinear) reads of an adapter. `&Adapter` converts into one.
#[derive(Clone, Copy, Debug)]
pub struct AdapterView<'a> {
    pub(crate) a: Borrowed<&'a f32>,
    pub(crate) b: Borrowed<&'a f32>,
    pub(crate) magnitudes: Option<&'a [f32]>,
    pub(crate) scale: f32,
    /// The dropout rate, which is `None` until it is set.
    pub(crate) dropout: Option<f64>,
    /// The reciprocals of DoRA's row lengths, if the adapter has them cached.
    pub(crate) inverse_lengths: Option<&'a [f32]>,
}

impl<'a> AdapterView<'a> {
    /// The update `scale·B·A`, where `A` is `[rank, inputs]` and `B` is `[outputs, rank]`, with any strides.
    ///
    /// # Errors
    /// If their ranks are zero or differ, or `scale` is not finite.
    pub fn new(a: ArrayView2<'a, f32>, b: ArrayView2<'a, f32>, scale: f32) -> Result<Self, Error> {
        check_rank_and_alpha(a.nrows(), scale.into())?;
        TensorError::check_shape("B", b.shape(), &[b.nrows(), a.nrows()])?;
        Ok(Self { a, b, magnitudes: None, scale, dropout: None, inverse_lengths: None })
    }

    /// Makes it DoRA, with a magnitude for each output. They start as the [lengths](crate::LoraLinear::row_lengths).
    ///
    /// # Errors
    /// Unless there is one magnitude for each output.
    pub fn with_magnitudes(self, magnitudes: &'a [f32]) -> Result<Self, Error> {
        TensorError::check_shape("the magnitudes", &[magnitudes.len()], &[self.b.nrows()])?;
        Ok(Self { magnitudes: Some(magnitudes), ..self })
    }

    /// Sets the share of its inputs that [`LoraLinear::with_dropout`](crate::LoraLinear::with_dropout) drops.
    ///
    /// # Errors
    /// Unless `rate` is from 0 to below 1.
    pub fn with_dropout(self, rate: f64) -> Result<Self, Error> {
        check_dropout(rate)?;
        Ok(Self { dropout: Some(rate), ..self })
    }

    /// The share of its inputs that is dropped in training.
    #[doc(hidden)]
    pub fn dropout(&self) -> f64 {
        self.dropout.unwrap_or(0.0)
    }

    /// `A` and `B`.
    #[doc(hidden)]
    pub fn matrices(&self) -> [ArrayView2<'a, f32>; 2] {
        [self.a, self.b]
    }

    /// The number of outputs for DoRA, and otherwise zero.
    pub(crate) fn magnitudes_len(&self) -> usize {
        self.magnitudes.unwrap_or_default().len()
    }

    /// The total length of the parts of a [`Saved`](crate::saved::Saved) for `rows` rows.
    pub(crate) fn saved_len(&self, rows: usize) -> usize {
        saved_len(self.a.nrows(), self.magnitudes_len(), rows)
    }
}

impl<'a> From<&'a Adapter> for AdapterView<'a> {
    fn from(adapter: &'a Adapter) -> Self {
        Self {
            a: adapter.a(),
            b: adapter.b(),
            magnitudes: adapter.magnitudes(),
            scale: adapter.scale(),
            dropout: adapter.dropout,
            inverse_lengths: adapter.inverse_lengths.as_deref(),
        }
    }
}

/// What a backward pass adds a layer's gradients to. `&mut Gradients` converts into one.
#[derive(Debug)]
pub struct GradientsMut<'a> {
    pub(crate) a: Borrowed<&'a mut f32>,
    pub(crate) b: Borrowed<&'a mut f32>,
    pub(crate) magnitudes: Option<&'a mut [f32]>,
    pub(crate) bias: Option<&'a mut [f32]>,
}

impl<'a> GradientsMut<'a> {
    /// Borrows the gradients of an adapter's tensors, each in its tensor's shape. Only DoRA has `magnitudes`.
    pub fn new(a: ArrayViewMut2<'a, f32>, b: ArrayViewMut2<'a, f32>, magnitudes: Option<&'a mut [f32]>) -> Self {
        Self { a, b, magnitudes, bias: None }
    }

    /// Also borrows the gradient of the layer's [bias](crate::LoraLinear::with_bias), so that the bias can be trained.
    pub fn with_bias(self, bias: &'a mut [f32]) -> Self {
        Self { bias: Some(bias), ..self }
    }

    /// The gradients of `A` and `B`.
    #[doc(hidden)]
    pub fn into_matrices(self) -> [ArrayViewMut2<'a, f32>; 2] {
        [self.a, self.b]
    }
}

impl<'a> From<&'a mut Gradients> for GradientsMut<'a> {
    fn from(Gradients(owned): &'a mut Gradients) -> Self {
        Self::new(owned.a.view_mut(), owned.b.view_mut(), owned.magnitudes.as_deref_mut())
    }
}
