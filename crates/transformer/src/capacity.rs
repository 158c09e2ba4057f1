//! How much a decoder has room for, and the bytes that this takes.

use tightfit_lora::internal::{AdapterShape, STAMP_LEN};
use tightfit_model::Dimensions;
use tightfit_model::internal::{Projection, Slot, Slots, TABLE_ROWS};
use tightfit_quant_core::Precision;

use crate::error::check_at_most;
use crate::layout::LayerSizes;
use crate::{Adapters, Error, SequencePlaces, StashFormat, cpu};

/// The number of tokens in a slice. The products run at full speed on this many, so more would only take memory.
const SLICE_TOKENS: usize = 512;

/// The most that a [`Decoder`](crate::Decoder) has room for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// The most tokens in a batch.
    pub(crate) tokens: usize,
    /// The number of tokens that everything but attention works on at a time.
    pub(crate) slice: usize,
    /// The most tokens in a row, with its past.
    pub(crate) longest_row: usize,
    /// The most tokens in the cache or, in generation, in each sequence.
    pub(crate) context: usize,
    /// The sequences that the cache holds, if it is for generation.
    pub(crate) sequences: Option<Sequences>,
    pub(crate) precision: Precision,
    pub(crate) threads: usize,
    pub(crate) adapters: AdapterRoom,
    pub(crate) backward: Option<Backward>,
    pub(crate) sweep: SweepSize,
    /// See [`with_branches`](Self::with_branches).
    pub(crate) has_branches: bool,
    /// See [`bypassing_adapters`](Self::bypassing_adapters).
    pub(crate) bypasses_adapters: bool,
}

/// The most that goes through a layer before anything goes through the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SweepSize {
    pub batches: usize,
    /// The tokens of all those batches.
    pub tokens: usize,
}

/// The texts that are generated side by side.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Sequences {
    pub count: usize,
    /// The number of tokens that they all start with, and that are cached only once.
    pub shared: usize,
}

/// How far a backward pass can go.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Backward {
    /// The number of layers that it can go through, counted from the last.
    pub layers: usize,
    /// The lowest this many of them keep only their input, and run forward again during the backward pass.
    pub recomputed: usize,
    /// Whether those inputs wait on disk, with whatever else waits between two layers.
    pub inputs_on_disk: bool,
}

/// The room that the adapters of any one layer need.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct AdapterRoom {
    /// The sum of their ranks.
    pub ranks: usize,
    /// The sum of their DoRA magnitudes' lengths.
    pub magnitudes: usize,
    /// Whether any has dropout.
    pub has_dropout: bool,
    /// If the embedding or the head has an adapter, the highest rank of LoRA there. It is zero where rows are only replaced.
    pub table_rank: Option<usize>,
}

impl AdapterRoom {
    /// Room for these sums.
    pub fn new(ranks: usize, magnitudes: usize, has_dropout: bool) -> Self {
        Self { ranks, magnitudes, has_dropout, table_rank: None }
    }

    /// Sets the [`table_rank`](Self::table_rank).
    pub fn with_table_rank(self, table_rank: Option<usize>) -> Self {
        Self { table_rank, ..self }
    }

    /// The room that these adapters need.
    pub fn of(adapters: &Adapters) -> Self {
        Self::of_shapes(adapters, |adapter| adapter.into())
    }

    pub(crate) fn of_shapes<T>(adapters: &Slots<T>, shape: impl Fn(&T) -> AdapterShape + Copy) -> Self {
        let mut room = Self::default();
        for layer in adapters.layers() {
            // One expert runs at a time.
            let largest_expert = layer.expert_values().map(shape).max_by_key(|adapter| adapter.rank);
            let of_an_expert = Projection::OF_EXPERT.iter().filter_map(|_| largest_expert);
            room.widen_for(layer.own_values().map(shape).chain(of_an_expert));
        }
        room.widen_for(adapters.get(Slot::LayerInputProjection).map(shape).into_iter());
        let of_tables = [Slot::Embedding, Slot::Head].into_iter().filter_map(|slot| adapters.get(slot)).map(shape);
        room.with_table_rank(of_tables.map(|adapter| if adapter.replaces_rows() { 0 } else { adapter.rank }).max())
    }

    /// Makes room for adapters that save their values side by side.
    fn widen_for(&mut self, adapters: impl Iterator<Item = AdapterShape>) {
        let mut ranks = 0;
        let mut magnitudes = 0;
        for adapter in adapters {
            ranks += adapter.rank;
            magnitudes += adapter.magnitudes();
            self.has_dropout |= adapter.dropout > 0.0;
        }
        self.ranks = self.ranks.max(ranks);
        self.magnitudes = self.magnitudes.max(magnitudes);
    }

