//! From a model's list of tensors and its constants to the description of each layer.

use std::collections::HashMap;

use super::{
    AttentionSpec, ConvolutionSpec, DeltaNetSpec, DeltaRuleSpec, ExpertsSpec, FeedForward, HeadNorms, LayerInputSpec,
    LayerInputsSpec, LayerSpec, LinearSpec, Mixer, MlpInputs, MlpSpec, NormSpec, Norms, QkvSpec, ShortConvolutionSpec,
};
use crate::{
    DeltaSizes, Dimensions, LayerShape, LayerSlot, Maths, NormKind, Outline, Projection, Recurrence, Slot, TensorSpec,
};

/// Works out the descriptions from a model's list of tensors and its constants.
pub(crate) struct SpecBuilder<'a> {
    dimensions: &'a Dimensions,
    maths: &'a Maths,
    /// The number of values in each tensor.
    lens: HashMap<Slot, usize>,
}

impl<'a> SpecBuilder<'a> {
    pub fn new(tensors: &[TensorSpec], dimensions: &'a Dimensions, maths: &'a Maths) -> Self {
        Self { dimensions, maths, lens: tensors.iter().map(|spec| (spec.slot, spec.parameters())).collect() }
    }

    pub fn layers(&self, outline: &Outline) -> Vec<LayerSpec> {
        outline.layers().iter().enumerate().map(|(layer, shape)| self.layer(layer, shape)).collect()
    }

    /// The norm between the last layer and the head.
    pub fn final_norm(&self) -> NormSpec {
        self.norm_with_bias(Slot::FinalNorm, Slot::FinalNormBias).expect("every decoder has one")
    }

    fn layer(&self, layer: usize, shape: &LayerShape) -> LayerSpec {
        let slot = |slot| Slot::Layer(layer, slot);
        let recurrence = self.dimensions.recurrence.filter(|_| self.dimensions.recurrent_layers.contains(layer));
        LayerSpec {
            mixer: match recurrence {
                None => Mixer::Attention(self.attention(layer, shape)),
                Some(Recurrence::ShortConvolution { taps }) => {
                    Mixer::ShortConvolution(self.short_convolution(layer, taps))
                }
                Some(Recurrence::DeltaNet(sizes)) => Mixer::DeltaNet(self.delta_net(layer, sizes)),
            },
            residual_scale: self.maths.residual_scale,
            mixer_norms: Norms {
                before: self.norm_with_bias(slot(LayerSlot::AttentionNorm), slot(LayerSlot::AttentionNormBias)),
                after: self.optional_norm(slot(LayerSlot::AttentionOutputNorm)),
            },
            feed_forward: self.feed_forward(layer, shape),
            input: self.optional_norm(slot(LayerSlot::InputNorm)).map(|norm| LayerInputSpec {
                width: self.dimensions.layer_input(),
                activation: self.maths.activation,
                gate: self.linear(layer, Projection::InputGate),
                output: self.linear(layer, Projection::InputOutput),
                norm,
            }),
            output_scale: self.present(slot(LayerSlot::OutputScale)),
            feed_forward_norms: Norms {
                before: self.norm_with_bias(slot(LayerSlot::MlpNorm), slot(LayerSlot::MlpNormBias)),
                after: self.optional_norm(slot(LayerSlot::MlpOutputNorm)),
            },
        }
    }

    /// How the layers' own inputs are made, if they have any.
    pub fn layer_inputs(&self) -> Option<LayerInputsSpec> {
        let norm = self.optional_norm(Slot::LayerInputNorm)?;
        Some(LayerInputsSpec { projection: LinearSpec::new(Slot::LayerInputProjection, None), norm })
    }

    fn feed_forward(&self, layer: usize, shape: &LayerShape) -> FeedForward {
        let activation = self.maths.activation;
        match self.dimensions.experts.zip(self.optional_linear(layer, Projection::Router)) {
            Some((sizes, router)) => FeedForward::Experts(ExpertsSpec {
                layer,
                sizes,
                router,
                is_normalized: self.maths.normalizes_experts,
                activation,
            }),
            None => {
                let down = self.linear(layer, Projection::Down);
                FeedForward::Dense(MlpSpec { width: shape.mlp, activation, inputs: self.mlp_inputs(layer), down })
            }
        }
    }

    fn mlp_inputs(&self, layer: usize) -> MlpInputs {
        let up = self.linear(layer, Projection::Up);
        match (self.optional_linear(layer, Projection::GateAndUp), self.optional_linear(layer, Projection::Gate)) {
            (Some(fused), _) => MlpInputs::Fused(fused),
            (None, Some(gate)) => MlpInputs::Gated { gate, up },
            (None, None) => MlpInputs::Plain(up),
        }
    }

