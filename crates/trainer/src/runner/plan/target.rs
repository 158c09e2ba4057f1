//! The machine that a plan is for.

use tightfit_planner::internal::message;
use tightfit_planner::{Ceiling, Device as NamedDevice, GpuMemory, Job, Outline, Planner, Runtime, Setting};

use crate::Error;
use crate::options::{Device, PlanOptions};
use crate::runner::destination::spill_folder;
use crate::runner::device::{ChosenGpu, OPENED_DRIVER_BYTES, with_gpu};
use crate::runner::disk::Volume;
use crate::runner::memory;
use crate::runner::process_group::ProcessGroup;
use crate::text::Folders;

/// This machine or a named device, and the software that runs the job there.
pub struct Target {
    pub runtime: Runtime,
    pub ceiling: Ceiling,
    /// The memory of the GPU that tightfit would run the job on.
    pub gpu_memory: Option<GpuMemory>,
    /// That GPU, if it is this machine's.
    pub own_gpu: Option<ChosenGpu>,
    pub is_this_machine: bool,
    /// Where tightfit would keep the job's temporary files, if it runs the job on this machine.
    pub volume: Option<Volume>,
    /// The memory of an interpreter that the job would run in.
    host_bytes: usize,
}

impl Target {
    pub fn new(options: &PlanOptions, host_bytes: usize) -> Result<Self, Error> {
        let mut target = match options.device.as_deref().map_or(Ok(Device::Cpu), |name| name.parse().map_err(|_| name))
        {
            Ok(own) => Self::this_machine(own, options)?,
            Err(name) => Self::named(&NamedDevice::find(name)?, options)?,
        };
        if options.job.resources.gpu_budget.is_some() && target.runtime != Runtime::Tightfit {
            let ours = Setting::with_value("runtime", Runtime::Tightfit);
            let (gpu_budget, budget) = (Setting::named("gpu_budget"), Setting::named("budget"));
            return Err(Error::Usage(message!("{} applies only to {}. Use {}", gpu_budget, ours, budget)));
        }
        target.host_bytes = host_bytes;
        Ok(target)
    }

    /// The part of a model that the runtime loads. Ours leaves an image encoder on disk.
    pub fn loaded_part<'a>(&self, model: &'a Outline) -> &'a Outline {
        if self.runtime == Runtime::Tightfit { model.text_model() } else { model }
    }

    fn on(runtime: Runtime, ceiling: Ceiling) -> Self {
        Self { runtime, ceiling, gpu_memory: None, own_gpu: None, is_this_machine: false, volume: None, host_bytes: 0 }
    }

    fn this_machine(device: Device, options: &PlanOptions) -> Result<Self, Error> {
        let resources = &options.job.resources;
        let runtime = options.runtime.unwrap_or(Runtime::Tightfit);
        let ceiling = match resources.budget {
            None if runtime == Runtime::Pytorch => ceiling_of_gpus(options.gpus)?,
            budget => memory::ceiling(budget)?,
        };
        let mut target = Self { is_this_machine: true, ..Self::on(runtime, ceiling) };
        if runtime == Runtime::Tightfit {
            // A run keeps them in its output folder, which the plan's command puts in the working folder.
            target.volume = Some(Volume::of(&if options.inference { spill_folder() } else { ".".into() }));
            target.own_gpu = ChosenGpu::open(device, resources, ProcessGroup::default())?;
            target.gpu_memory = target.own_gpu.as_ref().map(|gpu| gpu.memory.clone());
        }
        Ok(target)
    }

    /// A card implies PyTorch, and a Mac tightfit on its CPU.
    fn named(device: &NamedDevice, options: &PlanOptions) -> Result<Self, Error> {
        let resources = &options.job.resources;
        let within = |budget: Option<usize>| device.ceiling().with_budget(budget.unwrap_or(usize::MAX));
        let runtime = options.runtime.unwrap_or(if device.is_gpu { Runtime::Pytorch } else { Runtime::Tightfit });
        match runtime {
            Runtime::Mlx if device.is_gpu => Err(Error::Usage(message!(
                "{} does not run on {}. Use {}",
                Setting::with_value("runtime", runtime),
                device.name.to_string(),
                Setting::with_value("runtime", Runtime::Pytorch)
            ))),
            // The machine that the card is in is not known, so its RAM is taken to be this one's.
            Runtime::Tightfit if device.is_gpu => {
                let gpu_memory = Some(GpuMemory::dedicated(within(resources.gpu_budget)));
                Ok(Self { gpu_memory, ..Self::on(runtime, memory::ceiling(resources.budget)?) })
            }
            _ => {
                let gpu_memory = resources.gpu_budget.map(|budget| GpuMemory::shared(within(Some(budget))));
                Ok(Self { gpu_memory, ..Self::on(runtime, within(resources.budget)) })
            }
        }
    }

    /// A planner for jobs with the threads of `job`. `folders` have the model's tokenizer, if that is on this machine.
    pub fn planner<'a>(&self, model: &'a Outline, folders: Option<Folders<'_>>, job: &Job) -> Planner<'a> {
        let is_ram = self.volume.as_ref().is_some_and(|volume| volume.is_ram);
        let mut planner = Planner::new(model, self.ceiling.clone()).with_temporary_files_in_ram(is_ram);
        if self.runtime != Runtime::Tightfit {
            return planner;
        }
        if let Some(memory) = &self.gpu_memory {
            planner = with_gpu(planner, memory, OPENED_DRIVER_BYTES);
        }
        memory::with_new_process(planner, model, folders, job.threads, self.host_bytes)
    }

    /// The room for temporary files, if that is known.
    pub fn free_disk_bytes(&self) -> Option<usize> {
        self.volume.as_ref()?.free_bytes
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
