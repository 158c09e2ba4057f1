//! An adapter and its gradients in buffers that someone else owns, such as a framework's tensors.

use tightfit_quant_core::Error as TensorError;
use tightfit_quant_core::ndarray::{ArrayBase, ArrayView2, ArrayViewMut2, Ix2, ViewRepr};

use crate::saved::STAMP_LEN;
use crate::{Adapter, Error, Gradients};

/// With the element type left to its default, a struct that holds a view is invariant in its lifetime.
type Borrowed<T> = ArrayBase<ViewRepr<T>, Ix2, f32>;

/// What a [`LoraLinear`](crate::LoraLinear) reads of an adapter. `&Adapter` converts into one.
#[derive(Clone, Copy, Debug)]
pub struct AdapterView<'a> {
    pub(crate) a: Borrowed<&'a f32>,
    pub(crate) b: Borrowed<&'a f32>,
    pub(crate) magnitudes: Option<&'a [f32]>,
    pub(crate) scale: f32,
    /// `None` until it is set.
    pub(crate) dropout: Option<f64>,
    pub(crate) inverse_lengths: Option<&'a [f32]>,
}

pub(crate) fn check_dropout(rate: f64) -> Result<(), Error> {
    if (0.0..1.0).contains(&(rate as f32)) {
        return Ok(());
    }
    Err(Error::Setting { name: "the dropout", value: rate.to_string(), needed: "from 0 to below 1" })
}

impl<'a> AdapterView<'a> {
    /// The update `scale·B·A`, where `A` is `[rank, inputs]` and `B` is `[outputs, rank]`, with any strides.
    pub fn new(a: ArrayView2<'a, f32>, b: ArrayView2<'a, f32>, scale: f32) -> Result<Self, Error> {
        crate::adapter::check_settings(a.nrows(), scale.into())?;
        TensorError::check_shape("B", b.shape(), &[b.nrows(), a.nrows()])?;
        Ok(Self { a, b, magnitudes: None, scale, dropout: None, inverse_lengths: None })
    }

    /// Makes it DoRA, with a magnitude for each output. They start as the [lengths](crate::LoraLinear::row_lengths).
    pub fn with_magnitudes(self, magnitudes: &'a [f32]) -> Result<Self, Error> {
        TensorError::check_shape("the magnitudes", &[magnitudes.len()], &[self.b.nrows()])?;
        Ok(Self { magnitudes: Some(magnitudes), ..self })
    }

    /// Sets the share of its inputs that [`LoraLinear::with_dropout`](crate::LoraLinear::with_dropout) drops.
    ///
    /// # Errors
    /// Unless `rate` is from 0 to below 1.
    pub fn with_dropout(self, rate: f64) -> Result<Self, Error> {
        check_dropout(rate).map(|()| Self { dropout: Some(rate), ..self })
    }

    pub(crate) fn saved_len(&self, rows: usize) -> usize {
        // DoRA also saves the outputs before they are scaled, and the rows' lengths.
        let outputs = self.magnitudes.map_or(0, <[f32]>::len);
        rows.saturating_mul(self.a.nrows() + outputs).saturating_add(outputs + STAMP_LEN)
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

/// What a backward pass adds an adapter's gradients to. `&mut Gradients` converts into one.
#[derive(Debug)]
pub struct GradientsMut<'a> {
    pub(crate) a: Borrowed<&'a mut f32>,
    pub(crate) b: Borrowed<&'a mut f32>,
    pub(crate) magnitudes: Option<&'a mut [f32]>,
}

impl<'a> GradientsMut<'a> {
    /// Each has the shape of what it is the gradient of. Only DoRA has `magnitudes`.
    pub fn new(a: ArrayViewMut2<'a, f32>, b: ArrayViewMut2<'a, f32>, magnitudes: Option<&'a mut [f32]>) -> Self {
        Self { a, b, magnitudes }
    }
}

impl<'a> From<&'a mut Gradients> for GradientsMut<'a> {
    fn from(Gradients(owned): &'a mut Gradients) -> Self {
        Self::new(owned.a.view_mut(), owned.b.view_mut(), owned.magnitudes.as_deref_mut())
    }
}
