//! The arguments of the operations that take many. The slices in them are the batch's, and lie in the host's memory.

use std::ops::Range;

use tightfit_model::internal::{ConvolutionSpec, DeltaRuleSpec, LayerSlot, LinearSpec, Projection, Slot};
use tightfit_quant_core::Random;

use crate::{Row, View};

/// The index in a [`Lookup`] of a token that takes no row.
pub const NO_ROW: u32 = u32::MAX;

/// Some rows of a table.
#[derive(Clone, Copy, Debug)]
pub struct Lookup<'a> {
    /// The table.
    pub table: RowSource,
    /// The row of the table for each token, or [`NO_ROW`].
    pub indices: &'a [u32],
    /// What the rows are multiplied by.
    pub scale: f32,
}

/// A matrix of the model whose rows can be looked up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowSource {
    /// The weight in this slot, without its adapter.
    Weight(Slot),
    /// The matrix `A` of the adapter on that weight.
    AdapterA(Slot),
    /// Its matrix `B`.
    AdapterB(Slot),
}

/// A linear layer in one pass, with any adapter that the device has on its weight.
#[derive(Clone, Copy, Debug)]
pub struct Linear<'a, B> {
    /// Which linear layer it is.
    pub spec: LinearSpec,
    /// One row of [`saved_len`](crate::Ops::saved_len) values, in which the adapter keeps what it needs for the backward
    /// pass.
    pub saved: View<B>,
    /// What decides the adapter's dropout masks. Without it, nothing is dropped.
    pub dropout: Option<Dropout<'a>>,
    /// Whether a forward pass leaves out any adapter.
    pub bypasses_adapter: bool,
}

/// What decides an adapter's dropout masks, so that every pass over the same tokens draws the same ones.
#[derive(Clone, Copy, Debug)]
pub struct Dropout<'a> {
    /// The linear layer's own stream of random numbers.
    pub random: Random,
    /// A key for each row of the input.
    pub keys: &'a [u64],
}

impl<'a> Dropout<'a> {
    /// The masks of this linear layer, for rows that have these keys.
    pub(crate) fn new(linear: LinearSpec, keys: &'a [u64]) -> Self {
        let of_projection = |layer: usize, projection: Projection| Random::new(layer as u64).fork(projection as u64);
        let random = match linear.weight() {
            Slot::Layer(layer, LayerSlot::Weight(projection)) => of_projection(layer, projection),
            Slot::Layer(layer, LayerSlot::Expert(expert, projection)) => {
                of_projection(layer, projection).fork(expert as u64)
            }
            _ => Random::new(u64::MAX),
        };
        Self { random, keys }
    }
}

/// The angles that rotary positions turn each token by.
#[derive(Clone, Copy, Debug)]
pub struct Rotation<'a, B> {
    /// `[positions, rotated size]`: for each position, a head's cosines and then its sines.
    pub table: View<B>,
    /// The width of one head. Its values past the table's width stay as they are.
    pub head_size: usize,
    /// Each token's position.
    pub positions: &'a [u32],
}

/// How attention divides tokens into rows, and columns into heads.
#[derive(Clone, Copy, Debug)]
pub struct Attention<'a> {
    /// The batch's rows, of which there is at least one.
    pub rows: &'a [Row],
    /// How many tokens at the start of the first row go into the cache.
    pub tokens_to_cache: usize,
    /// The width of one head.
    pub head_size: usize,
    /// The number of query heads that share a key head.
    pub group: usize,
    /// What the scores are multiplied by.
    pub scale: f32,
    /// The `c` that limits the scores, each of which then becomes `c · tanh(score / c)`.
    pub cap: Option<f32>,
    /// The most keys that a query sees, its own included.
    pub window: usize,
}

impl Attention<'_> {
    /// The positions of the tokens that go into the cache.
    pub fn positions_to_cache(&self) -> Range<usize> {
        let past = self.rows[0].past();
        past..past + self.tokens_to_cache
    }
}

/// Where generation's sequences lie among the rows of one layer's cache.
///
/// The tokens that all of them start with come first. Then each has a ring of its own for the rest, which in a layer
/// with a sliding window is no longer than that.
#[derive(Clone, Copy, Debug)]
pub struct SequencePlaces {
    /// The number of shared tokens.
    pub shared: usize,
    /// The number of rows in each ring.
    pub ring: usize,
}

