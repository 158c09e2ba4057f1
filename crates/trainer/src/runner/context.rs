//! What every part of a job can reach: the caller's events and stop signal, the hub, and the job's resources.

use std::ops::ControlFlow;

use tightfit_model::internal::ReadingStage;
use tightfit_planner::{Job, Message, Outline, Planner, Precision};

use super::device::{ChosenGpu, with_gpu};
use super::memory::ProcessMemory;
use super::process_group::ProcessGroup;
use super::{Activity, Event, Hub};
use crate::gpu::Gpu;
use crate::{Error, StopSignal};

pub struct Context<'a> {
    pub on_event: Box<dyn Fn(Event) + Sync + 'a>,
    pub stop: &'a StopSignal,
    pub hub: Option<&'a dyn Hub>,
    pub group: ProcessGroup<'a>,
    pub memory: ProcessMemory,
    /// The GPU that the job runs on, unless that is the CPU.
    pub gpu: Option<ChosenGpu>,
}

impl Context<'_> {
    /// `cpu`, or the GPU's name.
    pub fn device_name(&self) -> String {
        self.gpu.as_ref().map_or("cpu".into(), |gpu| gpu.info.name.clone())
    }

    /// Whether the job's device has a precision.
    pub fn has(&self, precision: Precision) -> bool {
        self.gpu.as_ref().map_or(precision.is_available(), |gpu| gpu.info.precisions.contains(&precision))
    }

    /// Refuses a precision that the job's device lacks.
    pub fn require_precisions(&self, job: &Job) -> Result<(), Error> {
        let Some(gpu) = &self.gpu else { return Ok(job.validate_cpu()?) };
        gpu.ready(job)?.into_iter().for_each(|note| self.warn(note));
        Ok(())
    }

    /// Adds this process and any GPU to a plan. `counted_bytes` are those of the process that the plan has already.
    pub fn add_to<'p>(&self, planner: Planner<'p>, model: &Outline, counted_bytes: usize) -> Planner<'p> {
        let planner = self.memory.add_to(planner, model, counted_bytes);
        match &self.gpu {
            Some(gpu) => with_gpu(planner, &gpu.memory, 0),
            None => planner,
        }
    }

    /// Hands over any GPU, to load the model on.
    pub fn take_gpu(&self) -> Option<Gpu> {
        self.gpu.as_ref()?.take()
    }

    pub fn report(&self, event: Event) {
        (self.on_event)(event);
    }

    pub fn note(&self, message: impl Into<Message>) {
        self.report(Event::Note { message: message.into() });
    }

    pub fn warn(&self, message: impl Into<Message>) {
        self.report(Event::Warning { message: message.into() });
    }

    /// Fails if the caller of any process has asked for a stop. Processes that share a run call this together.
    pub fn check_stop(&self) -> Result<(), Error> {
        if self.group.any(self.stop.is_stopped())? {
            return Err(Error::Stopped("stopped before the work was done".into()));
        }
        Ok(())
    }

    /// A listener for a `ReadingProgress`, which turns the reading of weights into events.
    pub fn reading_listener(&self) -> impl Fn(ReadingStage, usize, usize) -> ControlFlow<()> + Sync {
        let Self { on_event, stop, .. } = self;
        // Processes that share a run stop together, at their next `check_stop`.
        let may_stop = self.group.count() == 1;
        move |stage, done, total| {
            let activity = match stage {
                ReadingStage::Hashing => Activity::Hashing,
                ReadingStage::Loading => Activity::Loading,
            };
            on_event(Event::Progress { activity, done, total });
            if may_stop && stop.is_stopped() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        }
    }

    /// Reports that an activity begins. Returns a function that reports how many of its `total` items are done, and
    /// that fails if the caller has asked for a stop.
    pub fn begin(&self, activity: Activity, total: usize) -> impl FnMut(usize) -> Result<(), Error> {
        self.report(Event::Progress { activity, done: 0, total });
        move |done| {
            self.report(Event::Progress { activity, done, total });
            self.check_stop()
        }
    }
}
