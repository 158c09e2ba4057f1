//! What an output folder says about its base model.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::{Map, Value};

use crate::Error;

/// PEFT's name for an adapter's settings.
pub const ADAPTER_CONFIG_FILE: &str = "adapter_config.json";
/// The file with its tensors.
pub const ADAPTER_WEIGHTS_FILE: &str = "adapter_model.safetensors";

/// How an output names the model that it was trained from, so that this can be found again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BaseModel {
    /// The hub id or the folder as the user typed it, which is what PEFT loads.
    pub name: String,
    /// Its folder or its GGUF file, unless it is a hub id.
    pub folder: Option<PathBuf>,
    /// The commit of a hub id.
    pub revision: Option<String>,
    /// The names and texts of the tokenizer's files that the output needs in place of the base's. They can be large, and
    /// a plan counts them once, so clones share them.
    pub amended_files: Arc<[(&'static str, String)]>,
}

/// The name is taken for a path if there is such a folder or file, and otherwise for a hub id.
impl<Name: AsRef<str> + ?Sized> From<&Name> for BaseModel {
    fn from(name: &Name) -> Self {
        let name = name.as_ref();
        let folder = if Path::new(name).exists() { Some(name.into()) } else { None };
        Self { name: name.into(), folder, revision: None, amended_files: Arc::default() }
    }
}

impl BaseModel {
    /// Makes PEFT load the commit that the adapter in `folder` was trained on.
    pub(crate) fn pin_revision(&self, folder: &Path) -> Result<(), Error> {
        let Some(revision) = &self.revision else { return Ok(()) };
        let path = folder.join(ADAPTER_CONFIG_FILE);
        let mut config: Map<String, Value> = tightfit_store::internal::read_json(&path)?;
        config.insert("revision".into(), revision.as_str().into());
        Ok(tightfit_store::internal::write_json(&path, &config)?)
    }
}