impl SequencePlaces {
    /// The row that holds a sequence's token at `position`.
    pub fn row(self, sequence: usize, position: usize) -> usize {
        match position.checked_sub(self.shared) {
            None => position,
            Some(own) => self.shared + sequence * self.ring + own % self.ring,
        }
    }

    /// The rows that hold `positions`, in order: shared ones, those up to the ring's end, and those from its start. The
    /// ring must still have them all.
    pub fn rows(self, sequence: usize, positions: Range<usize>) -> [Range<usize>; 3] {
        let shared = positions.start.min(self.shared)..positions.end.min(self.shared);
        let ring_start = self.row(sequence, self.shared);
        let first = self.row(sequence, positions.start.max(self.shared));
        let own = positions.len() - shared.len();
        let before_wrap = own.min(ring_start + self.ring - first);
        [shared, first..first + before_wrap, ring_start..ring_start + own - before_wrap]
    }
}

/// One layer's cache. Position `p` is in row `p`, except in generation, where [`SequencePlaces`] says where it is.
#[derive(Clone, Copy, Debug)]
pub struct Cache<B> {
    /// `[cached tokens, 2 · keys]`: each token's keys, and then its values.
    pub keys_and_values: View<B>,
    /// The gradient that waits to go back through the cached tokens. It has the same shape in training, and otherwise
    /// no columns.
    pub gradient: View<B>,
}

/// A causal convolution over each row of a batch.
#[derive(Clone, Copy, Debug)]
pub struct Convolution<'a, B> {
    /// Its taps.
    pub spec: &'a ConvolutionSpec,
    /// The batch's rows. Only in generation may one have a past.
    pub rows: &'a [Row],
    /// In generation, `[sequences · (taps − 1), channels]`: each sequence's latest inputs, from the oldest on. A row with no
    /// past starts from zeros, whatever is there.
    pub states: Option<View<B>>,
}

/// The delta rule over each row of a batch.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule<'a, B> {
    /// Its sizes and its parameters.
    pub spec: &'a DeltaRuleSpec,
    /// The batch's rows. Only in generation may one have a past.
    pub rows: &'a [Row],
    /// `[tokens, channels]`: the queries and the keys before they are normalised, and the values.
    pub features: View<B>,
    /// `[tokens, 2 · value heads]`: each head's `b`, and then each head's `a`.
    pub controls: View<B>,
    /// Some values for each token, which a device may use as it likes. `layout/sizes.rs` says how many.
    pub room: View<B>,
    /// In generation, a row for each sequence, in which the device keeps its states. A row with no past starts from zeros.
    pub states: Option<View<B>>,
}

/// A device may lengthen the rows of the delta rule's states to a multiple of this many values.
pub const STATE_STRIP: usize = 64;

/// Where one chunk of the head's matrix is.
#[derive(Clone, Copy, Debug)]
pub enum Head<B> {
    /// It is some rows of the `[vocabulary, hidden]` weight in this slot.
    Stored(Slot),
    /// An adapter changes it, and it has been worked out in a buffer.
    Adapted {
        /// `[chunk, hidden]`.
        rows: View<B>,
        /// In training, their gradient.
        gradient: View<B>,
    },
}

/// The tokens that have a loss, on their way through the head.
#[derive(Clone, Copy, Debug)]
pub struct Targets<'a, B> {
    /// Where the chunk of the head is that an operation is given.
    pub head: Head<B>,
    /// The `c` that limits the logits, each of which then becomes `c · tanh(logit / c)`.
    pub cap: Option<f32>,
    /// The token that should follow each target.
    pub labels: &'a [u32],
    /// `[targets, hidden]`: the output of the final norm.
    pub hidden: View<B>,
    /// `[targets, largest chunk]`: room for the logits of one chunk of the vocabulary. An operation that computes logits
    /// is given no more targets than this has rows.
    pub logits: View<B>,
    /// `[targets, 3]`: the largest logit so far, the sum of `exp(logit − largest)` so far, and the label's logit.
    pub statistics: View<B>,
}

/// The number of columns of [`Targets::statistics`].
pub(crate) const STATISTICS: usize = 3;

impl<B: Copy> Targets<'_, B> {
    /// Some of the targets.
    pub(crate) fn slice(&self, targets: Range<usize>) -> Self {
        Self {
            head: self.head,
            cap: self.cap,
            labels: &self.labels[targets.clone()],
            hidden: self.hidden.slice_rows(targets.clone()),
            logits: self.logits.slice_rows(0..targets.len().min(self.logits.rows)),
            statistics: self.statistics.slice_rows(targets),
        }
    }
}