    /// A bound on the values that a layer's adapters save for `tokens`, which are cut into this many `slices`.
    pub(crate) fn saved_len(self, tokens: usize, slices: usize) -> usize {
        let most_adapters = self.ranks.min(Projection::ALL.len());
        tokens * (self.ranks + self.magnitudes) + slices * (self.magnitudes + most_adapters * STAMP_LEN)
    }
}

/// The bytes that a [`Decoder`](crate::Decoder) takes on the CPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Footprint {
    /// What the layers keep for the backward pass, and what one layer works in.
    pub activations: usize,
    /// The logits of one chunk of the vocabulary.
    pub logits: usize,
    /// Cached keys and values, and in training their gradients.
    pub cache: usize,
    /// The threads' panels and attention scores, the rotary tables, and the targets' log-probabilities.
    pub scratch: usize,
    /// The activations that wait in a temporary file, and so take no memory.
    pub disk: usize,
    /// What a sweep reads, beside the layers.
    pub reads: Reads,
}

/// What a training sweep reads if every batch is as large as it may be, and all of its tokens are targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Reads {
    /// How often it goes through the head's matrix.
    pub head: usize,
    /// The bytes that come back from the stash's temporary file.
    pub stash_bytes: usize,
}

impl Capacity {
    /// The most tokens that all sequences can have together.
    pub const MOST_CACHED_TOKENS: usize = 1 << 24;

    /// The most tokens in a batch, and in all the batches of a sweep.
    pub const MOST_TOKENS: usize = 1 << 24;

    /// Room for forward passes over batches of up to `tokens`, in rows of up to `longest_row`, on up to `threads`.
    pub fn new(tokens: usize, longest_row: usize, threads: usize) -> Self {
        Self {
            tokens,
            slice: SLICE_TOKENS,
            longest_row: longest_row.min(tokens),
            context: 0,
            sequences: None,
            precision: Precision::F32,
            threads: threads.max(1),
            adapters: AdapterRoom::default(),
            backward: None,
            sweep: SweepSize { batches: 1, tokens },
            has_branches: false,
            bypasses_adapters: false,
        }
    }

    /// Adds room for adapters.
    pub fn with_adapters(self, adapters: AdapterRoom) -> Self {
        Self { adapters, ..self }
    }

    /// Has forward passes run the base alone, whatever adapters the device holds.
    pub fn bypassing_adapters(self) -> Self {
        Self { bypasses_adapters: true, ..self }
    }

    /// Makes every row that has a past a *branch*: it continues the first tokens of the latest row of its batch that has none.
    ///
    /// Nothing stays cached from one batch to the next, so all layers take turns with one cache.
    pub fn with_branches(self) -> Self {
        Self { has_branches: true, ..self }
    }

    /// The most tokens that attention goes back through at once, with each row's past.
    pub(crate) fn tokens_with_past(&self) -> usize {
        if self.has_branches { self.tokens + self.context } else { self.tokens }
    }

    /// Adds a cache for the keys and values of `context` tokens. A row's past counts towards the longest row, and in a
    /// backward pass towards the batch's tokens too.
    pub fn with_context(self, context: usize) -> Self {
        Self { context, longest_row: self.longest_row.max(context), ..self }
    }

    /// Adds room for a backward pass through the last `layers`, of which `recomputed` keep only their input.
    pub fn with_backward(self, layers: usize, recomputed: usize) -> Self {
        Self { backward: Some(Backward { layers, recomputed: recomputed.min(layers), inputs_on_disk: false }), ..self }
    }

    /// Has the inputs of the layers that [are recomputed](Self::with_backward) wait in a temporary file.
    pub fn with_inputs_on_disk(self) -> Self {
        Self { backward: self.backward.map(|backward| Backward { inputs_on_disk: true, ..backward }), ..self }
    }

    /// Adds room for this many `batches`, with `tokens` in all, to go through each layer before any goes through the
    /// next.
    pub fn with_sweep(self, batches: usize, tokens: usize) -> Self {
        Self { sweep: SweepSize { batches: batches.max(1), tokens: tokens.max(self.tokens) }, ..self }
    }

    /// Changes the number of tokens that everything but attention works on at a time.
    pub fn with_slice(self, tokens: usize) -> Self {
        Self { slice: tokens.max(1), ..self }
    }

