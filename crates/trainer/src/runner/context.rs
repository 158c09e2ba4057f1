//! What every part of a job can reach: the caller's events and stop signal, the hub, and the job's resources.

use std::ops::ControlFlow;

use tightfit_model::internal::ReadingStage;
use tightfit_planner::Message;

use super::memory::ProcessMemory;
use super::process_group::ProcessGroup;
use super::{Activity, Event, Hub};
use crate::{Error, StopSignal};

pub struct Context<'a> {
    pub on_event: &'a (dyn Fn(Event) + Sync),
    pub stop: &'a StopSignal,
    pub hub: Option<&'a dyn Hub>,
    pub group: ProcessGroup<'a>,
    pub memory: ProcessMemory,
}

impl Context<'_> {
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
        let Self { on_event, stop, .. } = *self;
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
