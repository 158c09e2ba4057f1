//! A second device, which computes everything by its definition in f64. The tests use it as their reference.
//!
//! It is also as unlike the CPU as a GPU would be. Its buffers cannot be read as slices, its matrices have fixed places
//! at multiples of 256 bytes, and its parameters and gradients reach the host only by copies.

mod attention;
mod maths;
mod memory;
mod model;
mod ops;
mod recurrent;

use tightfit_model::Architecture;
use tightfit_model::internal::Weights;
use tightfit_quant_core::ndarray::Array2;
use tightfit_transformer::internal::Adapters;

use memory::Memory;
use model::Model;

type Matrix = Array2<f64>;

pub struct Naive {
    memory: Memory,
    model: Model,
}

impl Naive {
    /// A device that trains the adapters and, if `trains_weights`, the weights.
    pub fn new(
        architecture: &Architecture,
        weights: Weights,
        adapters: Adapters,
        trains_weights: bool,
        weight_decay: f64,
    ) -> Self {
        let model = Model::new(architecture, weights, adapters, trains_weights, weight_decay);
        Self { memory: Memory::default(), model }
    }
}
