//! A model as far as memory goes, whether or not tightfit can run it.

mod bare;
mod builder;
mod catalog;
mod layer;

use std::path::Path;

use serde_json::{Map, Value};
use tightfit_quant_core::Scheme;

use crate::config::{Fields, read_config};
use crate::family::{FAMILIES, Family};
use crate::files::{Files, has_weights};
use crate::{Architecture, CONFIG_FILE, Checkpoint, Dimensions, Error, Slot, TensorSpec, quantized};
pub(crate) use builder::Builder;

/// With these limits, no product of a config's sizes overflows.
pub(crate) const MAX_WIDTH: usize = 1 << 20;
pub(crate) const MAX_COUNT: usize = 1 << 10;
const MAX_PARAMETERS: usize = 1 << 48;

pub(crate) const HEAD: &str = "lm_head.weight";

/// Families that have a config but are no transformers.
const RECURRENT: [&str; 4] = ["mamba", "mamba2", "falcon_mamba", "rwkv"];

/// The widths that decide one layer's activations and cache, in values for each token.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct LayerShape {
    /// Query heads; 0 in a layer without attention.
    pub heads: usize,
    /// All heads' queries.
    pub queries: usize,
    /// All heads' keys.
    pub keys: usize,
    /// All heads' values.
    pub values: usize,
    /// Attention's output.
    pub attended: usize,
    /// The least that generation has to cache: the keys and values, or the latent vector behind them.
    pub cached: usize,
    /// The most tokens that attention looks back over.
    pub window: Option<usize>,
    /// The inputs of all its norms.
    pub normed: usize,
    /// Inside the MLP, or inside all the experts that a token meets.
    pub mlp: usize,
    /// Whether the MLP has a gate.
    pub is_gated: bool,
    /// Experts that a token is sent to.
    pub routed: usize,
    /// A recurrent layer's state, for each sequence rather than each token.
    pub state: usize,
}

/// A model's tensors and widths: all that a plan needs.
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
    pub fn read(path: &Path) -> Result<Self, Error> {
        Self::from_config(&read_config(path)?, path)
    }

    /// Like [`read`](Self::read), for a parsed config. `path` names it in errors.
    pub fn from_config(config: &Map<String, Value>, path: &Path) -> Result<Self, Error> {
        let obstacle = match Architecture::from_config(config, path) {
            Ok(architecture) => return Ok(architecture.outline),
            Err(Error::Config { field, problem, .. }) => format!("`{field}` {problem}"),
            Err(other) => return Err(other),
        };
        let config = Fields { path, parent: None, map: config };
        let mut outline = Builder::build(config)?;
        if let Some((scheme, note)) = quantized::foreign(config)? {
            outline.store_as(scheme, config)?;
            outline.notes.push(note);
        } else {
            outline.store_as(quantized::configured(config)?, config)?;
        }
        Ok(Self { obstacle: Some(obstacle), ..outline })
    }

    /// Reads a model's folder. Weights that are there give each tensor's true format; no value is read.
    pub fn open(folder: &Path) -> Result<Self, Error> {
        let (path, has_weights) = (folder.join(CONFIG_FILE), has_weights(folder));
        if has_weights && !path.exists() {
            return Self::from_headers(&Files::open(folder)?);
        }
        let config = read_config(&path)?;
        if has_weights && RECURRENT.iter().any(|name| config.get("model_type").is_some_and(|found| found == name)) {
            return Self::from_headers(&Files::open(folder)?);
        }
        let mut outline = Self::from_config(&config, &path)?;
        if has_weights && outline.obstacle.is_none() {
            return Ok(Checkpoint::open(folder)?.architecture().outline.clone());
        } else if has_weights {
            let files = Files::open(folder)?;
            for spec in &mut outline.tensors {
                if let Some(found) = quantized::find(&files, spec)? {
                    (spec.stored, spec.extra_bytes) = (found.scheme.into(), found.extra_bytes());
                } else if let Some(format) = files.float_format(&spec.name) {
                    spec.stored = format;
                }
            }
        }
        Ok(outline)
    }

    /// Marks the projections as stored in `scheme`, but for those that the config says were left in floats.
    pub(crate) fn store_as(&mut self, scheme: Option<Scheme>, config: Fields<'_>) -> Result<(), Error> {
        let Some(scheme) = scheme else { return Ok(()) };
        let skipped = quantized::Skipped::read(config)?;
        for spec in self.tensors.iter_mut().filter(|spec| spec.is_projection() && !skipped.has(spec.module())) {
            spec.stored = scheme.into();
        }
        Ok(())
    }

    /// Refuses a model so large that sums over it could overflow.
    fn checked(self) -> Result<Self, Error> {
        let count = |spec: &TensorSpec| spec.shape.iter().map(|&side| side as f64).product::<f64>();
        match self.tensors.iter().map(count).sum::<f64>() {
            total if total > MAX_PARAMETERS as f64 => {
                Err(Error::Description(format!("a model of {total:.1e} parameters is too large to plan")))
            }
            _ => Ok(self),
        }
    }

    /// The `model_type`s that a config may have.
    pub fn families() -> impl Iterator<Item = &'static str> {
        FAMILIES.iter().map(|family| family.model_type)
    }

    /// The config's `model_type`, or what kind of description it came from.
    pub fn family(&self) -> &'static str {
        self.family
    }

    /// Its tensors.
    #[doc(hidden)]
    pub fn tensors(&self) -> &[TensorSpec] {
        &self.tensors
    }

    /// Its layers.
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

    /// What was assumed or left out, in sentences.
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
