//! Each layer of a decoder, described by data. The layer loop runs what these descriptions say.

mod builder;

use crate::{Activation, DeltaSizes, ExpertSizes, LayerSlot, NormKind, Projection, Rope, Slot};
pub(crate) use builder::SpecBuilder;

/// One decoder layer: a mixer and then a feed-forward part, each of which adds its output to the residual stream.
#[derive(Clone, Debug, PartialEq)]
pub struct LayerSpec {
    /// The part that mixes information among tokens.
    pub mixer: Mixer,
    /// The norms around the mixer.
    pub mixer_norms: Norms,
    /// The part that works on each token alone.
    pub feed_forward: FeedForward,
    /// The norms around the feed-forward part.
    pub feed_forward_norms: Norms,
    /// What each part's output is multiplied by, before it is added to the residual stream.
    pub residual_scale: f32,
    /// How it takes in an input of its own after the feed-forward part, if it has one.
    pub input: Option<LayerInputSpec>,
    /// The slot of the value that the residual stream is multiplied by in the end, if it is.
    pub output_scale: Option<Slot>,
}

/// A layer adds `norm(output(f(gate(stream)) · input))` to the residual stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerInputSpec {
    /// The width of the input.
    pub width: usize,
    /// The function `f`.
    pub activation: Activation,
    /// The projection that gives the gate.
    pub gate: LinearSpec,
    /// The projection back to the residual stream.
    pub output: LinearSpec,
    /// The norm after that.
    pub norm: NormSpec,
}

/// The layers' own inputs are `(√width · row + norm(projection(embedding) / √hidden)) / √2`, side by side. The row is the
/// token's in [`Slot::LayerInputs`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LayerInputsSpec {
    /// The projection.
    pub projection: LinearSpec,
    /// The norm, which is as wide as one layer's input.
    pub norm: NormSpec,
}

/// The kinds of mixer.
#[derive(Clone, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "a model has only one for each layer")]
pub enum Mixer {
    /// Causal softmax attention.
    Attention(AttentionSpec),
    /// A gated convolution over the last few tokens.
    ShortConvolution(ShortConvolutionSpec),
    /// Gated DeltaNet, which writes values under keys into a state, and reads them back with queries.
    DeltaNet(DeltaNetSpec),
}

impl Mixer {
    /// The attention, if that is what it is.
    pub fn attention(&self) -> Option<&AttentionSpec> {
        if let Self::Attention(attention) = self { Some(attention) } else { None }
    }

    /// The projection that takes its result back to the residual stream.
    pub fn output(&self) -> LinearSpec {
        match self {
            Self::Attention(attention) => attention.output,
            Self::ShortConvolution(convolution) => convolution.output,
            Self::DeltaNet(delta_net) => delta_net.output,
        }
    }

    /// The gate between its result and that projection, if it has one.
    pub fn output_gate(&self) -> Option<OutputGate> {
        match self {
            Self::Attention(attention) => {
                attention.is_gated.then_some(OutputGate { function: Activation::Sigmoid, norm: None })
            }
            Self::ShortConvolution(_) => Some(OutputGate { function: Activation::Identity, norm: None }),
            Self::DeltaNet(delta_net) => Some(OutputGate { function: Activation::Silu, norm: Some(delta_net.norm) }),
        }
    }
}

/// A mixer's result is normalised, and then multiplied by a function of a gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OutputGate {
    /// The function of the gate.
    pub function: Activation,
    /// The norm on each head of the result, if there is one.
    pub norm: Option<NormSpec>,
}

/// A causal convolution that keeps the channels apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConvolutionSpec {
    /// The slot of each channel's taps, from that of the oldest token on.
    pub weight: Slot,
    /// The number of tokens that it spans.
    pub taps: usize,
    /// Whether SiLU follows it.
    pub is_activated: bool,
}

/// A mixer that computes `output(c · convolution(b · x))`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ShortConvolutionSpec {
    /// The projection that gives `b`, `c` and `x`, side by side.
    pub input: LinearSpec,
    /// The convolution.
    pub convolution: ConvolutionSpec,
    /// The output projection.
    pub output: LinearSpec,
}

