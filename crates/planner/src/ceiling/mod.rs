//! The memory that a run may use, and how a peak compares with it.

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
}

impl Ceiling {
    /// A limit that the user gave.
    pub fn budget(bytes: usize) -> Self {
        Self { bytes, source: "the budget".into() }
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
                return Some(Self { bytes, source: "the GPU's working-set limit".into() });
            }
        }
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        let bytes = system.total_memory() as usize / 4 * 3;
        (bytes > 0).then(|| Self { bytes, source: "three quarters of RAM".into() })
    }

    /// The free memory of this machine's NVIDIA GPU; of several, the least among the `gpus` that have most.
    #[cfg(feature = "nvml")]
    pub fn this_machines_gpus(gpus: usize) -> Option<Self> {
        let nvml = nvml_wrapper::Nvml::init().ok()?;
        let read = |index| {
            let gpu = nvml.device_by_index(index).ok()?;
            let source = format!("the free memory of GPU {index}, {}, by NVML", gpu.name().ok()?);
            Some(Self { bytes: gpu.memory_info().ok()?.free.try_into().ok()?, source })
        };
        let mut found: Vec<_> = (0..nvml.device_count().ok()?).filter_map(read).collect();
        found.sort_by_key(|ceiling| std::cmp::Reverse(ceiling.bytes));
        found.into_iter().take(gpus).next_back()
    }

    pub(crate) fn judge(&self, peak: usize) -> Verdict {
        match peak {
            _ if peak > self.bytes => Verdict::WontFit,
            _ if 4 * peak as u128 > 3 * self.bytes as u128 => Verdict::Tight,
            _ => Verdict::Fits,
        }
    }
}
