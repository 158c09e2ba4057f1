//! What llama.cpp calls a model's tensors and settings, and where its maths differ from transformers'.

use super::GgufMetadata;
use crate::rope::Scaling;
use crate::{Activation, Architecture, Error, LayerSlot, Projection, Slot, TensorSpec};

/// Gemma 3 with this many layers is the one whose scores llama.cpp scales by the width, not the head size.
const LARGEST_GEMMA_LAYERS: usize = 62;

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout<'a> {
    pub architecture: &'a Architecture,
    /// llama.cpp's name for the family.
    pub name: &'static str,
}

fn refuse<T>(what: impl std::fmt::Display) -> Result<T, Error> {
    Err(Error::Description(format!("llama.cpp cannot run this model as it is, since it has {what}. Export it merged")))
}

impl<'a> Layout<'a> {
    pub fn new(architecture: &'a Architecture) -> Result<Self, Error> {
        let name = match architecture.family() {
            "mistral" => "llama",
            "gemma3_text" => "gemma3",
            same => same,
        };
        if (architecture.maths().activation == Activation::Gelu) != matches!(name, "gemma3" | "gpt2") {
            return refuse("an activation that is unusual for its family");
        }
        let is_bias = |spec: &&TensorSpec| matches!(spec.slot, Slot::Layer(_, LayerSlot::Bias(_)));
        match architecture.tensors().iter().find(is_bias).filter(|_| matches!(name, "gemma3" | "qwen3")) {
            Some(bias) => refuse(format!("the bias `{}`", bias.name)),
            None => Ok(Self { architecture, name }),
        }
    }

    /// A window that llama.cpp ignores, and so is right only within.
    pub fn ignored_window(self) -> Option<usize> {
        let longest = self.architecture.max_positions().unwrap_or(usize::MAX);
        self.architecture.dimensions().window.filter(|&window| self.name != "gemma3" && window < longest)
    }

    pub fn settings(self) -> Result<GgufMetadata, Error> {
        let (sizes, maths) = (self.architecture.dimensions(), self.architecture.maths());
        let (mut metadata, key) = (GgufMetadata::default(), |field: &str| format!("{}.{field}", self.name));
        let context = self.ignored_window().or(self.architecture.max_positions()).unwrap_or(2048);
        let counts = [
            ("vocab_size", sizes.vocabulary),
            ("context_length", context.min(i32::MAX as usize)),
            ("embedding_length", sizes.hidden),
            ("feed_forward_length", sizes.intermediate),
            ("block_count", sizes.layers),
            ("attention.head_count", sizes.heads),
            ("attention.head_count_kv", sizes.kv_heads),
            ("attention.key_length", sizes.head_size),
            ("attention.value_length", sizes.head_size),
        ];
        counts.into_iter().for_each(|(field, count)| metadata.add(&key(field), count as u32));
        let Some(rope) = maths.rope else {
            metadata.add(&key("attention.layer_norm_epsilon"), maths.epsilon);
            return Ok(metadata);
        };
        metadata.add(&key("attention.layer_norm_rms_epsilon"), maths.epsilon);
        metadata.add(&key("rope.dimension_count"), sizes.head_size as u32);
        metadata.add(&key("rope.freq_base"), rope.theta as f32);
        let scaling = match rope.scaling {
            Scaling::None => None,
            Scaling::Llama3 { .. } if self.name == "llama" => None,
            Scaling::Linear { factor } => Some(("linear", factor)),
            Scaling::Yarn { factor, turns: [32.0, 1.0], original_positions, gain: None } => {
                metadata.add(&key("rope.scaling.original_context_length"), original_positions as u32);
                Some(("yarn", factor))
            }
            _ => return refuse("unusual `rope_scaling` settings"),
        };
        if let Some((kind, factor)) = scaling {
            metadata.add(&key("rope.scaling.type"), kind);
            metadata.add(&key("rope.scaling.factor"), factor as f32);
        }
        if let Some((local, window)) = maths.window_rope.zip(sizes.window) {
            let is_full = |layer: usize| self.architecture.window(layer).is_none();
            let period = (0..sizes.layers).find(|&layer| is_full(layer)).unwrap_or(sizes.layers) + 1;
            if local.scaling != Scaling::None
                || (0..sizes.layers).any(|layer| is_full(layer) != (layer + 1).is_multiple_of(period))
            {
                return refuse("`layer_types` that do not repeat, or scaled positions in its sliding layers");
            }
            metadata.add(&key("attention.sliding_window"), window.min(i32::MAX as usize) as u32);
            metadata.add(&key("attention.sliding_window_pattern"), period as u32);
            metadata.add(&key("rope.freq_base_swa"), local.theta as f32);
        }
        Ok(metadata)
    }

