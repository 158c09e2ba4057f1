//! GPUs through wgpu.

use tightfit_gpu::internal::{GpuModel, Placement};
use tightfit_gpu::{Adapter, AdapterInfo, Counters};
use tightfit_planner::Precision;
use tightfit_transformer::internal::gpu_sizes::{BLOCK_BYTES, STAGING_BYTES};

use super::{GpuInfo, GpuUse, GpuWork};
use crate::Error;
use crate::engine::{Device, DeviceEngine, Engine, Model};

impl From<tightfit_gpu::Error> for Error {
    fn from(error: tightfit_gpu::Error) -> Self {
        Self::Decoder(error.into())
    }
}

impl From<&AdapterInfo> for GpuInfo {
    fn from(info: &AdapterInfo) -> Self {
        let has = |precision: &Precision| info.precisions.contains(&precision.arithmetic());
        Self {
            number: info.number,
            name: info.name.clone(),
            kind: info.kind.to_string(),
            backend: info.backend.into(),
            driver: info.driver.clone(),
            shares_memory: info.shares_memory(),
            free_bytes: info.free_bytes,
            largest_buffer_bytes: info.largest_buffer_bytes,
            largest_binding_bytes: info.largest_binding_bytes,
            workgroup_bytes: info.workgroup_bytes,
            precisions: [Precision::F32, Precision::F16].into_iter().filter(has).collect(),
        }
    }
}

/// This machine's adapters, with cards first and software last.
pub fn list() -> Vec<GpuInfo> {
    Adapter::all().iter().map(|adapter| adapter.info().into()).collect()
}

/// An open GPU that has no model yet.
#[derive(Debug)]
pub struct Gpu(tightfit_gpu::Gpu);

impl Gpu {
    /// Opens the adapter whose number `choose` gives, if there is one.
    pub fn open(choose: impl FnOnce(&[GpuInfo]) -> Option<usize>) -> Result<Option<Self>, Error> {
        let adapters = Adapter::all();
        let infos: Vec<GpuInfo> = adapters.iter().map(|adapter| adapter.info().into()).collect();
        let Some(adapter) = choose(&infos).and_then(|number| adapters.get(number)) else { return Ok(None) };
        Ok(Some(Self(tightfit_gpu::Gpu::open(adapter)?)))
    }

    pub fn best() -> Result<Self, Error> {
        Self::open(|_| Some(0))?.ok_or_else(|| Self::missing(0))
    }

    /// The error for a number that no adapter has.
    pub fn missing(number: usize) -> Error {
        match Adapter::all().len() {
            0 => tightfit_gpu::Error::NoAdapter.into(),
            count => tightfit_gpu::Error::NoSuchAdapter { number, count }.into(),
        }
    }

    pub fn info(&self) -> GpuInfo {
        self.0.info().into()
    }

    /// The memory that a plan can count on, if the driver tells. That includes what opening the GPU has taken of it.
    pub fn available_bytes(&self) -> Option<usize> {
        Some(self.0.free_bytes()? + STAGING_BYTES + BLOCK_BYTES)
    }

    /// The multiply-adds a second of a large product.
    pub fn product_rate(&self) -> f64 {
        self.0.product_rate() / 2.0
    }

    /// Readies the kernels of a precision that it has. Returns a note on each kernel that it must do without.
    pub fn ready(&mut self, precision: Precision) -> Result<Vec<String>, Error> {
        self.0.ready(precision.arithmetic())?;
        Ok(self.0.take_notes())
    }

    pub fn into_engine<'a>(self, model: Model<'a, '_>) -> Result<Box<dyn Engine + 'a>, Error> {
        let Model { architecture, weights, storage, tactics, folder, .. } = model;
        let adapters = model.adapters.into_memory().expect("no plan for a GPU streams the adapters");
        let placement = Placement {
            storage,
            streamed: tactics.streamed_to_gpu.unwrap_or_default(),
            stash_folder: tactics.inputs_on_disk.then_some(folder),
        };
        let device = match model.training {
            Some((optimizer, trains_weights)) => {
                GpuModel::for_training(self.0, architecture, weights, adapters, placement, optimizer, trains_weights)?
            }
            None => GpuModel::new(self.0, architecture, weights, adapters, placement)?,
        };
        Ok(Box::new(DeviceEngine::new(architecture, device)))
    }
}

impl Device for GpuModel<'_> {
    fn gpu_use(&self) -> Option<GpuUse> {
        let Counters {
            dispatches,
            submissions,
            readbacks,
            uploaded_bytes,
            downloaded_bytes,
            buffers,
            bind_groups,
            peak_bytes,
            ..
        } = self.gpu().counters();
        let work =
            GpuWork { dispatches, submissions, readbacks, uploaded_bytes, downloaded_bytes, buffers, bind_groups };
        Some(GpuUse { peak_bytes, work })
    }
}
