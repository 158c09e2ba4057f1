//! Tests of the public interface, in one program so that they link once.

mod layer;
mod misuse;
mod parameters;
mod peft;
mod precision;
mod threads;
mod variants;

use tightfit_lora::Adapter;
use tightfit_lora::ndarray::{Array2, Ix2};
use tightfit_lora::quant::PackedTensor;
use tightfit_testkit::{matrix, values};

/// An adapter of rank 3 and scale 0.5, in which no tensor is zero.
fn adapter(inputs: usize, outputs: usize, is_dora: bool) -> Adapter {
    let plain = Adapter::from_matrices(matrix(3, inputs, 2), matrix(outputs, 3, 3), 1.5).unwrap();
    if is_dora { plain.with_magnitudes(values(outputs, 4)).unwrap() } else { plain }
}

fn dequantized(weight: &PackedTensor<'_>) -> Array2<f32> {
    weight.to_array().into_dimensionality::<Ix2>().unwrap()
}
