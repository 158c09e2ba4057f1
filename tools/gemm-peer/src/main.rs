//! Prints, as one JSON object, the median GFLOP/s of the `gemm` crate on 4096×4096 f32 weights.

use std::time::Instant;

const SIDE: usize = 4096;

/// `y = x·W`, or `x·Wᵀ` if `transposed`. All three are row-major.
#[allow(unsafe_code)]
fn multiply(x: &[f32], weight: &[f32], transposed: bool, y: &mut [f32]) {
    assert!(weight.len() == SIDE * SIDE && x.len() == y.len());
    let (rows, pitch) = (x.len() / SIDE, SIDE as isize);
    let (column_step, row_step) = if transposed { (pitch, 1) } else { (1, pitch) };
    let (y, x, weight, all_threads) = (y.as_mut_ptr(), x.as_ptr(), weight.as_ptr(), gemm::Parallelism::Rayon(0));
    #[rustfmt::skip]
    // SAFETY: these sizes and strides stay within the three slices, whose lengths were checked, and `y` is exclusive.
    unsafe {
        gemm::gemm(
            rows, SIDE, SIDE, y, 1, pitch, false, x, 1, pitch, weight, column_step, row_step,
            0.0, 1.0, false, false, false, all_threads,
        );
    };
}

fn main() {
    let values = |len: usize| (0..len).map(|at| (at * 7919 % 1000) as f32 / 1000.0 - 0.5).collect::<Vec<_>>();
    let (weight, mut entries) = (values(SIDE * SIDE), Vec::new());
    for (name, transposed) in [("forward", true), ("backward", false)] {
        for rows in [1, 16, 256] {
            let (x, mut y) = (values(rows * SIDE), values(rows * SIDE));
            let mut seconds = [(); 21].map(|()| {
                let started = Instant::now();
                multiply(&x, &weight, transposed, &mut y);
                started.elapsed().as_secs_f64()
            });
            seconds.sort_by(f64::total_cmp);
            entries.push(format!("\"{name}_{rows}\": {}", (2 * rows * SIDE * SIDE) as f64 / 1e9 / seconds[10]));
        }
    }
    println!("{{{}}}", entries.join(", "));
}
