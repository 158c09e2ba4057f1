//! What attention holds in another runtime, which depends on the kernel that the device can run.

use tightfit_model::LayerShape;

use super::{Case, F32};
use crate::{Format, Runtime};

/// Families whose attention has a part that PyTorch's own kernels lack: a cap on the scores, or sinks.
const BEYOND_SDPA: [&str; 2] = ["gemma2", "gpt_oss"];

#[derive(Clone, Copy)]
pub(super) enum Attention {
    /// FlashAttention 2, which needs 16-bit floats and an Ampere card or a later one.
    Flash,
    /// PyTorch's memory-efficient kernel, with the mask that a padded batch has.
    Sdpa,
    /// Plain products and a softmax.
    Eager,
    /// MLX's, which has no fused backward pass.
    Mlx,
}

impl Case<'_> {
    pub(super) fn attention(&self) -> Attention {
        if self.job.runtime == Runtime::Mlx {
            Attention::Mlx
        } else if !self.predates_ampere && self.float_format() != Format::F32 {
            Attention::Flash
        } else if BEYOND_SDPA.contains(&self.census.outline.family()) {
            Attention::Eager
        } else {
            Attention::Sdpa
        }
    }
}

impl Attention {
    /// Its `attn_implementation` in transformers.
    pub fn name(self) -> &'static str {
        match self {
            Self::Flash => "flash_attention_2",
            Self::Sdpa => "sdpa",
            Self::Eager | Self::Mlx => "eager",
        }
    }

    /// The bytes that a layer keeps for each token of a row of `row` tokens, if a float takes `float` bytes.
    pub fn kept(self, layer: &LayerShape, float: f64, row: usize) -> f64 {
        let heads = layer.heads as f64;
        let scores = heads * row as f64;
        let shared_keys = float * (layer.queries + layer.keys + layer.values + layer.attended) as f64;
        // transformers gives each query head its own copy of the keys and values.
        let repeated_keys = float * 2.0 * (layer.queries + layer.attended) as f64;
        match self {
            // The fused kernels keep only the logarithm of each softmax's sum.
            Self::Flash => shared_keys + F32 * heads,
            // Each layer turns the mask into floats of its own.
            Self::Sdpa => repeated_keys + F32 * heads + float * row as f64,
            // The capped scores, their softmax in f32, and that in floats again.
            Self::Eager => repeated_keys + (2.0 * float + F32) * scores,
            Self::Mlx => shared_keys + float * scores,
        }
    }

    /// The bytes that come and go beside those, for each token: the scores' gradient before and after the softmax.
    pub fn passing(self, heads: usize, row: usize) -> f64 {
        match self {
            Self::Eager => 2.0 * F32 * heads as f64 * row as f64,
            Self::Flash | Self::Sdpa | Self::Mlx => 0.0,
        }
    }
}
