//! Writing adapters for llama.cpp.

use std::path::Path;

use tightfit_quant_core::ndarray::ArrayView2;

use super::container::{Container, TensorEntry};
use super::conversion::{Conversion, refuse};
use super::{GgufMetadata, GgufType, GgufWriter};
use crate::{Architecture, Error, Slot, TensorSpec};

/// The adapter on one weight `W`, which turns it into `W + scale · b · a`.
#[derive(Clone, Copy, Debug)]
pub struct GgufAdapter<'a> {
    /// The weight that it adapts.
    pub spec: &'a TensorSpec,
    /// Its shape is `[rank, inputs]`.
    pub a: ArrayView2<'a, f32>,
    /// Its shape is `[outputs, rank]`.
    pub b: ArrayView2<'a, f32>,
    /// What the product is multiplied by.
    pub scale: f32,
}

/// The adapters on one of the file's tensors. There are several if that has all of a layer's experts.
struct Stack<'s, 'a> {
    adapters: &'s [GgufAdapter<'a>],
    /// The highest of their ranks. Zeros make up for a lower one, and for an expert that has no adapter.
    rank: usize,
    /// The shape of the file's tensor.
    shape: Vec<usize>,
}

impl Stack<'_, '_> {
    fn shapes_of_a_and_b(&self) -> [Vec<usize>; 2] {
        let (experts, [outputs, inputs]) = self.shape.split_last_chunk().expect("it is a matrix");
        [[experts, &[self.rank, *inputs]].concat(), [experts, &[*outputs, self.rank]].concat()]
    }

    /// The values of `A` and of `B`, for a file with this `alpha`, which llama.cpp divides by the rank.
    fn values(&self, conversion: Conversion<'_>, alpha: f32) -> [Vec<f32>; 2] {
        let [mut a, mut b] = self.shapes_of_a_and_b().map(|shape| vec![0.0; shape.iter().product()]);
        for adapter in self.adapters {
            let (outputs, inputs) = adapter.spec.matrix_shape();
            let expert = conversion.place_in_stack(adapter.spec).map_or(0, |(expert, _)| expert);
            let [rows, columns] = conversion.orders(adapter.spec);
            for ((row, column), _) in adapter.a.indexed_iter() {
                a[(expert * self.rank + row) * inputs + column] = adapter.a[[row, columns.original(column)]];
            }
            let factor = adapter.scale * self.rank as f32 / alpha;
            for ((row, column), _) in adapter.b.indexed_iter() {
                b[(expert * outputs + row) * self.rank + column] = factor * adapter.b[[rows.original(row), column]];
            }
        }
        [a, b]
    }
}

impl GgufWriter<'_> {
    /// Writes a file of adapters, which llama.cpp puts on a base model. They must be in the order of their slots.
    ///
    /// # Errors
    /// If llama.cpp cannot run the model, an adapter does not fit its weight, or the file cannot be written.
    pub fn write_adapter(
        architecture: &Architecture,
        path: &Path,
        dtype: GgufType,
        adapters: &[GgufAdapter<'_>],
    ) -> Result<(), Error> {
        let conversion = Conversion::new(architecture)?;
        // llama.cpp would load this one, and never use it.
        if let Some(ignored) = adapters.iter().find(|adapter| adapter.spec.slot == Slot::LayerInputProjection) {
            return refuse(format!("an adapter on `{}` in a file of its own", ignored.spec.module()));
        }
        // The file has one alpha. An adapter with another makes up the difference in its B.
        let alpha = adapters.first().map(|first| first.scale * first.a.nrows() as f32);
        let alpha = alpha.filter(|alpha| alpha.is_normal()).unwrap_or(1.0);
        let mut metadata = GgufMetadata::default();
        metadata.add("general.architecture", conversion.family);
        metadata.add("general.type", "adapter");
        metadata.add("adapter.type", "lora");
        metadata.add("adapter.lora.alpha", alpha);

        let mut stacks = Vec::new();
        let mut entries = Vec::new();
        for adapters in
            adapters.chunk_by(|one, next| conversion.tensor_name(one.spec) == conversion.tensor_name(next.spec))
        {
            for GgufAdapter { spec, a, b, .. } in adapters {
                tightfit_quant_core::Error::check_shape("the adapter's update", &[b.nrows(), a.ncols()], &spec.shape)?;
            }
            let rank = adapters.iter().map(|adapter| adapter.a.nrows()).max().unwrap_or(0);
            let stack = Stack { adapters, rank, shape: conversion.shape(adapters[0].spec) };
            for (suffix, shape) in ["lora_a", "lora_b"].into_iter().zip(stack.shapes_of_a_and_b()) {
                let name = format!("{}.{suffix}", conversion.tensor_name(adapters[0].spec));
                entries.push(TensorEntry { name, format: dtype.for_columns(shape[shape.len() - 1]), shape });
            }
            stacks.push(stack);
        }

        let mut container = Container::create(path, &[&metadata], &entries)?;
        for (stack, entries) in stacks.iter().zip(entries.chunks(2)) {
            for (values, entry) in stack.values(conversion, alpha).iter().zip(entries) {
                container.append_tensor(&entry.name, entry.format, values)?;
            }
        }
        container.finish()
    }
}
