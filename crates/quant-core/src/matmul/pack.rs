//! Decoding operands into the layouts that the microkernel reads.

use ndarray::{ArrayView2, Axis, s};

use super::matrix::{Matrix, Source, Window};
use super::{DEPTH, panel_index};
use crate::simd::{Floats, LANES, Line, Simd};

const STAGED_LINES: usize = DEPTH / LANES;

/// A matrix that is cheapest to read a row at a time.
trait Rows: Copy {
    fn dim(&self) -> (usize, usize);

    /// Hands `sink` each vector of the row, with its number. Lanes past the end are zero.
    fn read<S: Simd>(&self, s: S, row: usize, sink: impl FnMut(usize, Floats<S>));
}

impl Rows for Window<'_> {
    #[inline(always)]
    fn dim(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }

    #[inline(always)]
    fn read<S: Simd>(&self, s: S, row: usize, sink: impl FnMut(usize, Floats<S>)) {
        self.tensor.decode(s, self.start + row * self.pitch, self.columns, sink);
    }
}

impl Rows for ArrayView2<'_, f32> {
    #[inline(always)]
    fn dim(&self) -> (usize, usize) {
        (self.nrows(), self.ncols())
    }

    #[inline(always)]
    fn read<S: Simd>(&self, s: S, row: usize, mut sink: impl FnMut(usize, Floats<S>)) {
        let row = self.row(row);
        if let Some(values) = row.as_slice() {
            for (line, values) in values.chunks(LANES).enumerate() {
                sink(line, s.read(values));
            }
            return;
        }
        for (line, values) in row.axis_chunks_iter(Axis(0), LANES).enumerate() {
            sink(line, s.load(&std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0))));
        }
    }
}

/// Fills `panel` with `rhs`, which has at most `DEPTH` rows and `PANEL_WIDTH` columns.
#[inline(always)]
pub(super) fn pack_panel<S: Simd>(s: S, rhs: Matrix<'_>, panel: &mut [Line], staging: &mut [Line]) {
    match rhs.0 {
        Source::Packed(window) if window.transposed => pack_transposed(s, window, panel, staging),
        Source::Packed(window) => pack_straight(s, window, panel),
        Source::Dense(view) if view.stride_of(Axis(0)) == 1 => pack_transposed(s, view.t(), panel, staging),
        Source::Dense(view) => pack_straight(s, view, panel),
    }
}

#[inline(always)]
fn pack_straight<S: Simd>(s: S, source: impl Rows, panel: &mut [Line]) {
    let depth = source.dim().0;
    for k in 0..depth {
        source.read(
            s,
            k,
            #[inline(always)]
            |line, values| panel[panel_index::<S>(depth, k, line)] = values.to_array(),
        );
    }
}

/// Each row of `source` is a column of the panel.
#[inline(always)]
fn pack_transposed<S: Simd>(s: S, source: impl Rows, panel: &mut [Line], staging: &mut [Line]) {
    let (columns, depth) = source.dim();
    let staging: &mut [[Line; LANES]] = &mut staging.as_chunks_mut().0[..STAGED_LINES];
    for line in 0..columns.div_ceil(LANES) {
        let lanes = LANES.min(columns - line * LANES);
        if lanes < LANES {
            staging.fill([[0.0; LANES]; LANES]);
        }
        #[allow(clippy::needless_range_loop, reason = "the lane is the inner index")]
        for lane in 0..lanes {
            source.read(
                s,
                line * LANES + lane,
                #[inline(always)]
                |square, values| staging[square][lane] = values.to_array(),
            );
        }
        for (square, rows) in staging[..depth.div_ceil(LANES)].iter().enumerate() {
            let mut vectors = [s.splat(0.0); LANES];
            for lane in 0..LANES {
                vectors[lane] = s.load(&rows[lane]);
            }
            // By reference: taken by value, AVX2's vectors are copied through the stack, and the loads stall.
            for (step, values) in Floats::transpose(vectors).iter().enumerate() {
                let k = square * LANES + step;
                if k < depth {
                    panel[panel_index::<S>(depth, k, line)] = values.to_array();
                }
            }
        }
    }
}

/// A copy of `lhs`, which has at most `STAGED_ROWS` rows and `DEPTH` columns, with contiguous rows.
#[inline(always)]
pub(super) fn stage_rows<'a, S: Simd>(s: S, lhs: ArrayView2<'_, f32>, staging: &'a mut [Line]) -> ArrayView2<'a, f32> {
    let (rows, depth) = lhs.dim();
    for (band, lhs) in lhs.axis_chunks_iter(Axis(0), LANES).enumerate() {
        for (square, lhs) in lhs.axis_chunks_iter(Axis(1), LANES).enumerate() {
            let mut columns = [s.splat(0.0); LANES];
            for (k, column) in columns[..lhs.ncols()].iter_mut().enumerate() {
                lhs.t().read(
                    s,
                    k,
                    #[inline(always)]
                    |_, values| *column = values,
                );
            }
            for (row, values) in Floats::transpose(columns).iter().enumerate() {
                staging[(band * LANES + row) * STAGED_LINES + square] = values.to_array();
            }
        }
    }
    let staged = ArrayView2::from_shape((rows, DEPTH), staging.as_flattened()).expect("the staging area is this large");
    staged.slice_move(s![.., ..depth])
}
