//! Which of llama.cpp's families a model belongs to, and what of it llama.cpp cannot run.

use crate::{Activation, Architecture, Error, LayerSlot, Recurrence, Slot, TensorSpec};

/// Converts one model from transformers' conventions to llama.cpp's.
#[derive(Clone, Copy, Debug)]
pub(super) struct Conversion<'a> {
    pub architecture: &'a Architecture,
    /// llama.cpp's name for the family.
    pub family: &'static str,
}

pub(super) fn refuse<T>(what: impl std::fmt::Display) -> Result<T, Error> {
    Err(Error::Description(format!("llama.cpp cannot run this model as it is, since it has {what}. Export it merged")))
}

impl<'a> Conversion<'a> {
    /// Refuses a model with an activation, a bias or a size that llama.cpp's version of its family lacks.
    pub fn new(architecture: &'a Architecture) -> Result<Self, Error> {
        let family = match architecture.text_family.model_type {
            "llama" | "mistral" | "mixtral" => "llama",
            "gemma3_text" => "gemma3",
            "gemma4_text" | "gemma4_unified_text" => "gemma4",
            "qwen3_moe" => "qwen3moe",
            "ministral3" => "mistral3",
            "olmo2" | "olmo3" => "olmo2",
            "qwen3_5_text" => "qwen35",
            same @ ("qwen2" | "qwen3" | "gpt2" | "gemma2" | "granite" | "smollm3" | "phi3" | "lfm2") => same,
            other => return refuse(format!("the model_type \"{other}\", for which tightfit writes no GGUF")),
        };
        let activation =
            if family.starts_with("gemma") || family == "gpt2" { Activation::Gelu } else { Activation::Silu };
        if architecture.maths().activation != activation {
            return refuse("an activation that is unusual for its family");
        }
        let is_bias = |spec: &&TensorSpec| matches!(spec.slot, Slot::Layer(_, LayerSlot::Bias(_)));
        if !matches!(family, "llama" | "qwen2" | "gpt2" | "granite")
            && let Some(bias) = architecture.tensors().iter().find(is_bias)
        {
            return refuse(format!("the bias `{}`", bias.name));
        }
        let sizes = architecture.dimensions();
        if matches!(family, "phi3" | "olmo2" | "lfm2") && sizes.heads * sizes.head_size != sizes.hidden {
            return refuse("heads that do not add up to its hidden size");
        }
        if let Some(Recurrence::DeltaNet(sizes)) = sizes.recurrence
            && sizes.key_size != sizes.value_size
        {
            return refuse("keys and values of different sizes in its linear attention");
        }
        if sizes.experts.is_some() && !(0..sizes.layers).all(|layer| sizes.layers_with_experts.contains(layer)) {
            return refuse("layers without experts");
        }
        if !architecture.maths().normalizes_experts {
            return refuse("experts' weights that do not add up to one");
        }
        if family == "gemma2" && architecture.head_slot() == Slot::Head {
            return refuse("a head that is not its embedding");
        }
        Ok(Self { architecture, family })
    }

    /// The model's sliding window, if llama.cpp ignores it. Its results are then right only for that many tokens.
    pub fn ignored_window(self) -> Option<usize> {
        if matches!(self.family, "gemma2" | "gemma3" | "gemma4" | "olmo2") {
            return None;
        }
        let longest = self.architecture.position_limit().or(self.architecture.max_positions()).unwrap_or(usize::MAX);
        self.architecture.dimensions().window.filter(|&window| window < longest)
    }
}
