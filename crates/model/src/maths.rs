//! What a decoder computes, beyond the shapes of its tensors.

use serde_json::{Value, json};

use crate::Error;
use crate::config::Fields;
use crate::family::{Family, Style};
use crate::rope::Rope;

/// How a vector is normalised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NormKind {
    /// Divided by its root mean square, times the weight.
    Rms,
    /// The same, times one plus the weight.
    RmsPlusOne,
    /// Its mean is taken away first.
    Layer,
}

/// The function inside the MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `x · sigmoid(x)`.
    Silu,
    /// GELU, approximated with tanh.
    Gelu,
}

/// A decoder's constants and choices of function.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Maths {
    /// Of every norm.
    pub norm: NormKind,
    /// What the norms add to the mean square.
    pub epsilon: f32,
    /// Of every MLP.
    pub activation: Activation,
    /// What token vectors are multiplied by.
    pub embedding_scale: f32,
    /// What attention's scores are multiplied by.
    pub attention_scale: f32,
    /// Rotary positions, unless positions are learned.
    pub rope: Option<Rope>,
    /// The rotary positions of layers with a sliding window, if they have their own.
    pub window_rope: Option<Rope>,
}

impl Maths {
    pub(crate) fn read(family: &Family, config: Fields<'_>, hidden: usize, head_size: usize) -> Result<Self, Error> {
        config.only("attention_dropout", json!(0.0))?;
        config.only("rope_interleaved", json!(false))?;
        let is_gemma = family.style == Some(Style::Gemma);
        let field = family.spell("hidden_act");
        let activation = match config.text(field)? {
            Some("silu" | "swish") => Activation::Silu,
            Some("gelu_new" | "gelu_pytorch_tanh" | "gelu_fast") => Activation::Gelu,
            None if family.style == Some(Style::Llama) => Activation::Silu,
            None => Activation::Gelu,
            Some(other) => {
                return Err(config.error(field, format!("is \"{other}\"; supported are silu and gelu_pytorch_tanh")));
            }
        };
        let query_size = if is_gemma { config.positive("query_pre_attn_scalar")? } else { None };
        let mut maths = Self {
            norm: NormKind::Rms,
            epsilon: config.positive(family.spell("rms_norm_eps"))?.unwrap_or(1e-6) as f32,
            activation,
            embedding_scale: 1.0,
            attention_scale: query_size.unwrap_or(head_size as f64).sqrt().recip() as f32,
            rope: None,
            window_rope: None,
        };
        if family.style == Some(Style::Gpt2) {
            config.only("scale_attn_weights", json!(true))?;
            config.only("scale_attn_by_inverse_layer_idx", json!(false))?;
            config.only("add_cross_attention", json!(false))?;
            return Ok(Self { norm: NormKind::Layer, ..maths });
        }
        if !head_size.is_multiple_of(2) {
            return Err(config.error("head_dim", format!("is {head_size}, but rotary positions need an even size")));
        }
        if is_gemma {
            config.only("attn_logit_softcapping", Value::Null)?;
            config.only("final_logit_softcapping", Value::Null)?;
            config.only("use_bidirectional_attention", json!(false))?;
            (maths.norm, maths.embedding_scale) = (NormKind::RmsPlusOne, (hidden as f64).sqrt() as f32);
            [maths.rope, maths.window_rope] = Rope::read_by_layer_type(config, head_size)?.map(Some);
        } else {
            maths.rope = Some(Rope::read(config, head_size)?);
        }
        Ok(maths)
    }
}
