//! The widths of a layer's matrices.

use tightfit_model::Dimensions;
use tightfit_model::internal::{FeedForward, LayerSpec, Mixer, QkvSpec};

/// A matrix on a layer's *tape*, which is what its forward pass keeps for its backward pass, beside its input.
///
/// The outputs of the norms and of the activation function are cheap to compute again, and are not kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kept {
    /// The queries before their norm.
    RawQueries,
    /// The keys before their norm.
    RawKeys,
    /// The queries, keys and values that attention is given.
    Qkv,
    /// The result of attention, before the output projection.
    Attended,
    /// The result of the output projection, before its norm.
    AttentionOutput,
    /// The residual stream after attention.
    MlpInput,
    /// The result of the gate projection.
    Gate,
    /// The result of the up projection.
    Up,
    /// The result of the down projection, before its norm.
    MlpOutput,
}

impl Kept {
    pub const ALL: [Self; 9] = [
        Self::RawQueries,
        Self::RawKeys,
        Self::Qkv,
        Self::Attended,
        Self::AttentionOutput,
        Self::MlpInput,
        Self::Gate,
        Self::Up,
        Self::MlpOutput,
    ];
}

/// The widths that decide one layer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LayerSizes {
    pub hidden: usize,
    /// The width of all heads' queries.
    queries: usize,
    /// The width of all heads' keys, and of their values.
    pub keys: usize,
    /// The width inside the MLP.
    intermediate: usize,
    has_head_norms: bool,
    has_attention_output_norm: bool,
    is_gated: bool,
    has_mlp_output_norm: bool,
    pub window: Option<usize>,
}

impl LayerSizes {
    /// The sizes of the layer that `spec` describes.
    pub fn of(spec: &LayerSpec) -> Self {
        let Mixer::Attention(attention) = &spec.mixer;
        let FeedForward::Dense(mlp) = &spec.feed_forward;
        Self {
            hidden: spec.mixer_norms.before.width,
            queries: attention.query_width(),
            keys: attention.key_width(),
            intermediate: mlp.width,
            has_head_norms: matches!(attention.qkv, QkvSpec::Separate { head_norms: Some(_), .. }),
            has_attention_output_norm: spec.mixer_norms.after.is_some(),
            is_gated: mlp.gate.is_some(),
            has_mlp_output_norm: spec.feed_forward_norms.after.is_some(),
            window: attention.window,
        }
    }

    /// The sizes of a model's widest layer, without a window.
    pub fn widest(sizes: &Dimensions) -> Self {
        Self {
            hidden: sizes.hidden,
            queries: sizes.heads * sizes.head_size,
            keys: sizes.kv_heads * sizes.head_size,
            intermediate: sizes.intermediate,
            has_head_norms: sizes.has_head_norms,
            has_attention_output_norm: sizes.has_output_norms,
            is_gated: sizes.is_gated,
            has_mlp_output_norm: sizes.has_output_norms,
            window: None,
        }
    }

    /// The layers that a plan assumes. It may be for a family that has no [`LayerSpec`]s, so each is the widest.
    pub fn for_plan(sizes: &Dimensions) -> impl Iterator<Item = Self> {
        (0..sizes.layers).map(|layer| {
            let window = if layer < sizes.windowed_layers { sizes.window } else { None };
            Self { window, ..Self::widest(sizes) }
        })
    }

    /// The number of columns of a matrix, which is zero if the layer has no such matrix.
    pub fn width(&self, matrix: Kept) -> usize {
        let only_if = |has_it: bool, width: usize| if has_it { width } else { 0 };
        match matrix {
            Kept::RawQueries => only_if(self.has_head_norms, self.queries),
            Kept::RawKeys => only_if(self.has_head_norms, self.keys),
            Kept::Qkv => self.queries + 2 * self.keys,
            Kept::Attended => self.queries,
            Kept::AttentionOutput => only_if(self.has_attention_output_norm, self.hidden),
            Kept::MlpInput => self.hidden,
            Kept::Gate => only_if(self.is_gated, self.intermediate),
            Kept::Up => self.intermediate,
            Kept::MlpOutput => only_if(self.has_mlp_output_norm, self.hidden),
        }
    }

    /// The number of values that the layer keeps for each token in training, without its adapters' values.
    pub fn tape_width_in_training(&self) -> usize {
        self.hidden + Kept::ALL.into_iter().map(|matrix| self.width(matrix)).sum::<usize>()
    }

    /// The number of values that the layer caches for each token in training: keys, values and their gradients.
    pub fn cache_width_in_training(&self) -> usize {
        4 * self.keys
    }
}
