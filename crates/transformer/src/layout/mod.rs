//! The one table of activation sizes. The same code counts the values for a plan and places them for a pass.

mod ends;
mod sizes;
mod stash;
mod work;

use std::ops::Range;

use tightfit_model::Dimensions;

pub(crate) use ends::{EmbeddingWork, HeadWork, TableWork};
pub(crate) use sizes::{Kept, LayerSizes};
pub(crate) use stash::{LayerStash, Lent, Position, Stashed};
pub(crate) use work::Work;

use crate::ops::STATISTICS;
use crate::{Cache, Capacity, Reads, StashBytes, View};
use ends::EndSizes;
use stash::StashCursor;
use work::{Cursor, in_training};

/// The places of one layer's memory.
#[derive(Clone, Copy, Debug)]
struct LayerPlaces {
    sizes: LayerSizes,
    /// A layer that the backward pass does not reach has nothing in the stash.
    stash: Option<LayerStash>,
    own_input: Stashed,
    lent: Lent,
    cache: usize,
}

/// Where each matrix lies in the buffer of activations, in that of the caches, and in the stash.
///
/// All layers and the head work in the same activations, one after another. So only the stash and the caches grow with
/// the number of layers.
#[derive(Debug)]
pub(crate) struct Layout {
    capacity: Capacity,
    alignment: usize,
    layers: Vec<LayerPlaces>,
    ends: EndSizes,
    waiting_stream: Stashed,
    /// The number of tokens that the activations now have room for.
    room: usize,
    activations_len: usize,
    caches_len: usize,
    stash_bytes: StashBytes,
}

impl Layout {
    /// The heap bytes of the layout itself, for a model of this many layers.
    pub fn footprint(layers: usize) -> usize {
        layers * size_of::<LayerPlaces>()
    }

    /// Places everything for the largest batch, with each matrix at a multiple of `alignment` values.
    pub fn new(
        dimensions: &Dimensions,
        layers: impl Iterator<Item = LayerSizes>,
        capacity: &Capacity,
        alignment: usize,
    ) -> Self {
        let backward = capacity.backward.unwrap_or_default();
        let first_trained = dimensions.layers - backward.layers;
        let first_with_tape = first_trained + backward.recomputed;
        let counting = || Cursor { buffer: (), offset: 0, alignment };

        let mut places = Vec::with_capacity(dimensions.layers);
        let mut stash_cursor = StashCursor::new(capacity);
        let mut caches = counting();
        let mut caches_len = 0;
        let mut layers_len = 0;
        for (index, sizes) in layers.enumerate() {
            let stash = match index {
                _ if index < first_trained => None,
                _ if index < first_with_tape => Some(stash_cursor.recomputed_layer(&sizes)),
                _ => Some(stash_cursor.kept_layer(&sizes)),
            };
            let (own_input, lent) = (stash_cursor.own_input(&sizes), stash_cursor.lent(&sizes));
            places.push(LayerPlaces { sizes, stash, own_input, lent, cache: caches.offset });
            LayerCache::new(&sizes, capacity, &mut caches);
            caches_len = caches_len.max(caches.offset);
            if capacity.has_branches {
                caches = counting();
            }
            let mut work = counting();
            Work::new(&sizes, capacity, capacity.tokens, &mut work);
            layers_len = layers_len.max(work.offset);
        }

        let mut ends = EndSizes::new(dimensions, capacity.sweep.tokens);
        let head_len = |ends| {
            let mut work = counting();
            HeadWork::new(ends, capacity, capacity.tokens, &mut work);
            work.offset
        };
        // A streamed head is read once for all the targets that it has room for. Where memory is so short that the
        // inputs are on disk, those are only as many as fit in what the layers work in.
        if backward.inputs_on_disk {
            let free_targets =
                layers_len.saturating_sub(head_len(ends.with_targets(0))) / (2 * dimensions.hidden + STATISTICS);
            ends.targets = free_targets.clamp(capacity.tokens, capacity.sweep.tokens);
        }
        let mut embedding = counting();
        EmbeddingWork::new(ends, capacity, capacity.tokens, &mut embedding);

        Self {
            capacity: *capacity,
            alignment,
            layers: places,
            ends,
            waiting_stream: stash_cursor.waiting_stream(dimensions.hidden),
            room: capacity.tokens,
            activations_len: layers_len.max(head_len(ends)).max(embedding.offset),
            caches_len,
            stash_bytes: stash_cursor.bytes,
        }
    }

    /// Places the activations anew, with room for batches of `tokens`.
    pub fn place_activations(&mut self, tokens: usize) {
        self.room = tokens;
    }

    /// The number of values in the buffer of activations.
    pub fn activations_len(&self) -> usize {
        self.activations_len
    }

    /// The number of values in the buffer of the caches.
    pub fn caches_len(&self) -> usize {
        self.caches_len
    }

    /// Where each layer's cache starts in that buffer.
    pub fn cache_starts(&self) -> impl Iterator<Item = usize> {
        self.layers.iter().map(|layer| layer.cache)
    }

