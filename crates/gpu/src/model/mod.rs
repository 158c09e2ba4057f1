//! A model on a GPU, as a device that the decoder's layer loop runs on.

mod adapters;
mod linear;
mod memory;
mod ops;
mod optimizer;
mod stash;
mod streaming;
mod train;
mod weights;

use std::path::Path;

use tightfit_model::internal::{Base, Storage};
use tightfit_model::{Architecture, Streamed};
use tightfit_quant_core::Precision;
use tightfit_transformer::Error;
use tightfit_transformer::internal::{Adapters, OptimizerSettings};

pub use memory::GpuBuffer;

use crate::context::{Gpu, Heap, HeapPlan};
use crate::kernels::Arithmetic;
use adapters::DeviceAdapters;
use memory::PassMemory;
use stash::Stash;
use train::Training;
use weights::DeviceWeights;

/// What of a model leaves the GPU, and where it goes.
#[derive(Clone, Copy, Debug)]
pub struct Placement<'a> {
    /// The formats that the weights were loaded in.
    pub storage: Storage,
    /// The weights that come from the host whenever they are needed.
    pub streamed: Streamed,
    /// The folder of a temporary file for the activations that leave the GPU. Without one, they wait in RAM.
    pub stash_folder: Option<&'a Path>,
}

/// A model on a GPU, with the memory to run it in.
#[derive(Debug)]
pub struct GpuModel<'a> {
    gpu: Gpu,
    architecture: &'a Architecture,
    weights: DeviceWeights,
    adapters: DeviceAdapters,
    training: Option<Training>,
    /// It holds all of the above.
    _heap: Heap,
    memory: Option<PassMemory>,
    stash: Stash,
    arithmetic: Arithmetic,
}

impl<'a> GpuModel<'a> {
    /// Moves a model to a GPU, to run it forward. The host keeps only the weights that are streamed.
    ///
    /// # Errors
    /// If the GPU has too little memory or fails, or a weight cannot be read.
    pub fn new(
        gpu: Gpu,
        architecture: &'a Architecture,
        base: Base,
        adapters: Adapters,
        placement: Placement<'_>,
    ) -> Result<Self, Error> {
        Self::load(gpu, architecture, base, adapters, placement, None)
    }

    /// Like [`new`](Self::new), with gradients and an optimizer for the adapters and, if `trains_weights`, for the
    /// weights. The host then keeps a copy of those, to save them from.
    ///
    /// # Errors
    /// As there, and if a setting of the optimizer is out of range or a trained weight is neither f32 nor bf16.
    pub fn for_training(
        gpu: Gpu,
        architecture: &'a Architecture,
        base: Base,
        adapters: Adapters,
        placement: Placement<'_>,
        optimizer: OptimizerSettings,
        trains_weights: bool,
    ) -> Result<Self, Error> {
        Self::load(gpu, architecture, base, adapters, placement, Some((optimizer, trains_weights)))
    }

    fn load(
        mut gpu: Gpu,
        architecture: &'a Architecture,
        base: Base,
        host_adapters: Adapters,
        placement: Placement<'_>,
        trained: Option<(OptimizerSettings, bool)>,
    ) -> Result<Self, Error> {
        let mut plan = HeapPlan::default();
        let mut weights = DeviceWeights::place(architecture, base, &placement, &mut plan)?;
        let mut adapters = DeviceAdapters::place(architecture, &host_adapters, trained.is_some(), &mut plan);
        let mut training = None;
        if let Some((settings, trains_weights)) = trained {
            training = Some(Training::place(architecture, &weights, &adapters, settings, trains_weights, &mut plan)?);
        }
        let heap = gpu.allocate(plan, "the model")?;

        adapters.upload_all(&mut gpu, &host_adapters);
        drop(host_adapters);
        weights.upload(&mut gpu, architecture)?;
        if !trained.is_some_and(|(_, trains_weights)| trains_weights) {
            weights.free_host_copies(architecture);
        }
        gpu.finish()?;
        Ok(Self {
            gpu,
            architecture,
            weights,
            adapters,
            training,
            _heap: heap,
            memory: None,
            stash: Stash::new(placement.stash_folder),
            arithmetic: Precision::F32.into(),
        })
    }

    /// The GPU that it is on.
    pub fn gpu(&self) -> &Gpu {
        &self.gpu
    }
}
