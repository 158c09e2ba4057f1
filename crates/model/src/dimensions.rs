//! The sizes from which a decoder's memory is planned.

use crate::outline::MAX_COUNT;
use crate::{KeySharing, Projection};

/// The most taps of a convolution.
pub const MOST_TAPS: usize = 8;
/// The most values in a key or in a value of the delta rule.
pub const LARGEST_DELTA_HEAD: usize = 256;

/// A decoder's sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dimensions {
    /// The number of tokens in the vocabulary.
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width inside the widest MLP.
    pub intermediate: usize,
    /// The number of decoder layers.
    pub layers: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key heads, and of value heads.
    pub kv_heads: usize,
    /// The width of one head.
    pub head_size: usize,
    /// Whether the MLP has a gate.
    pub is_gated: bool,
    /// Whether each head's queries and keys are normalised.
    pub has_head_norms: bool,
    /// Whether the outputs of attention and the MLP are normalised.
    pub has_output_norms: bool,
    /// The sliding window of the layers that have one.
    pub window: Option<usize>,
    /// The number of layers that have a sliding window.
    pub windowed_layers: usize,
    /// The number of sets of rotary frequencies: none, one, or two if some layers or the queries have their own.
    pub rotations: usize,
    /// The number of values at the start of a head that rotary positions turn.
    pub rotated_size: usize,
    /// Whether attention's result is gated.
    pub has_attention_gate: bool,
    /// Whether one projection gives both inputs of the MLP's function.
    pub has_fused_gate: bool,
    /// What the layers without attention have in its place.
    #[doc(hidden)]
    pub recurrence: Option<Recurrence>,
    /// Those layers.
    #[doc(hidden)]
    pub recurrent_layers: LayerSet,
    /// The layers that have a sliding window.
    #[doc(hidden)]
    pub layers_with_windows: LayerSet,
    /// The experts that some layers have in place of an MLP, if tightfit runs them.
    #[doc(hidden)]
    pub experts: Option<ExpertSizes>,
    /// Those layers.
    #[doc(hidden)]
    pub layers_with_experts: LayerSet,
    /// How the layers of Gemma 4 differ.
    #[doc(hidden)]
    pub variety: Option<LayerVariety>,
}

impl Dimensions {
    /// The shape of the weight of one of attention's or the MLP's projections, which is `[outputs, inputs]`.
    pub(crate) fn shape_of(&self, projection: Projection) -> [usize; 2] {
        let queries = self.heads * self.head_size;
        match projection {
            Projection::Query if self.has_attention_gate => [2 * queries, self.hidden],
            Projection::Query => [queries, self.hidden],
            Projection::Key | Projection::Value => [self.kv_heads * self.head_size, self.hidden],
            Projection::QueryKeyValue => [(self.heads + 2 * self.kv_heads) * self.head_size, self.hidden],
            Projection::Output => [self.hidden, queries],
            Projection::Gate | Projection::Up => [self.intermediate, self.hidden],
            Projection::GateAndUp => [2 * self.intermediate, self.hidden],
            Projection::Down => [self.hidden, self.intermediate],
            _ => unreachable!("it is in neither"),
        }
    }

    /// The most inputs of any projection.
    #[doc(hidden)]
    pub fn widest_input(&self) -> usize {
        let recurrent = if let Some(Recurrence::DeltaNet(sizes)) = self.recurrence { sizes.value_width() } else { 0 };
        let attended = self.kinds_of_heads().map(|sizes| sizes.heads * sizes.head_size);
        let others = [self.experts.map_or(0, |experts| experts.width), self.layer_input()];
        attended.chain(others).fold(self.hidden.max(self.intermediate).max(recurrent), usize::max)
    }

    /// The sizes as they are in the layers that have a sliding window.
    #[doc(hidden)]
    pub fn in_windowed_layers(&self) -> Self {
        let Some(LayerVariety { window_kv_heads: kv_heads, window_head_size: head_size, .. }) = self.variety else {
            return *self;
        };
        Self { kv_heads, head_size, rotated_size: head_size, ..*self }
    }

    /// The sizes in the layers without a sliding window, and in those with one.
    #[doc(hidden)]
    pub fn kinds_of_heads(&self) -> impl Iterator<Item = Self> + use<> {
        [*self, self.in_windowed_layers()].into_iter()
    }

