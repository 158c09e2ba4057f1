//! How finished sums reach the output.

use ndarray::{ArrayRef2, ArrayViewMut2, Axis};

use crate::simd::{Floats, LANES, Simd};

/// What is done with a finished sum.
#[derive(Clone, Copy, Debug)]
pub(super) struct Epilogue {
    /// The sum is multiplied by this.
    pub scale: f32,
    /// Whether the sum is added to the output. If not, it replaces the output.
    pub add: bool,
}

impl Epilogue {
    /// The epilogue for stretch `index` of the depth. All but the first add to what the earlier ones left.
    pub fn for_stretch(self, index: usize) -> Self {
        Self { add: self.add || index > 0, ..self }
    }

    /// Puts one finished `sum` into its place in the output.
    #[inline(always)]
    pub fn store(self, sum: f32, out: &mut f32) {
        *out = if self.add { *out + sum * self.scale } else { sum * self.scale };
    }
}

/// Stores a tile's sums in `out`, from `column` on. The tile may overhang the last row and the last column.
#[inline(always)]
pub(super) fn store_tile<S: Simd, const ROWS: usize, const VECTORS: usize>(
    s: S,
    sums: [[Floats<S>; VECTORS]; ROWS],
    out: &mut ArrayViewMut2<'_, f32>,
    column: usize,
    epilogue: Epilogue,
) {
    if out.stride_of(Axis(1)) != 1 || column + VECTORS * LANES > out.ncols() || out.nrows() < ROWS {
        let mut scaled = [[[0.0; LANES]; VECTORS]; ROWS];
        for row in 0..ROWS {
            for vector in 0..VECTORS {
                scaled[row][vector] = (sums[row][vector] * epilogue.scale).to_array();
            }
        }
        store_ragged(scaled.as_flattened().as_flattened(), VECTORS * LANES, out, column, epilogue.add);
        return;
    }
    for (row, sums) in sums.iter().enumerate() {
        let out = out.row_mut(row).into_slice().expect("the column stride is one");
        let out = &mut out[column..][..VECTORS * LANES].as_chunks_mut().0[..VECTORS];
        for vector in 0..VECTORS {
            let scaled = sums[vector] * epilogue.scale;
            let value = if epilogue.add { s.load(&out[vector]) + scaled } else { scaled };
            out[vector] = value.to_array();
        }
    }
}

/// Stores a scaled tile of `width` columns that overhangs the output, or whose output is strided.
#[inline(never)]
fn store_ragged(tile: &[f32], width: usize, out: &mut ArrayViewMut2<'_, f32>, column: usize, add: bool) {
    let store = |(out, value): (&mut f32, &f32)| *out = if add { *out + value } else { *value };
    for (mut out, values) in out.outer_iter_mut().zip(tile.chunks(width)) {
        match out.as_slice_mut() {
            Some(out) => out[column..].iter_mut().zip(values).for_each(store),
            None => out.iter_mut().skip(column).zip(values).for_each(store),
        }
    }
}

/// Fetches the part of `out` that a tile of this size at `column` is stored in, so that it arrives while the tile's
/// sums are computed.
#[inline(always)]
pub(super) fn prefetch_tile<S: Simd, const ROWS: usize>(s: S, out: &ArrayRef2<f32>, column: usize, vectors: usize) {
    for vector in 0..vectors {
        let last_column = column + vector * LANES + LANES - 1;
        prefetch_down::<S, ROWS>(s, out.as_ptr().addr() + size_of::<f32>() * last_column, row_stride_in_bytes(out));
    }
}

/// A negative stride wraps, and so do the addresses that are computed from it.
#[inline(always)]
pub(super) fn row_stride_in_bytes(matrix: &ArrayRef2<f32>) -> usize {
    (matrix.stride_of(Axis(0)) as usize).wrapping_mul(size_of::<f32>())
}

/// Prefetches `address`, and the same place in the rows below it.
#[inline(always)]
pub(super) fn prefetch_down<S: Simd, const ROWS: usize>(s: S, address: usize, row_stride: usize) {
    for row in 0..ROWS {
        s.prefetch(address.wrapping_add(row_stride.wrapping_mul(row)));
    }
}
