//! The one table of activation sizes. The same code counts the buffers for a plan and cuts them for a pass.

use tightfit_lora::Adapter;
use tightfit_model::{Dimensions, TABLE_ROWS};
use tightfit_quant_core::Scratch;
use tightfit_quant_core::ndarray::ArrayViewMut2;
use tightfit_quant_core::parallel::AlignedFloats;
use tightfit_quant_core::simd::LANES;

use crate::error::check_at_most;
use crate::head::STATS;
use crate::ops::attention;
use crate::{Adapters, Error};

pub(crate) type Buffer<'a> = ArrayViewMut2<'a, f32>;

/// The most that a [`Decoder`](crate::Decoder) has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    pub(crate) tokens: usize,
    pub(crate) longest_row: usize,
    pub(crate) threads: usize,
    pub(crate) adapters: AdapterRoom,
    pub(crate) training: Option<Training>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Training {
    /// Counted from the last layer.
    pub layers: usize,
    /// The lowest this many of them keep only their input, and run forward again during the backward pass.
    pub recomputed: usize,
}

/// What the adapters of any one layer come to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdapterRoom {
    /// The sum of their ranks.
    pub ranks: usize,
    /// The sum of their DoRA magnitudes' lengths.
    pub magnitudes: usize,
}

impl AdapterRoom {
    /// Room for these sums.
    pub fn new(ranks: usize, magnitudes: usize) -> Self {
        Self { ranks, magnitudes }
    }

    /// The room that these adapters need.
    pub fn of(adapters: &Adapters) -> Self {
        let most = |size: fn(&Adapter) -> usize| {
            adapters.layers().iter().map(|layer| layer.values().map(size).sum()).max().unwrap_or(0)
        };
        Self::new(most(Adapter::rank), most(|adapter| adapter.magnitudes().map_or(0, <[f32]>::len)))
    }

    /// The sum of their [`Adapter::saved_len`]s.
    fn saved_len(self, tokens: usize) -> usize {
        tokens * self.ranks + (tokens + 1) * self.magnitudes
    }
}

/// Bytes that a [`Decoder`](crate::Decoder) takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// What the layers keep for the backward pass, and what one layer works in.
    pub activations: usize,
    /// A chunk of the vocabulary's logits.
    pub logits: usize,
    /// The threads' panels and attention scores, and the rotary table.
    pub scratch: usize,
}

impl Capacity {
    /// Forward passes over batches of up to `tokens`, in rows of up to `longest_row`, on up to `threads`.
    pub fn new(tokens: usize, longest_row: usize, threads: usize) -> Self {
        Self {
            tokens,
            longest_row: longest_row.min(tokens),
            threads: threads.max(1),
            adapters: AdapterRoom::default(),
            training: None,
        }
    }

    /// Adds room for adapters.
    pub fn with_adapters(self, adapters: AdapterRoom) -> Self {
        Self { adapters, ..self }
    }

    /// Adds room for a backward pass through the last `layers`, of which `recomputed` keep only their input.
    /// The last layer is never recomputed, as its activations are still there.
    pub fn with_backward(self, layers: usize, recomputed: usize) -> Self {
        Self { training: Some(Training { layers, recomputed: recomputed.min(layers.saturating_sub(1)) }), ..self }
    }

    /// The most tokens in a batch.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The bytes that a decoder of this capacity allocates.
    pub fn footprint(&self, sizes: &Dimensions) -> Result<Footprint, Error> {
        // With the limits on a config, these keep every sum within 64 bits.
        check_at_most("the number of tokens in a micro-batch", self.tokens, 1 << 24)?;
        check_at_most("the sum of a layer's ranks", self.adapters.ranks, 1 << 20)?;
        check_at_most("the number of a layer's magnitudes", self.adapters.magnitudes, 1 << 24)?;
        check_at_most("the number of threads", self.threads, 1 << 12)?;
        check_at_most(
            "the number of trained layers",
            self.training.map_or(0, |training| training.layers),
            sizes.layers,
        )?;
        let logits = size_of::<f32>() * floats(self.tokens, logits_width(sizes));
        let tables =
            AlignedFloats::footprint(self.scores_len()) + size_of::<f32>() * self.longest_row * sizes.head_size;
        Ok(Footprint {
            activations: AlignedFloats::footprint(self.arena_len(sizes)) - logits,
            logits,
            scratch: Scratch::footprint(self.threads) + tables,
        })
    }

