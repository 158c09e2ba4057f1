//! A run on a GPU against its plan.

use serde::Serialize;

/// The planned and the measured memory of one run of the `tightfit` command on a GPU.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct GpuRun {
    /// The title of the table that the case is in.
    pub section: String,
    /// What was run.
    pub case: String,
    /// The memory on the GPU that the command planned.
    pub planned_gpu_bytes: usize,
    /// The most that wgpu's allocator reported.
    pub gpu_bytes: usize,
    /// The peak resident size (RSS) that the command planned, with its allowance for the driver.
    pub planned_bytes: usize,
    /// The peak RSS that it had, where the system tells.
    pub rss_bytes: Option<usize>,
    /// The buffers that its last step created.
    pub step_buffers: usize,
    /// How often that step waited for bytes to come back.
    pub step_readbacks: usize,
    /// Whether the layers' inputs left the GPU, each of which is then read back.
    pub inputs_leave: bool,
}

impl GpuRun {
    /// Says which bound the run misses, or returns `None` if it is within all of them.
    pub fn miss(&self) -> Option<&'static str> {
        if self.planned_gpu_bytes < self.gpu_bytes {
            return Some("the GPU's plan is under");
        }
        if self.planned_gpu_bytes > self.gpu_bytes + self.gpu_bytes / 20 + 16_000_000 {
            return Some("the GPU's plan is over by more than 5% + 16 MB");
        }
        if self.rss_bytes.is_some_and(|bytes| self.planned_bytes < bytes) {
            return Some("the planned RSS is under");
        }
        if self.step_buffers > 0 {
            return Some("a step creates a buffer");
        }
        (self.step_readbacks > 1 && !self.inputs_leave).then_some("a step reads back more than once")
    }
}

#[test]
fn each_bound_can_be_missed() {
    let good = GpuRun {
        section: String::new(),
        case: String::new(),
        planned_gpu_bytes: 121_000_000,
        gpu_bytes: 100_000_000,
        planned_bytes: 9,
        rss_bytes: Some(9),
        step_buffers: 0,
        step_readbacks: 1,
        inputs_leave: false,
    };
    assert_eq!(good.miss(), None);
    for bad in [
        GpuRun { planned_gpu_bytes: 99_999_999, ..good.clone() },
        GpuRun { planned_gpu_bytes: 121_000_001, ..good.clone() },
        GpuRun { planned_bytes: 8, ..good.clone() },
        GpuRun { step_buffers: 1, ..good.clone() },
        GpuRun { step_readbacks: 2, ..good.clone() },
    ] {
        assert!(bad.miss().is_some(), "{bad:?}");
    }
}
