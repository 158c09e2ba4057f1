//! Writing a fine-tuned model for other tools, a tensor at a time.

mod modelfile;

use std::path::Path;

use tightfit_lora::{Adapter, LoraLinear};
use tightfit_model::{
    Architecture, Checkpoint, CheckpointWriter, GgufAdapter, GgufMetadata, GgufType, GgufWriter, Storage, TensorSpec,
    Values,
};
use tightfit_planner::{Setting, message};
use tightfit_quant_core::{Format, PackedTensor, Scratch};
use tightfit_transformer::Adapters;

use crate::{Error, Tokenizer};
use modelfile::Modelfile;

/// A base as it was in training, with its adapters.
#[derive(Clone, Copy, Debug)]
pub struct FineTuned<'a> {
    checkpoint: &'a Checkpoint,
    storage: Storage,
    adapters: &'a Adapters,
}

/// What a GGUF file and its Modelfile need of a tokenizer, which can then be dropped.
#[derive(Clone, Debug)]
pub struct GgufText {
    metadata: GgufMetadata,
    /// Without its first line, or else why there can be none.
    modelfile: Result<Modelfile, String>,
}

impl GgufText {
    /// `name` is the model's, in which llama.cpp looks for some families' names. Unless the model `is_chat`, it is
    /// written as one that continues text.
    ///
    /// # Errors
    /// If llama.cpp would give a prompt other tokens than `tokenizer` does.
    pub fn new(name: &str, tokenizer: &Tokenizer, is_chat: bool) -> Result<Self, Error> {
        let mut metadata = GgufMetadata::default();
        metadata.add("general.name", name);
        let refusal = |problem| {
            Error::Export(format!("the model's tokenizer cannot go into GGUF, as {problem}. Export it merged").into())
        };
        let spacing = tokenizer.describe_for_gguf(&mut metadata, is_chat).map_err(refusal)?;
        Ok(Self { metadata, modelfile: Modelfile::new(tokenizer, is_chat, spacing) })
    }

    /// A Modelfile for the GGUF file of this name beside it.
    ///
    /// # Errors
    /// If Ollama could not be given the trained prompt, or the file's name.
    pub fn modelfile(&self, file_name: &str) -> Result<Modelfile, Error> {
        self.modelfile
            .clone()
            .and_then(|modelfile| modelfile.for_file(file_name))
            .map_err(|problem| Error::Export(problem.into()))
    }
}

/// Where a merged tensor's values come from.
enum Reader<'a> {
    /// With the format that they were rounded to, if that is not the stored one.
    File(Values<'a>, Option<Format>),
    Memory(PackedTensor<'static>, Option<&'a Adapter>),
}

impl Reader<'_> {
    fn read(&self, start: usize, out: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        match self {
            Self::File(values, None) => values.read(start, out)?,
            Self::File(values, Some(format)) => {
                values.read(start, out)?;
                PackedTensor::pack(&*out, *format)?.decode_into(0, out)?;
            }
            Self::Memory(base, None) => base.decode_into(start, out)?,
            Self::Memory(base, Some(adapter)) => {
                LoraLinear::new(base, *adapter)?.merge_rows(start / base.shape()[1], out, scratch)?
            }
        }
        Ok(())
    }
}

impl<'a> FineTuned<'a> {
    /// `storage` has the formats that the base had in training.
    pub fn new(checkpoint: &'a Checkpoint, storage: Storage, adapters: &'a Adapters) -> Self {
        Self { checkpoint, storage, adapters }
    }

    fn reader(self, spec: &TensorSpec) -> Result<Reader<'a>, Error> {
        let format = self.storage.format_of(spec);
        if spec.is_projection() || format.scheme().is_some() {
            return Ok(Reader::Memory(self.checkpoint.read_packed(spec, format)?, self.adapters.get(spec.slot)));
        }
        Ok(Reader::File(self.checkpoint.values(spec)?, Some(format).filter(|&format| format != spec.stored)))
    }

    /// Writes a Hugging Face folder in `floats`. `files` replace the base's, and `progress` is told of each tensor.
    ///
    /// # Errors
    /// If the base cannot be read, or the output cannot be written. An error from `progress` ends the work. After any
    /// error, no file is left behind.
    pub fn write_merged(
        self,
        folder: &Path,
        floats: Format,
        files: &[(&'static str, String)],
        progress: &mut dyn FnMut() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut writer = CheckpointWriter::create(self.checkpoint, folder, Storage::new(None, Some(floats)))?;
        let scratch = &mut Scratch::default();
        for spec in self.checkpoint.architecture().tensors() {
            let reader = self.reader(spec)?;
            writer.write_floats(spec, |start, out| reader.read(start, out, scratch))?;
            progress()?;
        }
        Ok(writer.finish_with(files)?)
    }

    /// Writes the merged model as GGUF. `progress` is told of each tensor.
    ///
    /// # Errors
    /// If the base cannot be read, or the output cannot be written. An error from `progress` ends the work. After any
    /// error, no file is left behind.
    pub fn write_gguf(
        self,
        path: &Path,
        kind: GgufType,
        text: &GgufText,
        progress: &mut dyn FnMut() -> Result<(), Error>,
    ) -> Result<(), Error> {
        let mut writer = GgufWriter::create(self.checkpoint.architecture(), path, kind, &text.metadata)?;
        let scratch = &mut Scratch::default();
        while let Some(spec) = writer.next_tensor() {
            let reader = self.reader(spec)?;
            writer.write(|start, out| reader.read(start, out, scratch))?;
            progress()?;
        }
        Ok(writer.finish()?)
    }
}

/// Writes adapters for llama.cpp's `--lora`. The base's weights are not needed.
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
    let adapted = architecture.tensors().iter().filter_map(|spec| Some((spec, adapters.get(spec.slot)?)));
    let adapters: Vec<_> =
        adapted.map(|(spec, one)| GgufAdapter { spec, a: one.a(), b: one.b(), scale: one.scale() }).collect();
    Ok(GgufWriter::write_adapter(architecture, path, kind, &adapters)?)
}
