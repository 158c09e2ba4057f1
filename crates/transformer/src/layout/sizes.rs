//! The widths of a layer's matrices.

use tightfit_model::Dimensions;
use tightfit_model::internal::{
    DeltaSizes, ExpertSizes, FeedForward, KeySharing, LayerSpec, Mixer, MlpInputs, QkvSpec, Recurrence,
};

use crate::STATE_STRIP;

/// A matrix on a layer's *tape*, which is what its forward pass keeps for its backward pass, beside its input.
///
/// The outputs of the norms, of the gates and of the activation function are cheap to compute again, and are not kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kept {
    /// The queries before their norm, or the first factor of a short convolution's input.
    RawQueries,
    /// The keys before their norm, or the second factor.
    RawKeys,
    /// The values before their norm.
    RawValues,
    /// What the mixer mixes. For attention, those are the queries, keys and values.
    Qkv,
    /// The result of that mixing.
    Attended,
    /// The gate on that result.
    OutputGate,
    /// The result of the output projection, before its norm.
    AttentionOutput,
    /// The residual stream after the mixer.
    MlpInput,
    /// The result of the gate projection.
    Gate,
    /// The result of the up projection.
    Up,
    /// The result of the down projection, before its norm.
    MlpOutput,
}

impl Kept {
    pub const ALL: [Self; 11] = [
        Self::RawQueries,
        Self::RawKeys,
        Self::RawValues,
        Self::Qkv,
        Self::Attended,
        Self::OutputGate,
        Self::AttentionOutput,
        Self::MlpInput,
        Self::Gate,
        Self::Up,
        Self::MlpOutput,
    ];
}

/// The widths that decide a mixer's memory. What it lacks has a width of zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct MixerSizes {
    raw_queries: usize,
    raw_keys: usize,
    raw_values: usize,
    qkv: usize,
    attended: usize,
    output_gate: usize,
    /// The output of a projection that gives several of those at once.
    fused: usize,
    /// The result after its norm.
    pub normed_result: usize,
    /// The delta rule's input, after its convolution.
    pub features: usize,
    /// The delta rule's room for each token, without a backward pass and with one.
    pub rule_room: [usize; 2],
    /// The width of all heads' cached keys, and of their values.
    pub keys: usize,
    /// Whether it shares those with other layers.
    pub sharing: KeySharing,
    /// The rows and the columns that a convolution keeps for each sequence in generation.
    pub convolution_state: [usize; 2],
    /// The values that the delta rule keeps for each.
    pub rule_state: usize,
}

impl MixerSizes {
    /// Attention with norms on this many of its queries, keys and values, in that order.
    fn attention(queries: usize, keys: usize, norms: usize, is_gated: bool, sharing: KeySharing) -> Self {
        Self {
            raw_queries: only_if(norms > 0, queries),
            raw_keys: only_if(norms > 1, keys),
            raw_values: only_if(norms > 2, keys),
            sharing,
            qkv: queries + 2 * keys,
            attended: queries,
            output_gate: only_if(is_gated, queries),
            fused: only_if(is_gated, 2 * queries),
            keys,
            ..Self::default()
        }
    }

    fn short_convolution(hidden: usize, taps: usize) -> Self {
        Self {
            raw_queries: hidden,
            raw_keys: hidden,
            qkv: hidden,
            attended: hidden,
            output_gate: hidden,
            fused: 3 * hidden,
            convolution_state: [taps - 1, hidden],
            ..Self::default()
        }
    }

    fn delta_net(sizes: DeltaSizes) -> Self {
        let (keys, values) = (sizes.key_width(), sizes.value_width());
        // The normalised queries and keys, and a few numbers for each head. The backward pass adds a vector like the values,
        // and then either two more of those or the gradients of the queries and keys.
        let forward_room = 2 * keys + 5 * sizes.value_heads;
        Self {
            qkv: sizes.channels() + 2 * sizes.value_heads,
            attended: values,
            output_gate: values,
            normed_result: values,
            features: sizes.channels(),
            rule_room: [forward_room, forward_room + values + 2 * values.max(keys)],
            convolution_state: [sizes.taps - 1, sizes.channels()],
            rule_state: sizes.value_heads * sizes.key_size * sizes.value_size.next_multiple_of(STATE_STRIP),
            ..Self::default()
        }
    }
}

/// The width of a matrix that not every layer has.
pub(super) fn only_if(has_it: bool, width: usize) -> usize {
    if has_it { width } else { 0 }
}

/// The widths that decide one layer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LayerSizes {
    pub hidden: usize,
    pub mixer: MixerSizes,
    /// The width inside the MLP, or inside one expert.
    pub intermediate: usize,
    pub experts: Option<ExpertSizes>,
    /// The width of the input that it has beside the residual stream.
    pub own_input: usize,
    has_attention_output_norm: bool,
    pub is_gated: bool,
    has_fused_gate: bool,
    has_mlp_output_norm: bool,
    pub window: Option<usize>,
}

