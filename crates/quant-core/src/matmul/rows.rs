//! Reading an operand as vectors of floats, a stored row at a time. Kernels pack their panels from these.

use ndarray::{ArrayView2, Axis};

use super::kernel::PANEL_DEPTH;
use super::matrix::Window;
use crate::Part;
use crate::simd::{Floats, LANES, Line, Simd};
use crate::tensor::NibbleBlocks;

/// How many rows ahead to prefetch. A panel's rows lie far apart in a wide weight, so the CPU does not predict them.
pub(super) const ROWS_AHEAD: usize = 8;

/// A matrix that is cheapest to read a row at a time.
pub(super) trait Rows: Copy {
    /// The number of rows and the number of columns.
    fn dim(&self) -> (usize, usize);

    /// Calls `sink` with the index and the values of each vector of `row`. Lanes past the end are zero.
    fn read<S: Simd>(&self, s: S, row: usize, sink: impl FnMut(usize, Floats<S>));
}

/// Binds `$rows` to the [`Rows`] that a [`Matrix`](super::Matrix) is stored as. It then evaluates `$straight` if those
/// are the matrix's rows, or `$transposed` if they are its columns.
macro_rules! with_rows {
    ($matrix:expr, |$rows:ident| { straight => $straight:expr, transposed => $transposed:expr $(,)? }) => {
        match $matrix.0 {
            $crate::matmul::matrix::Source::Packed(window) => match window.nibble_rows() {
                Some($rows) if window.transposed => $transposed,
                Some($rows) => $straight,
                None => {
                    let $rows = window;
                    if window.transposed { $transposed } else { $straight }
                }
            },
            $crate::matmul::matrix::Source::Dense(view) => {
                let transposed = view.stride_of(ndarray::Axis(0)) == 1;
                let $rows = if transposed { view.reversed_axes() } else { view };
                if transposed { $transposed } else { $straight }
            }
        }
    };
}
pub(super) use with_rows;

impl Rows for Window<'_> {
    #[inline(always)]
    fn dim(&self) -> (usize, usize) {
        (self.rows, self.columns)
    }

    #[inline(always)]
    fn read<S: Simd>(&self, s: S, row: usize, mut sink: impl FnMut(usize, Floats<S>)) {
        let format = self.tensor.format();
        let ahead = self.tensor.part(Part::Codes).as_ptr().addr() + format.code_bytes(self.row_start(row + ROWS_AHEAD));
        let line_bytes = format.code_bytes(PANEL_DEPTH) * LANES / PANEL_DEPTH;
        self.tensor.decode(
            s,
            self.row_start(row),
            self.columns,
            #[inline(always)]
            |line, values| {
                s.prefetch(ahead + line * line_bytes);
                sink(line, values);
            },
        );
    }
}

/// A window whose rows are whole runs of [`NibbleBlocks`], and so take the fast decoder.
#[derive(Clone, Copy)]
pub(super) struct NibbleRows<'a> {
    pub window: Window<'a>,
    pub blocks: NibbleBlocks<'a>,
}

impl<'a> Window<'a> {
    /// The window as [`NibbleRows`], if its format and its alignment allow that.
    #[inline(always)]
    pub fn nibble_rows(self) -> Option<NibbleRows<'a>> {
        if !self.is_aligned_to(NibbleBlocks::RUN) {
            return None;
        }
        Some(NibbleRows { window: self, blocks: self.tensor.nibble_blocks()? })
    }
}

impl Rows for NibbleRows<'_> {
    #[inline(always)]
    fn dim(&self) -> (usize, usize) {
        self.window.dim()
    }

    #[inline(always)]
    fn read<S: Simd>(&self, s: S, row: usize, sink: impl FnMut(usize, Floats<S>)) {
        self.blocks.prefetch(s, self.window.row_start(row + ROWS_AHEAD), self.window.columns);
        self.blocks.decode(s, self.window.row_start(row), self.window.columns, sink);
    }
}

impl Rows for ArrayView2<'_, f32> {
    #[inline(always)]
    fn dim(&self) -> (usize, usize) {
        (self.nrows(), self.ncols())
    }

    #[inline(always)]
    fn read<S: Simd>(&self, s: S, row: usize, mut sink: impl FnMut(usize, Floats<S>)) {
        // A negative stride wraps, and so do the addresses that are computed from it.
        let row_stride = self.stride_of(Axis(0)) as usize;
        let row = self.row(row);
        if let Some(values) = row.as_slice() {
            let ahead = values.as_ptr().addr().wrapping_add(row_stride.wrapping_mul(ROWS_AHEAD * size_of::<f32>()));
            for (line, values) in values.chunks(LANES).enumerate() {
                s.prefetch(ahead.wrapping_add(line * size_of::<Line>()));
                sink(line, s.read(values));
            }
            return;
        }
        for (line, values) in row.axis_chunks_iter(Axis(0), LANES).enumerate() {
            let gathered = std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0));
            sink(line, s.load(&gathered));
        }
    }
}
