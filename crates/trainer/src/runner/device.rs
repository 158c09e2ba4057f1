//! Choosing where a job runs, and what a GPU adds to its plan.

use std::sync::{Mutex, PoisonError};

use tightfit_planner::internal::message;
use tightfit_planner::{Ceiling, Component, GpuMemory, Job, Planner, Precision, Setting};
use tightfit_transformer::internal::gpu_sizes::STAGING_BYTES;

use super::process_group::ProcessGroup;
use crate::gpu::Gpu;
use crate::options::{Device, Resources};
use crate::{Error, GpuInfo};

/// The RAM that is allowed for a driver when its GPU has just been opened. Where it is open, that is measured instead.
pub const OPENED_DRIVER_BYTES: usize = 256 << 20;
/// The RAM that is allowed for the kernels that a driver will compile, and for the commands that wait in its queue. With an
/// empty cache, lavapipe takes 175 MB for a run that has nearly all kernels.
const DRIVER_GROWTH_BYTES: usize = 256 << 20;
/// What is left free on a GPU for those kernels and commands, and for a desktop whose needs vary.
const RESERVE_BYTES: usize = 128 << 20;

/// The GPU that a job will run on.
pub struct ChosenGpu {
    pub info: GpuInfo,
    pub memory: GpuMemory,
    /// The multiply-adds a second of its large products.
    pub product_rate: f64,
    /// It waits here until the model is loaded.
    gpu: Mutex<Option<Gpu>>,
}

impl ChosenGpu {
    /// Opens the GPU that `device` stands for, or returns `None` for the CPU. Each process on a machine takes another.
    pub fn open(device: Device, resources: &Resources, group: ProcessGroup<'_>) -> Result<Option<Self>, Error> {
        if device == Device::Cpu && resources.gpu_budget.is_some() {
            let gpu = Setting::with_value("device", Device::Gpu);
            return Err(Error::Usage(message!("{} needs {}", Setting::named("gpu_budget"), gpu)));
        }
        let has_no_room_for_a_driver =
            resources.budget.is_some_and(|bytes| bytes < OPENED_DRIVER_BYTES + DRIVER_GROWTH_BYTES);
        if device == Device::Cpu || device == Device::Auto && has_no_room_for_a_driver {
            return Ok(None);
        }
        let mut sharers = 1;
        let opened = Gpu::open(|adapters| {
            let choice = choose(device, adapters, group.local_rank(), group.local_count())?;
            sharers = choice.sharers;
            let has =
                |precision| precision == Precision::Auto || adapters[choice.number].precisions.contains(&precision);
            (device != Device::Auto || resources.precision.is_none_or(has)).then_some(choice.number)
        })?;
        let gpu = match (opened, device) {
            (Some(gpu), _) => gpu,
            (None, Device::Auto) => return Ok(None),
            (None, Device::Number(number)) => return Err(Gpu::missing(number)),
            (None, _) => return Err(Gpu::missing(0)),
        };
        let info = gpu.info();
        let ceiling = ceiling(&info, gpu.available_bytes(), resources.gpu_budget, sharers)?;
        let memory = if info.shares_memory { GpuMemory::shared(ceiling) } else { GpuMemory::dedicated(ceiling) };
        Ok(Some(Self { info, memory, product_rate: gpu.product_rate(), gpu: Mutex::new(Some(gpu)) }))
    }

    /// Refuses a precision of `job` that the GPU lacks, and readies the others. Returns any notes on its kernels.
    pub fn ready(&self, job: &Job) -> Result<Vec<String>, Error> {
        let mut gpu = self.gpu.lock().unwrap_or_else(PoisonError::into_inner);
        let gpu = match &mut *gpu {
            Some(gpu) => gpu,
            // An earlier model of the job took it, and has been dropped.
            taken => {
                taken.insert(Gpu::open(|_| Some(self.info.number))?.ok_or_else(|| Gpu::missing(self.info.number))?)
            }
        };
        let mut notes = Vec::new();
        for (option, precision) in [("precision", job.precision), ("eval_precision", job.eval_precision)] {
            if precision != Precision::Auto && !self.info.precisions.contains(&precision) {
                let names: Vec<String> = self.info.precisions.iter().map(Precision::to_string).collect();
                let lacks = format!("is {precision}, which {} lacks; it has {}", self.info.name, names.join(", "));
                return Err(Error::Usage(message!("{} {}", Setting::named(option), lacks)));
            }
            notes.extend(gpu.ready(precision)?);
        }
        Ok(notes)
    }

