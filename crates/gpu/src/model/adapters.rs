//! A model's adapters on the GPU. Each layer's lie end to end, and so do their gradients.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use tightfit_lora::internal::AdapterShape;
use tightfit_model::Architecture;
use tightfit_model::internal::{Slot, Slots};
use tightfit_transformer::internal::{AdapterPart, AdapterRoom, Adapters};

use crate::Error;
use crate::context::{Gpu, HeapPlan, Matrix, Region};

const F32: usize = size_of::<f32>();

#[derive(Debug)]
pub(super) struct DeviceAdapters {
    adapters: Slots<DeviceAdapter>,
    /// The values and the gradients outside the layers, and then those of each layer. Without training, the gradients are empty.
    layers: Vec<[Region; 2]>,
    room: AdapterRoom,
    /// The host's copy of one layer's values or gradients.
    page: Vec<f32>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct DeviceAdapter {
    pub slot: Slot,
    pub shape: AdapterShape,
    layer: [Region; 2],
    /// The number of values before its own in the layer's.
    start: usize,
    /// For DoRA, the reciprocal of the length of each row of the merged weight.
    pub inverse_lengths: Matrix,
    /// Whether those are of the adapter as it is now.
    pub has_lengths: bool,
}

/// An adapter's tensors, or their gradients. Without DoRA, the magnitudes have no columns.
#[derive(Clone, Copy)]
pub(super) struct AdapterMatrices {
    pub a: Matrix,
    pub b: Matrix,
    pub magnitudes: Matrix,
}

/// The index in [`DeviceAdapters::layers`] of a layer, or of what lies outside the layers.
fn index_of(layer: Option<usize>) -> usize {
    layer.map_or(0, |layer| layer + 1)
}

fn region_of(layer: [Region; 2], part: AdapterPart) -> Region {
    layer[usize::from(part == AdapterPart::Gradients)]
}

impl DeviceAdapter {
    /// The place of each of its tensors, or of their gradients.
    pub fn regions(&self, part: AdapterPart) -> impl Iterator<Item = Region> + use<> {
        let layer = region_of(self.layer, part);
        let spans = self.shape.tensor_lens().scan(self.start, |start, len| {
            let span: Range<usize> = F32 * *start..F32 * (*start + len);
            *start += len;
            Some(span)
        });
        spans.map(move |span| layer.slice(span))
    }

    pub fn matrices(&self, part: AdapterPart) -> AdapterMatrices {
        let AdapterShape { inputs, outputs, rank, .. } = self.shape;
        let mut regions = self.regions(part);
        let a = regions.next().expect("it has A").matrix(rank, inputs);
        let b = regions.next().unwrap_or(a.buffer).matrix(outputs, rank);
        AdapterMatrices { a, b, magnitudes: regions.next().map_or(b.buffer.matrix(1, 0), Region::row) }
    }
}

impl DeviceAdapters {
    pub fn place(architecture: &Architecture, host: &Adapters, has_gradients: bool, plan: &mut HeapPlan) -> Self {
        let mut layers = Vec::new();
        for layer in host.groups() {
            let len: usize = host.in_group(layer).map(|adapter| AdapterShape::from(adapter).values()).sum();
            layers.push([plan.take_floats(len), plan.take_floats(if has_gradients { len } else { 0 })]);
        }
        let mut adapters = Slots::new(architecture);
        let mut ends = vec![0; layers.len()];
        for spec in architecture.adaptable() {
            let Some(adapter) = host.get(spec.slot) else { continue };
            let layer = index_of(spec.layer());
            let shape = AdapterShape::from(adapter);
            let inverse_lengths = plan.take_floats(shape.magnitudes()).row();
            let (slot, start) = (spec.slot, ends[layer]);
            adapters.insert(
                slot,
                DeviceAdapter { slot, shape, layer: layers[layer], start, inverse_lengths, has_lengths: false },
            );
            ends[layer] += shape.values();
        }
        Self { adapters, layers, room: AdapterRoom::of(host), page: Vec::new() }
    }

    pub fn room(&self) -> AdapterRoom {
        self.room
    }

    pub fn get(&self, slot: Slot) -> Option<&DeviceAdapter> {
        self.adapters.get(slot)
    }

    pub fn get_mut(&mut self, slot: Slot) -> Option<&mut DeviceAdapter> {
        self.adapters.get_mut(slot)
    }

    /// Every adapter, in the order of their slots.
    pub fn all(&self) -> impl Iterator<Item = &DeviceAdapter> {
        self.adapters.values()
    }

    /// The gradients of each layer.
    pub fn gradients(&self) -> impl Iterator<Item = Region> {
        self.layers.iter().map(|&layer| region_of(layer, AdapterPart::Gradients)).filter(|region| region.len > 0)
    }

    /// Has DoRA's lengths worked out again, as the adapters have changed.
    pub fn forget_lengths(&mut self) {
        self.adapters.values_mut().for_each(|adapter| adapter.has_lengths = false);
    }

    pub fn upload_all(&mut self, gpu: &mut Gpu, host: &Adapters) {
        let regions = self.all().flat_map(|adapter| adapter.regions(AdapterPart::Values));
        for (region, tensor) in regions.zip(host.values().flat_map(|adapter| adapter.tensors())) {
            gpu.write(cast_slice(tensor), region);
        }
        self.forget_lengths();
    }

    /// Copies one layer's tensors to the host, or their gradients.
    pub fn download_layer(
        &mut self,
        gpu: &mut Gpu,
        layer: Option<usize>,
        part: AdapterPart,
    ) -> Result<Vec<&mut [f32]>, Error> {
        if self.page.is_empty() {
            self.page = vec![0.0; self.layers.iter().map(|[values, _]| values.len / F32).max().unwrap_or(0)];
        }
        let region = region_of(self.layers[index_of(layer)], part);
        let mut page = &mut self.page[..region.len / F32];
        gpu.read(region, cast_slice_mut(page))?;
        let lens = self.adapters.in_group(layer).flat_map(|adapter| adapter.shape.tensor_lens());
        Ok(lens.map(|len| page.split_off_mut(..len).expect("the page holds the layer's adapters")).collect())
    }

    /// Copies what [`download_layer`](Self::download_layer) gave back.
    pub fn upload_layer(&mut self, gpu: &mut Gpu, layer: Option<usize>, part: AdapterPart) {
        let region = region_of(self.layers[index_of(layer)], part);
        gpu.write(cast_slice(&self.page[..region.len / F32]), region);
        if part == AdapterPart::Values {
            self.forget_lengths();
        }
    }
}
