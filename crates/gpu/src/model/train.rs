//! Training on a GPU: the gradients, the few numbers that come back from a step, and copies for the host.

use std::io::{self, Read, Write};

use bytemuck::{cast_slice, cast_slice_mut};
use tightfit_lora::Adapter;
use tightfit_model::Architecture;
use tightfit_model::internal::Slots;
use tightfit_quant_core::Format;
use tightfit_transformer::internal::{
    AdapterPart, Adapters, HostParameters, OptimizerSettings, StoreMoments, Train, Update,
};
use tightfit_transformer::{Error, Gradients};

use super::GpuModel;
use super::adapters::DeviceAdapters;
use super::optimizer::Optimizer;
use super::weights::DeviceWeights;
use crate::context::{Gpu, HeapPlan, Matrix, Region};
use crate::kernels::TOTALS;
use crate::packed::Packed;

const NO_GRADIENTS: Error = Error::NotAllocated { what: "gradients" };

/// What a model has because it is trained.
#[derive(Debug)]
pub(super) struct Training {
    /// A weight that has no entry is frozen.
    pub weight_gradients: Slots<Packed>,
    /// All gradients: the adapters' of each layer, and then the weights' pieces.
    gradients: Vec<Region>,
    optimizer: Optimizer,
    totals: Region,
    has_cross_entropy: bool,
    /// The gradients' norm, if it has come back since they last changed.
    norm: Option<f64>,
    /// The host's copies, while it has them.
    host_adapters: Adapters,
    host_gradients: Option<Gradients>,
}

impl Training {
    pub fn place(
        architecture: &Architecture,
        weights: &DeviceWeights,
        adapters: &DeviceAdapters,
        settings: OptimizerSettings,
        trains_weights: bool,
        plan: &mut HeapPlan,
    ) -> Result<Self, Error> {
        let mut weight_gradients = Slots::new(architecture);
        for spec in architecture.tensors().iter().filter(|_| trains_weights) {
            weight_gradients.insert(spec.slot, Packed::new(Format::F32, &spec.shape, &mut |len| plan.take(len))?);
        }
        let pieces = weight_gradients.values().flat_map(Packed::pieces).map(|(_, piece)| piece);
        Ok(Self {
            gradients: adapters.gradients().chain(pieces).collect(),
            optimizer: Optimizer::place(architecture, weights, adapters, &weight_gradients, settings, plan)?,
            weight_gradients,
            totals: plan.take_floats(TOTALS),
            has_cross_entropy: false,
            norm: None,
            host_adapters: Adapters::new(architecture),
            host_gradients: None,
        })
    }

    fn trains_weights(&self) -> bool {
        self.weight_gradients.values().next().is_some()
    }

    pub fn forget_norm(&mut self) {
        self.norm = None;
    }

    pub fn add_cross_entropy(&mut self, gpu: &mut Gpu, statistics: Matrix) {
        gpu.add_cross_entropy(statistics, self.totals);
        self.has_cross_entropy = true;
    }

    /// The norm comes back with it, so that a step waits for the GPU only once.
    pub fn take_cross_entropy(&mut self, gpu: &mut Gpu) -> Result<f64, crate::Error> {
        if !std::mem::take(&mut self.has_cross_entropy) {
            return Ok(0.0);
        }
        let (_, cross_entropy) = self.read_totals(gpu)?;
        gpu.clear(self.totals);
        Ok(cross_entropy)
    }

    /// The gradients' norm, and the cross-entropy that has been summed.
    fn read_totals(&mut self, gpu: &mut Gpu) -> Result<(f64, f64), crate::Error> {
        gpu.clear(self.totals.slice(0..size_of::<[f32; TOTALS - 1]>()));
        for gradient in &self.gradients {
            gpu.add_squares(gradient.row(), self.totals);
        }
        let mut totals = [0.0f32; TOTALS];
        gpu.read(self.totals, cast_slice_mut(&mut totals))?;
        let [squares @ .., cross_entropy] = totals.map(f64::from);
        let norm = squares.iter().sum::<f64>().sqrt();
        self.norm = Some(norm);
        Ok((norm, cross_entropy))
    }

    /// Calls `copy` with each of the host's gradients, and its place on the GPU.
    fn for_each_gradient(
        &mut self,
        adapters: &DeviceAdapters,
        mut copy: impl FnMut(&mut [f32], Region) -> Result<(), crate::Error>,
    ) -> Result<(), crate::Error> {
        let Some(host) = &mut self.host_gradients else { return Ok(()) };
        let mut tensors = host.tensors_mut();
        for (region, tensor) in
            adapters.all().flat_map(|adapter| adapter.regions(AdapterPart::Gradients)).zip(&mut tensors)
        {
            copy(tensor, region)?;
        }
        for (gradient, tensor) in self.weight_gradients.values().zip(tensors) {
            for (rows, piece) in gradient.pieces() {
                copy(&mut tensor[rows.start * gradient.columns..rows.end * gradient.columns], piece)?;
            }
        }
        Ok(())
    }
}

