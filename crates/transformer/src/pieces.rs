//! Cutting work into pieces.

use std::ops::Range;

/// The numbers below `len`, in pieces of up to `piece`.
pub fn pieces(len: usize, piece: usize) -> impl Iterator<Item = Range<usize>> {
    let piece = piece.max(1);
    (0..len).step_by(piece).map(move |first| first..len.min(first.saturating_add(piece)))
}
