//! The right operand of a product.

use std::ops::Range;

use ndarray::{ArrayView2, s};

use super::View;
use crate::{Error, PackedTensor};

/// A borrowed right operand: a dense view with any strides, or a packed tensor, which may be transposed.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a>(pub(super) Source<'a>);

#[derive(Clone, Copy, Debug)]
pub(super) enum Source<'a> {
    Dense(View<'a>),
    Packed(Window<'a>),
}

/// A rectangle of a packed tensor. `rows` and `columns` count as they are stored, before any transposition.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window<'a> {
    pub tensor: &'a PackedTensor<'a>,
    /// The position in the tensor of the first value.
    pub start: usize,
    /// The number of values from the start of one row to the start of the next.
    pub row_stride: usize,
    pub rows: usize,
    pub columns: usize,
    pub transposed: bool,
}

impl Window<'_> {
    /// The position in the tensor at which a stored row starts.
    #[inline(always)]
    pub fn row_start(&self, row: usize) -> usize {
        self.start + row * self.row_stride
    }

    /// Up to `most` of the stored rows, from `first` on.
    #[inline(always)]
    pub fn rows_from(self, first: usize, most: usize) -> Self {
        Self { start: self.row_start(first), rows: most.min(self.rows - first), ..self }
    }

    /// Whether every stored row starts and ends at a multiple of `unit`.
    #[inline(always)]
    pub fn is_aligned_to(&self, unit: usize) -> bool {
        self.start.is_multiple_of(unit) && self.row_stride.is_multiple_of(unit) && self.columns.is_multiple_of(unit)
    }
}

impl PackedTensor<'_> {
    /// The tensor as a matrix, whose rows are the first axis and whose columns are all the others.
    pub fn matrix(&self) -> Matrix<'_> {
        let rows = self.shape().first().copied().unwrap_or(1);
        let columns = self.shape().iter().skip(1).product();
        Matrix(Source::Packed(Window { tensor: self, start: 0, row_stride: columns, rows, columns, transposed: false }))
    }
}

impl<'a> From<ArrayView2<'a, f32>> for Matrix<'a> {
    fn from(view: ArrayView2<'a, f32>) -> Self {
        Self(Source::Dense(view))
    }
}

impl<'a> From<&'a PackedTensor<'_>> for Matrix<'a> {
    fn from(tensor: &'a PackedTensor<'_>) -> Self {
        tensor.matrix()
    }
}

impl Matrix<'_> {
    /// The number of rows and the number of columns.
    pub fn dim(&self) -> (usize, usize) {
        match self.0 {
            Source::Dense(view) => view.dim(),
            Source::Packed(window) if window.transposed => (window.columns, window.rows),
            Source::Packed(window) => (window.rows, window.columns),
        }
    }

    /// The transpose. Nothing is copied.
    pub fn t(self) -> Self {
        Self(match self.0 {
            Source::Dense(view) => Source::Dense(view.reversed_axes()),
            Source::Packed(window) => Source::Packed(Window { transposed: !window.transposed, ..window }),
        })
    }

    /// Some of the rows. Nothing is copied.
    ///
    /// # Errors
    /// [`Error::OutOfRange`] if the range runs backwards or past the last row.
    pub fn rows(self, rows: Range<usize>) -> Result<Self, Error> {
        let (height, width) = self.dim();
        Error::check_range(rows.start, rows.end, height)?;
        Ok(self.window(rows, 0..width))
    }

    /// Decodes row `index` into `out`.
    ///
    /// # Errors
    /// [`Error::Shape`] unless `out` is as long as a row, and [`Error::OutOfRange`] if there is no such row.
    pub fn read_row(&self, index: usize, out: &mut [f32]) -> Result<(), Error> {
        let (_, width) = self.dim();
        Error::check_shape("the row buffer", &[out.len()], &[width])?;
        match self.rows(index..index.saturating_add(1))?.0 {
            Source::Dense(row) => {
                for (out, value) in out.iter_mut().zip(row) {
                    *out = *value;
                }
            }
            // A row of the transpose has one value from each stored row.
            Source::Packed(column) if column.transposed => {
                for (stored_row, out) in out.chunks_mut(1).enumerate() {
                    column.tensor.decode_into(column.row_start(stored_row), out)?;
                }
            }
            Source::Packed(row) => row.tensor.decode_into(row.start, out)?,
        }
        Ok(())
    }

    /// A rectangle of the matrix, which the caller knows to lie inside it.
    pub(super) fn window(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        match self.0 {
            Source::Dense(view) => Self(Source::Dense(view.slice_move(s![rows, columns]))),
            Source::Packed(whole) if whole.transposed => self.t().window(columns, rows).t(),
            Source::Packed(whole) => {
                let start = whole.row_start(rows.start) + columns.start;
                Self(Source::Packed(Window { start, rows: rows.len(), columns: columns.len(), ..whole }))
            }
        }
    }
}
