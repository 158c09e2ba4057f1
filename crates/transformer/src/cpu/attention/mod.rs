//! Causal attention in training and evaluation.
//!
//! Scores exist only for some bands of queries at a time, so memory is linear in the row's length. The backward pass
//! computes them again. A token's queries, keys and values lie side by side, as do the keys and values of a cached
//! token.

mod backward;
mod bands;
mod key_sums;
mod scores;
mod sizes;

use tightfit_quant_core::Precision;
use tightfit_quant_core::internal::recorder;
use tightfit_quant_core::ndarray::{ArrayRef2, Axis, s};

pub(super) use backward::{CacheMatrices, backward};
pub(super) use bands::{BAND, head_columns, split_by_row, visible_positions};
pub(super) use scores::{HeadWorker, Pieces, causal_softmax, for_each_with_scores, padded_rows};
pub(super) use sizes::AttentionRoom;

use super::arena::Workspace;
use super::moves;
use crate::Attention;
use bands::{Bands, stack, unstack};

/// Writes attention's `[tokens, queries]` result to `out`, and adds the tokens that the batch caches to `cached`.
pub(super) fn forward(
    attention: Attention<'_>,
    qkv: &ArrayRef2<f32>,
    cached: &mut ArrayRef2<f32>,
    out: &mut ArrayRef2<f32>,
    workspace: Workspace<'_>,
) {
    let _phase = recorder::phase("Attention, forward");
    let (queries, keys_and_values) = qkv.view().split_at(Axis(1), out.ncols());
    // The other rows need the new tokens at once.
    let new_tokens = keys_and_values.slice(s![..attention.tokens_to_cache, ..]);
    moves::copy(&new_tokens, &mut cached.slice_mut(s![attention.positions_to_cache(), ..]));

    let bands = Bands::new(attention, out.ncols());
    let tasks = bands.iter().zip(bands.split(out));
    let precision = precision_of_attention(workspace.precision);
    for_each_with_scores(workspace.scratch, workspace.scores, precision, tasks, |worker, mut room, (band, mut out)| {
        let [keys, values] = band.keys_and_values(cached, &keys_and_values);
        let mut vectors = band.take_vectors(&mut room); // [vectors, head_size]
        stack(&band.part_of(&queries), &mut vectors);
        let mut weights = band.take_scores(&mut room);
        band.attention_weights(worker, vectors.view(), keys, &mut weights);
        let weights = weights.slice(s![.., ..band.visible.len()]); // [vectors, visible]
        // The queries are no longer needed, so the result replaces them.
        values.weighted_sums(worker, weights, vectors.view_mut());
        unstack(&vectors, &mut out);
    });
}

/// Attention has no frozen operand, so int8 leaves it in f32.
fn precision_of_attention(precision: Precision) -> Precision {
    if precision == Precision::Bf16 { Precision::Bf16 } else { Precision::F32 }
}
