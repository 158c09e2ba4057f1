//! The one table of activation sizes. The same code counts the buffers for a plan and cuts them for a pass.

use tightfit_lora::{Adapter, STAMP_LEN};
use tightfit_model::{Dimensions, Projection, TABLE_ROWS};
use tightfit_quant_core::Scratch;
use tightfit_quant_core::ndarray::{ArrayViewMut2, Axis};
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
    pub(crate) context: usize,
    /// Whether a layer with a window caches only that many tokens. A batch must then be one row.
    pub(crate) rolls: bool,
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
    /// Whether any has dropout.
    pub has_dropout: bool,
}

impl AdapterRoom {
    /// Room for these sums.
    pub fn new(ranks: usize, magnitudes: usize, has_dropout: bool) -> Self {
        Self { ranks, magnitudes, has_dropout }
    }

    /// The room that these adapters need.
    pub fn of(adapters: &Adapters) -> Self {
        let most = |size: fn(&Adapter) -> usize| {
            adapters.layers().iter().map(|layer| layer.values().map(size).sum()).max().unwrap_or(0)
        };
        let magnitudes = most(|adapter| adapter.magnitudes().map_or(0, <[f32]>::len));
        Self::new(most(Adapter::rank), magnitudes, adapters.values().any(|adapter| adapter.dropout() > 0.0))
    }

    /// The sum of their [`Adapter::saved_len`]s, if every projection has one.
    fn saved_len(self, tokens: usize) -> usize {
        let stamps = self.ranks.min(Projection::ALL.len()) * STAMP_LEN;
        tokens * self.ranks + (tokens + 1) * self.magnitudes + stamps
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
    /// Cached keys and values, and in training their gradients.
    pub cache: usize,
    /// The threads' panels and attention scores, and the rotary tables.
    pub scratch: usize,
}

impl Capacity {
    /// Forward passes over batches of up to `tokens`, in rows of up to `longest_row`, on up to `threads`.
    pub fn new(tokens: usize, longest_row: usize, threads: usize) -> Self {
        Self {
            tokens,
            longest_row: longest_row.min(tokens),
            context: 0,
            rolls: false,
            threads: threads.max(1),
            adapters: AdapterRoom::default(),
            training: None,
        }
    }

    /// Adds room for adapters.
    pub fn with_adapters(self, adapters: AdapterRoom) -> Self {
        Self { adapters, ..self }
    }

    /// Adds a cache for the keys and values of `context` tokens. A row counts towards the longest with its past, and
    /// in a backward pass towards the batch's tokens too.
    pub fn with_context(self, context: usize) -> Self {
        Self { context, longest_row: self.longest_row.max(context), ..self }
    }

    /// Adds room for a backward pass through the last `layers`, of which `recomputed` keep only their input.
    /// The last layer is never recomputed, as its activations are still there.
    pub fn with_backward(self, layers: usize, recomputed: usize) -> Self {
        Self { training: Some(Training { layers, recomputed: recomputed.min(layers.saturating_sub(1)) }), ..self }
    }

    /// The longest prefix that rows of up to `seq_len` tokens share in training: as many tokens as can be cached, with
    /// their gradients, in the memory of one layer's activations.
    pub fn longest_prefix(sizes: &Dimensions, seq_len: usize) -> usize {
        let training = Self::new(1, 1, 1).with_backward(1, 0);
        let (mut tape, cached) = (0, sizes.layers * training.cache_widths(sizes).iter().sum::<usize>());
        Tape::new(sizes, &training, &mut |width| tape += width);
        (seq_len.saturating_mul(tape) / cached).min(seq_len.saturating_sub(2))
    }

    /// The most tokens in a batch.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The most tokens in the cache.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The bytes that a decoder of this capacity allocates.
    pub fn footprint(&self, sizes: &Dimensions) -> Result<Footprint, Error> {
        // With the limits on a config, these keep every sum within 64 bits.
        check_at_most("the number of tokens in a micro-batch", self.tokens, 1 << 24)?;
        check_at_most("the context", self.context, 1 << 24)?;
        check_at_most("the sum of a layer's ranks", self.adapters.ranks, 1 << 20)?;
        check_at_most("the number of a layer's magnitudes", self.adapters.magnitudes, 1 << 24)?;
        check_at_most("the number of threads", self.threads, 1 << 12)?;
        check_at_most(
            "the number of trained layers",
            self.training.map_or(0, |training| training.layers),
            sizes.layers,
        )?;
        let logits = size_of::<f32>() * floats(self.tokens, logits_width(sizes));
        let tables = AlignedFloats::footprint(self.scores_len())
            + size_of::<f32>() * self.longest_row * sizes.head_size * sizes.rotations;
        Ok(Footprint {
            activations: AlignedFloats::footprint(self.arena_len(sizes)) - logits,
            logits,
            cache: size_of::<f32>() * self.caches_len(sizes, sizes.layers, sizes.windowed_layers),
            scratch: Scratch::footprint(self.threads) + tables,
        })
    }

    pub(crate) fn scores_len(&self) -> usize {
        self.threads * attention::scores_len(self.longest_row) * if self.training.is_some() { 2 } else { 1 }
    }

