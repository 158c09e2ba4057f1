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
    /// The vector is divided by its root mean square, and multiplied by the weight.
    Rms,
    /// The vector is divided by its root mean square, and multiplied by one plus the weight.
    RmsPlusOne,
    /// Layer normalisation, which takes away the vector's mean and then does as [`Rms`](Self::Rms) does.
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
    /// The kind of every norm.
    pub norm: NormKind,
    /// What the norms add to the mean square.
    pub epsilon: f32,
    /// The function inside every MLP.
    pub activation: Activation,
    /// What token vectors are multiplied by.
    pub embedding_scale: f32,
    /// What attention's scores are multiplied by.
    pub attention_scale: f32,
    /// The rotary positions, unless positions are learned.
    pub rope: Option<Rope>,
    /// The rotary positions of layers with a sliding window, if they have their own.
    pub window_rope: Option<Rope>,
}

impl Maths {
    /// Reads the constants from a config, and refuses any field that asks for maths that the decoder lacks.
    pub(crate) fn read(family: &Family, config: Fields<'_>, hidden: usize, head_size: usize) -> Result<Self, Error> {
        config.only("attention_dropout", json!(0.0))?;
        config.only("rope_interleaved", json!(false))?;
        let is_gemma = family.style == Some(Style::Gemma);
        let activation = read_activation(family, config)?;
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
            maths.norm = NormKind::Layer;
            return Ok(maths);
        }
        if !head_size.is_multiple_of(2) {
            return Err(config.error("head_dim", format!("is {head_size}, but rotary positions need an even size")));
        }
        if is_gemma {
            config.only("attn_logit_softcapping", Value::Null)?;
            config.only("final_logit_softcapping", Value::Null)?;
            config.only("use_bidirectional_attention", json!(false))?;
            maths.norm = NormKind::RmsPlusOne;
            maths.embedding_scale = (hidden as f64).sqrt() as f32;
            let [full, windowed] = Rope::read_by_layer_type(config, head_size)?;
            maths.rope = Some(full);
            maths.window_rope = Some(windowed);
        } else {
            maths.rope = Some(Rope::read(config, head_size)?);
        }
        Ok(maths)
    }
}

fn read_activation(family: &Family, config: Fields<'_>) -> Result<Activation, Error> {
    let field = family.spell("hidden_act");
    match config.text(field)? {
        Some("silu" | "swish") => Ok(Activation::Silu),
        Some("gelu_new" | "gelu_pytorch_tanh" | "gelu_fast") => Ok(Activation::Gelu),
        Some(other) => Err(config.error(field, format!("is \"{other}\"; supported are silu and gelu_pytorch_tanh"))),
        None if family.style == Some(Style::Llama) => Ok(Activation::Silu),
        None => Ok(Activation::Gelu),
    }
}