    /// Llama 3's scaling is a tensor: what each pair's frequency is divided by.
    pub fn rope_factors(self) -> Option<Vec<f32>> {
        let rope = self.architecture.maths().rope.filter(|rope| matches!(rope.scaling, Scaling::Llama3 { .. }))?;
        Some((0..self.architecture.dimensions().head_size / 2).map(|pair| rope.slowing(pair) as f32).collect())
    }

    pub fn tensor_name(self, spec: &TensorSpec) -> String {
        let module = match spec.slot {
            Slot::Embedding => "token_embd",
            Slot::Positions => "position_embd",
            Slot::FinalNorm | Slot::FinalNormBias => "output_norm",
            Slot::Head => "output",
            Slot::Layer(_, LayerSlot::AttentionNorm | LayerSlot::AttentionNormBias) => "attn_norm",
            Slot::Layer(_, LayerSlot::QueryNorm) => "attn_q_norm",
            Slot::Layer(_, LayerSlot::KeyNorm) => "attn_k_norm",
            Slot::Layer(_, LayerSlot::AttentionOutputNorm) => "post_attention_norm",
            Slot::Layer(_, LayerSlot::MlpNorm | LayerSlot::MlpNormBias) => "ffn_norm",
            Slot::Layer(_, LayerSlot::MlpOutputNorm) => "post_ffw_norm",
            Slot::Layer(_, LayerSlot::Weight(projection) | LayerSlot::Bias(projection)) => match projection {
                Projection::Query => "attn_q",
                Projection::Key => "attn_k",
                Projection::Value => "attn_v",
                Projection::QueryKeyValue => "attn_qkv",
                Projection::Output => "attn_output",
                Projection::Gate => "ffn_gate",
                Projection::Up => "ffn_up",
                Projection::Down => "ffn_down",
            },
            Slot::Layer(_, LayerSlot::Other) | Slot::Other => unreachable!("a decoder's tensors have slots"),
        };
        let layer = spec.layer().map(|layer| format!("blk.{layer}.")).unwrap_or_default();
        format!("{layer}{module}{}", &spec.name[spec.module().len()..])
    }

    /// Whether its outputs are reordered, as llama.cpp's Llama turns neighbours together and not a head's halves.
    pub fn is_interleaved(self, spec: &TensorSpec) -> bool {
        let Slot::Layer(_, LayerSlot::Weight(projection) | LayerSlot::Bias(projection)) = spec.slot else {
            return false;
        };
        self.name == "llama" && matches!(projection, Projection::Query | Projection::Key)
    }

    /// The output in transformers' order that comes at `index` in llama.cpp's.
    pub fn source_of(self, index: usize) -> usize {
        let size = self.architecture.dimensions().head_size;
        index - index % size + index % 2 * (size / 2) + index % size / 2
    }

    /// What to add to a tensor's values, and then multiply them by.
    pub fn adjustment(self, spec: &TensorSpec) -> Option<(f32, f32)> {
        let sizes = self.architecture.dimensions();
        let assumed = if sizes.layers == LARGEST_GEMMA_LAYERS { sizes.hidden / sizes.heads } else { sizes.head_size };
        // llama.cpp has no setting for the scores' scale, so the queries' norm makes up the difference.
        let factor = match spec.slot {
            Slot::Layer(_, LayerSlot::QueryNorm) => self.architecture.maths().attention_scale * (assumed as f32).sqrt(),
            _ => 1.0,
        };
        (self.name == "gemma3" && spec.shape.len() == 1).then_some((1.0, factor))
    }
}
