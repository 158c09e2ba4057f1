//! A model that tightfit's decoder can run.

use std::path::Path;

use serde_json::{Map, Value};
use tightfit_quant_core::{Format, Scheme};

use crate::config::{Fields, read_config};
use crate::family::Family;
use crate::layer_spec::SpecBuilder;
use crate::outline::{Builder, HEAD_NAME};
use crate::{Error, LayerSpec, Maths, NormSpec, Outline, Projection, Slot, TensorSpec, quantized};

/// A decoder's sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Dimensions {
    /// The number of tokens in the vocabulary.
    pub vocabulary: usize,
    /// The width of the residual stream.
    pub hidden: usize,
    /// The width inside the widest MLP.
    pub intermediate: usize,
    /// The number of decoder layers.
    pub layers: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key heads, and of value heads.
    pub kv_heads: usize,
    /// The width of one head.
    pub head_size: usize,
    /// Whether the MLP has a gate.
    pub is_gated: bool,
    /// Whether each head's queries and keys are normalised.
    pub has_head_norms: bool,
    /// Whether the outputs of attention and the MLP are normalised.
    pub has_output_norms: bool,
    /// The sliding window of the layers that have one.
    pub window: Option<usize>,
    /// The number of layers that have a sliding window.
    pub windowed_layers: usize,
    /// The number of sets of rotary frequencies: none, one, or two if layers with a window have their own.
    pub rotations: usize,
}

impl Dimensions {
    /// The shape of a projection's weight, which is `[outputs, inputs]`.
    pub(crate) fn shape_of(&self, projection: Projection) -> [usize; 2] {
        match projection {
            Projection::Query => [self.heads * self.head_size, self.hidden],
            Projection::Key | Projection::Value => [self.kv_heads * self.head_size, self.hidden],
            Projection::QueryKeyValue => [(self.heads + 2 * self.kv_heads) * self.head_size, self.hidden],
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
    maths: Maths,
    layers: Vec<LayerSpec>,
    final_norm: NormSpec,
}

impl AsRef<Outline> for Architecture {
    fn as_ref(&self) -> &Outline {
        &self.outline
    }
}

impl Architecture {
    /// Reads a `config.json`. A field that would change the maths is honoured, or refused by name.
    ///
    /// # Errors
    /// If the file cannot be read, or as [`from_config`](Self::from_config).
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::from_config(&read_config(path)?, path)
    }

    /// Like [`read`](Self::read), for a parsed config. `path` names it in errors.
    ///
    /// # Errors
    /// If tightfit does not run the config's family, or a field is missing, out of range or not supported.
    pub fn from_config(config: &Map<String, Value>, path: &Path) -> Result<Self, Error> {
        let config = Fields { path, parent: None, map: config };
        let model_type = config.required("model_type", Fields::text)?;
        let Some(family) = Family::find(model_type).filter(|family| family.style.is_some()) else {
            let problem = format!(
                "is \"{model_type}\", but tightfit runs only {}. HuggingFaceTB/SmolLM2-135M-Instruct is one of those",
                Family::names(|family| family.style.is_some())
            );
            return Err(config.error("model_type", problem));
        };
        config.only(quantized::MLX_FIELD, Value::Null)?;
        config.only("text_config", Value::Null)?;
        let scheme = quantized::configured(config)?;
        let mut outline = Builder::build(config)?;
        outline.store_as(scheme, config)?;
        let dimensions = *outline.dimensions().expect("a config describes a decoder");
        let mut fields = family.default_fields();
        fields.extend(config.map.clone());
        let maths = Maths::read(family, Fields { map: &fields, ..config }, dimensions.hidden, dimensions.head_size)?;
        let specs = SpecBuilder::new(outline.tensors(), &dimensions, &maths);
        let layers = specs.layers(&outline);
        let final_norm = specs.final_norm();
        Ok(Self { outline, dimensions, maths, layers, final_norm })
    }

    pub(crate) fn table_entry(&self) -> &'static Family {
        Family::find(self.family()).expect("it was built from this entry")
    }

    /// The head that some models store although their config ties it to the embedding. `None` if it is not tied.
    pub(crate) fn spare_head(&self) -> Option<TensorSpec> {
        let is_tied = self.head_slot() != Slot::Head;
        is_tied.then(|| TensorSpec::plain(Slot::Head, HEAD_NAME.into(), &self.tensors()[0].shape, Format::F32))
    }

    /// The config's `model_type`.
    pub fn family(&self) -> &'static str {
        self.outline.family()
    }

    /// Its sizes.
    pub fn dimensions(&self) -> &Dimensions {
        &self.dimensions
    }

    /// Its constants and choices of function.
    #[doc(hidden)]
    pub fn maths(&self) -> &Maths {
        &self.maths
    }

    /// The description of each layer, from the first to the last.
    #[doc(hidden)]
    pub fn layers(&self) -> &[LayerSpec] {
        &self.layers
    }

    /// The norm between the last layer and the head.
    #[doc(hidden)]
    pub fn final_norm(&self) -> &NormSpec {
        &self.final_norm
    }

    /// The most tokens that a query in this layer sees, its own included, if the layer has a sliding window.
    #[doc(hidden)]
    pub fn window(&self, layer: usize) -> Option<usize> {
        self.outline.layers().get(layer)?.window
    }

    /// The most tokens that it can run, if its positions are learned.
    #[doc(hidden)]
    pub fn position_limit(&self) -> Option<usize> {
        if self.maths.rope.is_some() { None } else { self.max_positions() }
    }

    /// The longest sequence that it was made for, if the config says.
    pub fn max_positions(&self) -> Option<usize> {
        self.outline.max_positions()
    }

    /// Its tensors, from the embedding to the head.
    #[doc(hidden)]
    pub fn tensors(&self) -> &[TensorSpec] {
        self.outline.tensors()
    }

    /// The slot of the output matrix: the embedding's, if they are tied.
    #[doc(hidden)]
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

#[test]
fn every_tensor_of_a_model_that_can_run_has_a_slot() {
    let mut families = std::collections::BTreeSet::new();
    for id in Outline::built_in_ids() {
        let (_, config) = Outline::built_in_config(id).unwrap();
        let Ok(architecture) = Architecture::from_config(&config, Path::new(id)) else { continue };
        families.insert(architecture.family());
        for spec in architecture.tensors() {
            let has_no_slot = matches!(spec.slot, Slot::Other | Slot::Layer(_, crate::LayerSlot::Other));
            assert!(!has_no_slot, "{id}: {}", spec.name);
        }
    }
    assert!(families.len() >= 5, "{families:?}");
}
