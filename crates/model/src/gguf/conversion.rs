//! What llama.cpp calls a model's tensors and settings, and where its maths differ from transformers'.

use super::GgufMetadata;
use crate::rope::Scaling;
use crate::{Activation, Architecture, Error, LayerSlot, Projection, Rope, Slot, TensorSpec};

/// For the Gemma 3 with this many layers, llama.cpp scales attention's scores by `hidden / heads`, not the head size.
const LARGEST_GEMMA_LAYERS: usize = 62;
/// The context length to write for a model whose config gives none.
const DEFAULT_CONTEXT: usize = 2048;

/// Converts one model from transformers' conventions to llama.cpp's.
#[derive(Clone, Copy, Debug)]
pub(super) struct Conversion<'a> {
    architecture: &'a Architecture,
    /// llama.cpp's name for the family.
    pub family: &'static str,
}

fn refuse<T>(what: impl std::fmt::Display) -> Result<T, Error> {
    Err(Error::Description(format!("llama.cpp cannot run this model as it is, since it has {what}. Export it merged")))
}

/// A number of tokens, limited to what llama.cpp can hold.
fn clamp_tokens(tokens: usize) -> u32 {
    tokens.min(i32::MAX as usize) as u32
}

impl<'a> Conversion<'a> {
    /// Refuses a model with an activation or a bias that llama.cpp's version of its family lacks.
    pub fn new(architecture: &'a Architecture) -> Result<Self, Error> {
        let family = match architecture.family() {
            "llama" | "mistral" => "llama",
            "gemma3_text" => "gemma3",
            same @ ("qwen2" | "qwen3" | "gpt2") => same,
            other => return refuse(format!("the model_type \"{other}\", for which tightfit writes no GGUF")),
        };
        let activation = if matches!(family, "gemma3" | "gpt2") { Activation::Gelu } else { Activation::Silu };
        if architecture.maths().activation != activation {
            return refuse("an activation that is unusual for its family");
        }
        let is_bias = |spec: &&TensorSpec| matches!(spec.slot, Slot::Layer(_, LayerSlot::Bias(_)));
        if matches!(family, "gemma3" | "qwen3")
            && let Some(bias) = architecture.tensors().iter().find(is_bias)
        {
            return refuse(format!("the bias `{}`", bias.name));
        }
        Ok(Self { architecture, family })
    }

    /// The model's sliding window, if llama.cpp ignores it. Its results are then right only for that many tokens.
    pub fn ignored_window(self) -> Option<usize> {
        if self.family == "gemma3" {
            return None;
        }
        let longest = self.architecture.max_positions().unwrap_or(usize::MAX);
        self.architecture.dimensions().window.filter(|&window| window < longest)
    }

    /// The key of one of the family's settings.
    fn key(self, field: &str) -> String {
        format!("{}.{field}", self.family)
    }

    /// The model's sizes and constants. It fails if llama.cpp has no way to express one.
    pub fn settings(self) -> Result<GgufMetadata, Error> {
        let sizes = self.architecture.dimensions();
        let maths = self.architecture.maths();
        let context = self.ignored_window().or(self.architecture.max_positions()).unwrap_or(DEFAULT_CONTEXT);
        let mut metadata = GgufMetadata::default();
        metadata.add(&self.key("vocab_size"), sizes.vocabulary as u32);
        metadata.add(&self.key("context_length"), clamp_tokens(context));
        metadata.add(&self.key("embedding_length"), sizes.hidden as u32);
        metadata.add(&self.key("feed_forward_length"), sizes.intermediate as u32);
        metadata.add(&self.key("block_count"), sizes.layers as u32);
        metadata.add(&self.key("attention.head_count"), sizes.heads as u32);
        metadata.add(&self.key("attention.head_count_kv"), sizes.kv_heads as u32);
        metadata.add(&self.key("attention.key_length"), sizes.head_size as u32);
        metadata.add(&self.key("attention.value_length"), sizes.head_size as u32);

        let Some(rope) = maths.rope else {
            // The one family without rotary positions is GPT-2, which has layer norms.
            metadata.add(&self.key("attention.layer_norm_epsilon"), maths.epsilon);
            return Ok(metadata);
        };
        metadata.add(&self.key("attention.layer_norm_rms_epsilon"), maths.epsilon);
        self.add_rope(&mut metadata, rope)?;
        if let Some(window_rope) = maths.window_rope
            && let Some(window) = sizes.window
        {
            self.add_sliding_window(&mut metadata, window, window_rope)?;
        }
        Ok(metadata)
    }

    fn add_rope(self, metadata: &mut GgufMetadata, rope: Rope) -> Result<(), Error> {
        metadata.add(&self.key("rope.dimension_count"), self.architecture.dimensions().head_size as u32);
        metadata.add(&self.key("rope.freq_base"), rope.theta as f32);
        match rope.scaling {
            Scaling::None => {}
            // This scaling is stored as the tensor of `rope_factors`.
            Scaling::Llama3 { .. } if self.family == "llama" => {}
            Scaling::Linear { factor } => {
                metadata.add(&self.key("rope.scaling.type"), "linear");
                metadata.add(&self.key("rope.scaling.factor"), factor as f32);
            }
            Scaling::Yarn { factor, beta_fast: 32.0, beta_slow: 1.0, original_positions, gain: None } => {
                metadata.add(&self.key("rope.scaling.original_context_length"), original_positions as u32);
                metadata.add(&self.key("rope.scaling.type"), "yarn");
                metadata.add(&self.key("rope.scaling.factor"), factor as f32);
            }
            _ => return refuse("unusual `rope_scaling` settings"),
        }
        Ok(())
    }

