//! The one table of activation sizes. The same code counts the values for a plan and places them for a pass.

use std::ops::Range;

use tightfit_model::Dimensions;
use tightfit_model::internal::{FeedForward, LayerSpec, Mixer, QkvSpec, TABLE_ROWS};

use crate::ops::STATISTICS;
use crate::{Cache, Capacity, View};

/// The widths that decide one layer's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LayerSizes {
    hidden: usize,
    /// The width of all heads' queries.
    queries: usize,
    /// The width of all heads' keys, and of their values.
    keys: usize,
    /// The width inside the MLP.
    intermediate: usize,
    has_head_norms: bool,
    has_attention_output_norm: bool,
    is_gated: bool,
    has_mlp_output_norm: bool,
    window: Option<usize>,
}

impl LayerSizes {
    /// The sizes of the layer that `spec` describes.
    pub fn of(spec: &LayerSpec) -> Self {
        let Mixer::Attention(attention) = &spec.mixer;
        let FeedForward::Dense(mlp) = &spec.feed_forward;
        Self {
            hidden: spec.mixer_norms.before.width,
            queries: attention.query_width(),
            keys: attention.key_width(),
            intermediate: mlp.width,
            has_head_norms: matches!(attention.qkv, QkvSpec::Separate { head_norms: Some(_), .. }),
            has_attention_output_norm: spec.mixer_norms.after.is_some(),
            is_gated: mlp.gate.is_some(),
            has_mlp_output_norm: spec.feed_forward_norms.after.is_some(),
            window: attention.window,
        }
    }

    /// The sizes of a model's widest layer, without a window.
    pub fn widest(sizes: &Dimensions) -> Self {
        Self {
            hidden: sizes.hidden,
            queries: sizes.heads * sizes.head_size,
            keys: sizes.kv_heads * sizes.head_size,
            intermediate: sizes.intermediate,
            has_head_norms: sizes.has_head_norms,
            has_attention_output_norm: sizes.has_output_norms,
            is_gated: sizes.is_gated,
            has_mlp_output_norm: sizes.has_output_norms,
            window: None,
        }
    }

    /// The layers that a plan assumes. It may be for a family that has no [`LayerSpec`]s, so each is the widest.
    pub fn for_plan(sizes: &Dimensions) -> impl Iterator<Item = Self> {
        (0..sizes.layers).map(|layer| {
            let window = if layer < sizes.windowed_layers { sizes.window } else { None };
            Self { window, ..Self::widest(sizes) }
        })
    }

    /// The number of values that the layer keeps for each token in training, without its adapters' values.
    pub fn tape_width_in_training(&self) -> usize {
        let mut cursor = Cursor::counting(1, 1);
        Tape::new(self, &Capacity::new(1, 1, 1).with_backward(1, 0), &mut cursor);
        cursor.offset
    }

    /// The number of values that the layer caches for each token in training.
    pub fn cache_width_in_training(&self) -> usize {
        let mut cursor = Cursor::counting(1, 1);
        self.cache(&Capacity::new(1, 1, 1).with_backward(1, 0), &mut cursor);
        cursor.offset
    }

    fn cache<B: Copy>(&self, capacity: &Capacity, cursor: &mut Cursor<B>) -> Cache<B> {
        Cache {
            keys_and_values: cursor.take(2 * self.keys),
            gradient: cursor.take_if(capacity.is_for_training(), 2 * self.keys),
        }
    }
}

/// What one layer's forward pass keeps for its backward pass, which overwrites it with gradients.
///
/// The outputs of the norms and of the activation function are cheap to compute again, and are not kept. What a layer
/// does not need has no columns.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tape<B> {
    /// `[tokens, hidden]`: the residual stream as it enters the layer.
    pub input: View<B>,
    /// `[tokens, queries]`: the queries before their norm.
    pub raw_queries: View<B>,
    /// `[tokens, keys]`: the keys before their norm.
    pub raw_keys: View<B>,
    /// `[tokens, queries + 2 · keys]`: the queries, keys and values that attention is given.
    pub qkv: View<B>,
    /// `[tokens, queries]`: the result of attention, before the output projection.
    pub attended: View<B>,
    /// `[tokens, hidden]`: the result of the output projection, before its norm.
    pub attention_output: View<B>,
    /// `[tokens, hidden]`: the residual stream after attention.
    pub mlp_input: View<B>,
    /// `[tokens, intermediate]`: the result of the gate projection.
    pub gate: View<B>,
    /// `[tokens, intermediate]`: the result of the up projection.
    pub up: View<B>,
    /// `[tokens, hidden]`: the result of the down projection, before its norm.
    pub mlp_output: View<B>,
    /// One row, for what the layer's adapters save.
    pub adapters: View<B>,
}

