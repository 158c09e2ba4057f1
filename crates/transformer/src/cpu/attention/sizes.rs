//! The memory that attention works in.

use tightfit_model::Dimensions;
use tightfit_quant_core::internal::simd::LANES;

use super::bands::{BAND, matrix_len};
use super::key_sums;
use crate::Capacity;

/// The values of a wave that one thread's share of the last-level cache can be expected to hold.
const CACHED_FOR_A_THREAD: usize = 1 << 18;
/// A wave stops growing with the threads once it has this many values, and room for [`MOST_LONGEST_BANDS`].
const LARGE_WAVE: usize = 1 << 27;
/// Most bands are shorter than the longest, so this many still keep 64 threads busy for most of a row.
const MOST_LONGEST_BANDS: usize = 48;

/// The number of values in attention's parts of a [`Workspace`](crate::cpu::arena::Workspace).
#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct AttentionRoom {
    /// A band for each thread in the forward pass, and a wave of them in the backward pass.
    pub scores: usize,
    /// The gradients of a group of key heads, while they are summed.
    pub key_sums: usize,
}

impl AttentionRoom {
    pub fn new(sizes: &Dimensions, capacity: &Capacity) -> Self {
        let threads = capacity.threads;
        let vectors = BAND.max(sizes.heads / sizes.kv_heads);
        let vectors_shape = (vectors, sizes.head_size);
        let scores_shape = (vectors, capacity.longest_row.max(1).next_multiple_of(LANES));
        let forward = threads * (matrix_len(vectors_shape) + matrix_len(scores_shape));
        if !capacity.is_for_training() {
            return Self { scores: forward, key_sums: 0 };
        }

        // With several bands to a thread, the threads finish a wave at nearly the same time.
        let longest_band = backward_len(vectors_shape, scores_shape);
        let for_a_thread = CACHED_FOR_A_THREAD.clamp(2 * longest_band, 4 * longest_band);
        let wave = (threads * for_a_thread).min(LARGE_WAVE.max(MOST_LONGEST_BANDS * longest_band));
        Self { scores: wave.max(forward), key_sums: key_sums::room(sizes, capacity.tokens_with_past(), threads) }
    }
}

/// The number of values that the backward pass holds for a band: its queries, the gradients of those and of its output,
/// and its weights and the gradient of its scores.
pub(super) fn backward_len(vectors_shape: (usize, usize), scores_shape: (usize, usize)) -> usize {
    3 * matrix_len(vectors_shape) + 2 * matrix_len(scores_shape)
}
