//! The table of model families.

use crate::{LayerSlot, Projection, Slot};

/// What sets one `model_type` apart.
#[derive(Debug)]
pub(crate) struct Family {
    pub model_type: &'static str,
    pub tied_by_default: bool,
    pub default_epsilon: f64,
    pub module: fn(Slot) -> String,
}

pub(crate) const FAMILIES: &[Family] =
    &[Family { model_type: "llama", tied_by_default: false, default_epsilon: 1e-6, module: llama_module }];

fn llama_module(slot: Slot) -> String {
    let (layer, slot) = match slot {
        Slot::Embedding => return "model.embed_tokens".into(),
        Slot::FinalNorm => return "model.norm".into(),
        Slot::Head => return "lm_head".into(),
        Slot::Layer(layer, slot) => (layer, slot),
    };
    let module = match slot {
        LayerSlot::AttentionNorm => "input_layernorm",
        LayerSlot::MlpNorm => "post_attention_layernorm",
        LayerSlot::Weight(projection) | LayerSlot::Bias(projection) => match projection {
            Projection::Query => "self_attn.q_proj",
            Projection::Key => "self_attn.k_proj",
            Projection::Value => "self_attn.v_proj",
            Projection::Output => "self_attn.o_proj",
            Projection::Gate => "mlp.gate_proj",
            Projection::Up => "mlp.up_proj",
            Projection::Down => "mlp.down_proj",
        },
    };
    format!("model.layers.{layer}.{module}")
}
