//! The kernel for one row.

use super::rows::{Rounded, RowRun};
use super::weights::{Block, Strip, Weights};
use super::{BLOCKS_PER_RUN, PartialSums};
use crate::simd::{ByteDot, Floats, Ints, LANES, Line, Simd};

/// The sums of each column's whole runs, with a lane for each group.
#[inline(always)]
pub(super) fn sum_whole_runs<D: ByteDot, W: Weights<QUADS>, const QUADS: usize>(
    dot: D,
    weights: W,
    strip: Strip<'_, QUADS>,
    rounded: &Rounded<'_>,
    by_column: &mut [Line; LANES],
) {
    let s = dot.simd();
    // Slicing everything to one length first removes the bounds checks from the loop.
    let runs = &rounded.runs[..strip.depth_in_blocks / BLOCKS_PER_RUN];
    let remainders = &rounded.remainders[..runs.len()];
    for (column, out) in by_column[..strip.columns].iter_mut().enumerate() {
        let (blocks, scales) = strip.runs(column, runs.len());
        let mut total = s.splat(0.0);
        for index in 0..runs.len() {
            for offset in (0..size_of_val(&blocks[index])).step_by(size_of::<Line>()) {
                s.prefetch(blocks[index].as_ptr().addr() + strip.distance_to_next() + offset);
            }
            let bytes = decode(dot, weights, &blocks[index]);
            let scales = Floats::spread(s, &scales[index]);
            total = add_run(dot, bytes, scales, &runs[index], total);
            // The groups that have no remainder add zero.
            if rounded.runs_with_remainder >> index & 1 == 1 {
                total = add_run(dot, bytes, scales, &remainders[index], total);
            }
        }
        *out = total.to_array();
    }
}

/// The sums of the block at one `place` in the runs, turned so that the lanes are columns.
#[inline(always)]
pub(super) fn sums_at<S: Simd>(s: S, by_column: &[Line; LANES], place: usize) -> PartialSums {
    let mut quads = [&[0; 16]; LANES];
    for (quad, line) in quads.iter_mut().zip(by_column) {
        *quad = &bytemuck::must_cast_ref::<Line, [[u8; 16]; BLOCKS_PER_RUN]>(line)[place];
    }
    let [a, b, c, d] = Ints::from_columns(s, quads);
    [a.as_floats().to_array(), b.as_floats().to_array(), c.as_floats().to_array(), d.as_floats().to_array()]
}

#[inline(always)]
fn decode<D: ByteDot, W: Weights<QUADS>, const QUADS: usize>(
    dot: D,
    weights: W,
    [a, b, c, d]: &[Block<QUADS>; BLOCKS_PER_RUN],
) -> [Ints<D::Simd>; 4] {
    let s = dot.simd();
    let mut words = [s.splat_int(0); QUADS];
    for quad in 0..QUADS {
        words[quad] = Ints::from_quads(s, [&a[quad], &b[quad], &c[quad], &d[quad]]);
    }
    weights.decode(dot, words)
}

#[inline(always)]
fn add_run<D: ByteDot>(
    dot: D,
    bytes: [Ints<D::Simd>; 4],
    scales: Floats<D::Simd>,
    row: &RowRun,
    total: Floats<D::Simd>,
) -> Floats<D::Simd> {
    let s = dot.simd();
    let mut products = s.load_ints(&row.corrections);
    for (bytes, words) in bytes.iter().zip(&row.words) {
        products = dot.add_products(products, *bytes, s.load_ints(words));
    }
    dot.widen(products).to_floats().mul_add(scales * s.load(&row.scales), total)
}