    fn short_convolution(&self, layer: usize, taps: usize) -> ShortConvolutionSpec {
        ShortConvolutionSpec {
            input: self.linear(layer, Projection::QueryKeyValue),
            convolution: ConvolutionSpec {
                weight: Slot::Layer(layer, LayerSlot::Convolution),
                taps,
                is_activated: false,
            },
            output: self.linear(layer, Projection::Output),
        }
    }

    fn delta_net(&self, layer: usize, sizes: DeltaSizes) -> DeltaNetSpec {
        let slot = |slot| Slot::Layer(layer, slot);
        let norm = self.optional_norm(slot(LayerSlot::ResultNorm)).expect("the delta rule has one");
        DeltaNetSpec {
            qkv: self.linear(layer, Projection::QueryKeyValue),
            gate: self.linear(layer, Projection::OutputGate),
            strength: self.linear(layer, Projection::Strength),
            decay: self.linear(layer, Projection::Decay),
            convolution: ConvolutionSpec { weight: slot(LayerSlot::Convolution), taps: sizes.taps, is_activated: true },
            rule: DeltaRuleSpec {
                sizes,
                log_rates: slot(LayerSlot::LogRates),
                decay_biases: slot(LayerSlot::DecayBias),
            },
            // Unlike the model's other norms, this one adds nothing to its weight.
            norm: NormSpec { kind: NormKind::Rms, ..norm },
            output: self.linear(layer, Projection::Output),
        }
    }

    fn attention(&self, layer: usize, shape: &LayerShape) -> AttentionSpec {
        let head_size = shape.queries / shape.heads;
        let query = self.linear(layer, Projection::Query);
        let qkv = match (
            self.optional_linear(layer, Projection::QueryKeyValue),
            self.optional_linear(layer, Projection::Key),
        ) {
            (Some(fused), _) => QkvSpec::Fused(fused),
            (None, Some(key)) => {
                let value = self.optional_linear(layer, Projection::Value);
                QkvSpec::Separate { query, key, value, head_norms: self.head_norms(layer) }
            }
            (None, None) => {
                let norm = self.optional_norm(Slot::Layer(layer, LayerSlot::QueryNorm)).expect("such a layer has one");
                QkvSpec::OnlyQueries { query, norm }
            }
        };
        let window_rope = self.maths.window_rope.as_ref().filter(|_| shape.window.is_some());
        let rope = window_rope.or(self.maths.rope.as_ref()).filter(|_| !shape.is_unrotated);
        AttentionSpec {
            heads: shape.heads,
            kv_heads: shape.keys / head_size,
            head_size,
            qkv,
            sharing: self.dimensions.key_sharing(layer),
            rope: rope.cloned(),
            query_rope: self.maths.query_rope.clone(),
            scale: self.maths.attention_scale,
            cap: self.maths.attention_cap,
            is_gated: self.dimensions.has_attention_gate,
            window: shape.window,
            output: self.linear(layer, Projection::Output),
        }
    }

    fn head_norms(&self, layer: usize) -> Option<HeadNorms> {
        let key = self.optional_norm(Slot::Layer(layer, LayerSlot::KeyNorm))?;
        Some(HeadNorms {
            query: self.optional_norm(Slot::Layer(layer, LayerSlot::QueryNorm))?,
            key,
            value: self.dimensions.variety.map(|_| NormSpec { weight: None, ..key }),
        })
    }

    fn present(&self, slot: Slot) -> Option<Slot> {
        self.lens.contains_key(&slot).then_some(slot)
    }

    fn linear(&self, layer: usize, projection: Projection) -> LinearSpec {
        let bias = self.present(Slot::Layer(layer, LayerSlot::Bias(projection)));
        LinearSpec::new(Slot::Layer(layer, LayerSlot::Weight(projection)), bias)
    }

    fn optional_linear(&self, layer: usize, projection: Projection) -> Option<LinearSpec> {
        let linear = self.linear(layer, projection);
        if self.lens.contains_key(&linear.weight()) { Some(linear) } else { None }
    }

    fn optional_norm(&self, weight: Slot) -> Option<NormSpec> {
        let width = *self.lens.get(&weight)?;
        Some(NormSpec { kind: self.maths.norm, epsilon: self.maths.epsilon, width, weight: Some(weight), bias: None })
    }

    /// A norm on the residual stream, with its bias if the model has one.
    fn norm_with_bias(&self, weight: Slot, bias: Slot) -> Option<NormSpec> {
        Some(NormSpec { bias: self.present(bias), ..self.optional_norm(weight)? })
    }
}
