//! Tests of the public interface, in one program so that they link once.

mod fidelity;
mod files;
mod misuse;
mod outliers;
mod statistics;
mod steps;

use tightfit_optim4bit::{Adam, Levels, MomentFormat, Precision, Rounding, Settings};
use tightfit_quant_core::Random;
use tightfit_testkit::values;

/// Each kind of levels with and without small blocks, nearest rounding and double quantization, and then the adaptive
/// mode. They all pack tensors of any length.
fn every_packed_precision() -> Vec<Precision> {
    let mut formats = vec![MomentFormat::BITS_8];
    formats.extend([Levels::Nf4, Levels::Linear, Levels::Dynamic, Levels::Log].map(MomentFormat::bits_4));
    for format in formats.clone() {
        formats.push(format.with_rounding(Rounding::Nearest).with_block_size(16));
    }
    for format in formats.clone() {
        formats.push(format.with_double_quant(true));
    }
    let precisions = formats.iter().map(|&format| Precision::new(format, format)).chain([Precision::ADAPTIVE]);
    precisions.map(|precision| precision.with_packing_from(0)).collect()
}

/// An optimizer with one tensor of `len` values, which is called `w`.
fn with_one_tensor(settings: Settings, len: usize) -> Adam {
    let mut adam = Adam::new(settings).unwrap();
    adam.add("w", len).unwrap();
    adam
}

fn to_bytes(adam: &Adam) -> Vec<u8> {
    let mut bytes = Vec::new();
    adam.write_to(&mut bytes).unwrap();
    bytes
}

fn saved_and_loaded(adam: &Adam) -> Adam {
    Adam::read_from(&to_bytes(adam)[..]).unwrap()
}

/// The weights after each step, starting from zero.
fn trajectory(precision: Precision, gradients: impl IntoIterator<Item = Vec<f32>>) -> Vec<Vec<f32>> {
    let mut gradients = gradients.into_iter().peekable();
    let len = gradients.peek().unwrap().len();
    let mut adam = with_one_tensor(Settings::default().with_precision(precision), len);
    let mut weights = vec![0.0; len];
    let mut trajectory = Vec::new();
    for gradient in gradients {
        adam.step_tensor("w", &mut weights, &gradient, 1.0).unwrap();
        trajectory.push(weights.clone());
    }
    trajectory
}

/// Noise around a steady direction, at scales that span a hundredfold within a block.
fn noisy_gradients(len: usize, steps: u64) -> impl Iterator<Item = Vec<f32>> {
    let direction = values(len, 1);
    let exponents = values(len, 2);
    (0..steps).map(move |step| {
        let noise = Random::new(step);
        (0..len).map(|i| (noise.normal(i as u64) + direction[i]) * 10f32.powf(exponents[i])).collect()
    })
}
