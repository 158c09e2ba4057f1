use std::ops::Range;

use ndarray::{ArrayView2, s};

use super::View;
use crate::{Error, PackedTensor};

/// A borrowed right operand: a dense view with any strides, or a packed tensor, either way round.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a>(pub(super) Source<'a>);

#[derive(Clone, Copy, Debug)]
pub(super) enum Source<'a> {
    Dense(View<'a>),
    Packed(Window<'a>),
}

/// A rectangle of a packed tensor. `rows` and `columns` count as stored, before any transposition.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window<'a> {
    pub tensor: &'a PackedTensor<'a>,
    pub start: usize,
    pub pitch: usize,
    pub rows: usize,
    pub columns: usize,
    pub transposed: bool,
}

impl PackedTensor<'_> {
    /// The tensor as a matrix: its first axis by all the others.
    pub fn matrix(&self) -> Matrix<'_> {
        let (rows, columns) = (self.shape().first().copied().unwrap_or(1), self.shape().iter().skip(1).product());
        Matrix(Source::Packed(Window { tensor: self, start: 0, pitch: columns, rows, columns, transposed: false }))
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
    /// Rows and columns.
    pub fn dim(&self) -> (usize, usize) {
        match self.0 {
            Source::Dense(view) => view.dim(),
            Source::Packed(Window { rows, columns, transposed: false, .. }) => (rows, columns),
            Source::Packed(Window { rows, columns, transposed: true, .. }) => (columns, rows),
        }
    }

    /// The transpose. Nothing is copied.
    pub fn t(self) -> Self {
        Self(match self.0 {
            Source::Dense(view) => Source::Dense(view.reversed_axes()),
            Source::Packed(window) => Source::Packed(Window { transposed: !window.transposed, ..window }),
        })
    }

    /// Some of the rows.
    pub fn rows(self, rows: Range<usize>) -> Result<Self, Error> {
        let (height, width) = self.dim();
        Error::check_range(rows.start, rows.end, height)?;
        Ok(self.window(rows.start, rows.len(), 0, width))
    }

    /// Decodes row `index` into `out`.
    pub fn read_row(&self, index: usize, out: &mut [f32]) -> Result<(), Error> {
        Error::check_shape("the row buffer", &[out.len()], &[self.dim().1])?;
        match self.rows(index..index.saturating_add(1))?.0 {
            Source::Dense(row) => out.iter_mut().zip(row).for_each(|(out, value)| *out = *value),
            Source::Packed(row) if !row.transposed => row.tensor.decode_into(row.start, out)?,
            Source::Packed(column) => {
                for (step, out) in out.chunks_mut(1).enumerate() {
                    column.tensor.decode_into(column.start + step * column.pitch, out)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn window(self, row: usize, rows: usize, column: usize, columns: usize) -> Self {
        match self.0 {
            Source::Dense(view) => Self(Source::Dense(view.slice_move(s![row..row + rows, column..column + columns]))),
            Source::Packed(Window { transposed: true, .. }) => self.t().window(column, columns, row, rows).t(),
            Source::Packed(whole) => {
                Self(Source::Packed(Window { start: whole.start + row * whole.pitch + column, rows, columns, ..whole }))
            }
        }
    }
}
