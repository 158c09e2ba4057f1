//! Products of a few rows, as in generation. A panel would not repay its cost, so the weights go straight from their
//! codes to the multiplier.
//!
//! - `bytes` multiplies integers. It serves int8, for weights in the usual formats.
//! - `floats` multiplies in f32, and serves every other product.
//! - `row_by_row` takes many rows, and gives each the bits that `floats` gives it alone.

mod bytes;
mod floats;
mod row_by_row;

use super::piece::Piece;
use super::{Precision, SumOrder, Worker};
use crate::{with_byte_dot, with_simd};

/// The most rows for which a panel costs more than it saves.
pub(super) const MOST_ROWS: usize = 8;

pub(super) fn multiply(piece: Piece<'_>, precision: Precision, worker: &mut Worker) {
    let Worker { isa, order, .. } = *worker;
    let scratch = worker.lines_mut();
    if precision == Precision::Int8 && bytes::takes(piece.rhs) {
        with_byte_dot!(isa, |dot| bytes::multiply(dot, piece, scratch));
    } else if order == SumOrder::AsOneRow && piece.lhs.nrows() > 1 {
        with_simd!(isa, |simd| row_by_row::multiply(simd, piece, scratch));
    } else {
        with_simd!(isa, |simd| floats::multiply(simd, piece, scratch));
    }
}
