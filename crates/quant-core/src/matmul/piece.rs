//! Cutting a product into smaller ones.

use ndarray::{ArrayView2, ArrayViewMut2, Axis};

use super::Matrix;
use super::store::Epilogue;

/// A part of a product: `[rows, depth] · [depth, columns]`, and where it goes.
pub(super) struct Piece<'a> {
    pub lhs: ArrayView2<'a, f32>,
    pub rhs: Matrix<'a>,
    pub out: ArrayViewMut2<'a, f32>,
    pub epilogue: Epilogue,
}

impl Piece<'_> {
    /// Cuts it into pieces of at most `rows` rows.
    pub fn for_each_band(&mut self, rows: usize, mut multiply: impl FnMut(Piece<'_>)) {
        let bands = self.lhs.axis_chunks_iter(Axis(0), rows);
        for (lhs, mut out) in bands.zip(self.out.axis_chunks_iter_mut(Axis(0), rows)) {
            multiply(Piece { lhs: lhs.view(), rhs: self.rhs, out: out.view_mut(), epilogue: self.epilogue });
        }
    }

    /// Cuts it into pieces of at most `columns` columns.
    pub fn for_each_strip(&mut self, columns: usize, mut multiply: impl FnMut(Piece<'_>)) {
        for (index, mut out) in self.out.axis_chunks_iter_mut(Axis(1), columns).enumerate() {
            let first = index * columns;
            let rhs = self.rhs.window(0..self.lhs.ncols(), first..first + out.ncols());
            multiply(Piece { lhs: self.lhs.view(), rhs, out: out.view_mut(), epilogue: self.epilogue });
        }
    }

    /// Cuts it into pieces of at most this `depth`, whose results add up.
    pub fn for_each_stretch(&mut self, depth: usize, mut multiply: impl FnMut(Piece<'_>)) {
        for (index, lhs) in self.lhs.axis_chunks_iter(Axis(1), depth).enumerate() {
            let first = index * depth;
            let rhs = self.rhs.window(first..first + lhs.ncols(), 0..self.out.ncols());
            let epilogue = self.epilogue.for_stretch(index);
            multiply(Piece { lhs: lhs.view(), rhs, out: self.out.view_mut(), epilogue });
        }
    }
}
