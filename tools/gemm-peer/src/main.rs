//! Prints, as one JSON object, the median GFLOP/s of the `gemm` crate on 4096×4096 f32 weights.

use std::time::Instant;

const SIDE: usize = 4096;
const REPEATS: usize = 21;

/// Computes `y = x·W`, or `y = x·Wᵀ` if `transposed`. `x` and `y` are `[rows, SIDE]`, and all three are row-major.
#[allow(unsafe_code)]
fn multiply(x: &[f32], weight: &[f32], transposed: bool, y: &mut [f32]) {
    assert!(weight.len() == SIDE * SIDE && x.len() == y.len());
    let rows = x.len() / SIDE;
    let row_stride = SIDE as isize;
    let weight_column_stride = if transposed { row_stride } else { 1 };
    let weight_row_stride = if transposed { 1 } else { row_stride };
    #[rustfmt::skip]
    // SAFETY: these sizes and strides stay within the three slices, whose lengths were checked, and `y` is exclusive.
    unsafe {
        gemm::gemm(
            rows, SIDE, SIDE,
            y.as_mut_ptr(), 1, row_stride,
            false, // `y` is not read.
            x.as_ptr(), 1, row_stride,
            weight.as_ptr(), weight_column_stride, weight_row_stride,
            0.0, 1.0, // y = 0 · y + 1 · product
            false, false, false, // Nothing is conjugated.
            gemm::Parallelism::Rayon(0), // Zero means every thread.
        );
    };
}

/// Repeatable values between -0.5 and 0.5.
fn values(len: usize) -> Vec<f32> {
    (0..len).map(|index| (index * 7919 % 1000) as f32 / 1000.0 - 0.5).collect()
}

fn median_seconds(mut work: impl FnMut()) -> f64 {
    let mut seconds = [0.0; REPEATS];
    for seconds in &mut seconds {
        let started = Instant::now();
        work();
        *seconds = started.elapsed().as_secs_f64();
    }
    seconds.sort_by(f64::total_cmp);
    seconds[REPEATS / 2]
}

fn main() {
    let weight = values(SIDE * SIDE);
    let mut entries = Vec::new();
    for (name, transposed) in [("forward", true), ("backward", false)] {
        for rows in [1, 16, 256] {
            let x = values(rows * SIDE);
            let mut y = values(rows * SIDE);
            let seconds = median_seconds(|| multiply(&x, &weight, transposed, &mut y));
            let gigaflops = (2 * rows * SIDE * SIDE) as f64 / 1e9 / seconds;
            entries.push(format!("\"{name}_{rows}\": {gigaflops}"));
        }
    }
    println!("{{{}}}", entries.join(", "));
}
