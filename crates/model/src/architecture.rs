use std::path::Path;

use serde_json::{Map, Value, json};
use tightfit_quant_core::{Format, Scheme};

use crate::config::Fields;
use crate::family::{FAMILIES, Family};
use crate::rope::Rope;
use crate::{Error, LayerSlot, Projection, Slot, quantized};

const MAX_WIDTH: usize = 1 << 20;

/// A decoder's sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dimensions {
    /// Tokens in the vocabulary.
    pub vocabulary: usize,
    /// Width of the residual stream.
    pub hidden: usize,
    /// Width inside the MLP.
    pub intermediate: usize,
    /// Decoder layers.
    pub layers: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// Width of one head.
    pub head_size: usize,
}

impl Dimensions {
    /// Rows and columns of a projection's weight: its outputs and inputs.
    pub fn shape_of(&self, projection: Projection) -> [usize; 2] {
        match projection {
            Projection::Query => [self.heads * self.head_size, self.hidden],
            Projection::Key | Projection::Value => [self.kv_heads * self.head_size, self.hidden],
            Projection::Output => [self.hidden, self.heads * self.head_size],
            Projection::Gate | Projection::Up => [self.intermediate, self.hidden],
            Projection::Down => [self.hidden, self.intermediate],
        }
    }

    fn read(config: Fields<'_>) -> Result<Self, Error> {
        let count = |field, max| config.required(field, |config, field| config.count(field, max));
        let (hidden, heads) = (count("hidden_size", MAX_WIDTH)?, count("num_attention_heads", 1024)?);
        let kv_heads = config.count("num_key_value_heads", heads)?.unwrap_or(heads);
        if heads % kv_heads != 0 {
            return Err(config.error("num_key_value_heads", format!("must divide the {heads} attention heads")));
        }
        let head_size = config.count("head_dim", 1024)?.unwrap_or(hidden / heads);
        if head_size == 0 || head_size % 2 != 0 {
            return Err(config.error("head_dim", format!("is {head_size}, but rotary positions need an even size")));
        }
        let (vocabulary, intermediate) = (count("vocab_size", 1 << 24)?, count("intermediate_size", MAX_WIDTH)?);
        Ok(Self {
            vocabulary,
            hidden,
            intermediate,
            layers: count("num_hidden_layers", 1024)?,
            heads,
            kv_heads,
            head_size,
        })
    }
}

/// One tensor of a model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorSpec {
    /// Its place.
    pub slot: Slot,
    /// Its name in a checkpoint.
    pub name: String,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// Its format in the checkpoint, or, before one is opened, the format that the config names.
    pub stored: Format,
    pub(crate) extra_bytes: usize,
}

impl TensorSpec {
    /// The path of the module that holds it, such as `model.layers.0.mlp.up_proj`.
    pub fn module(&self) -> &str {
        self.name.rsplit_once('.').map_or(&self.name, |(module, _)| module)
    }

    /// The number of values.
    pub fn parameters(&self) -> usize {
        self.shape.iter().product()
    }

    /// Rows and columns. A vector is one row.
    pub fn matrix_shape(&self) -> (usize, usize) {
        let columns = self.shape.last().copied().unwrap_or(1);
        (self.parameters() / columns.max(1), columns)
    }

    /// Whether it is the weight of a decoder layer's projection: what is quantized, and what adapters go on.
    pub fn is_projection(&self) -> bool {
        matches!(self.slot, Slot::Layer(_, LayerSlot::Weight(_)))
    }
}

/// Everything about a model but the values of its weights.
#[derive(Clone, Debug)]
pub struct Architecture {
    family: &'static Family,
    dimensions: Dimensions,
    epsilon: f32,
    rope: Rope,
    max_positions: Option<usize>,
    pub(crate) tensors: Vec<TensorSpec>,
}

