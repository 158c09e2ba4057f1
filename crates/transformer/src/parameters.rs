//! What a pass borrows besides the weights: adapters and gradients.

use tightfit_lora::Adapter;
use tightfit_model::{Architecture, Slot, Slots, TensorSpec};
use tightfit_quant_core::ndarray::Array2;

/// Each adapter sits in the slot of the weight that it adapts.
pub type Adapters = Slots<Adapter>;

/// Accumulated gradients. What has no entry is frozen.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Gradients {
    /// Every adapter that a pass uses needs an entry.
    #[doc(hidden)]
    pub adapters: Slots<tightfit_lora::Gradients>,
    /// Any weight may have an entry. A vector's is one row.
    #[doc(hidden)]
    pub weights: Slots<Array2<f32>>,
}

impl Gradients {
    /// Zero gradients for every adapter, and none for the weights.
    #[doc(hidden)]
    pub fn for_adapters(architecture: &Architecture, adapters: &Adapters) -> Self {
        let mut gradients = Self { adapters: Slots::new(architecture), weights: Slots::new(architecture) };
        for spec in architecture.tensors() {
            if let Some(adapter) = adapters.get(spec.slot) {
                gradients.adapters.insert(spec.slot, adapter.zero_gradients());
            }
        }
        gradients
    }

    /// Adds a zero gradient for a weight, which is then no longer frozen.
    #[doc(hidden)]
    pub fn add_weight(&mut self, spec: &TensorSpec) {
        self.weights.insert(spec.slot, Array2::zeros(spec.matrix_shape()));
    }

    /// Every tensor: the adapters', then the weights'.
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = &mut [f32]> {
        let weights = self.weights.values_mut().filter_map(|gradient| gradient.as_slice_memory_order_mut());
        self.adapters.values_mut().flat_map(tightfit_lora::Gradients::tensors_mut).chain(weights)
    }

    /// How many layers, counted from the last, the backward pass has to go through.
    pub(crate) fn depth(&self) -> usize {
        let layers = self.adapters.layers().iter().zip(self.weights.layers());
        let frozen = layers.take_while(|(adapters, weights)| adapters.values().count() + weights.values().count() == 0);
        self.adapters.layers().len() - if self.has_tables() { 0 } else { frozen.count() }
    }

    /// Whether anything before the first layer is trained.
    pub(crate) fn has_tables(&self) -> bool {
        [Slot::Embedding, Slot::Positions].into_iter().any(|slot| self.weights.get(slot).is_some())
    }
}
