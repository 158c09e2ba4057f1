//! The options that name a model and say how it is loaded.

use std::path::PathBuf;

use super::named::{Field, NamedOptions};
use super::{BaseOptions, Device, Resources};

/// A model, perhaps with an adapter.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ModelOptions {
    /// A Hugging Face id, a model's folder, or the output of a training run.
    pub model: String,
    /// A PEFT adapter's folder. If tightfit trained the adapter, the base is stored as it was in training.
    pub adapter: Option<PathBuf>,
    /// Uses the adapter even on other weights than it was trained on.
    pub allow_other_base: bool,
    /// The branch, tag or commit of a Hugging Face id. The default is the one used in training, or `main`.
    pub revision: Option<String>,
}

impl ModelOptions {
    /// A model or a run's output, with no other adapter.
    pub fn new(model: impl Into<String>) -> Self {
        Self { model: model.into(), ..Self::default() }
    }
}

/// How a model is held in memory while it is evaluated or generates text.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct RunOptions {
    /// How the base is stored. What is unset is as it was in training.
    pub base: BaseOptions,
    /// Where the model runs. The default is the CPU.
    pub device: Device,
    /// The memory and the cores that the run may use.
    pub resources: Resources,
}

impl NamedOptions for ModelOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        vec![
            Field::new("model", &mut self.model),
            Field::new("adapter", &mut self.adapter),
            Field::new("allow_other_base", &mut self.allow_other_base),
            Field::new("revision", &mut self.revision),
        ]
    }
}

impl NamedOptions for RunOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        let mut fields = self.base.named_fields();
        fields.push(Field::new("device", &mut self.device).not_saved());
        fields.extend(self.resources.named_fields());
        fields
    }
}
