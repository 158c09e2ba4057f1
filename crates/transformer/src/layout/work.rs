//! The matrices that a layer works on. A name that starts with `d_` is a gradient.

use std::ops::Range;

use super::sizes::only_if;
use super::{Kept, LayerSizes};
use crate::{Capacity, View};

/// What a layer works in. Only the mixing needs all tokens at once, so most matrices have room for one slice of them.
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
    /// `[tokens, queries]`.
    pub output_gate: View<B>,
    /// `[tokens, channels]`: the delta rule's input.
    pub features: View<B>,
    pub rule_room: View<B>,
    /// `[slice, queries]`: `attended` after its norm.
    pub normed_result: View<B>,
    /// `[slice, queries]`: that after its gate.
    pub gated_result: View<B>,
    /// Room for a slice's output of a projection that gives several matrices at once.
    pub fused: View<B>,
    /// `[slice, hidden]`: the output of the latest norm.
    pub normed: View<B>,
    pub d_normed: View<B>,
    /// `[slice, queries]`.
    pub raw_queries: View<B>,
    /// `[slice, keys]`.
    pub raw_keys: View<B>,
    /// `[slice, keys]`.
    pub raw_values: View<B>,
    /// `[slice, 2 · keys]`: keys and values that layers share, or their gradient, on their way to or from the stash.
    pub shared: View<B>,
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
    pub experts: ExpertsWork<B>,
    pub own_input: OwnInputWork<B>,
    /// One row, for what the layer's adapters save of a slice.
    pub adapters: View<B>,
}

/// What a mixture of experts works in. One expert works on a slice of its tokens, in the matrices of an MLP.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertsWork<B> {
    /// `[tokens, hidden]`: the input of the router and of the experts.
    pub input: View<B>,
    pub d_input: View<B>,
    /// `[tokens, experts]`.
    pub scores: View<B>,
    /// `[tokens, active experts]`: one value for each route, which is its share times the gradient of that.
    pub scaled_gradients: View<B>,
    /// `[slice, hidden]`: one expert's output, or its gradient.
    pub output: View<B>,
}

/// What a layer takes its own input in with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OwnInputWork<B> {
    /// `[tokens, width]`.
    pub input: View<B>,
    /// `[slice, width]`.
    pub gate: View<B>,
    /// `[slice, width]`: the input after its gate.
    pub gated: View<B>,
    pub d_gated: View<B>,
    /// `[slice, hidden]`: the projection of that, before its norm.
    pub output: View<B>,
    /// `[slice, hidden]`: in the backward pass, the residual stream that the gate was computed from.
    pub stream: View<B>,
}

impl<B: Copy> Work<B> {
    /// Room for `tokens` in a layer of these sizes.
    pub(super) fn new(layer: &LayerSizes, capacity: &Capacity, tokens: usize, cursor: &mut Cursor<B>) -> Self {
        let slice = capacity.slice.min(tokens);
        let (experts, active) = layer.experts.map_or((0, 0), |experts| (experts.count, experts.active));
        let hidden_of_experts = only_if(experts > 0, layer.hidden);
        let hidden_of_own_input = only_if(layer.own_input > 0, layer.hidden);
        let [stream, d_stream] = streams(layer.hidden, capacity, tokens, cursor);
        Self {
            stream,
            d_stream,
            qkv: cursor.take(tokens, layer.width(Kept::Qkv)),
            attended: cursor.take(tokens, layer.width(Kept::Attended)),
            output_gate: cursor.take(tokens, layer.width(Kept::OutputGate)),
            features: cursor.take(tokens, layer.mixer.features),
            rule_room: cursor.take(tokens, layer.mixer.rule_room[usize::from(capacity.is_for_training())]),
            normed_result: cursor.take(slice, layer.mixer.normed_result),
            gated_result: cursor.take(slice, layer.width(Kept::OutputGate)),
            fused: cursor.take(slice, layer.fused_width()),
            normed: cursor.take(slice, layer.hidden),
            d_normed: cursor.take(slice, in_training(capacity, layer.hidden)),
            raw_queries: cursor.take(slice, layer.width(Kept::RawQueries)),
            raw_keys: cursor.take(slice, layer.width(Kept::RawKeys)),
            raw_values: cursor.take(slice, layer.width(Kept::RawValues)),
            shared: cursor.take(slice, layer.shared_width()),
            d_attended: cursor.take(slice, in_training(capacity, layer.width(Kept::Attended))),
            attention_output: cursor.take(slice, layer.width(Kept::AttentionOutput)),
            gate: cursor.take(slice, only_if(layer.is_gated, layer.intermediate)),
            up: cursor.take(slice, layer.intermediate),
            activated: cursor.take(slice, layer.intermediate),
            d_activated: cursor.take(slice, in_training(capacity, layer.intermediate)),
            mlp_output: cursor.take(slice, layer.width(Kept::MlpOutput)),
            experts: ExpertsWork {
                input: cursor.take(tokens, hidden_of_experts),
                d_input: cursor.take(tokens, in_training(capacity, hidden_of_experts)),
                scores: cursor.take(tokens, experts),
                scaled_gradients: cursor.take(tokens, in_training(capacity, active)),
                output: cursor.take(slice, hidden_of_experts),
            },
            own_input: OwnInputWork {
                input: cursor.take(tokens, layer.own_input),
                gate: cursor.take(slice, layer.own_input),
                gated: cursor.take(slice, layer.own_input),
                d_gated: cursor.take(slice, in_training(capacity, layer.own_input)),
                output: cursor.take(slice, hidden_of_own_input),
                stream: cursor.take(slice, in_training(capacity, hidden_of_own_input)),
            },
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
            output_gate: own_rows(self.output_gate),
            features: own_rows(self.features),
            rule_room: own_rows(self.rule_room),
            normed_result: first_rows(self.normed_result),
            gated_result: first_rows(self.gated_result),
            fused: first_rows(self.fused),
            normed: first_rows(self.normed),
            d_normed: first_rows(self.d_normed),
            raw_queries: first_rows(self.raw_queries),
            raw_keys: first_rows(self.raw_keys),
            raw_values: first_rows(self.raw_values),
            shared: first_rows(self.shared),
            d_attended: first_rows(self.d_attended),
            attention_output: first_rows(self.attention_output),
            gate: first_rows(self.gate),
            up: first_rows(self.up),
            activated: first_rows(self.activated),
            d_activated: first_rows(self.d_activated),
            mlp_output: first_rows(self.mlp_output),
            experts: ExpertsWork {
                input: own_rows(self.experts.input),
                d_input: own_rows(self.experts.d_input),
                scores: own_rows(self.experts.scores),
                scaled_gradients: own_rows(self.experts.scaled_gradients),
                output: first_rows(self.experts.output),
            },
            own_input: OwnInputWork {
                input: own_rows(self.own_input.input),
                gate: first_rows(self.own_input.gate),
                gated: first_rows(self.own_input.gated),
                d_gated: first_rows(self.own_input.d_gated),
                output: first_rows(self.own_input.output),
                stream: first_rows(self.own_input.stream),
            },
            adapters: self.adapters,
        }
    }
}

/// The residual stream and its gradient, which have the same place in every layer and in the head.
pub(super) fn streams<B: Copy>(
    hidden: usize,
    capacity: &Capacity,
    tokens: usize,
    cursor: &mut Cursor<B>,
) -> [View<B>; 2] {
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