/// One layer's Gated DeltaNet.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaNetSpec {
    /// The projection whose convolution gives the queries, keys and values, side by side.
    pub qkv: LinearSpec,
    /// The projection that gives the gate on the result.
    pub gate: LinearSpec,
    /// The projection that gives each value head's `b`.
    pub strength: LinearSpec,
    /// The projection that gives each value head's `a`.
    pub decay: LinearSpec,
    /// The convolution.
    pub convolution: ConvolutionSpec,
    /// The recurrence.
    pub rule: DeltaRuleSpec,
    /// The norm on each head of the result.
    pub norm: NormSpec,
    /// The output projection.
    pub output: LinearSpec,
}

/// The gated delta rule. Queries and keys are first divided by `√(Σx² + ε)`, and queries by the root of their size too. Then
/// each value head's state `S`, which starts as zeros, takes one token after another:
///
/// ```text
/// g = −exp(log_rate) · softplus(a + decay_bias)
/// P = exp(g) · S
/// S = P + k · (sigmoid(b) · (v − Pᵀk))ᵀ
/// result = Sᵀq
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DeltaRuleSpec {
    /// The numbers and sizes of its heads.
    pub sizes: DeltaSizes,
    /// The slot of each value head's `log_rate`.
    pub log_rates: Slot,
    /// The slot of each value head's `decay_bias`.
    pub decay_biases: Slot,
}

impl DeltaRuleSpec {
    /// The `ε` of the queries' and the keys' lengths.
    pub const EPSILON: f32 = 1e-6;
}

/// The kinds of feed-forward part.
#[derive(Clone, Debug, PartialEq)]
pub enum FeedForward {
    /// One MLP that every token goes through.
    Dense(MlpSpec),
    /// Many MLPs, of which each token goes through a few. The layer has no norm after its mixer or after them.
    Experts(ExpertsSpec),
}

/// A mixture of experts. A token goes to those with the highest scores, and their outputs are summed, each times its share
/// of the softmax over the scores.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertsSpec {
    /// The index of the decoder layer that they are in.
    pub layer: usize,
    /// Their number and their width.
    pub sizes: ExpertSizes,
    /// The projection that gives the scores.
    pub router: LinearSpec,
    /// Whether the softmax is over only the chosen experts.
    pub is_normalized: bool,
    /// The function inside each.
    pub activation: Activation,
}

impl ExpertsSpec {
    /// The gate, up and down projections of the expert with this index.
    pub fn projections(&self, expert: usize) -> [LinearSpec; 3] {
        Projection::OF_EXPERT
            .map(|projection| LinearSpec::new(Slot::Layer(self.layer, LayerSlot::Expert(expert, projection)), None))
    }
}

/// Where the norms stand around a mixer or a feed-forward part.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norms {
    /// The norm on the part's input.
    pub before: Option<NormSpec>,
    /// The norm on the part's output, before that is added to the residual stream.
    pub after: Option<NormSpec>,
}

/// One norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NormSpec {
    /// How it normalises a vector.
    pub kind: NormKind,
    /// What it adds to the mean square.
    pub epsilon: f32,
    /// The length of the vectors that it normalises, and of its weight.
    pub width: usize,
    /// The slot of its weight, if it has one.
    pub weight: Option<Slot>,
    /// The slot of its bias, if it has one.
    pub bias: Option<Slot>,
}

/// One linear layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinearSpec {
    weight: Slot,
    bias: Option<Slot>,
}

impl LinearSpec {
    /// The linear layer whose tensors are in these slots.
    pub fn new(weight: Slot, bias: Option<Slot>) -> Self {
        Self { weight, bias }
    }

    /// The slot of its weight, which is also that of any adapter on it.
    pub fn weight(self) -> Slot {
        self.weight
    }

    /// The slot of its bias, if it has one.
    pub fn bias(self) -> Option<Slot> {
        self.bias
    }
}

