//! The matrices before the first layer and after the last. They take the place of a layer's [`Work`](super::Work), except for
//! the residual stream and its gradient.

use tightfit_model::Dimensions;
use tightfit_model::internal::TABLE_ROWS;

use super::sizes::only_if;
use super::work::{Cursor, in_training, streams};
use crate::ops::STATISTICS;
use crate::{Capacity, View};

/// The sizes that decide the matrices at both ends.
#[derive(Clone, Copy, Debug)]
pub(super) struct EndSizes {
    pub hidden: usize,
    /// The most rows in a chunk of the vocabulary.
    chunk: usize,
    layers: usize,
    layer_input: usize,
    /// The number of targets that the head has room for.
    pub targets: usize,
}

impl EndSizes {
    pub fn new(sizes: &Dimensions, targets: usize) -> Self {
        let chunk = TABLE_ROWS.min(sizes.vocabulary);
        Self { hidden: sizes.hidden, chunk, layers: sizes.layers, layer_input: sizes.layer_input(), targets }
    }

    /// The same sizes with room for this many targets.
    pub fn with_targets(self, targets: usize) -> Self {
        Self { targets, ..self }
    }
}

/// What the adapter of the embedding or of the head works in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TableWork<B> {
    /// `[largest chunk, hidden]`: some of the table's rows, as the adapter makes them.
    pub rows: View<B>,
    pub d_rows: View<B>,
    /// `[largest chunk, rank]`: the same rows of LoRA's `B`.
    pub b: View<B>,
    pub d_b: View<B>,
    /// `[rank, hidden]`: LoRA's `A`.
    pub a: View<B>,
}

impl<B: Copy> TableWork<B> {
    fn new(sizes: EndSizes, capacity: &Capacity, cursor: &mut Cursor<B>) -> Self {
        let hidden = only_if(capacity.adapters.table_rank.is_some(), sizes.hidden);
        let rank = capacity.adapters.table_rank.unwrap_or(0);
        Self {
            rows: cursor.take(sizes.chunk, hidden),
            d_rows: cursor.take(sizes.chunk, in_training(capacity, hidden)),
            b: cursor.take(sizes.chunk, rank),
            d_b: cursor.take(sizes.chunk, in_training(capacity, rank)),
            a: cursor.take(rank, hidden),
        }
    }
}

/// What the embedding works in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct EmbeddingWork<B> {
    pub table: TableWork<B>,
    /// `[slice, layers · input]`: the projection of the tokens' vectors, before its norm.
    pub projected: View<B>,
    /// `[slice, layers · input]`: all layers' own inputs, or their gradient.
    pub inputs: View<B>,
    /// `[slice, input]`: one layer's part of that, on its way to or from the stash.
    pub one_input: View<B>,
    /// One row, for what the projection's adapter saves of a slice.
    pub adapter: View<B>,
}

impl<B: Copy> EmbeddingWork<B> {
    /// Room for the embedding, after a residual stream that has room for `tokens`.
    pub(super) fn new(sizes: EndSizes, capacity: &Capacity, tokens: usize, cursor: &mut Cursor<B>) -> Self {
        streams(sizes.hidden, capacity, tokens, cursor);
        let slice = capacity.slice.min(tokens);
        Self {
            table: TableWork::new(sizes, capacity, cursor),
            projected: cursor.take(slice, sizes.layers * sizes.layer_input),
            inputs: cursor.take(slice, sizes.layers * sizes.layer_input),
            one_input: cursor.take(slice, sizes.layer_input),
            adapter: cursor.take(1, only_if(sizes.layer_input > 0, capacity.adapters.saved_len(slice, 1))),
        }
    }

    /// The rows of a slice of this many tokens.
    pub fn of_slice(self, tokens: usize) -> Self {
        let [projected, inputs, one_input] =
            [self.projected, self.inputs, self.one_input].map(|matrix| matrix.slice_rows(0..tokens));
        Self { projected, inputs, one_input, ..self }
    }
}

/// What the head works in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeadWork<B> {
    pub table: TableWork<B>,
    /// `[slice, largest chunk]`: the logits of one chunk of the vocabulary.
    pub logits: View<B>,
    /// `[targets, hidden]`: the output of the final norm, for the targets of one batch or of several.
    pub hidden: View<B>,
    /// `[targets, hidden]`: in training, each target's weighted sum of the head's rows.
    pub weighted_sums: View<B>,
    /// `[targets, 3]`: the running statistics of each target's softmax.
    pub statistics: View<B>,
}

impl<B: Copy> HeadWork<B> {
    /// Room for the head, after a residual stream that has room for `tokens`.
    pub(super) fn new(sizes: EndSizes, capacity: &Capacity, tokens: usize, cursor: &mut Cursor<B>) -> Self {
        streams(sizes.hidden, capacity, tokens, cursor);
        Self {
            table: TableWork::new(sizes, capacity, cursor),
            logits: cursor.take(capacity.slice.min(tokens), sizes.chunk),
            hidden: cursor.take(sizes.targets, sizes.hidden),
            weighted_sums: cursor.take(sizes.targets, in_training(capacity, sizes.hidden)),
            statistics: cursor.take(sizes.targets, STATISTICS),
        }
    }
}