    fn add_sliding_window(self, metadata: &mut GgufMetadata, window: usize, rope: Rope) -> Result<(), Error> {
        // llama.cpp can express only a fixed period, in which the last layer has full attention.
        let layers = self.architecture.dimensions().layers;
        let is_full = |layer: usize| self.architecture.window(layer).is_none();
        let period = (0..layers).find(|&layer| is_full(layer)).unwrap_or(layers) + 1;
        let repeats = (0..layers).all(|layer| is_full(layer) == (layer + 1).is_multiple_of(period));
        if !repeats || rope.scaling != Scaling::None {
            return refuse("`layer_types` that do not repeat, or scaled positions in its sliding layers");
        }
        metadata.add(&self.key("attention.sliding_window"), clamp_tokens(window));
        metadata.add(&self.key("attention.sliding_window_pattern"), period as u32);
        metadata.add(&self.key("rope.freq_base_swa"), rope.theta as f32);
        Ok(())
    }

    /// What each pair's frequency is divided by, if the model has Llama 3's scaling. llama.cpp takes that as a tensor.
    pub fn rope_factors(self) -> Option<Vec<f32>> {
        let rope = self.architecture.maths().rope?;
        let Scaling::Llama3 { .. } = rope.scaling else { return None };
        let pairs = self.architecture.dimensions().head_size / 2;
        Some((0..pairs).map(|pair| rope.divisor(pair) as f32).collect())
    }

    /// llama.cpp's name for a tensor, such as `blk.0.attn_q.weight`.
    pub fn tensor_name(self, spec: &TensorSpec) -> String {
        let module = match spec.slot {
            Slot::Embedding => "token_embd".into(),
            Slot::Positions => "position_embd".into(),
            Slot::FinalNorm | Slot::FinalNormBias => "output_norm".into(),
            Slot::Head => "output".into(),
            Slot::Layer(layer, slot) => format!("blk.{layer}.{}", layer_module(slot)),
            Slot::Other => unreachable!("a decoder's tensors have slots"),
        };
        let weight_or_bias = &spec.name[spec.module().len()..];
        module + weight_or_bias
    }

    /// Whether a tensor's rows are reordered. llama.cpp's Llama rotates neighbouring dimensions together, where
    /// transformers' rotates one from each half of a head.
    pub fn is_interleaved(self, spec: &TensorSpec) -> bool {
        let Slot::Layer(_, LayerSlot::Weight(projection) | LayerSlot::Bias(projection)) = spec.slot else {
            return false;
        };
        self.family == "llama" && matches!(projection, Projection::Query | Projection::Key)
    }

    /// The row of a tensor, in transformers' order, that comes at `row` in llama.cpp's.
    pub fn original_row(self, spec: &TensorSpec, row: usize) -> usize {
        if !self.is_interleaved(spec) {
            return row;
        }
        let head_size = self.architecture.dimensions().head_size;
        let head = row / head_size;
        let pair = row % head_size / 2;
        let half = row % 2;
        head * head_size + half * (head_size / 2) + pair
    }

    /// Changes some of a tensor's values into those that llama.cpp expects. Only Gemma 3's norms differ.
    pub fn adjust(self, spec: &TensorSpec, values: &mut [f32]) {
        if self.family != "gemma3" || !spec.is_vector() {
            return;
        }
        // llama.cpp has no setting for the scale of attention's scores, so the queries' norm makes up the difference.
        let mut factor = 1.0;
        if let Slot::Layer(_, LayerSlot::QueryNorm) = spec.slot {
            let sizes = self.architecture.dimensions();
            let is_largest = sizes.layers == LARGEST_GEMMA_LAYERS;
            let assumed_size = if is_largest { sizes.hidden / sizes.heads } else { sizes.head_size };
            factor = self.architecture.maths().attention_scale * (assumed_size as f32).sqrt();
        }
        // Gemma's norms multiply by one plus their weight, and llama.cpp stores that sum.
        for value in values {
            *value = (*value + 1.0) * factor;
        }
    }
}

fn layer_module(slot: LayerSlot) -> &'static str {
    match slot {
        LayerSlot::AttentionNorm | LayerSlot::AttentionNormBias => "attn_norm",
        LayerSlot::QueryNorm => "attn_q_norm",
        LayerSlot::KeyNorm => "attn_k_norm",
        LayerSlot::AttentionOutputNorm => "post_attention_norm",
        LayerSlot::MlpNorm | LayerSlot::MlpNormBias => "ffn_norm",
        LayerSlot::MlpOutputNorm => "post_ffw_norm",
        LayerSlot::Weight(projection) | LayerSlot::Bias(projection) => match projection {
            Projection::Query => "attn_q",
            Projection::Key => "attn_k",
            Projection::Value => "attn_v",
            Projection::QueryKeyValue => "attn_qkv",
            Projection::Output => "attn_output",
            Projection::Gate => "ffn_gate",
            Projection::Up => "ffn_up",
            Projection::Down => "ffn_down",
        },
        LayerSlot::Other => unreachable!("a decoder's tensors have slots"),
    }
}
