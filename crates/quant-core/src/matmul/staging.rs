//! The operands as plain floats, which is what the narrower kernels round. The f32 kernel does the decoding.

use ndarray::{ArrayView2, Axis};

use super::Matrix;
use super::f32_kernel::{F32Kernel, WIDEST_STRIP, panel_index};
use super::kernel::{Kernel, PANEL_DEPTH, Spare};
use super::store::row_stride_in_bytes;
use crate::simd::{Floats, LANES, Line, Simd};

/// The columns of a narrower kernel's panel.
pub(super) const PANEL_COLUMNS: usize = WIDEST_STRIP;
/// The vectors across such a panel.
pub(super) const PANEL_VECTORS: usize = PANEL_COLUMNS / LANES;
/// The lines at the start of its buffer, which hold the decoded floats.
pub(super) const DECODED_LINES: usize = PANEL_DEPTH * PANEL_VECTORS;

/// How many rows ahead the left operand is prefetched.
const ROWS_AHEAD: usize = 2;

/// A panel of the right operand, in floats.
#[derive(Clone, Copy)]
pub(super) struct Decoded<'a> {
    lines: &'a [Line; DECODED_LINES],
    pub depth: usize,
}

impl<'a> Decoded<'a> {
    /// Decodes `rhs` into the start of `panel`. It returns that, and the rest of `panel`.
    #[inline(always)]
    pub fn new<S: Simd>(s: S, rhs: Matrix<'_>, panel: &'a mut [Line], spare: &mut Spare) -> (Self, &'a mut [Line]) {
        let (lines, rest) = panel.split_first_chunk_mut().expect("the kernel's sizes have room for the floats");
        F32Kernel(s).pack_panel(rhs, lines, spare);
        (Self { lines, depth: rhs.dim().0 }, rest)
    }

    /// Finds again what [`new`](Self::new) returned for a panel of this `depth`.
    #[inline(always)]
    pub fn find(panel: &'a [Line], depth: usize) -> (Self, &'a [Line]) {
        let (lines, rest) = panel.split_first_chunk().expect("the kernel's sizes have room for the floats");
        (Self { lines, depth }, rest)
    }

    /// The sixteen columns from `16 · vector`, at step `k` along the depth, which must exist.
    #[inline(always)]
    pub fn at<S: Simd>(self, s: S, k: usize, vector: usize) -> Floats<S> {
        // The remainder changes nothing, and spares a bounds check.
        s.load(&self.lines[panel_index::<S>(self.depth, k, vector) % DECODED_LINES])
    }

    /// Gives [`at`](Self::at) for each of `len` steps from `first` on, which must exist, with only one bounds check.
    #[inline(always)]
    pub fn steps<S: Simd>(self, s: S, first: usize, len: usize, vector: usize) -> impl Fn(usize) -> Floats<S> {
        let lines = &self.lines[panel_index::<S>(self.depth, first, vector)..][..=(len - 1) * S::TILE_VECTORS];
        #[inline(always)]
        move |step| s.load(&lines[step * S::TILE_VECTORS])
    }

    /// Like [`at`](Self::at), with zeros past the last step.
    #[inline(always)]
    pub fn at_or_zero<S: Simd>(self, s: S, k: usize, vector: usize) -> Floats<S> {
        if k < self.depth { self.at(s, k, vector) } else { s.splat(0.0) }
    }
}

/// Calls `sink` with the index and the values of each row of `lhs`, which is at most a panel deep.
#[inline(always)]
pub(super) fn for_each_row<S: Simd>(
    s: S,
    lhs: ArrayView2<'_, f32>,
    spare: &mut Spare,
    mut sink: impl FnMut(usize, &[f32]),
) {
    for (index, sixteen_rows) in lhs.axis_chunks_iter(Axis(0), LANES).enumerate() {
        let rows = F32Kernel(s).with_contiguous_rows(sixteen_rows.view(), spare.as_flattened_mut());
        let distance_ahead = row_stride_in_bytes(&rows).wrapping_mul(ROWS_AHEAD);
        for row in 0..rows.nrows() {
            let values = rows.index_axis_move(Axis(0), row).to_slice().expect("the rows are contiguous");
            for line in values.chunks(LANES) {
                s.prefetch(line.as_ptr().addr().wrapping_add(distance_ahead));
            }
            sink(index * LANES + row, values);
        }
    }
}
