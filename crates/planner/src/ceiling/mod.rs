//! The memory that a run may use, and how a peak compares with it.

#[cfg(any(feature = "nvml", test))]
mod cuda;
#[cfg(target_os = "linux")]
mod linux;

use serde::{Deserialize, Serialize};

/// How the memory that a job needs compares with the ceiling. The verdicts are ordered from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Verdict {
    /// The job needs at most 75% of the ceiling.
    Fits,
    /// The job needs more than 75% of the ceiling, but not more than all of it.
    Tight,
    /// The job needs more than the ceiling.
    #[strum(to_string = "will not fit")]
    WontFit,
}

/// The memory that a run may use.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Ceiling {
    /// The limit.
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
    /// Makes a ceiling from a limit that the user gave.
    pub fn budget(bytes: usize) -> Self {
        Self { bytes, source: "the budget".into(), hardware_bytes: None, predates_ampere: false }
    }

    /// Makes a ceiling from what some hardware can give. `source` says what that is, in words.
    pub fn of_hardware(bytes: usize, source: impl Into<String>) -> Self {
        Self { bytes, source: source.into(), hardware_bytes: Some(bytes), predates_ampere: false }
    }

    /// Puts the same hardware under a budget, which can lower the ceiling but not raise it.
    pub fn with_budget(self, bytes: usize) -> Self {
        if bytes < self.bytes { Self { bytes, source: "the budget".into(), ..self } } else { self }
    }

    /// The RAM that this machine can give a run now, if that can be found out.
    #[cfg(target_os = "linux")]
    pub fn this_machine() -> Option<Self> {
        linux::ceiling(std::path::Path::new("/"))
    }

    /// The RAM that this machine can give a run now, if that can be found out.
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
        if bytes > 0 { Some(Self::of_hardware(bytes, "three quarters of RAM")) } else { None }
    }

    /// The free memory of this machine's NVIDIA GPUs, or `None` if there is none to run on.
    ///
    /// A job on `gpus` GPUs takes the first ones that `CUDA_VISIBLE_DEVICES` leaves visible. The ceiling is that of the
    /// one among them with the least free memory.
    #[cfg(feature = "nvml")]
    pub fn this_machines_gpus(gpus: usize) -> Option<Self> {
        cuda::ceiling(gpus)
    }

    /// Says how a peak of `peak` bytes compares with the ceiling.
    pub fn judge(&self, peak: usize) -> Verdict {
        if peak > self.bytes {
            Verdict::WontFit
        } else if 4 * peak as u128 > 3 * self.bytes as u128 {
            Verdict::Tight
        } else {
            Verdict::Fits
        }
    }
}
