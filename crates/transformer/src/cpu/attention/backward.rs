//! Attention's backward pass, over a group of key heads at a time.
//!
//! A group's bands go in waves of as many as the workspace holds. A wave has two phases:
//!
//! 1. Each band is a task. It computes its queries' gradient, and leaves its weights and its scores' gradient in the
//!    workspace.
//! 2. Each block of a head's keys or values is a task. It adds up what the wave's bands give those positions.
//!
//! Every sum takes its bands one by one and in order, so neither the groups, the waves nor the blocks change a bit.

use std::ops::Range;

use tightfit_quant_core::internal::{parallel, recorder};
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, ArrayViewMut2, Axis, s};
use tightfit_quant_core::{Output, Product};

use super::bands::{Band, Bands, matrix_len, stack, unstack};
use super::key_sums::{self, Block, Half, KeySums};
use super::scores::{HeadWorker, head_workers};
use super::{precision_of_attention, sizes};
use crate::Attention;
use crate::cpu::arena::Workspace;
use crate::cpu::moves;

/// The matrices of a [`Cache`](crate::Cache), as the backward pass uses them.
pub(in crate::cpu) struct CacheMatrices<'a> {
    pub keys_and_values: ArrayView2<'a, f32>,
    pub gradient: ArrayViewMut2<'a, f32>,
}

/// Replaces `qkv` with its gradient, and exchanges the gradients of cached tokens with `cache`.
pub(in crate::cpu) fn backward(
    attention: Attention<'_>,
    qkv: &mut ArrayRef2<f32>,
    mut cache: CacheMatrices<'_>,
    d_out: &ArrayRef2<f32>,
    mut workspace: Workspace<'_>,
) {
    let _phase = recorder::phase("Attention, backward");
    let (mut queries, mut own) = qkv.view_mut().split_at(Axis(1), d_out.ncols());
    let all_heads = Bands::new(attention, d_out.ncols());
    let threads = workspace.scratch.workers().len();
    let group_size = key_sums::heads_in_a_group(all_heads, workspace.key_sums.len(), threads);
    let memory = std::mem::take(&mut workspace.key_sums);
    for heads in all_heads.in_groups(group_size) {
        let mut sums = KeySums::zeros(heads, memory);
        let inputs = Inputs { cached: &cache.keys_and_values, own: &own, d_out };
        run_waves(heads, &inputs, &mut queries, &mut sums, &mut workspace);
        // These heads' keys and values are no longer needed, so their gradients replace them.
        sums.write_own(&mut own);
        sums.add_past(&mut cache.gradient);
    }

    // The tokens that this batch caches take over the gradient that other rows have left for them.
    let mut waiting = cache.gradient.slice_mut(s![attention.positions_to_cache(), ..]);
    moves::add(&waiting, &mut own.slice_mut(s![..attention.tokens_to_cache, ..]));
    moves::fill(0.0, &mut waiting);
}

/// What every band reads.
struct Inputs<'a> {
    /// The cache's and the batch's `[tokens, 2 · keys]` keys and values.
    cached: &'a ArrayRef2<f32>,
    own: &'a ArrayRef2<f32>,
    /// `[tokens, queries]`.
    d_out: &'a ArrayRef2<f32>,
}

/// Replaces the queries of `heads` with their gradient, and adds the gradient of their keys and values to `sums`.
fn run_waves(
    heads: Bands<'_>,
    inputs: &Inputs<'_>,
    queries: &mut ArrayRef2<f32>,
    sums: &mut KeySums<'_>,
    workspace: &mut Workspace<'_>,
) {
    let precision = precision_of_attention(workspace.precision);
    let threads = workspace.scratch.workers().len();
    let mut bands = heads.iter();
    let mut queries = heads.split(queries);
    while let Some(count) = bands_in_wave(bands.clone(), workspace.scores.len(), threads) {
        let wave = bands.clone().take(count);

        let mut free = &mut *workspace.scores;
        let tasks = bands.by_ref().take(count).zip(queries.by_ref()).map(|(band, queries)| {
            let room = free.split_off_mut(..room_len(&band)).expect("the wave was sized to fit");
            (band, queries, room)
        });
        parallel::for_each_task(head_workers(workspace.scratch, precision), tasks, |worker, (band, queries, room)| {
            band_backward(worker, &band, inputs, queries, room);
        });

        let positions = wave.clone().map(|band| band.visible_in_batch()).reduce(span).expect("a wave has a band");
        let rooms = &*workspace.scores;
        let blocks = sums.blocks(positions, threads);
        parallel::for_each_task(head_workers(workspace.scratch, precision), blocks, |worker, block| {
            add_to_block(worker, wave.clone(), rooms, block);
        });
    }
}

