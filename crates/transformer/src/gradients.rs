//! Adapters and gradients, as they lie in the host's memory.

use tightfit_lora::Adapter;
use tightfit_model::Architecture;
use tightfit_model::internal::{Slot, Slots};
use tightfit_quant_core::ndarray::Array2;

/// A model's adapters. Each sits in the slot of the weight that it adapts.
pub type Adapters = Slots<Adapter>;

/// The accumulated gradients of everything that is trained.
#[derive(Clone, Debug, PartialEq)]
pub struct Gradients {
    pub(crate) adapters: Slots<tightfit_lora::Gradients>,
    /// A weight that has no entry is frozen. A vector's gradient is one row.
    pub(crate) weights: Slots<Array2<f32>>,
}

impl Gradients {
    /// Zero gradients for every adapter and, if `trains_weights`, for every weight.
    #[doc(hidden)]
    pub fn zeros(architecture: &Architecture, adapters: &Adapters, trains_weights: bool) -> Self {
        let mut gradients = Self { adapters: Slots::new(architecture), weights: Slots::new(architecture) };
        for spec in architecture.tensors() {
            if let Some(adapter) = adapters.get(spec.slot) {
                gradients.adapters.insert(spec.slot, adapter.zero_gradients());
            }
            if trains_weights {
                gradients.weights.insert(spec.slot, Array2::zeros(spec.matrix_shape()));
            }
        }
        gradients
    }

    /// The gradient of the weight in `slot`, if it is trained. That of a vector is one row.
    #[doc(hidden)]
    pub fn of_weight(&self, slot: Slot) -> Option<&Array2<f32>> {
        self.weights.get(slot)
    }

    /// The gradients of the adapter on the weight in `slot`, if it has one.
    #[doc(hidden)]
    pub fn of_adapter(&self, slot: Slot) -> Option<&tightfit_lora::Gradients> {
        self.adapters.get(slot)
    }

    /// Every tensor's gradient: first those of the adapters, and then those of the weights.
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let adapters = self.adapters.values_mut().flat_map(tightfit_lora::Gradients::tensors_mut);
        let weights = self.weights.values_mut().map(|gradient| gradient.as_slice_mut().expect("it is row-major"));
        adapters.chain(weights)
    }
}
