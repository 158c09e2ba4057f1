//! What a memory plan needs to know of a model, whether or not tightfit can run it.

mod bare;
mod builder;
mod catalog;
mod layer;
mod recurrent;

use std::path::Path;

use serde_json::{Map, Value};
use tightfit_quant_core::{BlockType, Scheme};

use crate::config::{Fields, read_config};
use crate::family::Family;
use crate::source::{SafetensorsFiles, has_weights};
use crate::{Architecture, CONFIG_FILE, Checkpoint, Dimensions, Error, Slot, TableChanges, TensorSpec, quantized};
pub(crate) use builder::{Builder, TextModel};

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
    /// Whether its attention goes without the rotary positions that other layers have.
    pub is_unrotated: bool,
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
    pub(crate) dimensions: Option<Dimensions>,
    has_head: bool,
    /// What has been done to its embedding and its head.
    pub(crate) tables: TableChanges,
    max_positions: Option<usize>,
    is_approximate: bool,
    notes: Vec<String>,
    obstacle: Option<String>,
    /// The model as tightfit runs it, if it has an image encoder too, or experts that other runtimes stack.
    text_model: Option<Box<Outline>>,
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
        let (text_model, obstacle) = match Architecture::from_config(config, path) {
            Ok(architecture) if architecture.wrapper.is_none() && architecture.dimensions().experts.is_none() => {
                return Ok(architecture.outline);
            }
            Ok(architecture) => (Some(architecture.outline.into()), None),
            Err(Error::Config { field, problem, .. }) => (None, Some(format!("`{field}` {problem}"))),
            Err(other) => return Err(other),
        };
        let config = Fields { path, parent: None, map: config };
        let mut outline = Builder::build(&TextModel::identify(config)?, false)?;
        if let Some(approximation) = quantized::approximate_foreign(config)? {
            outline.store_as(approximation.scheme, config)?;
            outline.notes.push(approximation.note);
        } else {
            outline.store_as(quantized::configured(config)?, config)?;
        }
        Ok(Self { obstacle, text_model, ..outline })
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
            let runnable = Checkpoint::open(folder)?.architecture().outline.clone();
            let Some(text_model) = &mut outline.text_model else { return Ok(runnable) };
            **text_model = runnable;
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
        Family::model_types()
    }

    /// The config's `model_type`, or the kind of description that it came from if there was no config.
    pub fn family(&self) -> &'static str {
        self.family
    }

    /// The part that tightfit's own runtime loads, which is all but any image encoder.
    pub fn text_model(&self) -> &Self {
        self.text_model.as_deref().unwrap_or(self)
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
        self.has_head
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

    /// The scheme of its first tensor that is stored in one.
    pub fn quantization(&self) -> Option<Scheme> {
        self.tensors.iter().find_map(|spec| spec.stored.scheme())
    }

    /// The type of block that most of its weights have, if it is a quantized GGUF file.
    pub fn block_type(&self) -> Option<BlockType> {
        let weights_in = |block_type: &BlockType| -> usize {
            let own = self.tensors.iter().filter(|spec| spec.stored.block_type() == Some(*block_type));
            own.map(|spec| if spec.is_projection() { spec.parameters() } else { 1 }).sum()
        };
        BlockType::ALL.iter().copied().max_by_key(weights_in).filter(|commonest| weights_in(commonest) > 0)
    }

    /// Whether it is stored quantized, in a scheme or in blocks.
    pub fn is_quantized(&self) -> bool {
        self.tensors.iter().any(|spec| !spec.stored.is_float())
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
