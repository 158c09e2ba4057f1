//! What llama.cpp calls a model's tensors, and how it orders and changes their values.

use super::conversion::Conversion;
use crate::{DeltaSizes, LayerSlot, Mixer, NormKind, Projection, Slot, TensorSpec};

/// For the Gemma 3 with this many layers, llama.cpp scales attention's scores by `hidden / heads`, not the head size.
pub(super) const LARGEST_GEMMA3_LAYERS: usize = 62;

/// How llama.cpp orders the rows or the columns of a tensor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    Same,
    /// Its Llama rotates neighbouring dimensions together, where transformers' rotates one from each half of a head.
    Pairs {
        head_size: usize,
    },
    /// It has the first value head of every key head, then the second of each, and so on. They start at `first`.
    ValueHeads {
        first: usize,
        head_size: usize,
        sizes: DeltaSizes,
    },
}

impl Order {
    /// The place in transformers' order of what comes at `index` in llama.cpp's.
    pub fn original(self, index: usize) -> usize {
        match self {
            Self::Pairs { head_size } => {
                index / head_size * head_size + index % 2 * (head_size / 2) + index % head_size / 2
            }
            Self::ValueHeads { first, head_size, sizes } if index >= first => {
                let head = (index - first) / head_size;
                let original_head = head % sizes.key_heads * sizes.group() + head / sizes.key_heads;
                first + original_head * head_size + (index - first) % head_size
            }
            _ => index,
        }
    }

    /// The reverse of [`original`](Self::original), with the number of places from there on that follow each other in both
    /// orders.
    pub fn stored(self, index: usize) -> (usize, usize) {
        match self {
            Self::Same => (index, usize::MAX),
            Self::Pairs { head_size } => {
                let half = head_size / 2;
                (index / head_size * head_size + index % half * 2 + index % head_size / half, 1)
            }
            Self::ValueHeads { first, .. } if index < first => (index, first - index),
            Self::ValueHeads { first, head_size, sizes } => {
                let (head, within) = ((index - first) / head_size, (index - first) % head_size);
                let stored_head = head % sizes.group() * sizes.key_heads + head / sizes.group();
                (first + stored_head * head_size + within, head_size - within)
            }
        }
    }
}

/// What llama.cpp stores in place of each value `w` of a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Adjustment {
    None,
    /// `−exp(w)`.
    NegatedExponential,
    /// `(1 + w) · factor`, for a norm that multiplies by one plus its weight.
    PlusOne {
        factor: f32,
    },
}

impl Adjustment {
    pub fn apply(self, values: &mut [f32]) {
        match self {
            Self::None => {}
            Self::NegatedExponential => values.iter_mut().for_each(|value| *value = -value.exp()),
            Self::PlusOne { factor } => values.iter_mut().for_each(|value| *value = (*value + 1.0) * factor),
        }
    }

    pub fn undo(self, values: &mut [f32]) {
        match self {
            Self::None => {}
            Self::NegatedExponential => values.iter_mut().for_each(|value| *value = (-*value).ln()),
            Self::PlusOne { factor } => values.iter_mut().for_each(|value| *value = *value / factor - 1.0),
        }
    }
}