impl<B: Copy> Tape<B> {
    fn new(layer: &LayerSizes, capacity: &Capacity, cursor: &mut Cursor<B>) -> Self {
        Self {
            input: cursor.take_if(capacity.is_for_training(), layer.hidden),
            raw_queries: cursor.take_if(layer.has_head_norms, layer.queries),
            raw_keys: cursor.take_if(layer.has_head_norms, layer.keys),
            qkv: cursor.take(layer.queries + 2 * layer.keys),
            attended: cursor.take(layer.queries),
            attention_output: cursor.take_if(layer.has_attention_output_norm, layer.hidden),
            mlp_input: cursor.take_if(capacity.is_for_training(), layer.hidden),
            gate: cursor.take_if(layer.is_gated, layer.intermediate),
            up: cursor.take(layer.intermediate),
            mlp_output: cursor.take_if(layer.has_mlp_output_norm, layer.hidden),
            adapters: cursor.take_row(capacity.adapters.saved_len(cursor.room)),
        }
    }
}

/// What all layers and the head work in, one after another. A name that starts with `d_` is a gradient.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Work<B> {
    /// `[tokens, hidden]`: the residual stream.
    pub stream: View<B>,
    /// `[tokens, hidden]`: the output of the latest norm.
    pub normed: View<B>,
    /// `[tokens, intermediate]`: the output of the activation function.
    pub activated: View<B>,
    /// `[tokens, largest chunk]`: the logits of one chunk of the vocabulary.
    pub logits: View<B>,
    /// `[tokens, 3]`: the running statistics of each target's softmax.
    pub statistics: View<B>,
    pub d_stream: View<B>,
    pub d_normed: View<B>,
    pub d_activated: View<B>,
    pub d_attended: View<B>,
}

impl<B: Copy> Work<B> {
    fn new(sizes: &Dimensions, capacity: &Capacity, cursor: &mut Cursor<B>) -> Self {
        let is_training = capacity.is_for_training();
        Self {
            stream: cursor.take(sizes.hidden),
            normed: cursor.take(sizes.hidden),
            activated: cursor.take(sizes.intermediate),
            logits: cursor.take(TABLE_ROWS.min(sizes.vocabulary)),
            statistics: cursor.take(STATISTICS),
            d_stream: cursor.take_if(is_training, sizes.hidden),
            d_normed: cursor.take_if(is_training, sizes.hidden),
            d_activated: cursor.take_if(is_training, sizes.intermediate),
            d_attended: cursor.take_if(is_training, sizes.heads * sizes.head_size),
        }
    }
}

/// Hands out one matrix after another from a buffer.
struct Cursor<B> {
    buffer: B,
    /// Where the next matrix starts.
    offset: usize,
    alignment: usize,
    /// The number of rows that each matrix has room for.
    room: usize,
    /// The number of those rows that are in use.
    rows: usize,
}

impl Cursor<()> {
    /// A cursor in no buffer, whose offset counts the values that were handed out.
    fn counting(room: usize, alignment: usize) -> Self {
        Self { buffer: (), offset: 0, alignment, room, rows: room }
    }
}

impl<B: Copy> Cursor<B> {
    fn take(&mut self, width: usize) -> View<B> {
        let view = View::new(self.buffer, self.offset, self.rows, width);
        self.offset += (self.room * width).next_multiple_of(self.alignment);
        view
    }

    /// A matrix that has no columns unless it is needed.
    fn take_if(&mut self, is_needed: bool, width: usize) -> View<B> {
        self.take(if is_needed { width } else { 0 })
    }

    fn take_row(&mut self, len: usize) -> View<B> {
        let view = View::new(self.buffer, self.offset, 1, len);
        self.offset += len.next_multiple_of(self.alignment);
        view
    }
}

/// The offsets of one layer's memory.
#[derive(Clone, Copy, Debug)]
struct LayerPlaces {
    sizes: LayerSizes,
    tape: usize,
    /// Where its input waits for the backward pass, if the layer is recomputed.
    saved_input: Option<usize>,
    cache: usize,
}

/// Where each matrix lies in the buffer of activations and in that of the caches.
///
/// The activations are the [`Work`] matrices, then the inputs of the recomputed layers, and then the [`Tape`]s.
///
/// The lowest layers are frozen or recomputed, and keep no tape. They borrow that of the first layer that keeps one.
/// This is safe, as that layer fills its tape only after they have run forward, and is done with it before they run
/// backward.
#[derive(Debug)]
pub(crate) struct Layout {
    dimensions: Dimensions,
    capacity: Capacity,
    alignment: usize,
    layers: Vec<LayerPlaces>,
    /// The number of tokens that each matrix of activations now has room for.
    room: usize,
    activations_len: usize,
    caches_len: usize,
}

impl Layout {
    /// Places everything for the largest batch, with each matrix at a multiple of `alignment` values.
    pub fn new(
        dimensions: &Dimensions,
        layers: impl Iterator<Item = LayerSizes>,
        capacity: &Capacity,
        alignment: usize,
    ) -> Self {
        let mut places = Vec::with_capacity(dimensions.layers);
        let mut caches_len = 0;
        for sizes in layers {
            places.push(LayerPlaces { sizes, tape: 0, saved_input: None, cache: caches_len });
            let mut cursor = Cursor::counting(capacity.cached_tokens(sizes.window), alignment);
            sizes.cache(capacity, &mut cursor);
            caches_len += cursor.offset;
        }
        let mut layout = Self {
            dimensions: *dimensions,
            capacity: *capacity,
            alignment,
            layers: places,
            room: 0,
            activations_len: 0,
            caches_len,
        };
        layout.activations_len = layout.place_activations(capacity.tokens);
        layout
    }

