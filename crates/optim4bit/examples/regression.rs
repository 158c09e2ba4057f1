//! Fits one linear map with 32-, 8- and 4-bit moments, and shows what each takes and reaches.

use tightfit_optim4bit::ndarray::Array2;
use tightfit_optim4bit::{Adam, Error, Group, Precision, Settings};

const SIDE: usize = 96;
const STEPS: usize = 400;

/// A matrix of repeatable values that look random.
fn scattered(rows: usize, seed: usize) -> Array2<f32> {
    Array2::from_shape_fn((rows, SIDE), |(row, column)| {
        ((seed + 31 * row * row + 17 * column * (row + column)) as f32).sin()
    })
}

fn main() -> Result<(), Error> {
    let x = scattered(4 * SIDE, 1); // [rows, side]
    let y = x.dot(&scattered(SIDE, 2)); // [rows, side]
    println!("At the start the mean squared error is {:.2}", y.pow2().sum() / y.len() as f32);
    for (bits, precision) in [(32, Precision::BITS_32), (8, Precision::BITS_8), (4, Precision::BITS_4)] {
        let mut weight = Array2::<f32>::zeros((SIDE, SIDE));
        let mut adam = Adam::new(Settings::default().with_precision(precision))?;
        let handle = adam.add("weight", weight.len())?;
        for step in 0..STEPS {
            let residual = x.dot(&weight) - &y; // [rows, side]
            let gradient = Vec::from_iter(x.t().dot(&residual)); // [side, side]
            adam.set_learning_rate(Group::FIRST, 0.02 * (1.0 - step as f64 / STEPS as f64))?;
            adam.step_tensor(handle, weight.as_slice_mut().expect("a new array is row-major"), &gradient, 1.0)?;
        }
        let error = (x.dot(&weight) - &y).pow2().sum() / y.len() as f32;
        println!("{bits:>2}-bit moments: {:>6} bytes, and an error of {error:.1e}", adam.state_bytes());
    }
    Ok(())
}
