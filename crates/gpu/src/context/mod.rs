//! An open GPU: its memory, its queue of work and its compiled kernels.
//!
//! Work is recorded, and submitted later, so the functions that record it return nothing. The first failure is kept, ends
//! all later work, and is reported by whatever next waits for the GPU.

mod call;
mod memory;
mod pipelines;
mod queue;

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use serde::Serialize;
use tightfit_transformer::internal::gpu_sizes::{BLOCK_BYTES, ROW_SCALES_BYTES};

pub(crate) use call::{Call, Kernel, MOST_LISTED};
pub(crate) use memory::{Heap, HeapPlan, Matrix, Region, has_aligned_rows};

use crate::adapter::{COOPERATIVE_FEATURES, cooperative_side};
use crate::kernels::Tile;
use crate::tuning::{Cooperative, Tuning};
use crate::{Adapter, AdapterInfo, Error, free_memory};
use memory::Buffers;
use pipelines::Pipelines;
use queue::Queue;

/// How a GPU is opened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Where the choice of tiles is kept for each adapter. The default is `tightfit` in the user's folder for caches.
    /// With `None`, the tiles are timed every time.
    pub cache_folder: Option<PathBuf>,
    /// Keeps to wgpu's default limits, as the weakest adapters must. That rules out f16.
    pub has_default_limits: bool,
    /// A tile for every product, in place of those that a timing would choose.
    #[doc(hidden)]
    pub tile: Option<Tile>,
}

impl Default for Options {
    fn default() -> Self {
        let cache_folder = dirs::cache_dir().map(|folder| folder.join("tightfit"));
        Self { cache_folder, has_default_limits: false, tile: None }
    }
}

/// What a GPU has been asked to do since it was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Counters {
    /// The kernels that were started.
    pub dispatches: usize,
    /// The batches of work that were handed to the driver.
    pub submissions: usize,
    /// How often the host waited for bytes to come back.
    pub readbacks: usize,
    /// The bytes that went up, with the kernels' arguments.
    pub uploaded_bytes: usize,
    /// The bytes that came back.
    pub downloaded_bytes: usize,
    /// The buffers that were created.
    pub buffers: usize,
    /// The bind groups that were created.
    pub bind_groups: usize,
    /// The kernels that were compiled.
    pub pipelines: usize,
    /// The most memory that wgpu's allocator has reported. Metal has no such report, so there it is that of our buffers.
    pub peak_bytes: usize,
}

/// The first thing that went wrong on a device. wgpu's callbacks set it too.
#[derive(Clone, Debug, Default)]
struct Failure(Arc<OnceLock<Error>>);

impl Failure {
    fn set(&self, error: Error) {
        let _ = self.0.set(error);
    }

    fn check(&self) -> Result<(), Error> {
        self.0.get().map_or(Ok(()), |error| Err(error.clone()))
    }

    /// Has `device` report to it, where wgpu would otherwise panic.
    fn watch(&self, device: &wgpu::Device) {
        let failure = self.clone();
        device.on_uncaptured_error(Arc::new(move |error| {
            failure.set(match error {
                wgpu::Error::OutOfMemory { .. } => Error::OutOfMemory { what: "its work" },
                other => Error::Refused { reason: other.to_string().trim().into() },
            });
        }));
        let failure = self.clone();
        device.set_device_lost_callback(move |reason, message| {
            let reason = if message.is_empty() { format!("{reason:?}").to_lowercase() } else { message };
            failure.set(Error::Lost { reason });
        });
    }
}

/// An open GPU. It holds [tensors](crate::GpuTensor), and runs work on them in the order in which it is given.
pub struct Gpu {
    adapter: wgpu::Adapter,
    device: wgpu::Device,
    info: AdapterInfo,
    failure: Failure,
    queue: Queue,
    buffers: Buffers,
    pipelines: Pipelines,
    counters: Counters,
    /// Room for the scales of a product in f16. It also stands in for any operand that a kernel does without.
    pub(crate) spare: Region,
    pub(crate) tuning: Tuning,
    pub(crate) cooperative: Cooperative,
    pub(crate) notes: Vec<String>,
}

impl Gpu {
    /// Opens an adapter with the default options.
    ///
    /// # Errors
    /// As [`open_with`](Self::open_with).
    pub fn open(adapter: &Adapter) -> Result<Self, Error> {
        Self::open_with(adapter, &Options::default())
    }

