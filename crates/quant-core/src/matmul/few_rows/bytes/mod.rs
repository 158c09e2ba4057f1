//! Rows times weights in integers, with no panel. It serves generation, from one row to some dozens.
//!
//! A *block* is 64 weights of one column, and a *run* is four blocks. A block's bytes are read as *quads* of four
//! words. Word `i` of every quad makes up the block's *group* `i`, which is sixteen weights. A group is summed exactly,
//! and each row has a scale for each group.
//!
//! Each of a run's sixteen groups adds to a partial sum of its own, run after run, and those are joined a block's worth
//! at a time. Two kernels take these same steps, so that a row's result does not depend on how many rows there are:
//!
//! - `one_row` has a run's groups in its lanes, and reads the weights in the order in which they lie.
//! - `many_rows` has sixteen columns in its lanes, and keeps each group in the registers while every row passes. It
//!   also takes the blocks after a single row's last whole run.

mod many_rows;
mod one_row;
mod rows;
mod weights;

use bytemuck::{Pod, Zeroable};
use ndarray::Axis;

use crate::matmul::matrix::{Matrix, Source, Window};
use crate::matmul::piece::Piece;
use crate::matmul::store::store_tile;
use crate::simd::{ByteDot, Floats, LANES, Line, Simd};
use crate::tensor::ByteBlocks;
use rows::Rounded;
use weights::{Bytes, Nibbles, Strip, Weights};

const BLOCK: usize = ByteBlocks::BLOCK;
const GROUPS_PER_BLOCK: usize = 4;
const BLOCKS_PER_RUN: usize = LANES / GROUPS_PER_BLOCK;
const RUN: usize = BLOCKS_PER_RUN * BLOCK;

/// The depth of a piece.
const DEPTH: usize = 4096;
/// The rows of a piece.
const BAND_ROWS: usize = 24;

/// A line of sixteen columns for each group of a block.
type PartialSums = [Line; GROUPS_PER_BLOCK];

/// One row's sums for sixteen columns.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RowSums {
    /// Those of the blocks at one place in their runs.
    partial: PartialSums,
    /// Those of all earlier places.
    total: Line,
}

/// The stored rows of the weights, which are the columns of `rhs`, if they are whole blocks of bytes.
#[inline(always)]
fn columns_of(rhs: Matrix<'_>) -> Option<(Window<'_>, ByteBlocks<'_>)> {
    match rhs.0 {
        Source::Packed(window) if window.transposed && window.is_aligned_to(BLOCK) => {
            Some((window, window.tensor.byte_blocks()?))
        }
        _ => None,
    }
}

/// Whether the codes of `rhs` become bytes by themselves, or by a table.
pub(super) fn takes(rhs: Matrix<'_>) -> bool {
    columns_of(rhs).is_some()
}

/// Multiplies a piece whose weights it [`takes`].
pub(super) fn multiply<D: ByteDot>(dot: D, mut piece: Piece<'_>, scratch: &mut [Line]) {
    let rows = piece.lhs.nrows();
    piece.for_each_band(rows.div_ceil(rows.div_ceil(BAND_ROWS)), |mut band| {
        band.for_each_stretch(DEPTH, |stretch| {
            let (window, tensor) = columns_of(stretch.rhs).expect("a piece of whole blocks is cut into whole blocks");
            match tensor.levels {
                Some(levels) => multiply_by(dot, stretch, window, tensor, Nibbles::new::<D>(levels), scratch),
                None => multiply_by(dot, stretch, window, tensor, Bytes, scratch),
            }
        });
    });
}

fn multiply_by<D: ByteDot, W: Weights<QUADS>, const QUADS: usize>(
    dot: D,
    piece: Piece<'_>,
    window: Window<'_>,
    tensor: ByteBlocks<'_>,
    weights: W,
    scratch: &mut [Line],
) {
    let s = dot.simd();
    let Piece { lhs, mut out, epilogue, .. } = piece;
    let (rows, depth) = lhs.dim();
    let (scales, scratch) = scratch.split_at_mut(DEPTH / BLOCK);
    let (sums, scratch) = carve::<RowSums>(scratch, rows);
    let (rows_with_remainder, scratch) = carve(scratch, depth.div_ceil(RUN));
    let (runs, scratch) = carve(scratch, depth.div_ceil(RUN) * rows);
    let (remainders, _) = carve(scratch, runs.len());
    let mut rounded = Rounded { runs, remainders, rows_with_remainder, runs_with_remainder: 0 };

    dot.enable(
        #[inline(always)]
        || rounded.fill::<D, W, QUADS>(dot, lhs, tensor.unit),
    );
    dot.enable(
        #[inline(always)]
        || {
            let by_column = &mut [[0.0; LANES]; LANES];
            for first_column in (0..window.rows).step_by(LANES) {
                let strip = Strip::new(&tensor, window.rows_from(first_column, LANES), scales.as_flattened_mut());
                if rows == 1 {
                    let total = sum_one_row(dot, weights, strip, &rounded, by_column);
                    store_tile(s, [[total]], &mut out, first_column, epilogue);
                    continue;
                }
                sum_many_rows(dot, weights, strip, &rounded, sums);
                for (sums, mut out) in sums.iter().zip(out.axis_chunks_iter_mut(Axis(0), 1)) {
                    store_tile(s, [[s.load(&sums.total)]], &mut out, first_column, epilogue);
                }
            }
        },
    );
}

/// Takes `count` values from the front of `scratch`, and returns them with the rest.
fn carve<T: Pod>(scratch: &mut [Line], count: usize) -> (&mut [T], &mut [Line]) {
    let (front, rest) = scratch.split_at_mut(count * size_of::<T>() / size_of::<Line>());
    (bytemuck::cast_slice_mut(front), rest)
}

#[inline(always)]
fn sum_one_row<D: ByteDot, W: Weights<QUADS>, const QUADS: usize>(
    dot: D,
    weights: W,
    strip: Strip<'_, QUADS>,
    rounded: &Rounded<'_>,
    by_column: &mut [Line; LANES],
) -> Floats<D::Simd> {
    let s = dot.simd();
    one_row::sum_whole_runs(dot, weights, strip, rounded, by_column);
    let blocks_done = strip.depth_in_blocks / BLOCKS_PER_RUN * BLOCKS_PER_RUN;
    let mut total = s.splat(0.0);
    for place in 0..BLOCKS_PER_RUN {
        let mut sums = [RowSums { partial: one_row::sums_at(s, by_column, place), total: [0.0; LANES] }];
        many_rows::add_blocks(dot, weights, strip, blocks_done + place, rounded, &mut sums);
        total = total + join(s, &sums[0].partial);
    }
    total
}

/// Sets each row's total.
#[inline(always)]
fn sum_many_rows<D: ByteDot, W: Weights<QUADS>, const QUADS: usize>(
    dot: D,
    weights: W,
    strip: Strip<'_, QUADS>,
    rounded: &Rounded<'_>,
    sums: &mut [RowSums],
) {
    let s = dot.simd();
    sums.fill(RowSums::zeroed());
    for place in 0..BLOCKS_PER_RUN {
        many_rows::add_blocks(dot, weights, strip, place, rounded, sums);
        for RowSums { partial, total } in sums.iter_mut() {
            *total = (s.load(total) + join(s, partial)).to_array();
            *partial = PartialSums::zeroed();
        }
    }
}

#[inline(always)]
fn join<S: Simd>(s: S, [a, b, c, d]: &PartialSums) -> Floats<S> {
    (s.load(a) + s.load(b)) + (s.load(c) + s.load(d))
}