impl Architecture {
    /// Reads a `config.json`. A field that would change the maths is honoured, or refused by name.
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::from_config(&tightfit_store::read_json(path)?, path)
    }

    /// Like [`read`](Self::read), for a parsed config. `path` names it in errors.
    pub fn from_config(config: &Map<String, Value>, path: &Path) -> Result<Self, Error> {
        let config = Fields { path, parent: None, map: config };
        let model_type = config.required("model_type", Fields::text)?;
        let family = FAMILIES.iter().find(|family| family.model_type == model_type).ok_or_else(|| {
            let supported = FAMILIES.iter().map(|family| family.model_type).collect::<Vec<_>>().join(", ");
            let advice = "Choose a model of a supported type, such as HuggingFaceTB/SmolLM2-135M-Instruct";
            config.error(
                "model_type",
                format!("is \"{model_type}\", which is not supported (only {supported}). {advice}"),
            )
        })?;
        config.only("hidden_act", json!("silu"))?;
        config.only("attention_dropout", json!(0.0))?;
        config.only("rope_interleaved", json!(false))?;
        let mut architecture = Self {
            family,
            dimensions: Dimensions::read(config)?,
            epsilon: config.positive("rms_norm_eps")?.unwrap_or(family.default_epsilon) as f32,
            rope: Rope::read(config)?,
            max_positions: config.count("max_position_embeddings", usize::MAX)?,
            tensors: Vec::new(),
        };
        architecture.list_tensors(config)?;
        Ok(architecture)
    }

    fn list_tensors(&mut self, config: Fields<'_>) -> Result<(), Error> {
        // With no type named, the widest keeps a plan from being under.
        let stored = match config.text("dtype")?.or(config.text("torch_dtype")?) {
            Some("bfloat16") => Format::Bf16,
            Some("float16") => Format::F16,
            _ => Format::F32,
        };
        let attention_bias = config.flag("attention_bias")?.unwrap_or(false);
        let mlp_bias = config.flag("mlp_bias")?.unwrap_or(false);
        let mut slots = vec![Slot::Embedding];
        for layer in 0..self.dimensions.layers {
            slots.extend([LayerSlot::AttentionNorm, LayerSlot::MlpNorm].map(|slot| Slot::Layer(layer, slot)));
            for &projection in Projection::ALL {
                slots.push(Slot::Layer(layer, LayerSlot::Weight(projection)));
                if if projection.is_in_mlp() { mlp_bias } else { attention_bias } {
                    slots.push(Slot::Layer(layer, LayerSlot::Bias(projection)));
                }
            }
        }
        slots.push(Slot::FinalNorm);
        if !config.flag("tie_word_embeddings")?.unwrap_or(self.family.tied_by_default) {
            slots.push(Slot::Head);
        }
        self.tensors = slots.into_iter().map(|slot| self.spec(slot, stored)).collect();
        if let Some(scheme) = quantized::configured(config)? {
            self.tensors.iter_mut().filter(|spec| spec.is_projection()).for_each(|spec| spec.stored = scheme.into());
        }
        Ok(())
    }

    pub(crate) fn spec(&self, slot: Slot, stored: Format) -> TensorSpec {
        let sizes = &self.dimensions;
        let (suffix, shape) = match slot {
            Slot::Embedding | Slot::Head => ("weight", vec![sizes.vocabulary, sizes.hidden]),
            Slot::Layer(_, LayerSlot::Weight(projection)) => ("weight", sizes.shape_of(projection).into()),
            Slot::Layer(_, LayerSlot::Bias(projection)) => ("bias", vec![sizes.shape_of(projection)[0]]),
            Slot::Layer(_, LayerSlot::AttentionNorm | LayerSlot::MlpNorm) | Slot::FinalNorm => {
                ("weight", vec![sizes.hidden])
            }
        };
        TensorSpec { slot, name: format!("{}.{suffix}", (self.family.module)(slot)), shape, stored, extra_bytes: 0 }
    }

    /// The config's `model_type`.
    pub fn family(&self) -> &'static str {
        self.family.model_type
    }

    /// Its sizes.
    pub fn dimensions(&self) -> &Dimensions {
        &self.dimensions
    }

    /// What its norms add to the mean square.
    pub fn norm_epsilon(&self) -> f32 {
        self.epsilon
    }

    /// Radians per position for each pair of a head. Pair `j` is dimensions `j` and `j + head_size / 2`.
    pub fn rope_frequencies(&self) -> impl Iterator<Item = f32> {
        (0..self.dimensions.head_size / 2).map(|index| self.rope.frequency(index, self.dimensions.head_size))
    }

    /// The longest sequence that it was made for, if the config says.
    pub fn max_positions(&self) -> Option<usize> {
        self.max_positions
    }

    /// Its tensors, from the embedding to the head.
    pub fn tensors(&self) -> &[TensorSpec] {
        &self.tensors
    }

    /// The slot of the output matrix: the embedding's, if they are tied.
    pub fn head_slot(&self) -> Slot {
        if self.tensors.last().is_some_and(|spec| spec.slot == Slot::Head) { Slot::Head } else { Slot::Embedding }
    }

    /// The scheme of its first quantized tensor, if it is stored quantized.
    pub fn quantization(&self) -> Option<Scheme> {
        self.tensors.iter().find_map(|spec| spec.stored.scheme())
    }

    /// The number of parameters. A tied head counts once.
    pub fn parameters(&self) -> usize {
        self.tensors.iter().map(TensorSpec::parameters).sum()
    }
}