/// One layer's attention.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionSpec {
    /// The number of query heads.
    pub heads: usize,
    /// The number of key heads, and of value heads.
    pub kv_heads: usize,
    /// The width of one head.
    pub head_size: usize,
    /// How the queries, keys and values are made.
    pub qkv: QkvSpec,
    /// Whether it shares its keys and values with other layers.
    pub sharing: KeySharing,
    /// The rotary positions, unless the layer has none.
    pub rope: Option<Rope>,
    /// The rotary positions of the queries, if they differ from the keys'.
    pub query_rope: Option<Rope>,
    /// What the scores are multiplied by.
    pub scale: f32,
    /// The `c` that limits the scores, each of which becomes `c · tanh(score / c)`.
    pub cap: Option<f32>,
    /// Whether each head's query is followed by a gate on its result. Such attention has norms on its heads.
    pub is_gated: bool,
    /// The most tokens that a query sees, its own included, if the layer has a sliding window.
    pub window: Option<usize>,
    /// The output projection.
    pub output: LinearSpec,
}

/// How layers share keys and values, which have been through their norms and the rotary positions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KeySharing {
    /// The layer's are its own alone.
    #[default]
    None,
    /// Later layers take them too.
    Lends,
    /// It takes those of an earlier layer.
    Borrows {
        /// That layer's index.
        lender: usize,
        /// Whether no later layer takes them.
        is_last: bool,
    },
}

impl AttentionSpec {
    /// Whether it takes its keys and values from an earlier layer.
    pub fn borrows_keys(&self) -> bool {
        matches!(self.sharing, KeySharing::Borrows { .. })
    }

    /// The width of all heads' queries.
    pub fn query_width(&self) -> usize {
        self.heads * self.head_size
    }

    /// The width of all heads' keys, and of their values.
    pub fn key_width(&self) -> usize {
        self.kv_heads * self.head_size
    }
}

/// How attention makes its queries, keys and values.
#[derive(Clone, Copy, Debug, PartialEq)]
#[allow(clippy::large_enum_variant, reason = "a model has only one for each layer")]
pub enum QkvSpec {
    /// One projection gives all three, side by side.
    Fused(LinearSpec),
    /// Each has a projection of its own.
    Separate {
        /// The projection that gives the queries.
        query: LinearSpec,
        /// The projection that gives the keys.
        key: LinearSpec,
        /// The projection that gives the values. Without one they start as the keys do, and have a norm.
        value: Option<LinearSpec>,
        /// The norms on each head's queries and keys, if the layer has them.
        head_norms: Option<HeadNorms>,
    },
    /// The keys and values are [borrowed](KeySharing::Borrows).
    OnlyQueries {
        /// The projection that gives the queries.
        query: LinearSpec,
        /// The norm on each head of them.
        norm: NormSpec,
    },
}

/// The norms on the queries and the keys. Each spans one head, or all of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeadNorms {
    /// The norm on the queries.
    pub query: NormSpec,
    /// The norm on the keys.
    pub key: NormSpec,
    /// The norm on the values, if they have one too.
    pub value: Option<NormSpec>,
}

/// One layer's MLP, which computes `down(f(gate(x)) · up(x))`, or `down(f(up(x)))` if it has no gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MlpSpec {
    /// The width between `up` and `down`.
    pub width: usize,
    /// The function `f`.
    pub activation: Activation,
    /// The projections that give its inputs.
    pub inputs: MlpInputs,
    /// The down projection.
    pub down: LinearSpec,
}

/// How an MLP makes the inputs of its function.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MlpInputs {
    /// The up projection, in an MLP with no gate.
    Plain(LinearSpec),
    /// Each has a projection of its own.
    Gated {
        /// The gate projection.
        gate: LinearSpec,
        /// The up projection.
        up: LinearSpec,
    },
    /// One projection gives the gate's outputs and then the up projection's.
    Fused(LinearSpec),
}

impl MlpSpec {
    /// Whether it has a gate.
    pub fn is_gated(&self) -> bool {
        !matches!(self.inputs, MlpInputs::Plain(_))
    }
}