    /// Hands the GPU over, to load the model on.
    pub fn take(&self) -> Option<Gpu> {
        self.gpu.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

/// Adds a GPU's memory to a plan, with the RAM that its driver will take beyond `opened_bytes`.
pub fn with_gpu<'a>(planner: Planner<'a>, memory: &GpuMemory, opened_bytes: usize) -> Planner<'a> {
    // Where the memory is shared, the mapped buffers are in RAM already, as a part of the GPU's.
    let mapped_bytes = if memory.is_shared { 0 } else { STAGING_BYTES };
    let driver_bytes = opened_bytes + DRIVER_GROWTH_BYTES + mapped_bytes;
    planner.with_gpu(memory.clone()).with_component(Component::Driver, driver_bytes, None)
}

/// An adapter, and how many of this machine's processes take it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Choice {
    number: usize,
    sharers: usize,
}

/// The adapter for the process that is number `rank` of this machine's `processes`. They take the best kind in turn.
fn choose(device: Device, adapters: &[GpuInfo], rank: usize, processes: usize) -> Option<Choice> {
    if let Device::Number(number) = device {
        return (number < adapters.len()).then_some(Choice { number, sharers: processes });
    }
    let best = adapters.first().filter(|best| device == Device::Gpu || !best.is_software())?;
    let count = adapters.iter().take_while(|adapter| adapter.kind == best.kind).count();
    let number = rank % count;
    Some(Choice { number, sharers: (processes - number).div_ceil(count) })
}

/// This process's part of what is free on a GPU, or the budget if that is less.
fn ceiling(info: &GpuInfo, available: Option<usize>, budget: Option<usize>, sharers: usize) -> Result<Ceiling, Error> {
    let Some(available) = available else {
        return match budget {
            Some(budget) => Ok(Ceiling::budget(budget)),
            None if info.shares_memory => super::memory::ceiling(None),
            None => Err(Error::Machine(message!(
                "cannot tell how much memory is free on {}. Pass {}",
                info.name.clone(),
                Setting::named("gpu_budget")
            ))),
        };
    };
    let mut source = format!("what is free on {}", info.name);
    if sharers > 1 {
        source += &format!(", shared among {sharers} processes");
    }
    let ceiling = Ceiling::of_hardware((available / sharers).saturating_sub(RESERVE_BYTES), source);
    Ok(ceiling.with_budget(budget.unwrap_or(usize::MAX)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn adapters(kinds: &[&str]) -> Vec<GpuInfo> {
        let adapter = |(number, kind): (usize, &&str)| GpuInfo {
            number,
            name: format!("adapter {number}"),
            kind: kind.to_string(),
            backend: "vulkan".into(),
            driver: String::new(),
            shares_memory: *kind != "discrete",
            free_bytes: None,
            largest_buffer_bytes: 1 << 30,
            largest_binding_bytes: 1 << 27,
            workgroup_bytes: 1 << 14,
            precisions: vec![Precision::F32],
        };
        kinds.iter().enumerate().map(adapter).collect()
    }

    #[test]
    fn software_is_taken_only_on_request() {
        let software = adapters(&["software"]);
        assert_eq!(choose(Device::Auto, &software, 0, 1), None);
        assert_eq!(choose(Device::Gpu, &software, 0, 1), Some(Choice { number: 0, sharers: 1 }));
        assert_eq!(choose(Device::Gpu, &[], 0, 1), None);
        assert_eq!(choose(Device::Number(1), &software, 0, 1), None);
    }

    #[test]
    fn processes_take_the_cards_in_turn_and_leave_lesser_adapters_alone() {
        let machine = adapters(&["discrete", "discrete", "integrated", "software"]);
        let choices = [0, 1, 2].map(|rank| choose(Device::Auto, &machine, rank, 3).unwrap());
        assert_eq!(choices.map(|choice| (choice.number, choice.sharers)), [(0, 2), (1, 1), (0, 2)]);
    }

    #[test]
    fn a_budget_lowers_a_share_of_what_is_free_and_stands_in_where_that_is_unknown() {
        let [card] = &adapters(&["discrete"])[..] else { unreachable!() };
        let bytes =
            |available, budget, sharers| ceiling(card, available, budget, sharers).map(|ceiling| ceiling.bytes).ok();
        assert_eq!(bytes(Some(8 << 30), None, 2), Some((4 << 30) - RESERVE_BYTES));
        assert_eq!(bytes(Some(8 << 30), Some(1 << 30), 1), Some(1 << 30));
        assert_eq!(bytes(Some(1 << 30), Some(8 << 30), 1), Some((1 << 30) - RESERVE_BYTES));
        assert_eq!(bytes(None, Some(1 << 30), 1), Some(1 << 30));
        assert_eq!(bytes(None, None, 1), None);
    }
}
