//! The memory that a run may use, and how a peak compares with it.

#[cfg(any(feature = "nvml", test))]
mod cuda;
#[cfg(target_os = "linux")]
mod linux;

use std::fmt;

use serde::{Deserialize, Serialize};

/// How a peak compares with the ceiling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Up to 75% of it.
    Fits,
    /// Up to all of it.
    Tight,
    /// More.
    WontFit,
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Fits => "fits",
            Self::Tight => "tight",
            Self::WontFit => "will not fit",
        })
    }
}

/// The memory that a run may use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ceiling {
    /// Its size.
    pub bytes: usize,
    /// Where the figure comes from, in words.
    pub source: String,
    /// What the hardware can give, where that is known. A larger budget is of no use.
    #[serde(default)]
    pub hardware_bytes: Option<usize>,
    /// Whether it is the memory of an NVIDIA card from before Ampere, which has neither bf16 nor FlashAttention 2.
    #[serde(default)]
    pub predates_ampere: bool,
}

impl Ceiling {
    /// A limit that the user gave.
    pub fn budget(bytes: usize) -> Self {
        Self { bytes, source: "the budget".into(), hardware_bytes: None, predates_ampere: false }
    }

    pub(crate) fn of_hardware(bytes: usize, source: impl Into<String>) -> Self {
        Self { bytes, source: source.into(), hardware_bytes: Some(bytes), predates_ampere: false }
    }

    /// The same hardware under a budget, which can lower the ceiling but not raise it.
    pub fn with_budget(self, bytes: usize) -> Self {
        if bytes < self.bytes { Self { bytes, source: "the budget".into(), ..self } } else { self }
    }

    /// What this machine can give now, if that can be found out.
    #[cfg(target_os = "linux")]
    pub fn this_machine() -> Option<Self> {
        linux::ceiling(std::path::Path::new("/"))
    }

    /// What this machine can give now, if that can be found out.
    #[cfg(not(target_os = "linux"))]
    pub fn this_machine() -> Option<Self> {
        #[cfg(target_os = "macos")]
        {
            use objc2_metal::{MTLCopyAllDevices, MTLDevice};
            if let Some(gpu) = MTLCopyAllDevices().to_vec().into_iter().find(|gpu| gpu.hasUnifiedMemory()) {
                let bytes = gpu.recommendedMaxWorkingSetSize() as usize;
                return Some(Self::of_hardware(bytes, "the GPU's working-set limit"));
            }
        }
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        let bytes = system.total_memory() as usize / 4 * 3;
        (bytes > 0).then(|| Self::of_hardware(bytes, "three quarters of RAM"))
    }

    /// The least free memory among the NVIDIA GPUs that a job on `gpus` of them takes: the first that
    /// `CUDA_VISIBLE_DEVICES` leaves visible. `None` if there is no such GPU.
    #[cfg(feature = "nvml")]
    pub fn this_machines_gpus(gpus: usize) -> Option<Self> {
        cuda::ceiling(gpus)
    }

    /// How a peak of this many bytes compares with it.
    pub fn judge(&self, peak: usize) -> Verdict {
        match peak {
            _ if peak > self.bytes => Verdict::WontFit,
            _ if 4 * peak as u128 > 3 * self.bytes as u128 => Verdict::Tight,
            _ => Verdict::Fits,
        }
    }
}