impl<'a> Conversion<'a> {
    fn mixer_of(self, spec: &TensorSpec) -> Option<&'a Mixer> {
        Some(&self.architecture.layers()[spec.layer()?].mixer)
    }

    /// llama.cpp's name for a tensor, such as `blk.0.attn_q.weight`.
    pub fn tensor_name(self, spec: &TensorSpec) -> String {
        let module = match spec.slot {
            Slot::Embedding => "token_embd".into(),
            Slot::Positions => "position_embd".into(),
            Slot::FinalNorm if self.family == "lfm2" => "token_embd_norm".into(),
            Slot::FinalNorm | Slot::FinalNormBias => "output_norm".into(),
            Slot::Head => "output".into(),
            Slot::LayerInputs => "per_layer_token_embd".into(),
            Slot::LayerInputProjection => "per_layer_model_proj".into(),
            Slot::LayerInputNorm => "per_layer_proj_norm".into(),
            Slot::Layer(layer, LayerSlot::OutputScale) => return format!("blk.{layer}.layer_output_scale.weight"),
            Slot::Layer(layer, LayerSlot::LogRates) => return format!("blk.{layer}.ssm_a"),
            Slot::Layer(layer, LayerSlot::DecayBias) => return format!("blk.{layer}.ssm_dt.bias"),
            Slot::Layer(layer, slot) => {
                format!("blk.{layer}.{}", self.layer_module(slot, &self.architecture.layers()[layer].mixer))
            }
            Slot::Other => unreachable!("a decoder's tensors have slots"),
        };
        let weight_or_bias = &spec.name[spec.module().len()..];
        module + weight_or_bias
    }

    fn layer_module(self, slot: LayerSlot, mixer: &Mixer) -> &'static str {
        let is_short_convolution = matches!(mixer, Mixer::ShortConvolution(_));
        match slot {
            LayerSlot::AttentionNorm | LayerSlot::AttentionNormBias => "attn_norm",
            LayerSlot::QueryNorm => "attn_q_norm",
            LayerSlot::KeyNorm => "attn_k_norm",
            LayerSlot::AttentionOutputNorm => "post_attention_norm",
            LayerSlot::MlpNorm if self.family == "qwen35" => "post_attention_norm",
            LayerSlot::MlpNorm | LayerSlot::MlpNormBias => "ffn_norm",
            LayerSlot::MlpOutputNorm => "post_ffw_norm",
            LayerSlot::Convolution if is_short_convolution => "shortconv.conv",
            LayerSlot::Convolution => "ssm_conv1d",
            LayerSlot::ResultNorm => "ssm_norm",
            LayerSlot::InputNorm => "post_norm",
            LayerSlot::Expert(_, Projection::Gate) => "ffn_gate_exps",
            LayerSlot::Expert(_, Projection::Up) => "ffn_up_exps",
            LayerSlot::Expert(..) => "ffn_down_exps",
            LayerSlot::Weight(projection) | LayerSlot::Bias(projection) => match projection {
                Projection::Query => "attn_q",
                Projection::Key => "attn_k",
                Projection::Value => "attn_v",
                Projection::QueryKeyValue if is_short_convolution => "shortconv.in_proj",
                Projection::QueryKeyValue => "attn_qkv",
                Projection::Output => match mixer {
                    Mixer::Attention(_) => "attn_output",
                    Mixer::ShortConvolution(_) => "shortconv.out_proj",
                    Mixer::DeltaNet(_) => "ssm_out",
                },
                Projection::Gate => "ffn_gate",
                Projection::Up | Projection::GateAndUp => "ffn_up",
                Projection::Down => "ffn_down",
                Projection::OutputGate => "attn_gate",
                Projection::Strength => "ssm_beta",
                Projection::Decay => "ssm_alpha",
                Projection::Router => "ffn_gate_inp",
                Projection::InputGate => "inp_gate",
                Projection::InputOutput => "proj",
            },
            LayerSlot::LogRates | LayerSlot::DecayBias | LayerSlot::OutputScale | LayerSlot::Other => {
                unreachable!("it has no module")
            }
        }
    }

    /// The order of a tensor's rows, and that of its columns.
    pub fn orders(self, spec: &TensorSpec) -> [Order; 2] {
        let Slot::Layer(_, slot) = spec.slot else { return [Order::Same; 2] };
        let Some(Mixer::DeltaNet(mixer)) = self.mixer_of(spec) else {
            let is_rotated = matches!(
                slot,
                LayerSlot::Weight(Projection::Query | Projection::Key)
                    | LayerSlot::Bias(Projection::Query | Projection::Key)
            );
            let has_pairs = is_rotated && matches!(self.family, "llama" | "smollm3" | "granite" | "mistral3");
            let head_size = self.architecture.dimensions().head_size;
            return [if has_pairs { Order::Pairs { head_size } } else { Order::Same }, Order::Same];
        };
        let sizes = mixer.rule.sizes;
        if sizes.group() == 1 || sizes.key_heads == 1 {
            return [Order::Same; 2];
        }
        let heads = |first, head_size| Order::ValueHeads { first, head_size, sizes };
        let rows = match slot {
            LayerSlot::Weight(Projection::Output) => return [Order::Same, heads(0, sizes.value_size)],
            LayerSlot::Weight(Projection::QueryKeyValue) | LayerSlot::Convolution => {
                heads(2 * sizes.key_width(), sizes.value_size)
            }
            LayerSlot::Weight(Projection::OutputGate) => heads(0, sizes.value_size),
            LayerSlot::Weight(Projection::Strength | Projection::Decay)
            | LayerSlot::LogRates
            | LayerSlot::DecayBias => heads(0, 1),
            _ => Order::Same,
        };
        [rows, Order::Same]
    }

    /// The index of the expert that a tensor is in, and their number. The file has one tensor for all of a layer's.
    pub fn place_in_stack(self, spec: &TensorSpec) -> Option<(usize, usize)> {
        Some((spec.slot.expert()?.0, self.architecture.dimensions().experts?.count))
    }

    /// The shape of the file's tensor that has this one, with the outermost axis first.
    pub fn shape(self, spec: &TensorSpec) -> Vec<usize> {
        match (&spec.shape[..], self.place_in_stack(spec)) {
            (&[channels, 1, taps], _) => vec![channels, taps],
            (&[rows, columns], Some((_, count))) => vec![count, rows, columns],
            (shape, _) => shape.into(),
        }
    }

    pub fn adjustment(self, spec: &TensorSpec) -> Adjustment {
        let maths = self.architecture.maths();
        match spec.slot {
            Slot::Layer(_, LayerSlot::LogRates) => Adjustment::NegatedExponential,
            Slot::Layer(_, LayerSlot::Convolution | LayerSlot::DecayBias | LayerSlot::ResultNorm) => Adjustment::None,
            _ if maths.norm != NormKind::RmsPlusOne || !spec.is_vector() => Adjustment::None,
            // llama.cpp has no setting for the scale of attention's scores, so the queries' norm makes up the difference.
            Slot::Layer(_, LayerSlot::QueryNorm) if self.family == "gemma3" => {
                let sizes = self.architecture.dimensions();
                let is_largest = sizes.layers == LARGEST_GEMMA3_LAYERS;
                let assumed_size = if is_largest { sizes.hidden / sizes.heads } else { sizes.head_size };
                Adjustment::PlusOne { factor: maths.attention_scale * (assumed_size as f32).sqrt() }
            }
            _ => Adjustment::PlusOne { factor: 1.0 },
        }
    }
}
