//! Each layer of a decoder, described by data. The layer loop runs what these descriptions say.

use std::collections::HashSet;

use crate::{
    Activation, Dimensions, LayerShape, LayerSlot, Maths, NormKind, Outline, Projection, Rope, Slot, TensorSpec,
};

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
}

/// The kinds of mixer.
#[derive(Clone, Debug, PartialEq)]
pub enum Mixer {
    /// Causal softmax attention.
    Attention(AttentionSpec),
}

/// The kinds of feed-forward part.
#[derive(Clone, Debug, PartialEq)]
pub enum FeedForward {
    /// One MLP that every token goes through.
    Dense(MlpSpec),
}

/// Where the norms stand around a mixer or a feed-forward part.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norms {
    /// The norm on the part's input.
    pub before: NormSpec,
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
    /// The slot of its weight.
    pub weight: Slot,
    /// The slot of its bias, if it has one.
    pub bias: Option<Slot>,
}

/// One linear layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinearSpec {
    /// The index of the decoder layer that it is in.
    pub layer: usize,
    /// Which of that layer's projections it is.
    pub projection: Projection,
    /// Whether it adds a bias.
    pub has_bias: bool,
}

impl LinearSpec {
    /// The slot of its weight, which is also that of any adapter on it.
    pub fn weight(self) -> Slot {
        Slot::Layer(self.layer, LayerSlot::Weight(self.projection))
    }

    /// The slot of its bias, if it has one.
    pub fn bias(self) -> Option<Slot> {
        if self.has_bias { Some(Slot::Layer(self.layer, LayerSlot::Bias(self.projection))) } else { None }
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
    /// The rotary positions, unless the model's positions are learned.
    pub rope: Option<Rope>,
    /// What the scores are multiplied by.
    pub scale: f32,
    /// The most tokens that a query sees, its own included, if the layer has a sliding window.
    pub window: Option<usize>,
    /// The output projection.
    pub output: LinearSpec,
}

impl AttentionSpec {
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
pub enum QkvSpec {
    /// One projection gives all three, side by side.
    Fused(LinearSpec),
    /// Each has a projection of its own.
    Separate {
        /// The projection that gives the queries.
        query: LinearSpec,
        /// The projection that gives the keys.
        key: LinearSpec,
        /// The projection that gives the values.
        value: LinearSpec,
        /// The norms on each head's queries and keys, if the layer has them.
        head_norms: Option<HeadNorms>,
    },
}

/// The norms on each head's queries and keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeadNorms {
    /// The norm on the queries.
    pub query: NormSpec,
    /// The norm on the keys.
    pub key: NormSpec,
}

/// One layer's MLP, which computes `down(f(gate(x)) · up(x))`, or `down(f(up(x)))` if it has no gate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct MlpSpec {
    /// The width between `up` and `down`.
    pub width: usize,
    /// The function `f`.
    pub activation: Activation,
    /// The gate projection, if it has one.
    pub gate: Option<LinearSpec>,
    /// The up projection.
    pub up: LinearSpec,
    /// The down projection.
    pub down: LinearSpec,
}

/// Works out the descriptions from a model's list of tensors and its constants.
pub(crate) struct SpecBuilder<'a> {
    dimensions: &'a Dimensions,
    maths: &'a Maths,
    slots: HashSet<Slot>,
}

impl<'a> SpecBuilder<'a> {
    pub fn new(tensors: &[TensorSpec], dimensions: &'a Dimensions, maths: &'a Maths) -> Self {
        Self { dimensions, maths, slots: tensors.iter().map(|spec| spec.slot).collect() }
    }

    pub fn layers(&self, outline: &Outline) -> Vec<LayerSpec> {
        outline.layers().iter().enumerate().map(|(layer, shape)| self.layer(layer, shape)).collect()
    }

    /// The norm between the last layer and the head.
    pub fn final_norm(&self) -> NormSpec {
        self.norm_with_bias(Slot::FinalNorm, Slot::FinalNormBias)
    }

    fn layer(&self, layer: usize, shape: &LayerShape) -> LayerSpec {
        let slot = |slot| Slot::Layer(layer, slot);
        let hidden = self.dimensions.hidden;
        LayerSpec {
            mixer: Mixer::Attention(self.attention(layer, shape)),
            mixer_norms: Norms {
                before: self.norm_with_bias(slot(LayerSlot::AttentionNorm), slot(LayerSlot::AttentionNormBias)),
                after: self.optional_norm(slot(LayerSlot::AttentionOutputNorm), hidden),
            },
            feed_forward: FeedForward::Dense(MlpSpec {
                width: shape.mlp,
                activation: self.maths.activation,
                gate: self.optional_linear(layer, Projection::Gate),
                up: self.linear(layer, Projection::Up),
                down: self.linear(layer, Projection::Down),
            }),
            feed_forward_norms: Norms {
                before: self.norm_with_bias(slot(LayerSlot::MlpNorm), slot(LayerSlot::MlpNormBias)),
                after: self.optional_norm(slot(LayerSlot::MlpOutputNorm), hidden),
            },
        }
    }

    fn attention(&self, layer: usize, shape: &LayerShape) -> AttentionSpec {
        let qkv = match self.optional_linear(layer, Projection::QueryKeyValue) {
            Some(fused) => QkvSpec::Fused(fused),
            None => QkvSpec::Separate {
                query: self.linear(layer, Projection::Query),
                key: self.linear(layer, Projection::Key),
                value: self.linear(layer, Projection::Value),
                head_norms: self.head_norms(layer),
            },
        };
        let rope = match shape.window {
            Some(_) => self.maths.window_rope.or(self.maths.rope),
            None => self.maths.rope,
        };
        let head_size = self.dimensions.head_size;
        AttentionSpec {
            heads: shape.heads,
            kv_heads: shape.keys / head_size,
            head_size,
            qkv,
            rope,
            scale: self.maths.attention_scale,
            window: shape.window,
            output: self.linear(layer, Projection::Output),
        }
    }

    fn head_norms(&self, layer: usize) -> Option<HeadNorms> {
        let head_size = self.dimensions.head_size;
        Some(HeadNorms {
            query: self.optional_norm(Slot::Layer(layer, LayerSlot::QueryNorm), head_size)?,
            key: self.optional_norm(Slot::Layer(layer, LayerSlot::KeyNorm), head_size)?,
        })
    }

    fn linear(&self, layer: usize, projection: Projection) -> LinearSpec {
        let has_bias = self.slots.contains(&Slot::Layer(layer, LayerSlot::Bias(projection)));
        LinearSpec { layer, projection, has_bias }
    }

    fn optional_linear(&self, layer: usize, projection: Projection) -> Option<LinearSpec> {
        let linear = self.linear(layer, projection);
        if self.slots.contains(&linear.weight()) { Some(linear) } else { None }
    }

    fn norm(&self, weight: Slot, width: usize) -> NormSpec {
        NormSpec { kind: self.maths.norm, epsilon: self.maths.epsilon, width, weight, bias: None }
    }

    fn optional_norm(&self, weight: Slot, width: usize) -> Option<NormSpec> {
        if self.slots.contains(&weight) { Some(self.norm(weight, width)) } else { None }
    }

    /// A norm on the residual stream, with its bias if the model has one.
    fn norm_with_bias(&self, weight: Slot, bias: Slot) -> NormSpec {
        NormSpec { bias: self.slots.get(&bias).copied(), ..self.norm(weight, self.dimensions.hidden) }
    }
}
