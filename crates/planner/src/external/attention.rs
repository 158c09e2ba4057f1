//! What attention holds in another runtime, which depends on the kernel that the device can run.

use tightfit_model::internal::LayerShape;

use crate::ledger::F32_BYTES;
use crate::scenario::Scenario;
use crate::{Format, Runtime};

/// Families whose attention has a part that PyTorch's own kernels lack: a cap on the scores, or sinks.
const FAMILIES_WITHOUT_SDPA: [&str; 2] = ["gemma2", "gpt_oss"];

/// An attention kernel. PyTorch's display as their `attn_implementation` in transformers.
#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Attention {
    /// FlashAttention 2, which needs 16-bit floats and an Ampere card or a later one.
    #[strum(to_string = "flash_attention_2")]
    Flash,
    /// PyTorch's memory-efficient kernel, with the mask that a padded batch has.
    Sdpa,
    /// Plain matrix products and a softmax.
    Eager,
    /// MLX's kernel, which has no fused backward pass.
    Mlx,
}

impl Attention {
    /// The kernel that takes the least memory among those that the device and the model allow.
    pub fn choose(scenario: &Scenario<'_>, float_format: Format) -> Self {
        if scenario.job.runtime == Runtime::Mlx {
            Self::Mlx
        } else if !scenario.predates_ampere && float_format != Format::F32 {
            Self::Flash
        } else if FAMILIES_WITHOUT_SDPA.contains(&scenario.model.outline.family()) {
            Self::Eager
        } else {
            Self::Sdpa
        }
    }

    /// The bytes that a layer keeps for the backward pass, for each token of a row of `row_len` tokens.
    pub fn saved_bytes_per_token(self, layer: &LayerShape, float_bytes: f64, row_len: usize) -> f64 {
        let heads = layer.heads as f64;
        // A token's scores are [heads, row_len].
        let scores = heads * row_len as f64;
        // Every kernel keeps the queries, the keys, the values and its output.
        let with_shared_keys = float_bytes * (layer.queries + layer.keys + layer.values + layer.attended) as f64;
        // For all but FlashAttention, transformers gives each query head its own copy of the keys and values.
        let with_repeated_keys = float_bytes * 2.0 * (layer.queries + layer.attended) as f64;
        // In place of the scores, the fused kernels keep the logarithm of each softmax's sum.
        let log_sums = F32_BYTES * heads;
        match self {
            Self::Flash => with_shared_keys + log_sums,
            // Each layer also turns the mask into floats of its own.
            Self::Sdpa => with_repeated_keys + log_sums + float_bytes * row_len as f64,
            // It keeps the capped scores, their softmax in f32, and that softmax converted back.
            Self::Eager => with_repeated_keys + (2.0 * float_bytes + F32_BYTES) * scores,
            Self::Mlx => with_shared_keys + float_bytes * scores,
        }
    }

    /// The bytes that a layer needs only while it runs, for each token of a row of `row_len` tokens.
    pub fn temporary_bytes_per_token(self, heads: usize, row_len: usize) -> f64 {
        match self {
            // These are the gradients of the scores before and after the softmax, each [heads, row_len].
            Self::Eager => 2.0 * F32_BYTES * heads as f64 * row_len as f64,
            Self::Flash | Self::Sdpa | Self::Mlx => 0.0,
        }
    }
}
