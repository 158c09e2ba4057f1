//! A GPU that tightfit itself runs on. A job there has two ceilings: one for RAM, and one for the GPU's memory.

use serde::{Deserialize, Serialize};

use crate::{Ceiling, Components, Verdict};

/// The memory that a job may use on its GPU. Give it to [`Planner::with_gpu`](crate::Planner::with_gpu).
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GpuMemory {
    /// The most that the job may hold on the GPU.
    pub ceiling: Ceiling,
    /// Whether that is a part of the machine's own memory, and so counts against the ceiling for RAM too.
    pub is_shared: bool,
}

impl GpuMemory {
    /// A card's own memory.
    pub fn dedicated(ceiling: Ceiling) -> Self {
        Self { ceiling, is_shared: false }
    }

    /// The memory of a GPU that is a part of the processor, as a Mac's is.
    pub fn shared(ceiling: Ceiling) -> Self {
        Self { ceiling, is_shared: true }
    }
}

/// What a job holds on its GPU, at the peak that [`Plan::gpu_bytes`](crate::Plan::gpu_bytes) gives.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct GpuPlan {
    /// The memory that it may use there.
    #[serde(flatten)]
    pub memory: GpuMemory,
    /// The bytes of each thing that it holds.
    pub components: Components,
    /// How that peak compares with the GPU's ceiling.
    pub verdict: Verdict,
}

/// Some RAM and some memory on a GPU, such as what a job needs or what it may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Amounts {
    /// The memory that the planner's own ceiling limits. For the other runtimes, that is not RAM.
    pub ram: usize,
    pub gpu: usize,
}

impl Amounts {
    pub fn is_within(self, limits: Self) -> bool {
        self.ram <= limits.ram && self.gpu <= limits.gpu
    }

    pub fn min(self, other: Self) -> Self {
        Self { ram: self.ram.min(other.ram), gpu: self.gpu.min(other.gpu) }
    }

    /// Both amounts as one, which is at most the limit on RAM if and only if both are within their `limits`. Each byte too
    /// many on the GPU counts as one in RAM. Without a GPU, it is the RAM itself.
    pub fn joined(self, limits: Self) -> usize {
        if self.gpu == 0 {
            return self.ram;
        }
        let gpu_as_ram = (self.gpu as u128 + limits.ram as u128).saturating_sub(limits.gpu as u128);
        self.ram.max(usize::try_from(gpu_as_ram).unwrap_or(usize::MAX))
    }
}
