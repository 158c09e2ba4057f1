//! A model that tightfit's decoder can run.

use std::path::Path;

use serde_json::{Map, Value};
use tightfit_quant_core::{Format, Scheme};

use crate::config::{Fields, read_config};
use crate::family::{Family, Wrapper};
use crate::layer_spec::SpecBuilder;
use crate::outline::{Builder, HEAD_NAME, TextModel};
use crate::{
    Dimensions, Error, LayerInputsSpec, LayerSpec, Maths, NormSpec, Outline, Rope, Slot, Slots, TensorSpec, quantized,
};

/// Everything about a model but the values of its weights.
#[derive(Clone, Debug)]
pub struct Architecture {
    pub(crate) outline: Outline,
    pub(crate) text_family: Family,
    pub(crate) wrapper: Option<&'static Wrapper>,
    pub(crate) dimensions: Dimensions,
    maths: Maths,
    layers: Vec<LayerSpec>,
    layer_inputs: Option<LayerInputsSpec>,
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
        if !Family::runs(model_type) {
            let problem = format!(
                "is \"{model_type}\", but tightfit runs only {}. HuggingFaceTB/SmolLM2-135M-Instruct is one of those",
                Vec::from_iter(Family::model_types().filter(|name| Family::runs(name))).join(", ")
            );
            return Err(config.error("model_type", problem));
        }
        config.only(quantized::MLX_FIELD, Value::Null)?;
        if Wrapper::find(model_type).is_none() {
            config.only("text_config", Value::Null)?;
        }
        let scheme = quantized::configured(config)?;
        let model = TextModel::identify(config)?;
        let mut outline = Builder::build(&model, true)?;
        outline.store_as(scheme, config)?;
        let mut dimensions = *outline.dimensions().expect("a config describes a decoder");
        let maths = Maths::read(&model.family, model.config(), &dimensions)?;
        dimensions.rotations += usize::from(maths.query_rope.is_some());
        dimensions.rotated_size = maths.rope.as_ref().map_or(0, Rope::size);
        outline.dimensions = Some(dimensions);

        let specs = SpecBuilder::new(outline.tensors(), &dimensions, &maths);
        let layers = specs.layers(&outline);
        let final_norm = specs.final_norm();
        let layer_inputs = specs.layer_inputs();
        Ok(Self {
            outline,
            layer_inputs,
            text_family: model.family,
            wrapper: model.wrapper,
            dimensions,
            maths,
            layers,
            final_norm,
        })
    }

    /// Our name for a module of an adapter. A text model has other names beside an image encoder than it has alone, and a GGUF
    /// file does not say which of the two it was made from.
    #[doc(hidden)]
    pub fn own_module_name(&self, name: &str) -> String {
        const STARTS: [&str; 3] = ["model.language_model.", "language_model.model.", "model."];
        let own_start = self.text_family.prefix;
        match STARTS.iter().find_map(|start| name.strip_prefix(start)) {
            Some(rest) if STARTS.contains(&own_start) && !self.leaves_out(name) => format!("{own_start}{rest}"),
            _ => name.strip_prefix("language_model.").unwrap_or(name).into(),
        }
    }

    /// Whether a module of this name lies outside the text model.
    #[doc(hidden)]
    pub fn leaves_out(&self, module: &str) -> bool {
        self.wrapper.is_some_and(|wrapper| wrapper.leaves_out(module))
    }

    /// Whether a tensor of this name would give keys or values to a layer that borrows those. Some checkpoints have them.
    pub(crate) fn is_unused_by_borrower(&self, name: &str) -> bool {
        let Some((start, module)) = name.split_once(".self_attn.") else { return false };
        let layer = start.rsplit('.').next().and_then(|number| number.parse().ok());
        let borrows =
            layer.is_some_and(|layer| layer < self.layers.len() && self.dimensions.lender_of(layer).is_some());
        borrows && ["k_proj.", "v_proj.", "k_norm."].iter().any(|unused| module.starts_with(unused))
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

    /// How the layers' own inputs are made, if they have any.
    #[doc(hidden)]
    pub fn layer_inputs(&self) -> Option<&LayerInputsSpec> {
        self.layer_inputs.as_ref()
    }

    /// The tensors that can take adapters, in the order of their slots, which every list of adapters has.
    #[doc(hidden)]
    pub fn adaptable(&self) -> Vec<&TensorSpec> {
        let mut specs = Slots::new(self);
        for spec in self.tensors().iter().filter(|spec| spec.adapter_sides.is_some()) {
            specs.insert(spec.slot, spec);
        }
        specs.values().copied().collect()
    }

    /// The norm between the last layer and the head.
    #[doc(hidden)]
    pub fn final_norm(&self) -> &NormSpec {
        &self.final_norm
    }

    /// The most tokens that it can run, if its positions are learned, or would all change beyond that many.
    #[doc(hidden)]
    pub fn position_limit(&self) -> Option<usize> {
        self.maths.rope.as_ref().map_or(self.max_positions(), Rope::position_limit)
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

    /// The scheme of its first tensor that is stored in one.
    pub fn quantization(&self) -> Option<Scheme> {
        self.outline.quantization()
    }

    /// Whether it is stored quantized, in a scheme or in llama.cpp's blocks.
    pub fn is_quantized(&self) -> bool {
        self.outline.is_quantized()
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
