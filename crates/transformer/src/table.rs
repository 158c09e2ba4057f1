//! The embedding or the head, as any adapter makes it.
//!
//! Only some rows are ever worked out: those of a slice of tokens, or one chunk of the vocabulary.

use std::ops::Range;

use tightfit_model::Architecture;
use tightfit_model::internal::{Slot, TABLE_ROWS, TableAdapter};

use crate::Destination::{Add, Set};
use crate::Operand::{Plain, Transposed};
use crate::RowSource::{AdapterA, AdapterB, Weight};
use crate::layout::TableWork;
use crate::pieces::pieces;
use crate::{Capacity, Error, Head, Lookup, NO_ROW, Ops, View};

/// Up to [`TABLE_ROWS`] indices, on the stack.
struct Indices {
    list: [u32; TABLE_ROWS],
    len: usize,
}

impl Indices {
    fn new(indices: impl ExactSizeIterator<Item = u32>) -> Self {
        let mut own = Self { list: [0; TABLE_ROWS], len: indices.len() };
        own.list.iter_mut().zip(indices).for_each(|(place, index)| *place = index);
        own
    }

    fn of_range(rows: Range<usize>) -> Self {
        Self::new(rows.map(|row| row as u32))
    }

    fn as_slice(&self) -> &[u32] {
        &self.list[..self.len]
    }
}

/// The place of each of `indices` among the `replaced` rows, or [`NO_ROW`].
fn places_among(replaced: &[u32], indices: &[u32]) -> Indices {
    Indices::new(indices.iter().map(|index| replaced.binary_search(index).map_or(NO_ROW, |place| place as u32)))
}

/// What an adapter does to a table.
#[derive(Clone, Copy)]
enum Change<'a> {
    None,
    LowRank { rank: usize, scale: f32 },
    Rows(&'a [u32]),
    Whole,
}

/// A table, with the matrices that its adapter works in.
#[derive(Clone, Copy)]
pub(crate) struct Table<'a, B> {
    pub slot: Slot,
    change: Change<'a>,
    work: TableWork<B>,
}

impl<'a, B: Copy> Table<'a, B> {
    pub fn new<D: Ops<Buffer = B>>(device: &D, architecture: &'a Architecture, slot: Slot, work: TableWork<B>) -> Self {
        let change = match architecture.as_ref().table_adapter(slot).zip(device.adapter_shape(slot)) {
            None => Change::None,
            Some((TableAdapter::LowRank, shape)) => Change::LowRank { rank: shape.rank, scale: shape.scale() },
            Some((TableAdapter::Rows(tokens), _)) => Change::Rows(tokens),
            Some((TableAdapter::Whole, _)) => Change::Whole,
        };
        Self { slot, change, work }
    }

    /// The table as passes of this `capacity` see it.
    pub fn within(self, capacity: &Capacity) -> Self {
        if capacity.bypasses_adapters { Self { change: Change::None, ..self } } else { self }
    }

    /// Adds `scale` times the row at each of `indices` to `out`.
    pub fn add_rows<D: Ops<Buffer = B>>(
        &self,
        device: &mut D,
        indices: &[u32],
        scale: f32,
        out: View<B>,
    ) -> Result<(), Error> {
        let slot = self.slot;
        for tokens in pieces(indices.len(), self.rows_at_a_time()) {
            let (indices, out) = (&indices[tokens.clone()], out.slice_rows(tokens));
            let lookup = |table, indices| Lookup { table, indices, scale };
            match self.change {
                Change::None => device.embed(lookup(Weight(slot), indices), out)?,
                Change::Whole => device.embed(lookup(AdapterA(slot), indices), out)?,
                Change::Rows(replaced) => {
                    let places = places_among(replaced, indices);
                    let pairs = indices.iter().zip(places.as_slice());
                    let others =
                        Indices::new(pairs.map(|(&index, &place)| if place == NO_ROW { index } else { NO_ROW }));
                    device.embed(lookup(Weight(slot), others.as_slice()), out)?;
                    device.embed(lookup(AdapterA(slot), places.as_slice()), out)?;
                }
                Change::LowRank { rank, scale: own_scale } => {
                    device.embed(lookup(Weight(slot), indices), out)?;
                    let [b, a] = self.low_rank_factors(device, indices, rank)?;
                    device.multiply([Plain(b), Plain(a)], scale * own_scale, Add(out))?;
                }
            }
        }
        Ok(())
    }

