//! What llama.cpp needs besides merged weights: the tokenizer's description, and adapters as a file of their own.

use std::path::Path;

use tightfit_model::Architecture;
use tightfit_model::internal::{GgufAdapter, GgufMetadata, GgufType, GgufWriter};
use tightfit_planner::Setting;
use tightfit_planner::internal::message;
use tightfit_transformer::internal::Adapters;

use super::modelfile::Modelfile;
use crate::{Error, Tokenizer};

/// What a GGUF file and its Modelfile need of a tokenizer. The tokenizer can be dropped once this is made.
#[derive(Clone, Debug)]
pub struct GgufText {
    pub(super) metadata: GgufMetadata,
    /// The Modelfile without its first line, or else the reason why there can be none.
    modelfile: Result<Modelfile, String>,
}

impl GgufText {
    /// `name` is the model's name, from which llama.cpp recognises some families. Unless the model `is_chat`, it is
    /// described as one that continues text.
    ///
    /// # Errors
    /// If llama.cpp would give a prompt other tokens than `tokenizer` does.
    pub fn new(name: &str, tokenizer: &Tokenizer, is_chat: bool) -> Result<Self, Error> {
        let mut metadata = GgufMetadata::default();
        metadata.add("general.name", name);
        let spacing = tokenizer.describe_for_gguf(&mut metadata, is_chat).map_err(|reason| {
            Error::Export(message!("the model's tokenizer cannot go into GGUF, as {reason}. Export it merged"))
        })?;
        Ok(Self { metadata, modelfile: Modelfile::new(tokenizer, is_chat, spacing) })
    }

    /// A Modelfile to put beside the GGUF file of this name.
    ///
    /// # Errors
    /// If Ollama could not be given the trained prompt, or the file's name.
    pub fn modelfile(&self, file_name: &str) -> Result<Modelfile, Error> {
        let modelfile = self.modelfile.clone().and_then(|modelfile| modelfile.for_file(file_name));
        modelfile.map_err(|problem| Error::Export(problem.into()))
    }

    /// Like [`modelfile`](Self::modelfile), for an adapter on `base`, which is a path or the name of one of Ollama's models.
    pub(crate) fn adapter_modelfile(&self, base: &str, file_name: &str) -> Result<Modelfile, Error> {
        let modelfile = self.modelfile.clone().and_then(|modelfile| modelfile.for_adapter(base, file_name));
        modelfile.map_err(|problem| Error::Export(problem.into()))
    }
}

/// Writes adapters as the GGUF file that llama.cpp puts on a base model. The base's weights are not needed.
///
/// # Errors
/// If the adapters are DoRA's, which the format cannot hold, or if the file cannot be written.
pub fn write_gguf_adapter(
    architecture: &Architecture,
    adapters: &Adapters,
    path: &Path,
    kind: GgufType,
) -> Result<(), Error> {
    if adapters.values().any(|adapter| adapter.magnitudes().is_some()) {
        return Err(Error::Export(message!(
            "a GGUF adapter cannot hold DoRA's magnitudes. Use {}, which merges them",
            Setting::with_value("to", "gguf")
        )));
    }
    if !architecture.as_ref().table_changes().are_none_for(0) {
        return Err(Error::Export(message!(
            "a GGUF adapter cannot hold what was trained of the embedding and the head. Use {}, which merges that",
            Setting::with_value("to", "gguf")
        )));
    }
    let mut tensors = Vec::new();
    for spec in architecture.adaptable() {
        if let Some(adapter) = adapters.get(spec.slot) {
            tensors.push(GgufAdapter { spec, a: adapter.a(), b: adapter.b(), scale: adapter.scale() });
        }
    }
    Ok(GgufWriter::write_adapter(architecture, path, kind, &tensors)?)
}
