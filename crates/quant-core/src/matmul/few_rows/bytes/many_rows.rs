//! The kernel for several rows.

use super::rows::{Rounded, RowRun};
use super::weights::{Strip, Weights};
use super::{BLOCKS_PER_RUN, GROUPS_PER_BLOCK, RowSums};
use crate::simd::{ByteDot, Floats, Ints, LANES, Line, Simd};

/// Adds to the partial `sums` of each row the block `first`, and those at the same place in the later runs.
#[inline(always)]
pub(super) fn add_blocks<D: ByteDot, W: Weights<QUADS>, const QUADS: usize>(
    dot: D,
    weights: W,
    strip: Strip<'_, QUADS>,
    first: usize,
    rounded: &Rounded<'_>,
    sums: &mut [RowSums],
) {
    let s = dot.simd();
    let rows = sums.len();
    for block in (first..strip.depth_in_blocks).step_by(BLOCKS_PER_RUN) {
        let mut stored = [strip.block(0, block).0; LANES];
        let mut stored_scales = [0.0; LANES];
        for lane in 0..LANES {
            // The last column stands in for any that are missing.
            (stored[lane], stored_scales[lane]) = strip.block(lane.min(strip.columns - 1), block);
            s.prefetch(stored[lane].as_ptr().addr() + strip.distance_to_next());
        }
        let mut groups = [[s.splat_int(0); QUADS]; GROUPS_PER_BLOCK];
        for quad in 0..QUADS {
            let mut quads = [&[0; 16]; LANES];
            for (of_lane, stored) in quads.iter_mut().zip(stored) {
                *of_lane = &stored[quad];
            }
            for (group, words) in groups.iter_mut().zip(&Ints::from_columns(s, quads)) {
                group[quad] = *words;
            }
        }

        let run = block / BLOCKS_PER_RUN;
        let runs = &rounded.runs[run * rows..][..rows];
        let scales = s.load(&stored_scales);
        for (group, words) in groups.iter().enumerate() {
            let lane = (block * GROUPS_PER_BLOCK + group) % LANES;
            let bytes = weights.decode(dot, *words);
            // The inner loop.
            for row in 0..rows {
                add_group(dot, bytes, scales, &runs[row], lane, &mut sums[row].partial[group]);
            }
            let mut rows_left = rounded.rows_with_remainder[run][lane];
            while rows_left != 0 {
                let row = rows_left.trailing_zeros() as usize;
                add_group(
                    dot,
                    bytes,
                    scales,
                    &rounded.remainders[run * rows + row],
                    lane,
                    &mut sums[row].partial[group],
                );
                rows_left &= rows_left - 1;
            }
        }
    }
}

/// Multiplies one group of weights by the group in that `lane` of a row's run.
#[inline(always)]
fn add_group<D: ByteDot>(
    dot: D,
    bytes: [Ints<D::Simd>; 4],
    scales: Floats<D::Simd>,
    run: &RowRun,
    lane: usize,
    sum: &mut Line,
) {
    let s = dot.simd();
    let mut products = s.splat_int(run.corrections[lane]);
    for (bytes, words) in bytes.iter().zip(&run.words) {
        products = dot.add_products(products, *bytes, s.splat_int(words[lane]));
    }
    *sum = dot.widen(products).to_floats().mul_add(scales * run.scales[lane], s.load(sum)).to_array();
}
