//! Writes a base with its adapters merged into its weights, holding one tensor at a time.

use std::path::Path;

use tightfit_lora::{Adapter, LoraLinear};
use tightfit_model::Checkpoint;
use tightfit_model::internal::{CheckpointWriter, GgufType, GgufWriter, Storage, TensorSpec, Values};
use tightfit_quant_core::{Format, PackedTensor, Scratch};
use tightfit_transformer::internal::Adapters;

use super::GgufText;
use crate::Error;

/// A base as it was in training, with its adapters.
///
/// The adapters learnt to work with the base's rounded weights, so the export rounds those in the same way first.
#[derive(Clone, Copy, Debug)]
pub struct FineTuned<'a> {
    checkpoint: &'a Checkpoint,
    storage: Storage,
    adapters: &'a Adapters,
}

/// Gives the values of one tensor of the merged model.
enum MergedTensor<'a> {
    /// A float tensor with no adapter, which is read from the base's file a piece at a time.
    Streamed {
        values: Values<'a>,
        /// The format that training rounded it to, unless that is the stored one.
        rounded_to: Option<Format>,
    },
    /// A projection or a quantized tensor, which is held whole in the format that it had in training.
    Packed { base: PackedTensor<'static>, adapter: Option<&'a Adapter> },
}

impl MergedTensor<'_> {
    /// Fills `out` with the values from index `start` on. With an adapter, those must be whole rows.
    fn read(&self, start: usize, out: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        match self {
            Self::Streamed { values, rounded_to } => {
                values.read(start, out)?;
                if let Some(format) = rounded_to {
                    PackedTensor::pack(&*out, *format)?.decode_into(0, out)?;
                }
            }
            Self::Packed { base, adapter: None } => base.decode_into(start, out)?,
            Self::Packed { base, adapter: Some(adapter) } => {
                // The base is [outputs, inputs].
                let first_row = start / base.shape()[1];
                LoraLinear::new(base, *adapter)?.merge_rows(first_row, out, scratch)?;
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

    /// Writes a Hugging Face folder whose tensors are in the format `floats`. `files` are names and texts that replace
    /// the base's files. `progress` is called after each tensor.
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
        let mut scratch = Scratch::default();
        for spec in self.checkpoint.architecture().tensors() {
            let tensor = self.tensor(spec)?;
            writer.write_floats(spec, |start, out| tensor.read(start, out, &mut scratch))?;
            progress()?;
        }
        Ok(writer.finish_with(files)?)
    }

    /// Writes the merged model as GGUF. `progress` is called after each tensor.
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
        let mut scratch = Scratch::default();
        while let Some(spec) = writer.next_tensor() {
            let tensor = self.tensor(spec)?;
            writer.write(|start, out| tensor.read(start, out, &mut scratch))?;
            progress()?;
        }
        Ok(writer.finish()?)
    }

    fn tensor(self, spec: &TensorSpec) -> Result<MergedTensor<'a>, Error> {
        let format = self.storage.format_of(spec);
        if spec.is_projection() || format.scheme().is_some() {
            let base = self.checkpoint.read_packed(spec, format)?;
            return Ok(MergedTensor::Packed { base, adapter: self.adapters.get(spec.slot) });
        }
        let rounded_to = if format == spec.stored { None } else { Some(format) };
        Ok(MergedTensor::Streamed { values: self.checkpoint.values(spec)?, rounded_to })
    }
}
