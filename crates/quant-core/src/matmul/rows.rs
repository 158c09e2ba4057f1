//! Operands that are read a row at a time.

use ndarray::{ArrayView2, Axis};

use super::matrix::Window;
use crate::simd::{Floats, LANES, Line, Simd};
use crate::tensor::NibbleBlocks;
use crate::{Format, Part};

/// A panel's rows lie far apart in a wide weight, where the CPU does not see them coming.
pub(super) const ROWS_AHEAD: usize = 8;

/// A matrix that is cheapest to read a row at a time.
pub(super) trait Rows: Copy {
    fn dim(&self) -> (usize, usize);

    /// Hands `sink` each vector of the row, with its number. Lanes past the end are zero.
    fn read<S: Simd>(&self, s: S, row: usize, sink: impl FnMut(usize, Floats<S>));
}

/// Evaluates `$straight` with `$rows` bound to the rows of a [`Matrix`](super::Matrix), or `$transposed` with it bound
/// to the columns, whichever are contiguous.
macro_rules! with_rows {
    ($matrix:expr, |$rows:ident| $straight:expr, $transposed:expr) => {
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
        let bits = match self.tensor.format() {
            Format::Quantized(scheme) => scheme.code().bits(),
            Format::F32 => 32,
            Format::F16 | Format::Bf16 => 16,
        };
        let ahead =
            self.tensor.part(Part::Codes).as_ptr().addr() + (self.start + (row + ROWS_AHEAD) * self.pitch) * bits / 8;
        self.tensor.decode(
            s,
            self.start + row * self.pitch,
            self.columns,
            #[inline(always)]
            |line, values| {
                s.prefetch(ahead + line * LANES * bits / 8);
                sink(line, values);
            },
        );
    }
}

/// A window whose rows are whole runs of [`NibbleBlocks`].
#[derive(Clone, Copy)]
pub(super) struct NibbleRows<'a>(pub Window<'a>, pub NibbleBlocks<'a>);

impl<'a> Window<'a> {
    #[inline(always)]
    pub fn nibble_rows(self) -> Option<NibbleRows<'a>> {
        let aligned = (self.start | self.pitch | self.columns).is_multiple_of(NibbleBlocks::RUN);
        self.tensor.nibble_blocks().filter(|_| aligned).map(|blocks| NibbleRows(self, blocks))
    }
}

impl Rows for NibbleRows<'_> {
    #[inline(always)]
    fn dim(&self) -> (usize, usize) {
        self.0.dim()
    }

    #[inline(always)]
    fn read<S: Simd>(&self, s: S, row: usize, sink: impl FnMut(usize, Floats<S>)) {
        self.1.prefetch(s, self.0.start + (row + ROWS_AHEAD) * self.0.pitch, self.0.columns);
        self.1.decode(s, self.0.start + row * self.0.pitch, self.0.columns, sink);
    }
}

impl Rows for ArrayView2<'_, f32> {
    #[inline(always)]
    fn dim(&self) -> (usize, usize) {
        (self.nrows(), self.ncols())
    }

    #[inline(always)]
    fn read<S: Simd>(&self, s: S, row: usize, mut sink: impl FnMut(usize, Floats<S>)) {
        let (pitch, row) = (self.stride_of(Axis(0)) as usize, self.row(row));
        if let Some(values) = row.as_slice() {
            let ahead = values.as_ptr().addr().wrapping_add(pitch.wrapping_mul(ROWS_AHEAD * size_of::<f32>()));
            for (line, values) in values.chunks(LANES).enumerate() {
                s.prefetch(ahead.wrapping_add(line * size_of::<Line>()));
                sink(line, s.read(values));
            }
            return;
        }
        for (line, values) in row.axis_chunks_iter(Axis(0), LANES).enumerate() {
            sink(line, s.load(&std::array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0))));
        }
    }
}
