//! What a memory plan needs to know of a model, whether or not tightfit can run it.

mod bare;
mod builder;
mod catalog;
mod layer;

use std::path::Path;

use serde_json::{Map, Value};
use tightfit_quant_core::Scheme;

use crate::config::{Fields, read_config};
use crate::family::{FAMILIES, Family};
use crate::source::{SafetensorsFiles, has_weights};
use crate::{Architecture, CONFIG_FILE, Checkpoint, Dimensions, Error, Slot, TensorSpec, quantized};
pub(crate) use builder::Builder;

// With these limits, no product of a config's sizes overflows.
/// The most values in a vector.
pub(crate) const MAX_WIDTH: usize = 1 << 20;
/// The most layers or heads, and the most values in a head.
pub(crate) const MAX_COUNT: usize = 1 << 10;
const MAX_PARAMETERS: usize = 1 << 48;

/// The name of the output matrix, which is the same in every family.
pub(crate) const HEAD_NAME: &str = "lm_head.weight";

/// Families that have a config but are not transformers. They are outlined from their tensors alone.
const RECURRENT_FAMILIES: [&str; 4] = ["mamba", "mamba2", "falcon_mamba", "rwkv"];

/// The widths that decide the size of one layer's activations and cache. Each is a number of values for one token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LayerShape {
    /// The number of query heads, which is 0 in a layer without attention.
    pub heads: usize,
    /// The width of all heads' queries.
    pub queries: usize,
    /// The width of all heads' keys.
    pub keys: usize,
    /// The width of all heads' values.
    pub values: usize,
    /// The width of attention's result, before the output projection.
    pub attended: usize,
    /// The least that generation has to cache: the keys and values, or the latent vector that they are made from.
    pub cached: usize,
    /// The most tokens that attention looks back over, if the layer has a sliding window.
    pub window: Option<usize>,
    /// The widths of the inputs of all its norms, summed.
    pub normed: usize,
    /// The width inside the MLP, or inside all the experts that a token goes through.
    pub mlp: usize,
    /// Whether the MLP has a gate.
    pub is_gated: bool,
    /// The number of experts that a token is sent to.
    pub routed: usize,
    /// The size of a recurrent layer's state. This one is for a whole sequence, not for a token.
    pub state: usize,
}

/// A model's tensors and widths, which are all that a plan needs.
#[derive(Clone, Debug, Default)]
pub struct Outline {
    family: &'static str,
    pub(crate) tensors: Vec<TensorSpec>,
    layers: Vec<LayerShape>,
    dimensions: Option<Dimensions>,
    max_positions: Option<usize>,
    is_approximate: bool,
    notes: Vec<String>,
    obstacle: Option<String>,
}

