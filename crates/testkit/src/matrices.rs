//! Repeatable inputs, and a reference for the matrix product.

use ndarray::{Array2, ArrayView2};

/// `len` values between -1 and 1, which depend only on `seed`.
pub fn values(len: usize, seed: u64) -> Vec<f32> {
    // A linear congruential generator. The top 24 bits of its state give a value.
    let mut state = seed.wrapping_mul(0xD134_2543_DE82_EF95) ^ 0x5DEE_CE66;
    let mut values = Vec::with_capacity(len);
    for _ in 0..len {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        values.push((state >> 40) as f32 / (1 << 23) as f32 - 1.0);
    }
    values
}

/// A matrix of [`values`].
pub fn matrix(rows: usize, columns: usize, seed: u64) -> Array2<f32> {
    Array2::from_shape_vec((rows, columns), values(rows * columns, seed)).unwrap()
}

/// The product of `a`, which is `[m, k]`, and `b`, which is `[k, n]`, by its definition and summed in f64.
pub fn naive_product(a: ArrayView2<'_, f32>, b: ArrayView2<'_, f32>) -> Array2<f32> {
    assert_eq!(a.ncols(), b.nrows());
    let term = |row, column, k| f64::from(a[[row, k]]) * f64::from(b[[k, column]]);
    Array2::from_shape_fn((a.nrows(), b.ncols()), |(row, column)| {
        (0..a.ncols()).map(|k| term(row, column, k)).sum::<f64>() as f32
    })
}
