//! The matrices that operations work on. A name that starts with `d_` is a gradient.

use std::ops::Range;

use tightfit_model::internal::TABLE_ROWS;

use super::{Kept, LayerSizes};
use crate::ops::STATISTICS;
use crate::{Capacity, View};

/// What a layer works in. Only attention needs all tokens at once, so most matrices have room for one slice of them.
///
/// Those that are named like a [`Kept`] matrix hold it, and the backward pass overwrites them with their gradients. What a
/// layer does not need has no columns.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work<B> {
    /// `[tokens, hidden]`: the residual stream.
    pub stream: View<B>,
    pub d_stream: View<B>,
    /// `[tokens, queries + 2 · keys]`.
    pub qkv: View<B>,
    /// `[tokens, queries]`.
    pub attended: View<B>,
    /// `[slice, hidden]`: the output of the latest norm.
    pub normed: View<B>,
    pub d_normed: View<B>,
    /// `[slice, queries]`.
    pub raw_queries: View<B>,
    /// `[slice, keys]`.
    pub raw_keys: View<B>,
    /// `[slice, queries]`: the gradient of a slice of `attended`, until it takes that slice's place.
    pub d_attended: View<B>,
    /// `[slice, hidden]`.
    pub attention_output: View<B>,
    /// `[slice, intermediate]`.
    pub gate: View<B>,
    /// `[slice, intermediate]`.
    pub up: View<B>,
    /// `[slice, intermediate]`: the output of the activation function.
    pub activated: View<B>,
    pub d_activated: View<B>,
    /// `[slice, hidden]`.
    pub mlp_output: View<B>,
    /// One row, for what the layer's adapters save of a slice.
    pub adapters: View<B>,
}

impl<B: Copy> Work<B> {
    /// Room for `tokens` in a layer of these sizes.
    pub(super) fn new(layer: &LayerSizes, capacity: &Capacity, tokens: usize, cursor: &mut Cursor<B>) -> Self {
        let slice = capacity.slice.min(tokens);
        let [stream, d_stream] = streams(layer.hidden, capacity, tokens, cursor);
        Self {
            stream,
            d_stream,
            qkv: cursor.take(tokens, layer.width(Kept::Qkv)),
            attended: cursor.take(tokens, layer.width(Kept::Attended)),
            normed: cursor.take(slice, layer.hidden),
            d_normed: cursor.take(slice, in_training(capacity, layer.hidden)),
            raw_queries: cursor.take(slice, layer.width(Kept::RawQueries)),
            raw_keys: cursor.take(slice, layer.width(Kept::RawKeys)),
            d_attended: cursor.take(slice, in_training(capacity, layer.width(Kept::Attended))),
            attention_output: cursor.take(slice, layer.width(Kept::AttentionOutput)),
            gate: cursor.take(slice, layer.width(Kept::Gate)),
            up: cursor.take(slice, layer.width(Kept::Up)),
            activated: cursor.take(slice, layer.width(Kept::Up)),
            d_activated: cursor.take(slice, in_training(capacity, layer.width(Kept::Up))),
            mlp_output: cursor.take(slice, layer.width(Kept::MlpOutput)),
            adapters: cursor.take(1, capacity.adapters.saved_len(slice, 1)),
        }
    }

    /// The rows of some tokens. A matrix with room for one slice gives its first rows, and no more than it has.
    pub fn of_tokens(self, tokens: Range<usize>) -> Self {
        let own_rows = |matrix: View<B>| matrix.slice_rows(tokens.clone());
        let first_rows = |matrix: View<B>| matrix.slice_rows(0..tokens.len().min(matrix.rows));
        Self {
            stream: own_rows(self.stream),
            d_stream: own_rows(self.d_stream),
            qkv: own_rows(self.qkv),
            attended: own_rows(self.attended),
            normed: first_rows(self.normed),
            d_normed: first_rows(self.d_normed),
            raw_queries: first_rows(self.raw_queries),
            raw_keys: first_rows(self.raw_keys),
            d_attended: first_rows(self.d_attended),
            attention_output: first_rows(self.attention_output),
            gate: first_rows(self.gate),
            up: first_rows(self.up),
            activated: first_rows(self.activated),
            d_activated: first_rows(self.d_activated),
            mlp_output: first_rows(self.mlp_output),
            adapters: self.adapters,
        }
    }
}

/// What the head works in. It takes the place of a layer's [`Work`], except for the residual stream and its gradient.
#[derive(Clone, Copy, Debug)]
pub(crate) struct HeadWork<B> {
    /// `[slice, largest chunk]`: the logits of one chunk of the vocabulary.
    pub logits: View<B>,
    /// `[targets, hidden]`: the output of the final norm, for the targets of one batch or of several.
    pub hidden: View<B>,
    /// `[targets, hidden]`: in training, each target's weighted sum of the head's rows.
    pub weighted_sums: View<B>,
    /// `[targets, 3]`: the running statistics of each target's softmax.
    pub statistics: View<B>,
}

/// The sizes of a [`HeadWork`].
#[derive(Clone, Copy, Debug)]
pub(super) struct HeadSizes {
    pub hidden: usize,
    pub vocabulary: usize,
    pub targets: usize,
}

impl<B: Copy> HeadWork<B> {
    /// Room for the head, after a residual stream that has room for `tokens`.
    pub(super) fn new(head: HeadSizes, capacity: &Capacity, tokens: usize, cursor: &mut Cursor<B>) -> Self {
        streams(head.hidden, capacity, tokens, cursor);
        Self {
            logits: cursor.take(capacity.slice.min(tokens), TABLE_ROWS.min(head.vocabulary)),
            hidden: cursor.take(head.targets, head.hidden),
            weighted_sums: cursor.take(head.targets, in_training(capacity, head.hidden)),
            statistics: cursor.take(head.targets, STATISTICS),
        }
    }
}

/// The residual stream and its gradient, which have the same place in every layer and in the head.
fn streams<B: Copy>(hidden: usize, capacity: &Capacity, tokens: usize, cursor: &mut Cursor<B>) -> [View<B>; 2] {
    [cursor.take(tokens, hidden), cursor.take(tokens, in_training(capacity, hidden))]
}

/// The width of a matrix that only training has.
pub(super) fn in_training(capacity: &Capacity, width: usize) -> usize {
    if capacity.is_for_training() { width } else { 0 }
}

/// Hands out one matrix after another from a buffer. With `()` for a buffer, its offset counts the values that they take.
pub(super) struct Cursor<B> {
    pub buffer: B,
    /// Where the next matrix starts.
    pub offset: usize,
    pub alignment: usize,
}

impl<B: Copy> Cursor<B> {
    pub fn take(&mut self, rows: usize, width: usize) -> View<B> {
        let view = View::new(self.buffer, self.offset, rows, width);
        self.offset += (rows * width).next_multiple_of(self.alignment);
        view
    }
}