impl LayerSizes {
    /// The sizes of the layer that `spec` describes, where the residual stream is `hidden` wide.
    pub fn of(spec: &LayerSpec, hidden: usize) -> Self {
        let mixer = match &spec.mixer {
            Mixer::Attention(attention) => {
                let norms = match attention.qkv {
                    QkvSpec::Separate { head_norms: Some(norms), .. } => 2 + usize::from(norms.value.is_some()),
                    QkvSpec::OnlyQueries { .. } => 1,
                    _ => 0,
                };
                MixerSizes::attention(
                    attention.query_width(),
                    attention.key_width(),
                    norms,
                    attention.is_gated,
                    attention.sharing,
                )
            }
            Mixer::ShortConvolution(mixer) => MixerSizes::short_convolution(hidden, mixer.convolution.taps),
            Mixer::DeltaNet(mixer) => MixerSizes::delta_net(mixer.rule.sizes),
        };
        let (intermediate, mlp, experts) = match &spec.feed_forward {
            FeedForward::Dense(mlp) => (mlp.width, Some(mlp), None),
            FeedForward::Experts(experts) => (experts.sizes.width, None, Some(experts.sizes)),
        };
        Self {
            hidden,
            mixer,
            intermediate,
            experts,
            own_input: spec.input.map_or(0, |input| input.width),
            has_attention_output_norm: spec.mixer_norms.after.is_some(),
            is_gated: mlp.is_none_or(|mlp| mlp.is_gated()),
            has_fused_gate: mlp.is_some_and(|mlp| matches!(mlp.inputs, MlpInputs::Fused(_))),
            has_mlp_output_norm: spec.feed_forward_norms.after.is_some(),
            window: spec.mixer.attention().and_then(|attention| attention.window),
        }
    }

    /// The sizes of a model's widest layer with attention and an MLP, without a window.
    pub fn with_attention(sizes: &Dimensions) -> Self {
        Self {
            hidden: sizes.hidden,
            mixer: Self::attention_of(sizes, KeySharing::None),
            intermediate: sizes.intermediate,
            experts: None,
            own_input: sizes.layer_input(),
            has_attention_output_norm: sizes.has_output_norms,
            is_gated: sizes.is_gated,
            has_fused_gate: sizes.has_fused_gate,
            has_mlp_output_norm: sizes.has_output_norms,
            window: None,
        }
    }

    fn attention_of(sizes: &Dimensions, sharing: KeySharing) -> MixerSizes {
        let [queries, keys] = [sizes.heads, sizes.kv_heads].map(|heads| heads * sizes.head_size);
        let norms = match sharing {
            KeySharing::Borrows { .. } => 1,
            _ => only_if(sizes.has_head_norms, 2) + only_if(sizes.variety.is_some(), 1),
        };
        MixerSizes::attention(queries, keys, norms, sizes.has_attention_gate, sharing)
    }

    /// The layers that a plan assumes. It may be for a family that has no [`LayerSpec`]s, so each is the widest of its kind.
    pub fn for_plan(sizes: &Dimensions) -> impl Iterator<Item = Self> {
        (0..sizes.layers).map(move |layer| {
            let window = sizes.window.filter(|_| sizes.layers_with_windows.contains(layer));
            let heads = if window.is_some() { sizes.in_windowed_layers() } else { *sizes };
            let mixer = match sizes.recurrence.filter(|_| sizes.recurrent_layers.contains(layer)) {
                None => Self::attention_of(&heads, sizes.key_sharing(layer)),
                Some(Recurrence::ShortConvolution { taps }) => MixerSizes::short_convolution(sizes.hidden, taps),
                Some(Recurrence::DeltaNet(sizes)) => MixerSizes::delta_net(sizes),
            };
            let experts = sizes.experts.filter(|_| sizes.layers_with_experts.contains(layer));
            let intermediate = match (experts, sizes.variety) {
                (Some(experts), _) => experts.width,
                (None, Some(variety)) if layer < variety.first_borrower => variety.early_intermediate,
                _ => sizes.intermediate,
            };
            Self { mixer, window, experts, intermediate, ..Self::with_attention(sizes) }
        })
    }

    /// The number of columns of a matrix on the tape, which is zero if the layer has no such matrix.
    pub fn width(&self, matrix: Kept) -> usize {
        match matrix {
            Kept::RawQueries => self.mixer.raw_queries,
            Kept::RawKeys => self.mixer.raw_keys,
            Kept::RawValues => self.mixer.raw_values,
            Kept::Qkv => self.mixer.qkv,
            Kept::Attended => self.mixer.attended,
            Kept::OutputGate => self.mixer.output_gate,
            Kept::AttentionOutput => only_if(self.has_attention_output_norm, self.hidden),
            Kept::MlpInput => self.hidden,
            // Experts run forward again in every backward pass, as their tape would have many rows for each token.
            Kept::Gate => only_if(self.is_gated && self.experts.is_none(), self.intermediate),
            Kept::Up => only_if(self.experts.is_none(), self.intermediate),
            Kept::MlpOutput => only_if(self.has_mlp_output_norm, self.hidden),
        }
    }

    /// The most outputs of a projection that gives several matrices at once.
    pub fn fused_width(&self) -> usize {
        self.mixer.fused.max(only_if(self.has_fused_gate, 2 * self.intermediate))
    }

    /// The width of the keys and values that it lends or borrows.
    pub fn shared_width(&self) -> usize {
        only_if(self.mixer.sharing != KeySharing::None, 2 * self.mixer.keys)
    }

    /// The number of values that the layer keeps for each token in training, without its adapters' values.
    pub fn tape_width_in_training(&self) -> usize {
        self.hidden + Kept::ALL.into_iter().map(|matrix| self.width(matrix)).sum::<usize>()
    }

    /// The number of values that the layer caches for each token in training: keys, values and their gradients.
    pub fn cache_width_in_training(&self) -> usize {
        4 * self.mixer.keys
    }
}