/// How many of `bands` the next wave takes, if it has `room` values. There is no wave if there are no bands.
fn bands_in_wave<'a>(bands: impl Iterator<Item = Band<'a>>, mut room: usize, threads: usize) -> Option<usize> {
    let mut count = 0;
    for band in bands {
        let Some(rest) = room.checked_sub(room_len(&band)) else {
            assert!(count > 0, "the workspace is sized for the longest band");
            // Neighbouring bands are about as long, so a few beyond whole rounds would keep the other threads waiting.
            return Some(if count > threads { count - count % threads } else { count });
        };
        room = rest;
        count += 1;
    }
    (count > 0).then_some(count)
}

fn room_len(band: &Band<'_>) -> usize {
    sizes::backward_len(band.vectors_shape(), band.scores_shape())
}

/// The shortest range that covers both.
fn span(first: Range<usize>, second: Range<usize>) -> Range<usize> {
    first.start.min(second.start)..first.end.max(second.end)
}

/// Replaces a band's `[tokens, group · head_size]` queries with their gradient, and leaves its [`factors`] in `room`.
fn band_backward(
    worker: &mut HeadWorker<'_>,
    band: &Band<'_>,
    inputs: &Inputs<'_>,
    mut queries: ArrayViewMut2<'_, f32>,
    mut room: &mut [f32],
) {
    let mut stacked_queries = band.take_vectors(&mut room);
    let mut d_scores = band.take_scores(&mut room);
    let mut d_out = band.take_vectors(&mut room);
    let mut weights = band.take_scores(&mut room);
    let mut d_queries = band.take_vectors(&mut room);
    let [keys, values] = band.keys_and_values(inputs.cached, inputs.own);
    let visible = band.visible.len();

    stack(&queries, &mut stacked_queries); // [vectors, head_size]
    stack(&band.part_of(inputs.d_out), &mut d_out); // [vectors, head_size]
    values.dot_products(worker, d_out.view(), 1.0, d_scores.slice_mut(s![.., ..visible]));
    band.attention_weights_backward(worker, stacked_queries.view(), keys, &mut weights, &mut d_scores); // [vectors, visible]
    keys.weighted_sums(worker, d_scores.slice(s![.., ..visible]), d_queries.view_mut()); // [vectors, head_size]
    unstack(&d_queries, &mut queries);
}

/// The two matrices in a band's `room` whose product is its share of a gradient. For the keys, those are its queries
/// and its scores' gradient. For the values, they are its output's gradient and its weights.
fn factors<'r>(band: &Band<'_>, room: &'r [f32], half: Half) -> (ArrayView2<'r, f32>, ArrayView2<'r, f32>) {
    let vectors_len = matrix_len(band.vectors_shape());
    let pair = match half {
        Half::Keys => room,
        Half::Values => &room[vectors_len + matrix_len(band.scores_shape())..],
    };
    let vectors = ArrayView2::from_shape(band.vectors_shape(), pair).expect("the room holds them");
    let scores = ArrayView2::from_shape(band.scores_shape(), &pair[vectors_len..]).expect("the room holds them");
    (vectors, scores)
}

/// Adds to `block` the share of each band of a wave that sees it. The bands' `rooms` follow one another.
fn add_to_block<'a>(
    worker: &mut HeadWorker<'_>,
    wave: impl Iterator<Item = Band<'a>>,
    mut rooms: &[f32],
    block: Block<'_>,
) {
    let Block { half, key_head, positions, mut sums } = block;
    for band in wave {
        let room = rooms.split_off(..room_len(&band)).expect("the wave was sized to fit");
        let visible = band.visible_in_batch();
        let start = visible.start.max(positions.start);
        let end = visible.end.min(positions.end);
        if band.key_head != key_head || start >= end {
            continue;
        }
        let (vectors, scores) = factors(&band, room, half);
        let scores = scores.slice(s![.., start - visible.start..end - visible.start]);
        let sums = sums.slice_mut(s![.., start - positions.start..end - positions.start]);
        // [head_size, vectors] · [vectors, positions]
        worker.multiply([Product::new(vectors.t(), scores)], Output::Add(sums));
    }
}
