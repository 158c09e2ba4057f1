//! The description of one tensor.

use tightfit_quant_core::Format;

use crate::Slot;

/// What a tensor is used for, as far as quantization and adapters care.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    /// A linear layer's weight.
    Projection,
    /// The same matrix of `count` experts, stacked, of which a token meets `active`.
    Experts { count: usize, active: usize },
    /// Anything that stays in floats.
    Other,
}

/// One tensor of a model.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorSpec {
    /// Its place.
    pub slot: Slot,
    /// Its name in a checkpoint.
    pub name: String,
    /// The length of each axis.
    pub shape: Vec<usize>,
    /// Its format in the checkpoint, or, before one is opened, the format that the config names.
    pub stored: Format,
    /// The rows of `B` and columns of `A` of an adapter on it, over all experts; `None` if it takes no adapter.
    pub adapter_sides: Option<[usize; 2]>,
    pub(crate) role: Role,
    pub(crate) extra_bytes: usize,
    /// Whether, in floats, a checkpoint has it as inputs by outputs.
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

    pub(crate) fn projection(slot: Slot, name: String, shape: [usize; 2], stored: Format) -> Self {
        Self { adapter_sides: Some(shape), role: Role::Projection, ..Self::plain(slot, name, &shape, stored) }
    }

    /// Its shape in a checkpoint that has it in floats.
    pub fn float_shape(&self) -> Vec<usize> {
        if self.is_transposed { self.shape.iter().rev().copied().collect() } else { self.shape.clone() }
    }

    /// Bytes that turning it around takes, on its way from or to a checkpoint of floats.
    pub fn transposing_bytes(&self) -> usize {
        if self.is_transposed { size_of::<f32>() * self.parameters() } else { 0 }
    }

    /// The path of the module that holds it, such as `model.layers.0.mlp.up_proj`.
    pub fn module(&self) -> &str {
        self.name.rsplit_once('.').map_or(&self.name, |(module, _)| module)
    }

    /// The index of the layer that it is in.
    pub fn layer(&self) -> Option<usize> {
        if let Slot::Layer(layer, _) = self.slot { Some(layer) } else { None }
    }

    /// The number of values.
    pub fn parameters(&self) -> usize {
        self.shape.iter().product()
    }

    /// Rows and columns. A vector is one row.
    pub fn matrix_shape(&self) -> (usize, usize) {
        let columns = self.shape.last().copied().unwrap_or(1);
        (self.parameters() / columns.max(1), columns)
    }

    /// Whether it is the weight of a linear layer other than the head or a router: what is quantized.
    pub fn is_projection(&self) -> bool {
        self.role != Role::Other
    }

    /// How many experts' matrices it stacks, and how many of them a token meets. Both are 1 for any other tensor.
    pub fn experts(&self) -> (usize, usize) {
        if let Role::Experts { count, active } = self.role { (count, active) } else { (1, 1) }
    }

    /// Whether the two take the same memory in every job.
    pub fn is_like(&self, other: &Self) -> bool {
        let key = |spec: &Self| (spec.slot.in_layer(0), spec.stored, spec.adapter_sides, spec.role, spec.extra_bytes);
        self.shape == other.shape && key(self) == key(other)
    }
}
