//! What runs a model on a device. The rest of this crate sees only the [`Engine`] trait, and this file alone chooses
//! the device behind it. Calibration is the exception, and always uses the CPU.

mod device;
mod inference;

use std::fmt::Debug;
use std::io::{self, Read, Write};
use std::path::Path;

use tightfit_model::Architecture;
use tightfit_model::internal::{Base, Storage};
use tightfit_planner::Tactics;
use tightfit_transformer::Gradients;
use tightfit_transformer::internal::{
    AdapterPart, AdapterStore, Batch, Capacity, Cpu, HostParameters, Objective, OnProgress, OptimizerSettings,
    Requests, Update,
};

#[cfg(feature = "gpu")]
pub(crate) use device::Device;
pub(crate) use device::DeviceEngine;
pub use inference::Inference;

use crate::Error;
use crate::gpu::{Gpu, GpuUse};

/// Whether something is lent to be changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// Takes the tensors of one layer's adapters.
pub(crate) type VisitLayer<'a> = dyn FnMut(&mut [&mut [f32]]) -> Result<(), Error> + 'a;

/// A model on some device, with its gradients and its optimizer if it is trained.
///
/// It has the memory for one kind of work at a time, so that the memory of a run's phases does not add up.
pub(crate) trait Engine: Debug + Send {
    /// Frees any memory that it has for passes, and allocates room for batches of `capacity`. The cache starts empty.
    fn allocate(&mut self, capacity: Capacity) -> Result<(), Error>;

    /// Frees the memory for passes and for generation. The model stays.
    fn release(&mut self);

    /// The cross-entropy, summed over the batches' targets. `progress` is told how many runs of a batch through a layer
    /// are done, and how many there are.
    fn cross_entropy(&mut self, batches: &[Batch], progress: &mut dyn FnMut(usize, usize)) -> Result<f64, Error>;

    /// Runs the batches forward, and shows the results to `objective`. Returns false if `progress` ended the work before that.
    fn observe(
        &mut self,
        batches: &[Batch],
        objective: &mut dyn Objective,
        progress: &mut OnProgress<'_>,
    ) -> Result<bool, Error>;

    /// Whether it trains the weights themselves, and not adapters.
    fn trains_weights(&mut self) -> bool;

    /// Sets every gradient to zero.
    fn clear_gradients(&mut self) -> Result<(), Error>;

    /// Runs the batches forward, shows the results to `objective`, and adds the gradient of its loss. Returns false if
    /// `progress` ended the work before that.
    fn accumulate(
        &mut self,
        batches: &[Batch],
        objective: &mut dyn Objective,
        progress: &mut OnProgress<'_>,
    ) -> Result<bool, Error>;

    /// Gives `objective` any of its loss that the device has kept back. It follows an update's last `accumulate`.
    fn finish(&mut self, objective: &mut dyn Objective) -> Result<(), Error>;

    /// The norm of all gradients together.
    fn gradient_norm(&mut self) -> Result<f64, Error>;

    /// Takes one step of the optimizer.
    fn update(&mut self, update: Update) -> Result<(), Error>;

    /// Works out once what DoRA would otherwise work out in every pass, until the adapters next change.
    fn cache_dora_lengths(&mut self) -> Result<(), Error>;

    /// Answers every request, as many at once as `capacity` has sequences.
    ///
    /// Unless it already has the memory for generation, it allocates room for `capacity`. The cache of keys and values
    /// then lasts from one call to the next.
    fn generate(&mut self, capacity: Capacity, requests: &mut dyn Requests<Error>) -> Result<(), Error>;

    /// Shows `visit` the tensors of one layer's adapters after another, or their gradients. This is the way to reach them
    /// that takes no more memory when they are streamed.
    fn visit_adapters(&mut self, part: AdapterPart, access: Access, visit: &mut VisitLayer<'_>) -> Result<(), Error>;

    /// The gradients, in the host's memory. Changes reach the device before its next work.
    fn gradients_mut(&mut self) -> Result<&mut Gradients, Error>;

    /// The trained parameters, in the host's memory. They must not be changed.
    fn parameters(&mut self) -> Result<HostParameters<'_>, Error>;

    /// The trained parameters, in the host's memory. Changes reach the device before its next work.
    fn parameters_mut(&mut self) -> Result<HostParameters<'_>, Error>;

    /// What it has made of its GPU so far, if it is on one.
    fn gpu_use(&mut self) -> Option<GpuUse>;

    /// Writes the optimizer's state.
    fn write_moments(&mut self, out: &mut dyn Write) -> io::Result<()>;

    /// Replaces the optimizer's state with one that was written. After an error, the engine cannot train.
    fn read_moments(&mut self, reader: &mut dyn Read) -> Result<(), Error>;
}

/// A model that has been loaded on the host, with what its plan says of it.
pub(crate) struct Model<'a, 'f> {
    pub architecture: &'a Architecture,
    pub weights: Base,
    #[cfg_attr(not(feature = "gpu"), expect(dead_code, reason = "only a GPU lays out the weights itself"))]
    pub storage: Storage,
    pub adapters: AdapterStore,
    /// If it is trained, the optimizer's settings, and whether that trains the weights themselves.
    pub training: Option<(OptimizerSettings, bool)>,
    pub tactics: Tactics,
    /// Where its temporary files go.
    pub folder: &'f Path,
}

/// An engine for `model`. If its plan is for a GPU, that is `gpu` or else the best that there is.
pub(crate) fn for_model<'a>(model: Model<'a, '_>, gpu: Option<Gpu>) -> Result<Box<dyn Engine + 'a>, Error> {
    if model.tactics.streamed_to_gpu.is_some() {
        return gpu.map_or_else(Gpu::best, Ok)?.into_engine(model);
    }
    let Model { architecture, folder, .. } = model;
    let mut cpu = Cpu::new(model.weights, model.adapters);
    if let Some((optimizer, trains_weights)) = model.training {
        cpu = cpu.with_folder(folder).with_gradients(architecture, trains_weights);
        cpu = cpu.with_optimizer(architecture, optimizer, folder)?;
    }
    Ok(Box::new(DeviceEngine::new(architecture, cpu)))
}
