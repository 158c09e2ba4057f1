//! Attention's weights times its values in generation. Each sum goes through the positions one after another, so its
//! bits depend neither on the pieces that the values lie in, nor on the other queries.

use tightfit_quant_core::internal::simd::{LANES, Line, Simd};
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayView2, Axis, s};

use super::attention::Pieces;
use super::rows::rows;

/// The queries whose sums are in the registers together.
const TILE_QUERIES: usize = 4;
/// The vectors of a head that are summed in one sweep over the positions.
const STRIP_VECTORS: usize = 4;
/// The positions that are copied together. In the cache they lie far apart, and would evict each other.
const BLOCK_POSITIONS: usize = 32;

type Strip = [Line; STRIP_VECTORS];

/// Writes `weights · values`, which is `[queries, head_size]`.
#[inline(always)]
pub(super) fn weighted_sums<S: Simd>(
    s: S,
    weights: ArrayView2<'_, f32>,
    values: Pieces<'_, 4>,
    out: &mut ArrayRef2<f32>,
    scratch: &mut [Line],
) {
    let (block, sums) = scratch.as_chunks_mut::<STRIP_VECTORS>().0.split_at_mut(BLOCK_POSITIONS);
    let tiles = &mut sums.as_chunks_mut::<TILE_QUERIES>().0[..weights.nrows().div_ceil(TILE_QUERIES)];
    for (strip, mut out) in out.axis_chunks_iter_mut(Axis(1), STRIP_VECTORS * LANES).enumerate() {
        tiles.as_flattened_mut().as_flattened_mut().fill([0.0; LANES]);
        let columns = strip * STRIP_VECTORS * LANES..strip * STRIP_VECTORS * LANES + out.ncols();
        let mut first = 0;
        for piece in values.0 {
            for values in piece.slice(s![.., columns.clone()]).axis_chunks_iter(Axis(0), BLOCK_POSITIONS) {
                let block = &mut block[..values.nrows()];
                copy_block(s, values, block);
                let weights = weights.slice(s![.., first..first + block.len()]);
                for (weights, sums) in weights.axis_chunks_iter(Axis(0), TILE_QUERIES).zip(tiles.iter_mut()) {
                    if const { S::TILE_VECTORS >= STRIP_VECTORS } {
                        add_block::<S, STRIP_VECTORS>(s, weights, block, sums);
                    } else {
                        add_block::<S, 1>(s, weights, block, sums);
                    }
                }
                first += block.len();
            }
        }
        for (out, sums) in out.outer_iter_mut().zip(tiles.as_flattened()) {
            let out = out.into_slice().expect("a row has no gaps");
            out.copy_from_slice(&sums.as_flattened()[..out.len()]);
        }
    }
}

/// Copies `values` to `block`, with zeros past their last column, and prefetches the next block's.
#[inline(always)]
fn copy_block<S: Simd>(s: S, values: ArrayView2<'_, f32>, block: &mut [Strip]) {
    let distance_to_next = BLOCK_POSITIONS * values.stride_of(Axis(0)) as usize * size_of::<f32>();
    for (values, strip) in rows(&values).zip(block) {
        for (vector, line) in strip.iter_mut().enumerate() {
            let values = &values[values.len().min(vector * LANES)..];
            s.prefetch(values.as_ptr().addr() + distance_to_next);
            *line = s.read(values).to_array();
        }
    }
}

/// Adds the `block` to each query's sums, `VECTORS` of a strip at a time.
#[inline(always)]
fn add_block<S: Simd, const VECTORS: usize>(
    s: S,
    weights: ArrayView2<'_, f32>,
    block: &[Strip],
    sums: &mut [Strip; TILE_QUERIES],
) {
    // The first query stands in for any that are missing.
    let mut of_queries = [&rows(&weights).next().expect("a tile has a query")[..block.len()]; TILE_QUERIES];
    for (of_query, weights) in of_queries.iter_mut().zip(rows(&weights)) {
        *of_query = weights;
    }
    for weights in &mut of_queries {
        *weights = &weights[..block.len()];
    }
    for first in (0..STRIP_VECTORS).step_by(VECTORS) {
        let mut tile = [[s.splat(0.0); VECTORS]; TILE_QUERIES];
        for (tile, sums) in tile.iter_mut().zip(&*sums) {
            for (sum, line) in tile.iter_mut().zip(&sums[first..]) {
                *sum = s.load(line);
            }
        }
        for position in 0..block.len() {
            for (tile, weights) in tile.iter_mut().zip(of_queries) {
                for (vector, sum) in tile.iter_mut().enumerate() {
                    *sum = s.load(&block[position][first + vector]).mul_add(s.splat(weights[position]), *sum);
                }
            }
        }
        for (tile, sums) in tile.iter().zip(&mut *sums) {
            for (sum, line) in tile.iter().zip(&mut sums[first..]) {
                *line = sum.to_array();
            }
        }
    }
}
