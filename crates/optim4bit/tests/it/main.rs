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

fn every_packed_precision() -> Vec<Precision> {
    let mut formats = vec![MomentFormat::BITS_8];
    formats.extend([Levels::Nf4, Levels::Linear, Levels::Dynamic, Levels::Log].map(MomentFormat::bits_4));
    formats.extend(formats.clone().iter().map(|format| format.with_rounding(Rounding::Nearest).with_block_size(16)));
    formats.extend(formats.clone().iter().map(|format| format.with_double_quant(true)));
    let precisions = formats.iter().map(|&format| Precision::new(format, format)).chain([Precision::ADAPTIVE]);
    precisions.map(|precision| precision.with_packing_from(0)).collect()
}

/// The weights after each step, from zero.
fn trajectory(settings: Settings, gradients: impl IntoIterator<Item = Vec<f32>>) -> Vec<Vec<f32>> {
    let (mut adam, mut weights) = (Adam::new(settings).unwrap(), Vec::new());
    let step = |gradient: Vec<f32>| {
        let handle = adam.handle("w").unwrap_or_else(|| adam.add("w", gradient.len()).unwrap());
        weights.resize(gradient.len(), 0.0);
        adam.step_tensor(handle, &mut weights, &gradient, 1.0).unwrap();
        weights.clone()
    };
    gradients.into_iter().map(step).collect()
}

/// Noise around a steady direction, at scales that span a hundredfold within a block.
fn noisy_gradients(len: usize, steps: u64) -> impl Iterator<Item = Vec<f32>> {
    let (direction, exponents) = (values(len, 1), values(len, 2));
    (0..steps).map(move |step| {
        let noise = Random::new(step);
        (0..len).map(|i| (noise.normal(i as u64) + direction[i]) * 10f32.powf(exponents[i])).collect()
    })
}