    pub(crate) fn arena_len(&self, sizes: &Dimensions) -> usize {
        let Training { layers, recomputed } = self.training.unwrap_or(Training { layers: 0, recomputed: 0 });
        let mut len = self.spare_widths(sizes).iter().map(|&width| floats(self.tokens, width)).sum::<usize>();
        Work::new(sizes, self, &mut |width| len += floats(self.tokens, width));
        len + (layers - recomputed).max(1) * self.tape_len(sizes, self.tokens)
            + recomputed * floats(self.tokens, sizes.hidden)
    }

    pub(crate) fn tape_len(&self, sizes: &Dimensions, tokens: usize) -> usize {
        let mut len = floats(1, self.adapters.saved_len(tokens));
        Tape::new(sizes, self, &mut |width| len += floats(tokens, width));
        len
    }

    /// For each token: attention's two shares, and an adapter's input after dropout.
    pub(crate) fn spare_widths(&self, sizes: &Dimensions) -> [usize; 3] {
        let queries = sizes.heads * sizes.head_size;
        let dropped = usize::from(self.adapters.has_dropout) * queries.max(sizes.hidden).max(sizes.intermediate);
        [queries, queries, dropped].map(|width| width * usize::from(self.training.is_some()))
    }

    /// For each cached token of a layer: its keys and values, and their gradients.
    pub(crate) fn cache_widths(&self, sizes: &Dimensions) -> [usize; 2] {
        [1, usize::from(self.training.is_some())].map(|copies| copies * 2 * sizes.kv_heads * sizes.head_size)
    }

    /// The tokens that a layer with this window caches.
    pub(crate) fn cached_tokens(&self, window: Option<usize>) -> usize {
        window.filter(|_| self.rolls).map_or(self.context, |window| window.min(self.context))
    }

    /// Floats in the caches of `layers`, of which `windowed` have a window.
    pub(crate) fn caches_len(&self, sizes: &Dimensions, layers: usize, windowed: usize) -> usize {
        let len = |window| {
            self.cache_widths(sizes).map(|width| floats(self.cached_tokens(window), width)).iter().sum::<usize>()
        };
        windowed * len(sizes.window) + (layers - windowed) * len(None)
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

/// Declares a set of buffers that have a row for each token.
macro_rules! buffers {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident),* $(,)? }) => {
        $(#[$doc])*
        pub(crate) struct $name<B> {
            $($(#[$field_doc])* pub $field: B),*
        }

        impl $name<Buffer<'_>> {
            /// The rows of the first `tokens`.
            pub fn first(&mut self, tokens: usize) -> $name<Buffer<'_>> {
                $name { $($field: self.$field.view_mut().split_at(Axis(0), tokens).0),* }
            }
        }
    };
}

buffers! {
    /// What one layer's forward pass keeps for its backward pass, which overwrites it with gradients. The norms' and
    /// the activation's outputs are cheap to compute again, and are not kept. What a family lacks has no columns.
    Tape {
        input,
        /// Before their norm.
        raw_queries,
        raw_keys,
        qkv,
        attended,
        /// Before its norm.
        attention_output,
        mlp_input,
        gate,
        up,
        mlp_output,
    }
}

impl<B> Tape<B> {
    /// `take(width)` supplies a buffer of that many floats for each token.
    pub fn new(sizes: &Dimensions, capacity: &Capacity, take: &mut impl FnMut(usize) -> B) -> Self {
        let (queries, keys) = (sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size);
        let mut take = |is_needed, width| take(if is_needed { width } else { 0 });
        Self {
            input: take(capacity.training.is_some(), sizes.hidden),
            raw_queries: take(sizes.has_head_norms, queries),
            raw_keys: take(sizes.has_head_norms, keys),
            qkv: take(true, queries + 2 * keys),
            attended: take(true, queries),
            attention_output: take(sizes.has_output_norms, sizes.hidden),
            mlp_input: take(capacity.training.is_some(), sizes.hidden),
            gate: take(sizes.is_gated, sizes.intermediate),
            up: take(true, sizes.intermediate),
            mlp_output: take(sizes.has_output_norms, sizes.hidden),
        }
    }
}

buffers! {
    /// What all layers work in, one after another. A name that starts with `d_` is a gradient.
    Work { stream, normed, activated, logits, stats, d_stream, d_normed, d_activated, d_attended }
}

impl<B> Work<B> {
    /// `take(width)` supplies a buffer of that many floats for each token.
    pub fn new(sizes: &Dimensions, capacity: &Capacity, take: &mut impl FnMut(usize) -> B) -> Self {
        let backward = usize::from(capacity.training.is_some());
        Self {
            stream: take(sizes.hidden),
            normed: take(sizes.hidden),
            activated: take(sizes.intermediate),
            logits: take(logits_width(sizes)),
            stats: take(STATS),
            d_stream: take(backward * sizes.hidden),
            d_normed: take(backward * sizes.hidden),
            d_activated: take(backward * sizes.intermediate),
            d_attended: take(backward * sizes.heads * sizes.head_size),
        }
    }
}
