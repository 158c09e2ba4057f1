//! What a decoder computes, beyond the shapes of its tensors.

use serde_json::json;

use crate::config::Fields;
use crate::family::{Family, Style};
use crate::rope::Rope;
use crate::{Dimensions, Error};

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

/// The function inside an MLP, or of a gate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `x · sigmoid(x)`.
    Silu,
    /// GELU, approximated with tanh.
    Gelu,
    /// `1 / (1 + exp(−x))`.
    Sigmoid,
    /// `x` itself.
    Identity,
}

/// A decoder's constants and choices of function.
#[derive(Clone, Debug, PartialEq)]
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
    /// The `c` that limits those scores, each of which becomes `c · tanh(score / c)`.
    pub attention_cap: Option<f32>,
    /// What the outputs of the mixers and the MLPs are multiplied by, before they are added to the residual stream.
    pub residual_scale: f32,
    /// What the logits are multiplied by.
    pub logit_scale: f32,
    /// The `c` that limits the logits in the same way.
    pub logit_cap: Option<f32>,
    /// Whether the weights of the experts that a token goes through add up to one.
    pub normalizes_experts: bool,
    /// The rotary positions, unless positions are learned.
    pub rope: Option<Rope>,
    /// The rotary positions of layers with a sliding window, if they have their own.
    pub window_rope: Option<Rope>,
    /// The rotary positions of the queries, if they differ from the keys'.
    pub query_rope: Option<Rope>,
}

impl Maths {
    /// Reads the constants from a config, and refuses any field that asks for maths that the decoder lacks.
    pub(crate) fn read(family: &Family, config: Fields<'_>, sizes: &Dimensions) -> Result<Self, Error> {
        let Dimensions { hidden, head_size, .. } = *sizes;
        // Granite is published with the dropout of its pretraining, which is left out as GPT-2's is.
        if family.model_type != "granite" {
            config.only("attention_dropout", json!(0.0))?;
        }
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
            attention_cap: None,
            residual_scale: 1.0,
            logit_scale: 1.0,
            logit_cap: None,
            normalizes_experts: true,
            rope: None,
            window_rope: None,
            query_rope: None,
        };
        if family.style == Some(Style::Gpt2) {
            config.only("scale_attn_weights", json!(true))?;
            config.only("scale_attn_by_inverse_layer_idx", json!(false))?;
            config.only("add_cross_attention", json!(false))?;
            maths.norm = NormKind::Layer;
            return Ok(maths);
        }
        if is_gemma {
            // Gemma 4 may look ahead within an image, which text never has.
            if config.get("use_bidirectional_attention") != Some(&json!("vision")) {
                config.only("use_bidirectional_attention", json!(false))?;
            }
            maths.norm = NormKind::RmsPlusOne;
            maths.embedding_scale = (hidden as f64).sqrt() as f32;
        }
        let (rope, window_rope) = Rope::read(family.rotary, config, [head_size, sizes.in_windowed_layers().head_size])?;
        maths.rope = Some(rope);
        maths.window_rope = window_rope;
        (family.constants)(&mut maths, config)?;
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