    /// Opens an adapter. The first time, it checks and times the product's tiles, which takes a few seconds.
    ///
    /// # Errors
    /// If the driver refuses, or the adapter is below wgpu's default limits.
    pub fn open_with(adapter: &Adapter, options: &Options) -> Result<Self, Error> {
        let mut info = adapter.info().clone();
        let side = cooperative_side(&adapter.raw).filter(|_| !options.has_default_limits);
        if side.is_none() {
            info.precisions.truncate(1);
        }
        let (device, queue) = request_device(adapter, options, side.is_some())?;
        let failure = Failure::default();
        failure.watch(&device);

        let mut buffers = Buffers::new(&device.limits());
        let queue = Queue::new(&device, queue);
        let mut gpu = Self {
            pipelines: Pipelines::new(&device),
            spare: buffers.add_permanent(&device, ROW_SCALES_BYTES),
            cooperative: Cooperative::new(side, adapter.raw.get_info().subgroup_max_size),
            tuning: Tuning::untimed(options.tile.unwrap_or(Tile::PLAIN)),
            counters: Counters::default(),
            notes: Vec::new(),
            adapter: adapter.raw.clone(),
            device,
            info,
            failure,
            queue,
            buffers,
        };
        gpu.note_peak();
        if options.tile.is_none() {
            gpu.tune(options.cache_folder.as_deref())?;
        }
        gpu.check()?;
        Ok(gpu)
    }

    /// Its adapter.
    pub fn info(&self) -> &AdapterInfo {
        &self.info
    }

    /// The memory that is free on it now, beside what it holds already, if its driver tells.
    pub fn free_bytes(&self) -> Option<usize> {
        free_memory::of(&self.adapter).and_then(|bytes| usize::try_from(bytes).ok())
    }

    /// What it has done so far.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Takes the notes on any fast kernels that gave wrong results here, and so are not used.
    pub fn take_notes(&mut self) -> Vec<String> {
        std::mem::take(&mut self.notes)
    }

    /// Has the driver give the device up, as it would after a reset.
    #[doc(hidden)]
    pub fn lose(&self) {
        self.device.destroy();
    }

    /// Returns the first failure, if there has been one. It does not wait for queued work.
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.failure.check()
    }

    fn has_failed(&self) -> bool {
        self.failure.0.get().is_some()
    }

    /// Runs `work`, and forgets a refusal in it, which then leaves the device usable. Returns `None` after one.
    pub(crate) fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> Result<T, Error>) -> Result<Option<T>, Error> {
        self.finish()?;
        match work(self) {
            Err(Error::Refused { .. }) => {
                self.queue.discard();
                self.failure = Failure::default();
                self.failure.watch(&self.device);
                Ok(None)
            }
            other => other.map(Some),
        }
    }
}

#[allow(unsafe_code)]
fn request_device(
    adapter: &Adapter,
    options: &Options,
    has_cooperative_matrices: bool,
) -> Result<(wgpu::Device, wgpu::Queue), Error> {
    let unusable = |reason: String| Error::Unusable { name: adapter.info().name.clone(), reason };
    let defaults = wgpu::Limits::default();
    let own = adapter.raw.limits();
    let is_large_enough = own.max_storage_buffer_binding_size >= defaults.max_storage_buffer_binding_size
        && own.max_storage_buffers_per_shader_stage >= defaults.max_storage_buffers_per_shader_stage
        && own.max_compute_workgroup_storage_size >= defaults.max_compute_workgroup_storage_size
        && own.max_compute_invocations_per_workgroup >= defaults.max_compute_invocations_per_workgroup;
    if !is_large_enough {
        return Err(unusable("its limits on buffers or workgroups are below wgpu's defaults".into()));
    }

    // With the smallest blocks, every larger buffer gets exactly its own size.
    let block = BLOCK_BYTES as u64;
    let mut descriptor = wgpu::DeviceDescriptor {
        required_limits: if options.has_default_limits { defaults } else { own },
        memory_hints: wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: block..block },
        ..Default::default()
    };
    if has_cooperative_matrices {
        descriptor.required_features = COOPERATIVE_FEATURES;
        // SAFETY: the risk is a fault in wgpu's young support for cooperative matrices. Only one kernel uses them, on
        // workgroup memory at offsets that constants bound, and it is compared with the plain kernel before any use.
        descriptor.experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
    }
    pollster::block_on(adapter.raw.request_device(&descriptor)).map_err(|cause| unusable(cause.to_string()))
}

impl fmt::Debug for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gpu").field("info", &self.info).field("counters", &self.counters).finish_non_exhaustive()
    }
}
