//! The weights that a run works on. Some are in memory, and the others are streamed from their source.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tightfit_quant_core::{Format, Matrix, PackedTensor, Part};

use crate::stream::{ReadAhead, StreamedTensors};
use crate::{
    Architecture, Checkpoint, Error, Layer, LayerSlot, ReadingProgress, ReadingStage, Slot, Storage, Tensor,
    TensorSpec, Weights,
};

/// The most rows of the embedding or the head that can be asked for at once.
pub const TABLE_ROWS: usize = 2048;

/// Lends weights to a pass, a layer or some rows at a time, so that the pass need not know which are in memory.
///
/// [`Base`] does so for any [`TensorSource`](crate::TensorSource), so a file format does not implement this trait.
pub trait WeightSource {
    /// The weights of one layer, which may lack its experts'. `next` is the layer that will be asked for after it, if that is known.
    ///
    /// # Errors
    /// If there is no such layer, or it is streamed and cannot be read.
    fn layer(&mut self, index: usize, next: Option<usize>) -> Result<&Layer<Tensor>, Error>;

    /// Makes the weights of a layer's expert ready. `next` is the expert of that layer that will be asked for after it.
    ///
    /// # Errors
    /// If it is streamed and cannot be read.
    fn fetch_expert(&mut self, _layer: usize, _expert: usize, _next: Option<usize>) -> Result<(), Error> {
        Ok(())
    }

    /// The weight in `slot`, unless that is a streamed table. Its layer or its expert is read first if need be.
    ///
    /// # Errors
    /// As for [`layer`](Self::layer).
    fn tensor(&mut self, slot: Slot) -> Result<Option<&Tensor>, Error>;

    /// The weights that are always in memory. The norm before the head is among them.
    fn resident(&self) -> &Weights;

    /// Up to [`TABLE_ROWS`] rows of the embedding, the positions or the head.
    ///
    /// # Errors
    /// If there are no such rows, or they are streamed and cannot be read.
    fn rows(&mut self, slot: Slot, rows: Range<usize>) -> Result<Matrix<'_>, Error>;
}

impl Weights {
    fn require_layer(&self, index: usize) -> Result<&Layer<Tensor>, Error> {
        self.layers().get(index).ok_or_else(|| Error::NotLoaded(format!("layer {index}")))
    }

    fn require_rows(&self, slot: Slot, rows: Range<usize>) -> Result<Matrix<'_>, Error> {
        let table = self.get(slot).ok_or_else(|| Error::NotLoaded(format!("{slot:?}")))?;
        Ok(table.matrix().rows(rows)?)
    }
}

impl WeightSource for &Weights {
    fn layer(&mut self, index: usize, _next: Option<usize>) -> Result<&Layer<Tensor>, Error> {
        self.require_layer(index)
    }

    fn tensor(&mut self, slot: Slot) -> Result<Option<&Tensor>, Error> {
        Ok(self.get(slot))
    }

    fn resident(&self) -> &Weights {
        self
    }

    fn rows(&mut self, slot: Slot, rows: Range<usize>) -> Result<Matrix<'_>, Error> {
        self.require_rows(slot, rows)
    }
}

/// Which frozen weights stay on disk, and are read each time that they are used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Streamed {
    /// Every weight is in memory.
    #[default]
    Nothing,
    /// The embedding and the head stay on disk.
    Tables,
    /// The embedding, the head and the layers stay on disk.
    Everything,
}

impl Streamed {
    /// Whether this tensor stays on disk. A table that is stored quantized never does, as it cannot be read by rows.
    #[doc(hidden)]
    pub fn covers(self, spec: &TensorSpec) -> bool {
        match spec.slot {
            table if table.is_table() => self != Self::Nothing && !spec.is_quantized(),
            Slot::Layer(..) => self == Self::Everything,
            _ => false,
        }
    }

    /// How many rows of the streamed table at `slot` are in memory, in a model whose head is at `head`. An embedding
    /// that is not also the head is read a row at a time.
    #[doc(hidden)]
    pub fn table_rows(slot: Slot, head: Slot) -> usize {
        if slot == head { TABLE_ROWS } else { 1 }
    }
}