impl Outline {
    /// Reads a `config.json` of any known family.
    ///
    /// # Errors
    /// If the file cannot be read, or as for [`from_config`](Self::from_config).
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::from_config(&read_config(path)?, path)
    }

    /// Like [`read`](Self::read), for a parsed config. `path` names it in errors.
    ///
    /// # Errors
    /// If the family is not known, or a field that decides a size is missing or out of range.
    pub fn from_config(config: &Map<String, Value>, path: &Path) -> Result<Self, Error> {
        // A model that tightfit cannot run can still be planned, and its outline keeps the reason.
        let obstacle = match Architecture::from_config(config, path) {
            Ok(architecture) => return Ok(architecture.outline),
            Err(Error::Config { field, problem, .. }) => format!("`{field}` {problem}"),
            Err(other) => return Err(other),
        };
        let config = Fields { path, parent: None, map: config };
        let mut outline = Builder::build(config)?;
        if let Some(approximation) = quantized::approximate_foreign(config)? {
            outline.store_as(approximation.scheme, config)?;
            outline.notes.push(approximation.note);
        } else {
            outline.store_as(quantized::configured(config)?, config)?;
        }
        outline.obstacle = Some(obstacle);
        Ok(outline)
    }

    /// Reads a model's folder. If its weights are there, their headers give each tensor's true format.
    ///
    /// # Errors
    /// If the folder has neither a config of a known family nor weights, a file is damaged, or the weights of a model
    /// that tightfit runs do not match its config.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let config_path = folder.join(CONFIG_FILE);
        if !has_weights(folder) {
            return Self::read(&config_path);
        }
        if !config_path.exists() {
            return Self::from_headers(&SafetensorsFiles::open(folder)?);
        }
        let config = read_config(&config_path)?;
        let model_type = config.get("model_type").and_then(Value::as_str);
        if model_type.is_some_and(|name| RECURRENT_FAMILIES.contains(&name)) {
            return Self::from_headers(&SafetensorsFiles::open(folder)?);
        }
        let mut outline = Self::from_config(&config, &config_path)?;
        if outline.obstacle.is_none() {
            return Ok(Checkpoint::open(folder)?.architecture().outline.clone());
        }
        outline.take_formats_from(&SafetensorsFiles::open(folder)?)?;
        Ok(outline)
    }

    /// Gives each tensor that `files` hold the format that it has there. The others keep the config's.
    fn take_formats_from(&mut self, files: &SafetensorsFiles) -> Result<(), Error> {
        for spec in &mut self.tensors {
            if let Some(weight) = quantized::find(files, spec)? {
                spec.set_stored(weight.stored());
            } else if let Some(format) = files.float_format(&spec.name) {
                spec.stored = format;
            }
        }
        Ok(())
    }

    /// Marks the projections as stored in `scheme`, except those that the config says were left in floats.
    pub(crate) fn store_as(&mut self, scheme: Option<Scheme>, config: Fields<'_>) -> Result<(), Error> {
        let Some(scheme) = scheme else { return Ok(()) };
        let skipped = quantized::SkippedModules::read(config)?;
        for spec in &mut self.tensors {
            if spec.is_projection() && !skipped.contains(spec.module()) {
                spec.stored = scheme.into();
            }
        }
        Ok(())
    }

    /// Refuses a model so large that sums over it could overflow.
    fn check_size(&self) -> Result<(), Error> {
        let parameters = |spec: &TensorSpec| spec.shape.iter().map(|&side| side as f64).product::<f64>();
        let total: f64 = self.tensors.iter().map(parameters).sum();
        if total > MAX_PARAMETERS as f64 {
            return Err(Error::Description(format!("a model of {total:.1e} parameters is too large to plan")));
        }
        Ok(())
    }

    /// The `model_type`s that a config may have.
    pub fn families() -> impl Iterator<Item = &'static str> {
        FAMILIES.iter().map(|family| family.model_type)
    }

    /// The config's `model_type`, or the kind of description that it came from if there was no config.
    pub fn family(&self) -> &'static str {
        self.family
    }

    /// Its tensors, from the embedding to the head.
    #[doc(hidden)]
    pub fn tensors(&self) -> &[TensorSpec] {
        &self.tensors
    }

    /// The widths of each layer.
    #[doc(hidden)]
    pub fn layers(&self) -> &[LayerShape] {
        &self.layers
    }

    /// The sizes of a dense decoder that is as wide as its widest layer, if it is a transformer.
    pub fn dimensions(&self) -> Option<&Dimensions> {
        self.dimensions.as_ref()
    }

    /// Whether it ends in logits over the vocabulary.
    #[doc(hidden)]
    pub fn has_head(&self) -> bool {
        Family::find(self.family).is_some_and(|family| family.has_head)
    }

    /// The slot of the output matrix: the embedding's, if they are tied.
    #[doc(hidden)]
    pub fn head_slot(&self) -> Slot {
        if self.tensors.last().is_some_and(|spec| spec.slot == Slot::Head) { Slot::Head } else { Slot::Embedding }
    }

    /// The longest sequence that it was made for, if the config says.
    pub fn max_positions(&self) -> Option<usize> {
        self.max_positions
    }

    /// The number of parameters. A tied head counts once.
    pub fn parameters(&self) -> usize {
        self.tensors.iter().map(TensorSpec::parameters).sum()
    }

    /// The scheme of its first quantized tensor, if it is stored quantized.
    pub fn quantization(&self) -> Option<Scheme> {
        self.tensors.iter().find_map(|spec| spec.stored.scheme())
    }

    /// Whether its shapes were guessed, or some are unknown.
    pub fn is_approximate(&self) -> bool {
        self.is_approximate
    }

    /// Sentences that say what was assumed or left out.
    pub fn notes(&self) -> &[String] {
        &self.notes
    }

    /// Why tightfit cannot run it, if it cannot.
    #[doc(hidden)]
    pub fn obstacle(&self) -> Option<&str> {
        self.obstacle.as_deref()
    }
}

impl AsRef<Outline> for Outline {
    fn as_ref(&self) -> &Outline {
        self
    }
}