    /// Places the activations anew, with room for `tokens`, and returns how many values they take.
    pub fn place_activations(&mut self, tokens: usize) -> usize {
        let backward = self.capacity.backward.unwrap_or_default();
        let first_trained = self.layers.len() - backward.layers;
        let first_with_tape = first_trained + backward.recomputed;
        self.room = tokens;

        let mut cursor = Cursor::counting(tokens, self.alignment);
        Work::new(&self.dimensions, &self.capacity, &mut cursor);
        for layer in &mut self.layers[first_trained..first_with_tape] {
            layer.saved_input = Some(cursor.take(layer.sizes.hidden).offset);
        }
        let shared_tape = cursor.offset;
        let mut end = shared_tape;
        for (index, layer) in self.layers.iter_mut().enumerate() {
            layer.tape = if index <= first_with_tape { shared_tape } else { end };
            cursor.offset = layer.tape;
            Tape::new(&layer.sizes, &self.capacity, &mut cursor);
            end = end.max(cursor.offset);
        }
        end
    }

    /// The number of values in the buffer of activations.
    pub fn activations_len(&self) -> usize {
        self.activations_len
    }

    /// The number of values in the buffer of the caches.
    pub fn caches_len(&self) -> usize {
        self.caches_len
    }

    /// The number of tokens that each matrix of activations now has room for.
    pub fn room(&self) -> usize {
        self.room
    }

    /// The first `tokens` rows of the matrices that all layers work in.
    pub fn work<B: Copy>(&self, activations: B, tokens: usize) -> Work<B> {
        Work::new(&self.dimensions, &self.capacity, &mut self.cursor(activations, 0, tokens))
    }

    /// The first `tokens` rows of a layer's tape.
    pub fn tape<B: Copy>(&self, activations: B, layer: usize, tokens: usize) -> Tape<B> {
        let layer = &self.layers[layer];
        Tape::new(&layer.sizes, &self.capacity, &mut self.cursor(activations, layer.tape, tokens))
    }

    /// Where a layer's input waits for the backward pass, if the layer is recomputed.
    pub fn saved_input<B: Copy>(&self, activations: B, layer: usize, tokens: usize) -> Option<View<B>> {
        let layer = &self.layers[layer];
        Some(View::new(activations, layer.saved_input?, tokens, layer.sizes.hidden))
    }

    /// A layer's cache, which has the same place in every batch.
    pub fn cache<B: Copy>(&self, caches: B, layer: usize) -> Cache<B> {
        let layer = &self.layers[layer];
        let tokens = self.capacity.cached_tokens(layer.sizes.window);
        let mut cursor = Cursor { room: tokens, ..self.cursor(caches, layer.cache, tokens) };
        layer.sizes.cache(&self.capacity, &mut cursor)
    }

    /// The rows of a layer's cache that hold a sequence's `positions`. These are past any shared ones, and no ring
    /// has wrapped before their end.
    pub fn cached_rows<B: Copy>(&self, caches: B, layer: usize, sequence: usize, positions: Range<usize>) -> View<B> {
        let places = self.capacity.sequence_places(self.layers[layer].sizes.window).expect("it is for generation");
        let first = places.row(sequence, positions.start);
        self.cache(caches, layer).keys_and_values.slice_rows(first..first + positions.len())
    }

    fn cursor<B>(&self, buffer: B, offset: usize, rows: usize) -> Cursor<B> {
        Cursor { buffer, offset, alignment: self.alignment, room: self.room, rows }
    }
}

#[cfg(test)]
mod tests {
    use tightfit_model::Architecture;
    use tightfit_testkit::fixture;

    use super::*;

    #[test]
    fn layers_of_different_widths_get_aligned_tapes_of_their_own_size() {
        const ALIGNMENT: usize = 64;
        let mut dimensions = *Architecture::read(&fixture("llama/config.json")).unwrap().dimensions();
        dimensions.layers = 4;
        let wide = LayerSizes::widest(&dimensions);
        let narrow = LayerSizes { intermediate: 10, is_gated: false, ..wide };
        let capacity = Capacity::new(7, 7, 1).with_backward(4, 1);
        let layout = Layout::new(&dimensions, [wide, narrow, narrow, wide].into_iter(), &capacity, ALIGNMENT);

        let start = |layer| layout.tape((), layer, 7).input.offset;
        let end = |layer| layout.tape((), layer, 7).adapters.offset;
        // The recomputed layer shares the second layer's tape, which therefore has room for the wider of the two.
        assert_eq!(start(0), start(1));
        assert!(end(1) < end(0));
        assert_eq!(start(2), end(0));
        assert_eq!(start(3), end(2));
        assert_eq!(layout.activations_len(), end(3));
        assert!((0..4).all(|layer| layout.tape((), layer, 7).mlp_output.offset.is_multiple_of(ALIGNMENT)));
    }
}
