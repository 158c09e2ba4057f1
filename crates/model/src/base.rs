//! A model's weights for a run: in memory, or partly on disk.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tightfit_quant_core::{Matrix, PackedTensor};

use crate::read_ahead::ReadAhead;
use crate::stream::Shelf;
use crate::{Checkpoint, Error, Layer, Slot, Storage, Tensor, TensorSpec, Weights};

/// The most rows of the embedding or the head that can be asked for at once.
pub const TABLE_ROWS: usize = 2048;

/// Lends weights to a pass, a piece at a time, so that they need not all be in memory.
pub trait WeightSource {
    /// The weights of one layer. `next` is the one that will be asked for after it, if that is known.
    fn layer(&mut self, index: usize, next: Option<usize>) -> Result<&Layer<Tensor>, Error>;

    /// The weights that are always in memory. The norm before the head is among them.
    fn resident(&self) -> &Weights;

    /// Up to [`TABLE_ROWS`] rows of the embedding, the positions or the head.
    fn rows(&mut self, slot: Slot, rows: Range<usize>) -> Result<Matrix<'_>, Error>;
}

impl Weights {
    fn tensor(&self, slot: Slot) -> Result<&Tensor, Error> {
        self.get(slot).ok_or_else(|| Error::NotLoaded(format!("{slot:?}")))
    }

    fn layer_at(&self, index: usize) -> Result<&Layer<Tensor>, Error> {
        self.layers().get(index).ok_or_else(|| Error::NotLoaded(format!("layer {index}")))
    }
}

impl WeightSource for &Weights {
    fn layer(&mut self, index: usize, _: Option<usize>) -> Result<&Layer<Tensor>, Error> {
        self.layer_at(index)
    }

    fn resident(&self) -> &Weights {
        self
    }

    fn rows(&mut self, slot: Slot, rows: Range<usize>) -> Result<Matrix<'_>, Error> {
        Ok(self.tensor(slot)?.matrix().rows(rows)?)
    }
}

/// Which frozen weights stay on disk.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Streamed {
    /// None.
    #[default]
    Nothing,
    /// The embedding and the head.
    Tables,
    /// Those and the layers.
    Everything,
}

impl Streamed {
    /// Whether this tensor stays on disk. A table that is stored quantized cannot be read by rows, and never does.
    #[doc(hidden)]
    pub fn covers(self, spec: &TensorSpec) -> bool {
        match spec.slot {
            Slot::Embedding | Slot::Head => self != Self::Nothing && spec.stored.scheme().is_none(),
            Slot::Layer(..) => self == Self::Everything,
            _ => false,
        }
    }

    /// Rows of a streamed table that are in memory. An embedding that is not also the head is read a row at a time.
    #[doc(hidden)]
    pub fn table_rows(slot: Slot, head: Slot) -> usize {
        if slot == head { TABLE_ROWS } else { 1 }
    }
}

/// All of a model's weights, wherever they are.
#[derive(Debug)]
pub struct Base {
    resident: Weights,
    shelf: Arc<Shelf>,
    tables: [Option<PackedTensor<'static>>; 2],
    layers: Option<ReadAhead>,
}

impl Base {
    /// Heap bytes that preparing streamed weights takes for a moment, beyond one packed projection.
    pub const WORKING_BYTES: usize = Shelf::WORKING_BYTES;

    /// Loads what is not `streamed`. Streamed weights that need converting are packed into a nameless file in `folder`.
    pub fn load(checkpoint: &Checkpoint, storage: &Storage, streamed: Streamed, folder: &Path) -> Result<Self, Error> {
        Self::load_some(checkpoint, (storage, streamed), folder, |_| true)
    }

    /// Only what lies outside the layers, with the embedding and the head left on disk.
    pub fn tables(checkpoint: &Checkpoint) -> Result<Self, Error> {
        // As stored, nothing needs packing into a folder.
        Self::load_some(checkpoint, (&Storage::default(), Streamed::Tables), Path::new(""), |spec| {
            spec.layer().is_none()
        })
    }

    fn load_some(
        checkpoint: &Checkpoint,
        (storage, streamed): (&Storage, Streamed),
        folder: &Path,
        wanted: fn(&TensorSpec) -> bool,
    ) -> Result<Self, Error> {
        let architecture = checkpoint.architecture();
        let shelf = Arc::new(Shelf::new(checkpoint, storage, streamed, folder)?);
        let table = |slot| shelf.table_buffer(slot, Streamed::table_rows(slot, architecture.head_slot()));
        Ok(Self {
            resident: checkpoint.load_some(storage, |spec| wanted(spec) && !streamed.covers(spec))?,
            tables: [table(Slot::Embedding)?, table(Slot::Head)?],
            layers: (streamed == Streamed::Everything).then(|| ReadAhead::new(shelf.clone())).transpose()?,
            shelf,
        })
    }

    /// The weights that are in memory, to train.
    pub fn resident_mut(&mut self) -> &mut Weights {
        &mut self.resident
    }
}

impl WeightSource for Base {
    fn layer(&mut self, index: usize, next: Option<usize>) -> Result<&Layer<Tensor>, Error> {
        let resident = self.resident.layer_at(index)?;
        self.layers.as_mut().map_or(Ok(resident), |layers| layers.layer(index, next))
    }

    fn resident(&self) -> &Weights {
        &self.resident
    }

    fn rows(&mut self, slot: Slot, rows: Range<usize>) -> Result<Matrix<'_>, Error> {
        match (slot, &mut self.tables) {
            (Slot::Embedding, [Some(buffer), _]) | (Slot::Head, [_, Some(buffer)]) => {
                self.shelf.read_rows(slot, rows, buffer)
            }
            _ => Ok(self.resident.tensor(slot)?.matrix().rows(rows)?),
        }
    }
}
