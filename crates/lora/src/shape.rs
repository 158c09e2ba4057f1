//! An adapter without its values, for a caller that keeps those end to end in a buffer of its own.

use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewMut2};

use crate::saved::saved_len;
use crate::{Adapter, AdapterView, GradientsMut};

/// The sizes and the settings of an [`Adapter`].
///
/// The methods that take a buffer panic unless it has [`values`](Self::values) floats, which are those of
/// [`Adapter::tensors`] in order.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AdapterShape {
    /// The width of the layer's input.
    pub inputs: usize,
    /// The width of the layer's output.
    pub outputs: usize,
    /// The inner dimension of `B·A`.
    pub rank: usize,
    /// LoRA's alpha.
    pub alpha: f64,
    /// Whether it is an rsLoRA adapter.
    pub is_rank_stabilized: bool,
    /// The share of its inputs that is dropped in training.
    pub dropout: f64,
    /// Whether it has a magnitude for each output.
    pub is_dora: bool,
}

impl From<&Adapter> for AdapterShape {
    fn from(adapter: &Adapter) -> Self {
        Self {
            inputs: adapter.a().ncols(),
            outputs: adapter.b().nrows(),
            rank: adapter.rank(),
            alpha: adapter.alpha(),
            is_rank_stabilized: adapter.is_rank_stabilized(),
            dropout: adapter.dropout(),
            is_dora: adapter.magnitudes().is_some(),
        }
    }
}

impl AdapterShape {
    /// The number of DoRA's magnitudes, which is zero without DoRA.
    pub fn magnitudes(&self) -> usize {
        if self.is_dora { self.outputs } else { 0 }
    }

    /// The length of each of [`Adapter::tensors`].
    pub fn tensor_lens(&self) -> impl Iterator<Item = usize> + use<> {
        let b = (!self.replaces_rows()).then_some(self.outputs * self.rank);
        [self.rank * self.inputs].into_iter().chain(b).chain(self.is_dora.then_some(self.outputs))
    }

    /// Whether it is [of rows](Adapter::of_rows). Its rank is then their number.
    pub fn replaces_rows(&self) -> bool {
        self.outputs == 0
    }

    /// The number of values in all of its tensors.
    pub fn values(&self) -> usize {
        self.tensor_lens().sum()
    }

    /// As [`Adapter::saved_len`].
    pub fn saved_len(&self, rows: usize) -> usize {
        saved_len(self.rank, self.magnitudes(), rows)
    }

    /// The alpha that gives the same scale without rsLoRA.
    pub(crate) fn plain_alpha(&self) -> f64 {
        if self.is_rank_stabilized { self.alpha * (self.rank as f64).sqrt() } else { self.alpha }
    }

    /// What `B·A` is multiplied by.
    pub fn scale(&self) -> f32 {
        (self.plain_alpha() / self.rank as f64) as f32
    }

    /// The adapter whose tensors are `values`, with any [`inverse_lengths`](crate::LoraLinear::inverse_lengths) that
    /// were worked out for them.
    pub fn view<'a>(&self, values: &'a [f32], inverse_lengths: Option<&'a [f32]>) -> AdapterView<'a> {
        assert_eq!(values.len(), self.values());
        let (a, rest) = values.split_at(self.rank * self.inputs);
        let (b, magnitudes) = rest.split_at(self.outputs * self.rank);
        AdapterView {
            a: ArrayView2::from_shape((self.rank, self.inputs), a).expect("it was cut to this size"),
            b: ArrayView2::from_shape((self.outputs, self.rank), b).expect("it was cut to this size"),
            magnitudes: self.is_dora.then_some(magnitudes),
            scale: self.scale(),
            dropout: Some(self.dropout),
            inverse_lengths,
        }
    }

    /// The adapter's gradients, which are `values`.
    pub fn gradients<'a>(&self, values: &'a mut [f32]) -> GradientsMut<'a> {
        assert_eq!(values.len(), self.values());
        let (a, rest) = values.split_at_mut(self.rank * self.inputs);
        let (b, magnitudes) = rest.split_at_mut(self.outputs * self.rank);
        let matrix = |shape, values| ArrayViewMut2::from_shape(shape, values).expect("it was cut to this size");
        let magnitudes = self.is_dora.then_some(magnitudes);
        GradientsMut::new(matrix((self.rank, self.inputs), a), matrix((self.outputs, self.rank), b), magnitudes)
    }

    /// An adapter of this shape, whose values are all zero.
    pub fn zeros(&self) -> Adapter {
        Adapter::zeros(self)
    }
}
