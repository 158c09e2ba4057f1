//! A model that tightfit's decoder can run.

use std::path::Path;

use serde_json::{Map, Value, json};
use tightfit_quant_core::Scheme;

use crate::config::{Fields, read_config};
use crate::family::Family;
use crate::outline::Builder;
use crate::rope::Rope;
use crate::{Error, Outline, Projection, Slot, TensorSpec, quantized};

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
}

/// Everything about a model but the values of its weights.
#[derive(Clone, Debug)]
pub struct Architecture {
    pub(crate) outline: Outline,
    dimensions: Dimensions,
    epsilon: f32,
    rope: Rope,
}

impl AsRef<Outline> for Architecture {
    fn as_ref(&self) -> &Outline {
        &self.outline
    }
}

impl Architecture {
    /// Reads a `config.json`. A field that would change the maths is honoured, or refused by name.
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::from_config(&read_config(path)?, path)
    }

    /// Like [`read`](Self::read), for a parsed config. `path` names it in errors.
    pub fn from_config(config: &Map<String, Value>, path: &Path) -> Result<Self, Error> {
        let config = Fields { path, parent: None, map: config };
        let model_type = config.required("model_type", Fields::text)?;
        if !Family::find(model_type).is_some_and(|family| family.runs) {
            let problem = format!(
                "is \"{model_type}\", but tightfit runs only {}, such as HuggingFaceTB/SmolLM2-135M-Instruct",
                Family::names(|family| family.runs)
            );
            return Err(config.error("model_type", problem));
        }
        config.only("hidden_act", json!("silu"))?;
        config.only("attention_dropout", json!(0.0))?;
        config.only("rope_interleaved", json!(false))?;
        config.only(quantized::MLX_FIELD, Value::Null)?;
        let (epsilon, rope) = (config.positive("rms_norm_eps")?.unwrap_or(1e-6) as f32, Rope::read(config)?);
        let (scheme, mut outline) = (quantized::configured(config)?, Builder::build(config)?);
        outline.store_as(scheme);
        let dimensions = *outline.dimensions().expect("a config describes a decoder");
        if dimensions.head_size % 2 != 0 {
            let problem = format!("is {}, but rotary positions need an even size", dimensions.head_size);
            return Err(config.error("head_dim", problem));
        }
        Ok(Self { outline, dimensions, epsilon, rope })
    }

    /// The config's `model_type`.
    pub fn family(&self) -> &'static str {
        self.outline.family()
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
        self.outline.max_positions()
    }

    /// Its tensors, from the embedding to the head.
    pub fn tensors(&self) -> &[TensorSpec] {
        self.outline.tensors()
    }

    /// The slot of the output matrix: the embedding's, if they are tied.
    pub fn head_slot(&self) -> Slot {
        self.outline.head_slot()
    }

    /// The scheme of its first quantized tensor, if it is stored quantized.
    pub fn quantization(&self) -> Option<Scheme> {
        self.outline.quantization()
    }

    /// The number of parameters. A tied head counts once.
    pub fn parameters(&self) -> usize {
        self.outline.parameters()
    }
}
