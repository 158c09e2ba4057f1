//! Writes a base with its adapters merged into its weights, holding one tensor at a time.

use std::path::Path;

use tightfit_lora::Adapter;
use tightfit_model::Checkpoint;
use tightfit_model::internal::{CheckpointWriter, GgufType, GgufWriter, Storage, TableAdapter, TensorSpec, Values};
use tightfit_quant_core::ndarray::{ArrayViewMut2, s};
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
struct MergedTensor<'a> {
    base: BaseTensor<'a>,
    adapter: Option<&'a Adapter>,
    /// The kind of that adapter, if it is on a table.
    kind: Option<&'a TableAdapter>,
}

enum BaseTensor<'a> {
    /// A float tensor, which is read from the base's file a piece at a time.
    Streamed {
        values: Values<'a>,
        /// The format that training rounded it to, unless that is the stored one.
        rounded_to: Option<Format>,
    },
    /// A projection or a quantized tensor, which is held whole in the format that it had in training.
    Packed(PackedTensor<'static>),
}

impl MergedTensor<'_> {
    /// Fills `out` with the values from index `start` on. With an adapter, those must be whole rows.
    fn read(&self, start: usize, out: &mut [f32], scratch: &mut Scratch) -> Result<(), Error> {
        match &self.base {
            BaseTensor::Packed(base) => base.decode_into(start, out)?,
            BaseTensor::Streamed { values, rounded_to } => {
                values.read(start, out)?;
                if let Some(format) = rounded_to {
                    PackedTensor::pack(&*out, *format)?.decode_into(0, out)?;
                }
            }
        }
        let Some(adapter) = self.adapter else { return Ok(()) };
        let width = adapter.a().ncols();
        let first = start / width;
        let mut rows =
            ArrayViewMut2::from_shape((out.len() / width, width), out).expect("the writers ask for whole rows");
        let here = first..first + rows.nrows();
        match self.kind {
            None | Some(TableAdapter::LowRank) => adapter.merge_into_rows(first, rows, scratch)?,
            Some(TableAdapter::Whole) => rows.assign(&adapter.a().slice(s![here, ..])),
            Some(TableAdapter::Rows(tokens)) => {
                for (&token, row) in
                    tokens.iter().zip(adapter.a().outer_iter()).filter(|(token, _)| here.contains(&(**token as usize)))
                {
                    rows.row_mut(token as usize - first).assign(&row);
                }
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
        let base = if spec.is_projection() || format.scheme().is_some() {
            BaseTensor::Packed(self.checkpoint.read_packed(spec, format)?)
        } else {
            let rounded_to = if format == spec.stored || format == Format::F32 { None } else { Some(format) };
            BaseTensor::Streamed { values: self.checkpoint.values(spec)?, rounded_to }
        };
        let kind = self.checkpoint.architecture().as_ref().table_adapter(spec.slot);
        Ok(MergedTensor { base, adapter: self.adapters.get(spec.slot), kind })
    }
}