    /// Makes the cache one for generation, in which each of `count` sequences has the whole context. Their first
    /// `shared` tokens are the same, and take room only once. A layer with a sliding window caches only that many more.
    pub fn with_sequences(self, count: usize, shared: usize) -> Self {
        Self { sequences: Some(Sequences { count: count.max(1), shared }), ..self }
    }

    /// Has the large products run in another arithmetic than f32. Those are the products with the weights and the
    /// head, and in bf16 those of attention too, except in generation. What training keeps for the backward pass is
    /// then rounded to bf16.
    pub fn with_precision(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }

    /// The longest prefix that rows of up to `seq_len` tokens share in training: as many tokens as can be cached, with
    /// their gradients, in the memory of one layer's activations. A model with recurrent layers shares none.
    pub fn longest_prefix(sizes: &Dimensions, seq_len: usize) -> usize {
        if sizes.recurrence.is_some() {
            return 0;
        }
        let layer = LayerSizes::with_attention(sizes);
        let one_layers_activations = seq_len.saturating_mul(layer.tape_width_in_training());
        let cached_for_a_token = sizes.layers * layer.cache_width_in_training();
        (one_layers_activations / cached_for_a_token).min(seq_len.saturating_sub(2))
    }

    /// The most tokens in a batch.
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Whether rows may be [branches](Self::with_branches).
    pub fn has_branches(&self) -> bool {
        self.has_branches
    }

    /// The most batches in a sweep.
    pub fn batches(&self) -> usize {
        self.sweep.batches
    }

    /// The most tokens in all the batches of a sweep.
    pub fn sweep_tokens(&self) -> usize {
        self.sweep.tokens
    }

    /// The arithmetic of the large products.
    pub fn precision(&self) -> Precision {
        self.precision
    }

    /// The most tokens in the cache.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The bytes that a decoder of this capacity allocates on the CPU, if every layer is as wide as `sizes` says.
    ///
    /// # Errors
    /// If the capacity is beyond the limits that keep every size within 64 bits.
    pub fn footprint(&self, sizes: &Dimensions) -> Result<Footprint, Error> {
        self.check_limits(sizes)?;
        Ok(cpu::footprint(sizes, self))
    }

    /// With the limits on a config, these keep every size within 64 bits.
    pub(crate) fn check_limits(&self, sizes: &Dimensions) -> Result<(), Error> {
        check_at_most("the number of tokens in a micro-batch", self.tokens, Self::MOST_TOKENS)?;
        check_at_most("the number of tokens in a sweep", self.sweep.tokens, Self::MOST_TOKENS)?;
        check_at_most("the number of batches in a sweep", self.sweep.batches, Self::MOST_TOKENS)?;
        check_at_most("the context", self.context, Self::MOST_CACHED_TOKENS)?;
        if let Some(Sequences { count, shared }) = self.sequences {
            check_at_most("the number of sequences", count, self.tokens)?;
            check_at_most("the context of all sequences", count * self.context, Self::MOST_CACHED_TOKENS)?;
            check_at_most("the shared prefix's length", shared + 1, self.context)?;
        }
        check_at_most("the sum of a layer's ranks", self.adapters.ranks, 1 << 20)?;
        check_at_most("the number of a layer's magnitudes", self.adapters.magnitudes, 1 << 24)?;
        check_at_most("the rank of a table's adapter", self.adapters.table_rank.unwrap_or(0), TABLE_ROWS)?;
        check_at_most("the number of threads", self.threads, 1 << 12)?;
        check_at_most("the number of trained layers", self.backward.unwrap_or_default().layers, sizes.layers)
    }

    pub(crate) fn is_for_training(&self) -> bool {
        self.backward.is_some()
    }

    /// The most tokens in a slice.
    pub(crate) fn slice_tokens(&self) -> usize {
        self.slice.min(self.tokens)
    }

    /// How activations are kept for the backward pass.
    pub(crate) fn kept_format(&self) -> StashFormat {
        if self.precision == Precision::F32 { StashFormat::F32 } else { StashFormat::Bf16 }
    }

    /// The number of tokens that a layer with this window caches.
    pub(crate) fn cached_tokens(&self, window: Option<usize>) -> usize {
        match (self.sequences, self.sequence_places(window)) {
            (Some(sequences), Some(places)) => places.shared + sequences.count * places.ring,
            _ => self.context,
        }
    }

    /// In generation, where the sequences lie in the cache of a layer with this window.
    pub(crate) fn sequence_places(&self, window: Option<usize>) -> Option<SequencePlaces> {
        let shared = self.sequences?.shared;
        let own = self.context - shared;
        Some(SequencePlaces { shared, ring: own.min(window.unwrap_or(own)) })
    }
}