    pub fn stash_bytes(&self) -> StashBytes {
        self.stash_bytes
    }

    pub fn reads(&self) -> Reads {
        let Capacity { tokens, sweep, backward, .. } = self.capacity;
        let backward = backward.unwrap_or_default();
        let head =
            if self.ends.targets == sweep.tokens { 1 } else { sweep.batches.div_ceil(self.ends.targets / tokens) };
        if !backward.inputs_on_disk {
            return Reads { head, stash_bytes: 0 };
        }
        // A recomputed layer reads its input twice on the way back. Batches that take turns also read it on the way
        // forward, and their gradient before each layer.
        let input_bytes = backward.recomputed * self.capacity.kept_format().bytes();
        let bytes =
            if sweep.batches > 1 { 3 * input_bytes + size_of::<f32>() * backward.layers } else { 2 * input_bytes };
        // What layers take in beside the residual stream is read in both directions, and so is its gradient.
        let beside: usize = self.layers.iter().map(|layer| layer.sizes.own_input + layer.sizes.shared_width()).sum();
        Reads { head, stash_bytes: sweep.tokens * (bytes * self.ends.hidden + 3 * size_of::<f32>() * beside) }
    }

    /// The matrices that a layer works in, for a batch's first `tokens`.
    pub fn work<B: Copy>(&self, activations: B, layer: usize, tokens: usize) -> Work<B> {
        let mut cursor = self.cursor(activations, 0);
        Work::new(&self.layers[layer].sizes, &self.capacity, self.room, &mut cursor).of_tokens(0..tokens)
    }

    /// The matrices that the embedding works in.
    pub fn embedding_work<B: Copy>(&self, activations: B) -> EmbeddingWork<B> {
        EmbeddingWork::new(self.ends, &self.capacity, self.room, &mut self.cursor(activations, 0))
    }

    /// The matrices that the head works in.
    pub fn head_work<B: Copy>(&self, activations: B) -> HeadWork<B> {
        let targets = self.ends.targets.min(self.room * self.capacity.sweep.batches);
        HeadWork::new(self.ends.with_targets(targets), &self.capacity, self.room, &mut self.cursor(activations, 0))
    }

    /// What a layer has in the stash, if there is such a layer and the backward pass reaches it.
    pub fn stash(&self, layer: usize) -> Option<&LayerStash> {
        self.layers.get(layer)?.stash.as_ref()
    }

    /// Where a layer's own input waits for it. Its backward pass leaves the gradient there.
    pub fn own_input(&self, layer: usize) -> Stashed {
        self.layers[layer].own_input
    }

    /// Where the keys and values wait that a layer lends.
    pub fn lent(&self, layer: usize) -> Lent {
        self.layers[layer].lent
    }

    /// Where a batch's residual stream, or its gradient, waits while the other batches of a sweep run.
    pub fn waiting_stream(&self) -> Stashed {
        self.waiting_stream
    }

    /// A layer's cache, which has the same place in every batch.
    pub fn cache<B: Copy>(&self, caches: B, layer: usize) -> LayerCache<B> {
        let layer = &self.layers[layer];
        LayerCache::new(&layer.sizes, &self.capacity, &mut self.cursor(caches, layer.cache))
    }

    /// The rows of a layer's cache that hold a sequence's `positions`. These are past any shared ones, and no ring
    /// has wrapped before their end.
    pub fn cached_rows<B: Copy>(&self, caches: B, layer: usize, sequence: usize, positions: Range<usize>) -> View<B> {
        let places = self.capacity.sequence_places(self.layers[layer].sizes.window).expect("it is for generation");
        let first = places.row(sequence, positions.start);
        self.cache(caches, layer).attention.keys_and_values.slice_rows(first..first + positions.len())
    }

    fn cursor<B>(&self, buffer: B, offset: usize) -> Cursor<B> {
        Cursor { buffer, offset, alignment: self.alignment }
    }
}

/// What a layer carries from one batch to the next.
#[derive(Clone, Copy, Debug)]
pub(crate) struct LayerCache<B> {
    pub attention: Cache<B>,
    /// In generation, the states of any convolution and of any delta rule.
    pub convolution: Option<View<B>>,
    pub rule: Option<View<B>>,
}

impl<B: Copy> LayerCache<B> {
    fn new(layer: &LayerSizes, capacity: &Capacity, cursor: &mut Cursor<B>) -> Self {
        let tokens = capacity.cached_tokens(layer.window);
        let sequences = capacity.sequences.map(|sequences| sequences.count);
        let [inputs, channels] = layer.mixer.convolution_state;
        Self {
            attention: Cache {
                keys_and_values: cursor.take(tokens, 2 * layer.mixer.keys),
                gradient: cursor.take(tokens, in_training(capacity, 2 * layer.mixer.keys)),
            },
            convolution: sequences.map(|count| cursor.take(count * inputs, channels)),
            rule: sequences.map(|count| cursor.take(count, layer.mixer.rule_state)),
        }
    }
}