/// Adapters of zeros in the shapes of those on the GPU.
fn blank_adapters(architecture: &Architecture, adapters: &DeviceAdapters) -> Adapters {
    let mut blank = Adapters::new(architecture);
    adapters.all().for_each(|adapter| blank.insert(adapter.slot, adapter.shape.zeros()));
    blank
}

impl Train for GpuModel<'_> {
    fn clear_gradients(&mut self) {
        let Some(training) = &mut self.training else { return };
        for &region in training.gradients.iter().chain([&training.totals]) {
            self.gpu.clear(region);
        }
        training.has_cross_entropy = false;
        training.forget_norm();
    }

    fn gradient_norm(&mut self) -> Result<f64, Error> {
        let training = self.training.as_mut().ok_or(NO_GRADIENTS)?;
        match training.norm {
            Some(norm) => Ok(norm),
            None => Ok(training.read_totals(&mut self.gpu)?.0),
        }
    }

    fn update(&mut self, update: Update) -> Result<(), Error> {
        let norm = self.gradient_norm()?;
        let training = self.training.as_mut().ok_or(NO_GRADIENTS)?;
        training.optimizer.step(&mut self.gpu, update, norm)?;
        self.adapters.forget_lengths();
        Ok(self.gpu.check()?)
    }

    fn download_gradients(&mut self) -> Result<&mut Gradients, Error> {
        let training = self.training.as_mut().ok_or(NO_GRADIENTS)?;
        let adapters = blank_adapters(self.architecture, &self.adapters);
        training.host_gradients = None;
        training.host_gradients = Some(Gradients::zeros(self.architecture, &adapters, training.trains_weights()));
        training.for_each_gradient(&self.adapters, |tensor, region| self.gpu.read(region, cast_slice_mut(tensor)))?;
        Ok(training.host_gradients.as_mut().expect("it was just made"))
    }

    fn upload_gradients(&mut self) -> Result<(), Error> {
        let training = self.training.as_mut().ok_or(NO_GRADIENTS)?;
        training.for_each_gradient(&self.adapters, |tensor, region| {
            self.gpu.write(cast_slice(tensor), region);
            self.gpu.check()
        })?;
        training.host_gradients = None;
        training.forget_norm();
        Ok(())
    }

    fn download_parameters(&mut self) -> Result<HostParameters<'_>, Error> {
        let training = self.training.as_mut().ok_or(NO_GRADIENTS)?;
        training.host_adapters = blank_adapters(self.architecture, &self.adapters);
        let regions = self.adapters.all().flat_map(|adapter| adapter.regions(AdapterPart::Values));
        for (region, tensor) in regions.zip(training.host_adapters.values_mut().flat_map(Adapter::tensors_mut)) {
            self.gpu.read(region, cast_slice_mut(tensor))?;
        }
        let mut trained_weights = None;
        if training.trains_weights() {
            self.weights.download(&mut self.gpu)?;
            trained_weights = Some(self.weights.host_mut());
        }
        Ok(HostParameters { adapters: &mut training.host_adapters, trained_weights })
    }

    fn upload_parameters(&mut self) -> Result<(), Error> {
        let training = self.training.as_mut().ok_or(NO_GRADIENTS)?;
        self.adapters.upload_all(&mut self.gpu, &training.host_adapters);
        training.host_adapters.clear();
        if training.trains_weights() {
            self.weights.upload(&mut self.gpu, self.architecture)?;
        }
        Ok(self.gpu.check()?)
    }

    fn download_adapters(&mut self, layer: Option<usize>, part: AdapterPart) -> Result<Vec<&mut [f32]>, Error> {
        if part == AdapterPart::Gradients && self.training.is_none() {
            return Err(NO_GRADIENTS);
        }
        Ok(self.adapters.download_layer(&mut self.gpu, layer, part)?)
    }

    fn upload_adapters(&mut self, layer: Option<usize>, part: AdapterPart) {
        self.adapters.upload_layer(&mut self.gpu, layer, part);
        if let Some(training) = &mut self.training {
            training.forget_norm();
        }
    }
}

impl StoreMoments for GpuModel<'_> {
    fn write_moments(&mut self, out: &mut dyn Write) -> io::Result<()> {
        let training = self.training.as_mut().ok_or_else(|| io::Error::other(NO_GRADIENTS))?;
        training.optimizer.write_moments(&mut self.gpu, out)
    }

    fn read_moments(&mut self, reader: &mut dyn Read) -> Result<(), Error> {
        let read = self.training.as_mut().ok_or(NO_GRADIENTS)?.optimizer.read_moments(&mut self.gpu, reader);
        // A failure of the GPU must not pass for a damaged file.
        self.gpu.finish()?;
        read
    }
}
