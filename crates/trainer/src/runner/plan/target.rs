//! The machine that a plan is for.

use std::path::Path;

use tightfit_planner::internal::message;
use tightfit_planner::{Ceiling, Device, Job, Outline, Planner, Runtime, Setting};

use crate::Error;
use crate::options::PlanOptions;
use crate::runner::destination::spill_folder;
use crate::runner::disk::Volume;
use crate::runner::memory;

/// This machine or a named device, and the software that runs the job there.
pub struct Target {
    pub runtime: Runtime,
    pub ceiling: Ceiling,
    /// Where tightfit would keep the job's temporary files, if it runs the job on this machine.
    pub volume: Option<Volume>,
    /// The memory of an interpreter that the job would run in.
    host_bytes: usize,
}

impl Target {
    pub fn new(options: &PlanOptions, host_bytes: usize) -> Result<Self, Error> {
        let device = options.device.as_deref().map(Device::find).transpose()?;
        let runtime = runtime(options, device.as_ref())?;
        let mut volume = None;
        if runtime == Runtime::Tightfit && device.is_none() {
            // A run keeps them in its output folder, which the plan's command puts in the working folder.
            volume = Some(Volume::of(&if options.inference { spill_folder() } else { ".".into() }));
        }
        Ok(Self { runtime, ceiling: ceiling(options, device.as_ref(), runtime)?, volume, host_bytes })
    }

    /// A planner for jobs with the threads of `job`. `folder` has the model's tokenizer, if that is on this machine.
    pub fn planner<'a>(&self, model: &'a Outline, folder: Option<&Path>, job: &Job) -> Planner<'a> {
        let is_ram = self.volume.as_ref().is_some_and(|volume| volume.is_ram);
        let planner = Planner::new(model, self.ceiling.clone()).with_temporary_files_in_ram(is_ram);
        if self.runtime != Runtime::Tightfit {
            return planner;
        }
        memory::with_new_process(planner, model, folder, job.threads, self.host_bytes)
    }

    /// The room for temporary files, if that is known.
    pub fn free_disk_bytes(&self) -> Option<usize> {
        self.volume.as_ref()?.free_bytes
    }
}

/// A GPU implies PyTorch.
fn runtime(options: &PlanOptions, device: Option<&Device>) -> Result<Runtime, Error> {
    let Some(gpu) = device.filter(|device| device.is_gpu) else {
        return Ok(options.runtime.unwrap_or(Runtime::Tightfit));
    };
    match options.runtime {
        None | Some(Runtime::Pytorch) => Ok(Runtime::Pytorch),
        Some(other) => Err(Error::Usage(message!(
            "{} does not run on {}. Use {}",
            Setting::with_value("runtime", other),
            gpu.name.to_string(),
            Setting::with_value("runtime", Runtime::Pytorch)
        ))),
    }
}

fn ceiling(options: &PlanOptions, device: Option<&Device>, runtime: Runtime) -> Result<Ceiling, Error> {
    match (device, options.job.resources.budget) {
        (Some(device), Some(budget)) => Ok(device.ceiling().with_budget(budget)),
        (Some(device), None) => Ok(device.ceiling()),
        (None, None) if runtime == Runtime::Pytorch => ceiling_of_gpus(options.gpus),
        (None, budget) => memory::ceiling(budget),
    }
}

/// This machine's GPUs or, if it has none, its own memory.
fn ceiling_of_gpus(gpus: usize) -> Result<Ceiling, Error> {
    if let Some(ceiling) = Ceiling::this_machines_gpus(gpus) {
        return Ok(ceiling);
    }
    let mut ceiling = memory::ceiling(None)?;
    ceiling.source += ", as no NVIDIA GPU was found";
    if std::env::var_os("CUDA_VISIBLE_DEVICES").is_some() {
        ceiling.source += " among CUDA_VISIBLE_DEVICES";
    }
    ceiling.source += "; name a device to plan for one";
    Ok(ceiling)
}