    pub(crate) fn scores_len(&self) -> usize {
        self.threads * attention::scores_len(self.longest_row) * if self.training.is_some() { 2 } else { 1 }
    }

    pub(crate) fn arena_len(&self, sizes: &Dimensions) -> usize {
        let Training { layers, recomputed } = self.training.unwrap_or(Training { layers: 0, recomputed: 0 });
        let mut len = 0;
        Work::new(sizes, self, &mut |width| len += floats(self.tokens, width));
        len + (layers - recomputed).max(1) * self.tape_len(sizes, self.tokens)
            + recomputed * floats(self.tokens, sizes.hidden)
    }

    pub(crate) fn tape_len(&self, sizes: &Dimensions, tokens: usize) -> usize {
        let mut len = 0;
        Tape::new(sizes, self, tokens, &mut |rows, width| len += floats(rows, width));
        len
    }
}

fn logits_width(sizes: &Dimensions) -> usize {
    TABLE_ROWS.min(sizes.vocabulary)
}

/// Floats in a buffer, rounded so that the next starts on a cache line.
pub(crate) fn floats(tokens: usize, width: usize) -> usize {
    (tokens * width).next_multiple_of(LANES)
}

/// Cuts a `[tokens, width]` buffer off the front of `memory`.
pub(crate) fn cut<'a>(memory: &mut &'a mut [f32], tokens: usize, width: usize) -> Buffer<'a> {
    let buffer = memory.split_off_mut(..floats(tokens, width)).expect("the arena was sized by the same table");
    Buffer::from_shape((tokens, width), buffer).expect("the buffer is this large")
}

/// What one layer's forward pass keeps for its backward pass, which overwrites it with gradients.
/// The norms' and the activation's outputs are cheap to compute again, and are not kept.
pub(crate) struct Tape<B> {
    pub input: B,
    pub query: B,
    pub key: B,
    pub value: B,
    pub attended: B,
    pub mlp_input: B,
    pub gate: B,
    pub up: B,
    pub adapters: B,
}

impl<B> Tape<B> {
    /// `supply(rows, width)` gives a buffer of that shape.
    pub fn new(
        sizes: &Dimensions,
        capacity: &Capacity,
        tokens: usize,
        supply: &mut impl FnMut(usize, usize) -> B,
    ) -> Self {
        let adapters = supply(1, capacity.adapters.saved_len(tokens));
        let mut take = |width| supply(tokens, width);
        let (queries, keys) = (sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size);
        let backward = usize::from(capacity.training.is_some());
        Self {
            input: take(backward * sizes.hidden),
            query: take(queries),
            key: take(keys),
            value: take(keys),
            attended: take(queries),
            mlp_input: take(backward * sizes.hidden),
            gate: take(sizes.intermediate),
            up: take(sizes.intermediate),
            adapters,
        }
    }
}

/// What all layers work in, one after another. A name that starts with `d_` is a gradient.
pub(crate) struct Work<B> {
    pub stream: B,
    pub normed: B,
    pub activated: B,
    pub logits: B,
    pub stats: B,
    pub d_stream: B,
    pub d_normed: B,
    pub d_activated: B,
    pub d_attended: B,
    /// For each query head, before the heads that share a key are summed.
    pub d_keys: B,
    pub d_values: B,
}

impl<B> Work<B> {
    /// `take(width)` supplies a buffer of that many floats for each token.
    pub fn new(sizes: &Dimensions, capacity: &Capacity, take: &mut impl FnMut(usize) -> B) -> Self {
        let (queries, backward) = (sizes.heads * sizes.head_size, usize::from(capacity.training.is_some()));
        Self {
            stream: take(sizes.hidden),
            normed: take(sizes.hidden),
            activated: take(sizes.intermediate),
            logits: take(logits_width(sizes)),
            stats: take(STATS),
            d_stream: take(backward * sizes.hidden),
            d_normed: take(backward * sizes.hidden),
            d_activated: take(backward * sizes.intermediate),
            d_attended: take(backward * queries),
            d_keys: take(backward * queries),
            d_values: take(backward * queries),
        }
    }
}