/// All weights of a base model, whether they are in memory or streamed.
#[derive(Debug)]
pub struct Base {
    resident: Weights,
    pub(crate) streamed: Arc<StreamedTensors>,
    /// A buffer for rows of each table that is streamed.
    table_rows: Vec<(Slot, PackedTensor<'static>)>,
    /// The rows that were read last. All slices of tokens ask for one chunk of the head in turn.
    rows_held: Option<(Slot, Range<usize>)>,
    /// The buffers for layers, if those are streamed.
    read_ahead: Option<ReadAhead>,
    /// The buffers for experts, if those are streamed.
    experts_ahead: Option<ReadAhead>,
}

impl Base {
    /// The heap bytes that preparing streamed weights takes for a moment, beyond one packed projection.
    pub const WORKING_BYTES: usize = StreamedTensors::WORKING_BYTES;

    /// Loads the weights that are not `streamed`, and checks those that are. Streamed weights that need converting are
    /// packed into a nameless file in `folder`.
    ///
    /// # Errors
    /// If a tensor cannot be read or cannot take its format, or the file cannot be written.
    pub fn load(checkpoint: &Checkpoint, storage: &Storage, streamed: Streamed, folder: &Path) -> Result<Self, Error> {
        Self::load_with_progress(checkpoint, storage, streamed, folder, ReadingProgress::default())
    }

    /// Like [`load`](Self::load), and tells `progress` of each tensor.
    ///
    /// # Errors
    /// As for [`load`](Self::load), or if `progress` asks for a stop.
    pub fn load_with_progress(
        checkpoint: &Checkpoint,
        storage: &Storage,
        streamed: Streamed,
        folder: &Path,
        progress: ReadingProgress<'_>,
    ) -> Result<Self, Error> {
        Self::load_some(checkpoint, storage, streamed, folder, progress, |_| true)
    }

    /// Gives only the weights outside the layers, in their stored formats. The embedding and the head are streamed.
    ///
    /// # Errors
    /// If a tensor cannot be read.
    pub fn tables(checkpoint: &Checkpoint) -> Result<Self, Error> {
        // Tables of floats are read straight from their source, so nothing is written to this folder.
        let folder = Path::new("");
        let progress = ReadingProgress::default();
        Self::load_some(checkpoint, &Storage::default(), Streamed::Tables, folder, progress, |spec| {
            spec.layer().is_none()
        })
    }

    fn load_some(
        checkpoint: &Checkpoint,
        storage: &Storage,
        streamed: Streamed,
        folder: &Path,
        progress: ReadingProgress<'_>,
        is_needed: fn(&TensorSpec) -> bool,
    ) -> Result<Self, Error> {
        let needed = checkpoint.architecture().tensors().iter().filter(|spec| is_needed(spec));
        let counter = progress.begin(ReadingStage::Loading, needed.count())?;
        let tensors = Arc::new(StreamedTensors::prepare(checkpoint, storage, streamed, folder, &counter)?);
        let is_resident = |spec: &TensorSpec| is_needed(spec) && !streamed.covers(spec);
        let resident = checkpoint.load_each(storage, is_resident, || counter.advance())?;

        let head = checkpoint.architecture().head_slot();
        let mut table_rows = Vec::new();
        for slot in [Slot::Embedding, Slot::Head, Slot::LayerInputs] {
            table_rows
                .extend(tensors.table_buffer(slot, Streamed::table_rows(slot, head))?.map(|buffer| (slot, buffer)));
        }
        let reader = |is_needed: bool, read| is_needed.then(|| ReadAhead::new(tensors.clone(), read)).transpose();
        let read_ahead = reader(streamed == Streamed::Everything, StreamedTensors::read_layer)?;
        let experts_ahead = reader(tensors.has_experts(), StreamedTensors::read_expert)?;
        Ok(Self { resident, streamed: tensors, table_rows, rows_held: None, read_ahead, experts_ahead })
    }

