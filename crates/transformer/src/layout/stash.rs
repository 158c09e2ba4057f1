//! Where matrices wait in the stash.
//!
//! Each has a row for every token of a sweep, and the batches of the sweep follow each other in it.

use tightfit_model::internal::KeySharing;

use super::sizes::only_if;
use super::work::in_training;
use super::{Kept, LayerSizes};
use crate::{AdapterRoom, Capacity, Place, StashBytes, StashFormat, Store};

/// Every matrix starts on a cache line.
const ALIGNMENT: usize = 64;

/// Where a batch, or one of its slices, starts among those of its sweep.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Position {
    /// The number of tokens before it.
    pub tokens: usize,
    /// The number of slices before it.
    pub slices: usize,
}

impl Position {
    /// The position after this many more tokens, which end a batch or a slice.
    pub fn after(self, tokens: usize, capacity: &Capacity) -> Self {
        Self { tokens: self.tokens + tokens, slices: self.slices + tokens.div_ceil(capacity.slice) }
    }
}

/// A matrix in the stash.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stashed {
    start: Place,
    width: usize,
}

impl Stashed {
    /// Where the rows of a batch or a slice start.
    pub fn at(self, position: Position) -> Place {
        self.start.after(position.tokens * self.width)
    }
}

/// What a layer keeps for its backward pass, if it is not recomputed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tape {
    /// In the order of [`Kept::ALL`].
    matrices: [Stashed; Kept::ALL.len()],
    adapters: Place,
    adapter_room: AdapterRoom,
}

impl Tape {
    pub fn matrix(&self, matrix: Kept) -> Stashed {
        self.matrices[matrix as usize]
    }

    /// Where the row that the adapters save of a slice starts.
    pub fn adapters_at(&self, slice: Position) -> Place {
        self.adapters.after(self.adapter_room.saved_len(slice.tokens, slice.slices))
    }
}

/// What a layer that the backward pass goes through has in the stash.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerStash {
    /// The residual stream as it enters the layer.
    pub input: Stashed,
    pub tape: Option<Tape>,
}

/// What a layer lends to later ones.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lent {
    pub keys_and_values: Stashed,
    /// In training, the sum of what those layers give back.
    pub gradient: Stashed,
}

/// Hands out the stash's places, and counts its bytes.
pub(super) struct StashCursor<'a> {
    capacity: &'a Capacity,
    pub bytes: StashBytes,
}

impl<'a> StashCursor<'a> {
    pub fn new(capacity: &'a Capacity) -> Self {
        Self { capacity, bytes: StashBytes::default() }
    }

    /// The places of a layer that keeps only its input.
    pub fn recomputed_layer(&mut self, sizes: &LayerSizes) -> LayerStash {
        LayerStash { input: self.matrix(self.store_of_inputs(), self.capacity.kept_format(), sizes.hidden), tape: None }
    }

    /// The places of a layer that keeps its tape.
    pub fn kept_layer(&mut self, sizes: &LayerSizes) -> LayerStash {
        let Capacity { sweep, slice, adapters: adapter_room, .. } = *self.capacity;
        let format = self.capacity.kept_format();
        let input = self.matrix(Store::Memory, format, sizes.hidden);
        let matrices = Kept::ALL.map(|matrix| self.matrix(Store::Memory, format, sizes.width(matrix)));
        // Each batch may end in a short slice. What adapters save is never rounded, as it holds their stamps.
        let most_slices = sweep.tokens / slice + sweep.batches;
        let adapters = self.take(Store::Memory, StashFormat::F32, adapter_room.saved_len(sweep.tokens, most_slices));
        LayerStash { input, tape: Some(Tape { matrices, adapters, adapter_room }) }
    }

    /// The place of any input that a layer has beside the residual stream.
    pub fn own_input(&mut self, sizes: &LayerSizes) -> Stashed {
        self.matrix(self.store_of_inputs(), StashFormat::F32, sizes.own_input)
    }

    /// The places of anything that a layer lends.
    pub fn lent(&mut self, sizes: &LayerSizes) -> Lent {
        let width = only_if(sizes.mixer.sharing == KeySharing::Lends, sizes.shared_width());
        let widths = [width, in_training(self.capacity, width)];
        let [keys_and_values, gradient] =
            widths.map(|width| self.matrix(self.store_of_inputs(), StashFormat::F32, width));
        Lent { keys_and_values, gradient }
    }

    /// Where a batch's residual stream, or its gradient, waits while the other batches of a sweep run.
    pub fn waiting_stream(&mut self, hidden: usize) -> Stashed {
        let width = if self.capacity.sweep.batches > 1 { hidden } else { 0 };
        self.matrix(self.store_of_inputs(), StashFormat::F32, width)
    }

    fn store_of_inputs(&self) -> Store {
        if self.capacity.backward.unwrap_or_default().inputs_on_disk { Store::Disk } else { Store::Memory }
    }

    fn matrix(&mut self, store: Store, format: StashFormat, width: usize) -> Stashed {
        Stashed { start: self.take(store, format, self.capacity.sweep.tokens * width), width }
    }

    fn take(&mut self, store: Store, format: StashFormat, values: usize) -> Place {
        let end = match store {
            Store::Memory => &mut self.bytes.memory,
            Store::Disk => &mut self.bytes.disk,
        };
        let place = Place { store, format, offset: *end };
        *end += (values * format.bytes()).next_multiple_of(ALIGNMENT);
        place
    }
}
