//! The GPUs that jobs run on. Without the feature `gpu`, there are none.

#[cfg(not(feature = "gpu"))]
mod absent;
#[cfg(feature = "gpu")]
mod present;

use serde::Serialize;
use tightfit_planner::Precision;

#[cfg(not(feature = "gpu"))]
pub(crate) use absent::{Gpu, list};
#[cfg(feature = "gpu")]
pub(crate) use present::{Gpu, list};

/// One of this machine's GPUs, or a driver that stands in for one on the CPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GpuInfo {
    /// The number by which a job's [`Device`](crate::options::Device) names it.
    pub number: usize,
    /// The name that its driver gives it.
    pub name: String,
    /// `discrete`, `integrated`, `software` or `other`.
    pub kind: String,
    /// `vulkan`, `metal` or `dx12`.
    pub backend: String,
    /// The driver and its version.
    pub driver: String,
    /// Whether what it holds takes the machine's own memory.
    pub shares_memory: bool,
    /// The memory that it has free, if its driver tells.
    pub free_bytes: Option<usize>,
    /// The largest buffer that it can allocate.
    pub largest_buffer_bytes: usize,
    /// The most of a buffer that a kernel can reach.
    pub largest_binding_bytes: usize,
    /// The memory that a workgroup's threads can share.
    pub workgroup_bytes: usize,
    /// The precisions that it has.
    pub precisions: Vec<Precision>,
}

impl GpuInfo {
    /// Whether it computes on the CPU.
    pub fn is_software(&self) -> bool {
        self.kind == "software"
    }
}

/// What a GPU was asked to do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GpuWork {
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
}

impl GpuWork {
    /// What has been added since the count was `earlier`.
    pub(crate) fn since(self, earlier: Self) -> Self {
        Self {
            dispatches: self.dispatches - earlier.dispatches,
            submissions: self.submissions - earlier.submissions,
            readbacks: self.readbacks - earlier.readbacks,
            uploaded_bytes: self.uploaded_bytes - earlier.uploaded_bytes,
            downloaded_bytes: self.downloaded_bytes - earlier.downloaded_bytes,
            buffers: self.buffers - earlier.buffers,
            bind_groups: self.bind_groups - earlier.bind_groups,
        }
    }
}

/// What an engine has made of its GPU so far.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GpuUse {
    /// The most memory that the GPU's allocator has reported.
    pub peak_bytes: usize,
    pub work: GpuWork,
}