    /// The matrices of a layer's expert, as those of an MLP, if experts are streamed.
    fn streamed_expert(
        &mut self,
        layer: usize,
        expert: usize,
        next: Option<usize>,
    ) -> Result<Option<&Layer<Tensor>>, Error> {
        let index_of = |expert| self.streamed.expert_index(layer, expert);
        let (Some(reader), Some(index)) = (&mut self.experts_ahead, index_of(expert)) else { return Ok(None) };
        reader.layer(index, next.and_then(index_of)).map(Some)
    }

    /// The weights that are in memory, for training them.
    pub fn resident_mut(&mut self) -> &mut Weights {
        &mut self.resident
    }

    /// Frees all that it holds of the weights that `needed` does not cover, as another device now has those.
    pub fn keep_only(&mut self, architecture: &Architecture, needed: Streamed) {
        for spec in architecture.tensors().iter().filter(|spec| !needed.covers(spec)) {
            self.resident.remove(spec.slot);
        }
        if needed != Streamed::Everything {
            (self.read_ahead, self.experts_ahead) = (None, None);
        }
        if needed == Streamed::Nothing {
            (self.table_rows, self.rows_held) = (Vec::new(), None);
        }
    }

    /// Like [`rows`](WeightSource::rows), as the bytes of a table in floats or in blocks.
    ///
    /// # Errors
    /// As there.
    pub fn table_bytes(&mut self, slot: Slot, rows: Range<usize>) -> Result<&[u8], Error> {
        let (_, columns) = self.rows(slot, rows.clone())?.dim();
        let buffer = self.table_rows.iter().find(|(table, _)| *table == slot).map(|(_, buffer)| buffer);
        let (format, bytes, first) = match (self.resident.get(slot), buffer) {
            (Some(Tensor::Packed(table)), _) => (table.format(), table.part(Part::Codes), rows.start),
            (Some(dense), _) => (Format::F32, bytemuck::cast_slice(dense.floats().unwrap_or_default()), rows.start),
            (None, Some(buffer)) => (buffer.format(), buffer.part(Part::Codes), 0),
            (None, None) => return Err(Error::NotLoaded(format!("{slot:?}"))),
        };
        let row_bytes = format.part_bytes(&[columns], Part::Codes)?;
        Ok(&bytes[first * row_bytes..][..rows.len() * row_bytes])
    }
}

impl WeightSource for Base {
    fn layer(&mut self, index: usize, next: Option<usize>) -> Result<&Layer<Tensor>, Error> {
        // A streamed layer is there too, with no tensors, so this checks the index either way.
        let resident = self.resident.require_layer(index)?;
        match &mut self.read_ahead {
            Some(read_ahead) => read_ahead.layer(index, next),
            None => Ok(resident),
        }
    }

    fn fetch_expert(&mut self, layer: usize, expert: usize, next: Option<usize>) -> Result<(), Error> {
        self.streamed_expert(layer, expert, next).map(drop)
    }

    fn tensor(&mut self, slot: Slot) -> Result<Option<&Tensor>, Error> {
        match slot {
            Slot::Layer(layer, LayerSlot::Expert(expert, projection)) if self.experts_ahead.is_some() => {
                Ok(self.streamed_expert(layer, expert, None)?.and_then(|mlp| mlp.get(LayerSlot::Weight(projection))))
            }
            Slot::Layer(layer, slot) => Ok(self.layer(layer, None)?.get(slot)),
            _ => Ok(self.resident.get(slot)),
        }
    }

    fn resident(&self) -> &Weights {
        &self.resident
    }

    fn rows(&mut self, slot: Slot, rows: Range<usize>) -> Result<Matrix<'_>, Error> {
        let buffer = self.table_rows.iter_mut().find(|(table, _)| *table == slot);
        let Some((_, buffer)) = buffer else { return self.resident.require_rows(slot, rows) };
        let wanted = Some((slot, rows.clone()));
        if self.rows_held.take() != wanted {
            self.streamed.read_rows(slot, rows.clone(), buffer)?;
        }
        self.rows_held = wanted;
        Ok(buffer.matrix().rows(0..rows.len())?)
    }
}
