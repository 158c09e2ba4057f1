//! The description of one tensor.

use tightfit_quant_core::Format;

use crate::{LayerSlot, Projection, Slot, StoredTensor};

/// What a tensor is used for, as far as quantization and adapters care.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// A linear layer's weight.
    Projection,
    /// One matrix from each of `count` experts, stacked. A token goes through `active` of them.
    Experts { count: usize, active: usize },
    /// Any tensor that stays in floats.
    Other,
}

/// Everything about one tensor of a model but its values.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorSpec {
    /// Its place in the decoder.
    pub slot: Slot,
    /// Its name in a Hugging Face checkpoint.
    pub name: String,
    /// The length of each axis. A linear layer's weight is `[outputs, inputs]`.
    pub shape: Vec<usize>,
    /// Its format in the checkpoint or, before one is opened, the format that the config names.
    pub stored: Format,
    /// The rows of `B` and the columns of `A` in an adapter on it, summed over all experts. It is `None` if the tensor
    /// takes no adapter.
    pub adapter_sides: Option<[usize; 2]>,
    pub(crate) role: Role,
    /// See [`StoredTensor::extra_bytes`].
    pub(crate) extra_bytes: usize,
    /// Whether a Hugging Face checkpoint of floats has it as `[inputs, outputs]`, as GPT-2's do.
    pub(crate) is_transposed: bool,
}

impl TensorSpec {
    /// A tensor that is neither quantized nor adapted.
    pub(crate) fn plain(slot: Slot, name: String, shape: &[usize], stored: Format) -> Self {
        Self {
            slot,
            name,
            shape: shape.into(),
            stored,
            adapter_sides: None,
            role: Role::Other,
            extra_bytes: 0,
            is_transposed: false,
        }
    }

    /// A linear layer's weight, of shape `[outputs, inputs]`.
    pub(crate) fn projection(slot: Slot, name: String, shape: [usize; 2], stored: Format) -> Self {
        Self { adapter_sides: Some(shape), role: Role::Projection, ..Self::plain(slot, name, &shape, stored) }
    }

    pub(crate) fn set_stored(&mut self, stored: StoredTensor) {
        self.stored = stored.format;
        self.extra_bytes = stored.extra_bytes;
    }

    /// Whether it is stored in a scheme, and so can only be read whole. llama.cpp's blocks are read in slices, as floats are.
    pub(crate) fn is_quantized(&self) -> bool {
        self.stored.scheme().is_some()
    }

    /// Whether it is held as one row of f32 values, as a bias, a norm's weight and a convolution's taps are.
    pub fn is_vector(&self) -> bool {
        self.shape.len() == 1 || matches!(self.slot, Slot::Layer(_, LayerSlot::Convolution))
    }

    /// Its shape in a Hugging Face checkpoint that has it in floats.
    pub fn float_shape(&self) -> Vec<usize> {
        if self.is_transposed { self.shape.iter().rev().copied().collect() } else { self.shape.clone() }
    }

    /// The bytes that transposing it takes, on its way from or to a Hugging Face checkpoint of floats.
    pub fn transposing_bytes(&self) -> usize {
        if self.is_transposed { size_of::<f32>() * self.parameters() } else { 0 }
    }

    /// The path of the module that holds it, such as `model.layers.0.mlp.up_proj`.
    pub fn module(&self) -> &str {
        self.name.rsplit_once('.').map_or(&self.name, |(module, _)| module)
    }

    /// The index of the layer that it is in.
    pub fn layer(&self) -> Option<usize> {
        self.slot.layer()
    }

    /// The number of values.
    pub fn parameters(&self) -> usize {
        self.shape.iter().product()
    }

    /// Its rows and columns. A vector is one row.
    pub fn matrix_shape(&self) -> (usize, usize) {
        if self.is_vector() {
            return (1, self.parameters());
        }
        let columns = self.shape.last().copied().unwrap_or(1);
        (self.parameters() / columns.max(1), columns)
    }

    /// Whether it is the weight of a linear layer other than the head or a router. Only those are quantized.
    pub fn is_projection(&self) -> bool {
        self.role != Role::Other
    }

    /// Whether it is an expert's or a router's, which PEFT adapts as a bare parameter, and so never with DoRA.
    pub fn is_routed(&self) -> bool {
        matches!(self.slot, Slot::Layer(_, LayerSlot::Expert(..) | LayerSlot::Weight(Projection::Router)))
    }

    /// The path that a router or an expert's projection has in transformers, whatever its checkpoint calls it.
    pub fn routed_module(&self) -> Option<String> {
        let layer = self.layer().filter(|_| self.is_routed())?;
        let Some((expert, projection)) = self.slot.expert() else {
            return Some(format!("model.layers.{layer}.mlp.gate"));
        };
        let name = match projection {
            Projection::Gate => "gate_proj",
            Projection::Up => "up_proj",
            _ => "down_proj",
        };
        Some(format!("model.layers.{layer}.mlp.experts.{expert}.{name}"))
    }

    /// How many experts' matrices it stacks, and how many of them a token goes through. Both are 1 for any other
    /// tensor.
    pub fn experts(&self) -> (usize, usize) {
        if let Role::Experts { count, active } = self.role { (count, active) } else { (1, 1) }
    }

    /// Whether the two tensors take the same memory in every job. They may be in different layers.
    pub fn is_like(&self, other: &Self) -> bool {
        self.slot.in_first_layer() == other.slot.in_first_layer()
            && self.shape == other.shape
            && self.stored == other.stored
            && self.adapter_sides == other.adapter_sides
            && self.role == other.role
            && self.extra_bytes == other.extra_bytes
    }
}
