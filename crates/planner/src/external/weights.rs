//! What the model's weights take on one GPU in another runtime.

use tightfit_model::internal::TensorSpec;
use tightfit_quant_core::Part;

use super::setup::{Setup, ZeroStage};
use crate::ledger::Entry;
use crate::model::is_table;
use crate::quantization::MlxFormat;
use crate::{Component, Error};

/// The sizes of the weights in the formats that the runtime gives them.
pub(super) struct Weights<'a> {
    setup: &'a Setup<'a>,
    /// The bytes of one tensor of each group.
    bytes_per_group: Vec<f64>,
    /// The part of those bytes that holds the scales of a quantized tensor.
    scale_bytes_per_group: Vec<f64>,
}

impl<'a> Weights<'a> {
    pub fn new(setup: &'a Setup<'a>) -> Result<Self, Error> {
        let storage = setup.scenario.storage()?;
        let mlx_quantizes = setup.is_mlx() && storage.quantization.is_some();
        let mut bytes_per_group = Vec::new();
        let mut scale_bytes_per_group = Vec::new();
        for spec in setup.model.specs() {
            let format = storage.format_of(spec);
            let values = spec.parameters() as f64;
            let value_bytes;
            let all_bytes;
            if mlx_quantizes && (spec.is_projection() || is_table(spec)) {
                let MlxFormat { bits, group_size } = setup.job.quantization.mlx_format();
                value_bytes = values * bits as f64 / 8.0;
                // Each group of values has a scale and an offset.
                all_bytes = value_bytes + 2.0 * setup.float_bytes() * (values / group_size as f64).ceil();
            } else if format.scheme().is_some() {
                all_bytes = storage.footprint(spec)? as f64;
                value_bytes = format.part_bytes(&spec.shape, Part::Codes)? as f64;
            } else {
                value_bytes = values * setup.residual_bytes();
                all_bytes = value_bytes;
            }
            bytes_per_group.push(all_bytes);
            scale_bytes_per_group.push(all_bytes - value_bytes);
        }
        Ok(Self { setup, bytes_per_group, scale_bytes_per_group })
    }

    /// The whole model.
    pub fn unsharded(&self) -> [Entry; 3] {
        self.setup.model.weight_entries(&self.bytes_per_group)
    }

    /// What one GPU holds between passes. FSDP shards the weights, but not bitsandbytes' scales.
    pub fn sharded(&self) -> [Entry; 3] {
        let share = self.setup.share_from(ZeroStage::Two);
        let mut shard_bytes = Vec::new();
        for (bytes, scale_bytes) in self.bytes_per_group.iter().zip(&self.scale_bytes_per_group) {
            shard_bytes.push((bytes - scale_bytes) * share + scale_bytes);
        }
        self.setup.model.weight_entries(&shard_bytes)
    }

    /// The weights that FSDP gathers from the other GPUs while a pass has `layers_in_use` layers in use.
    pub fn gathered(&self, layers_in_use: usize) -> Entry {
        let model = self.setup.model;
        let bytes = match self.setup.zero_stage() {
            ZeroStage::Unsharded | ZeroStage::One => 0.0,
            ZeroStage::Two => model.sum(&self.bytes_per_group, |_| true),
            ZeroStage::Three => {
                let outside_layers = model.sum(&self.bytes_per_group, |spec| spec.layer().is_none());
                outside_layers + layers_in_use as f64 * model.largest_layer(&self.bytes_per_group)
            }
        };
        (Component::Communication, bytes)
    }

    /// The bytes of the float copy that bitsandbytes makes of a quantized matrix for each product.
    pub fn dequantized_bytes(&self) -> f64 {
        if self.setup.job.is_quantized() && !self.setup.is_mlx() {
            self.largest_float_matrix(TensorSpec::is_projection)
        } else {
            0.0
        }
    }

    /// The bytes of the embeddings or the head in floats, whichever is larger.
    pub fn vocabulary_matrix_bytes(&self) -> f64 {
        self.largest_float_matrix(is_table)
    }

    /// The bytes, in floats, of the largest matrix that `include` accepts. Each expert is a matrix of its own.
    fn largest_float_matrix(&self, include: fn(&TensorSpec) -> bool) -> f64 {
        let mut most_values = 0;
        for spec in self.setup.model.specs().filter(|spec| include(spec)) {
            let (experts, _) = spec.experts();
            most_values = most_values.max(spec.parameters() / experts);
        }
        self.setup.float_bytes() * most_values as f64
    }
}
