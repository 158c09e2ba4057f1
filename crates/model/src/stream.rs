//! Weights that stay on disk, and are read when a pass needs them.
//!
//! What the checkpoint holds in the wanted format is read from there. The rest is packed once into a temporary file.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tightfit_quant_core::ndarray::Array2;
use tightfit_quant_core::{Format, Matrix, PackedTensor, Quantizer};
use tightfit_store::Error as FileError;

use crate::files::Files;
use crate::{Checkpoint, Error, Layer, Slot, Storage, Streamed, Tensor, TensorSpec, Values};

/// Floats that are converted or checked at a time.
const PIECE: usize = 1 << 17;

#[derive(Debug)]
struct Entry {
    spec: TensorSpec,
    format: Format,
    /// Its place in the temporary file, unless it is read from the checkpoint.
    offset: Option<u64>,
}

/// Where the streamed tensors are.
#[derive(Debug)]
pub(crate) struct Shelf {
    files: Arc<Files>,
    /// It has no name, so nothing is left behind however the process ends.
    spill: Option<File>,
    folder: PathBuf,
    entries: Vec<Entry>,
}

impl Shelf {
    /// Heap bytes that [`new`](Self::new) takes for a moment, beyond one packed projection.
    pub const WORKING_BYTES: usize = 4 * PIECE;

    pub fn new(checkpoint: &Checkpoint, storage: &Storage, streamed: Streamed, folder: &Path) -> Result<Self, Error> {
        let mut shelf =
            Self { files: checkpoint.files.clone(), spill: None, folder: folder.into(), entries: Vec::new() };
        let mut end = 0;
        for spec in checkpoint.architecture().tensors().iter().filter(|spec| streamed.covers(spec)) {
            let format = storage.format_of(spec);
            let is_spilled =
                spec.shape.len() > 1 && (format != spec.stored || format.scheme().is_some() || spec.is_transposed);
            if format.scheme().is_some() {
                checkpoint.read_packed(spec, format)?.parts_mut().try_for_each(|part| shelf.append(part))?;
            } else {
                // Even what stays in the checkpoint is read once, to refuse what loading would.
                let values = checkpoint.values(spec)?;
                for start in (0..spec.parameters()).step_by(PIECE) {
                    let mut piece = read_piece(checkpoint, (spec, &values), format, start)?;
                    piece.parts_mut().filter(|_| is_spilled).try_for_each(|part| shelf.append(part))?;
                }
            }
            shelf.entries.push(Entry { spec: spec.clone(), format, offset: is_spilled.then_some(end) });
            end += if is_spilled { storage.footprint(spec)? as u64 } else { 0 };
        }
        Ok(shelf)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<(), Error> {
        let failed = |cause| Error::Spill { folder: self.folder.clone(), cause };
        let file = match &mut self.spill {
            Some(file) => file,
            none => none.insert(tempfile::tempfile_in(&self.folder).map_err(failed)?),
        };
        file.write_all(bytes).map_err(failed)
    }

    fn read_bytes(&self, entry: &Entry, start: usize, out: &mut [u8]) -> Result<(), Error> {
        let Some((file, offset)) = self.spill.as_ref().zip(entry.offset) else {
            let (file, info) = self.files.locate(&entry.spec.name)?;
            return Ok(file.read_bytes(info, start, out)?);
        };
        Ok(tightfit_store::read_exact_at(file, out, offset + start as u64).map_err(FileError::reading(&self.folder))?)
    }

    /// Reads a layer into the memory of the one that `layer` held. Only a tensor of another format is allocated anew.
    pub fn read_layer(&self, index: usize, layer: &mut Layer<Tensor>) -> Result<(), Error> {
        for entry in &self.entries {
            let (spec, Slot::Layer(number, slot)) = (&entry.spec, entry.spec.slot) else { continue };
            if number != index {
                continue;
            }
            let place = layer.entry(slot).expect("a decoder's tensors have slots");
            if spec.shape.len() == 1 {
                let tensor = place.get_or_insert_with(|| Tensor::Dense(Array2::zeros(spec.matrix_shape())));
                let (file, info) = self.files.locate(&spec.name)?;
                file.read_floats(info, 0, tensor.floats_mut().expect("vectors are f32"))?;
                continue;
            }
            let bytes = entry.format.footprint(&spec.shape)? + spec.extra_bytes;
            if !matches!(place, Some(Tensor::Packed(held)) if (held.format(), held.bytes()) == (entry.format, bytes)) {
                *place = None;
                *place = Some(Tensor::Packed(PackedTensor::blank(&spec.shape, entry.format, spec.extra_bytes)?.into()));
            }
            let Some(Tensor::Packed(tensor)) = place else { unreachable!("it was just put there") };
            let mut start = 0;
            for part in tensor.parts_mut() {
                self.read_bytes(entry, start, part)?;
                start += part.len();
            }
        }
        Ok(())
    }

    /// Room for `rows` rows of the table at `slot`, if that is here.
    pub fn table_buffer(&self, slot: Slot, rows: usize) -> Result<Option<PackedTensor<'static>>, Error> {
        let blank =
            |entry: &Entry| PackedTensor::blank(&[rows.min(entry.spec.shape[0]), entry.spec.shape[1]], entry.format, 0);
        Ok(self.entry(slot).map(blank).transpose()?)
    }

    pub fn read_rows<'b>(
        &self,
        slot: Slot,
        rows: Range<usize>,
        buffer: &'b mut PackedTensor<'static>,
    ) -> Result<Matrix<'b>, Error> {
        let entry = self.entry(slot).expect("the buffer came from this entry");
        let (row_bytes, len) = (entry.format.footprint(&entry.spec.shape[1..])?, entry.spec.shape[0]);
        let out = buffer.parts_mut().next().and_then(|codes| codes.get_mut(..rows.len() * row_bytes));
        let beyond = tightfit_quant_core::Error::OutOfRange { start: rows.start, end: rows.end, len };
        self.read_bytes(entry, rows.start * row_bytes, out.filter(|_| rows.end <= len).ok_or(beyond)?)?;
        Ok(buffer.matrix().rows(0..rows.len())?)
    }

    fn entry(&self, slot: Slot) -> Option<&Entry> {
        [self.entries.first(), self.entries.last()].into_iter().flatten().find(|entry| entry.spec.slot == slot)
    }
}

fn read_piece(
    checkpoint: &Checkpoint,
    (spec, values): (&TensorSpec, &Values<'_>),
    format: Format,
    start: usize,
) -> Result<PackedTensor<'static>, Error> {
    let read = |at, out: &mut [f32]| values.read(start + at, out);
    Quantizer::new(format).pack_with(&[PIECE.min(spec.parameters() - start)], read).map_err(|error| match error {
        Error::Format(cause) => {
            checkpoint.files.error(&spec.name, format!("cannot be loaded as {format}: from value {start} on, {cause}"))
        }
        other => other,
    })
}