    /// The width of each set of rotary frequencies.
    #[doc(hidden)]
    pub fn rotated_sizes(&self) -> impl Iterator<Item = usize> + use<> {
        self.kinds_of_heads().map(|sizes| sizes.rotated_size).take(self.rotations)
    }

    /// The width of the input that each layer has beside the residual stream, which is mostly zero.
    #[doc(hidden)]
    pub fn layer_input(&self) -> usize {
        self.variety.map_or(0, |variety| variety.layer_input)
    }

    /// The layer whose keys and values this one takes, if it has none of its own.
    #[doc(hidden)]
    pub fn lender_of(&self, layer: usize) -> Option<usize> {
        let first_borrower = self.variety?.first_borrower;
        let is_alike =
            |other: &usize| self.layers_with_windows.contains(*other) == self.layers_with_windows.contains(layer);
        (0..first_borrower).rfind(is_alike).filter(|_| layer >= first_borrower)
    }

    /// Whether each layer reads only the residual stream, and each of its projections sees every token.
    #[doc(hidden)]
    pub fn has_plain_layers(&self) -> bool {
        let shares_keys = (0..self.layers).any(|layer| self.lender_of(layer).is_some());
        self.experts.is_none() && self.layer_input() == 0 && !shares_keys
    }

    /// The last layer that takes this one's keys and values, if any does.
    fn last_borrower_of(&self, layer: usize) -> Option<usize> {
        (self.variety?.first_borrower..self.layers).rfind(|&later| self.lender_of(later) == Some(layer))
    }

    /// How a layer shares its keys and values.
    #[doc(hidden)]
    pub fn key_sharing(&self, layer: usize) -> KeySharing {
        match (self.lender_of(layer), self.last_borrower_of(layer)) {
            (Some(lender), _) => KeySharing::Borrows { lender, is_last: self.last_borrower_of(lender) == Some(layer) },
            (None, Some(_)) => KeySharing::Lends,
            (None, None) => KeySharing::None,
        }
    }
}

/// The sizes of a mixture of experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpertSizes {
    /// The number of experts in a layer.
    pub count: usize,
    /// How many of them a token goes through.
    pub active: usize,
    /// The width inside one.
    pub width: usize,
}

/// How the layers of Gemma 4 differ from each other. All of them normalise their values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerVariety {
    /// The number of key heads in a layer with a sliding window.
    pub window_kv_heads: usize,
    /// The width of one head there.
    pub window_head_size: usize,
    /// From this layer on, each takes the keys and values of the last layer of its kind before this one.
    pub first_borrower: usize,
    /// The width inside the MLP of the layers before that.
    pub early_intermediate: usize,
    /// The width of each layer's own input, which may be zero.
    pub layer_input: usize,
}

/// A mixer that carries a state of a fixed size from token to token, where attention has a cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Recurrence {
    /// LFM2's gated convolution.
    ShortConvolution {
        /// The number of tokens that it spans.
        taps: usize,
    },
    /// Gated DeltaNet.
    DeltaNet(DeltaSizes),
}

/// The sizes of Gated DeltaNet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaSizes {
    /// The number of query heads, and of key heads.
    pub key_heads: usize,
    /// The number of value heads, each of which has a state. Neighbours share a key head.
    pub value_heads: usize,
    /// The width of one query or key.
    pub key_size: usize,
    /// The width of one value.
    pub value_size: usize,
    /// The number of tokens that its convolution spans.
    pub taps: usize,
}

impl DeltaSizes {
    /// The width of all heads' queries, and of their keys.
    pub fn key_width(self) -> usize {
        self.key_heads * self.key_size
    }

    /// The width of all heads' values.
    pub fn value_width(self) -> usize {
        self.value_heads * self.value_size
    }

    /// The width of the queries, the keys and the values together.
    pub fn channels(self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    /// The number of value heads that share a key head.
    pub fn group(self) -> usize {
        self.value_heads / self.key_heads
    }
}

/// Some of a model's layers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LayerSet([u64; MAX_COUNT / 64]);

impl LayerSet {
    pub(crate) fn insert(&mut self, layer: usize) {
        self.0[layer / 64] |= 1 << (layer % 64);
    }

    /// Whether it has the layer with this index.
    pub fn contains(&self, layer: usize) -> bool {
        self.0.get(layer / 64).is_some_and(|word| word >> (layer % 64) & 1 == 1)
    }
}