    /// The backward pass of [`add_rows`](Self::add_rows).
    pub fn add_rows_backward<D: Ops<Buffer = B>>(
        &self,
        device: &mut D,
        indices: &[u32],
        scale: f32,
        d_out: View<B>,
    ) -> Result<(), Error> {
        let slot = self.slot;
        for tokens in pieces(indices.len(), self.rows_at_a_time()) {
            let (indices, d_out) = (&indices[tokens.clone()], d_out.slice_rows(tokens));
            match self.change {
                Change::None => device.embed_backward(Lookup { table: Weight(slot), indices, scale }, d_out)?,
                Change::Whole => device.embed_backward(Lookup { table: AdapterA(slot), indices, scale }, d_out)?,
                Change::Rows(replaced) => {
                    let places = places_among(replaced, indices);
                    device
                        .embed_backward(Lookup { table: AdapterA(slot), indices: places.as_slice(), scale }, d_out)?;
                }
                Change::LowRank { rank, scale: own_scale } => {
                    let scale = scale * own_scale;
                    let [b, a] = self.low_rank_factors(device, indices, rank)?;
                    let d_b = self.work.d_b.slice_rows(0..indices.len()).with_width(rank);
                    device.multiply([Plain(d_out), Transposed(a)], 1.0, Set(d_b))?;
                    device.embed_backward(Lookup { table: AdapterB(slot), indices, scale }, d_b)?;
                    // `A` is no longer needed, so its gradient takes its place.
                    device.multiply([Transposed(b), Plain(d_out)], 1.0, Set(a))?;
                    let all_rows = Indices::of_range(0..rank);
                    device.embed_backward(Lookup { table: AdapterA(slot), indices: all_rows.as_slice(), scale }, a)?;
                }
            }
        }
        Ok(())
    }

    fn rows_at_a_time(&self) -> usize {
        if matches!(self.change, Change::None) { usize::MAX } else { self.work.rows.rows }
    }

    /// Copies the rows of `B` at `indices`, and all of `A`, to where products can use them.
    fn low_rank_factors<D: Ops<Buffer = B>>(
        &self,
        device: &mut D,
        indices: &[u32],
        rank: usize,
    ) -> Result<[View<B>; 2], Error> {
        let b = self.work.b.slice_rows(0..indices.len()).with_width(rank);
        let a = self.work.a.slice_rows(0..rank);
        let all_rows = Indices::of_range(0..rank);
        for (table, indices, out) in [(AdapterB(self.slot), indices, b), (AdapterA(self.slot), all_rows.as_slice(), a)]
        {
            device.fill(0.0, out);
            device.embed(Lookup { table, indices, scale: 1.0 }, out)?;
        }
        Ok([b, a])
    }

    /// Whether its adapter changes any row of this `chunk`.
    fn is_adapted_in(&self, chunk: &Range<usize>) -> bool {
        match self.change {
            Change::None => false,
            Change::Rows(replaced) => replaced.iter().any(|&row| chunk.contains(&(row as usize))),
            Change::LowRank { .. } | Change::Whole => true,
        }
    }

    /// Whether any row of this `chunk` has a gradient.
    pub fn is_trained_in<D: Ops<Buffer = B>>(&self, device: &D, chunk: &Range<usize>) -> bool {
        device.is_trained(self.slot) && (matches!(self.change, Change::None) || self.is_adapted_in(chunk))
    }

    /// Makes one `chunk` ready to be the head's, until the next is.
    pub fn chunk<D: Ops<Buffer = B>>(&self, device: &mut D, chunk: Range<usize>) -> Result<Head<B>, Error> {
        if !self.is_adapted_in(&chunk) {
            return Ok(Head::Stored(self.slot));
        }
        let [rows, gradient] = [self.work.rows, self.work.d_rows].map(|matrix| matrix.slice_rows(0..chunk.len()));
        device.fill(0.0, rows);
        self.add_rows(device, Indices::of_range(chunk).as_slice(), 1.0, rows)?;
        Ok(Head::Adapted { rows, gradient })
    }

    /// Takes the `gradient` of an adapted `chunk` back to the adapter.
    pub fn chunk_backward<D: Ops<Buffer = B>>(
        &self,
        device: &mut D,
        chunk: Range<usize>,
        gradient: View<B>,
    ) -> Result<(), Error> {
        self.add_rows_backward(device, Indices::of_range(chunk).as_slice(), 1.0, gradient)
    }
}
