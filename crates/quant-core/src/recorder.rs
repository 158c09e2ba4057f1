//! Timing every task of some work, to see how well it would spread over more cores than the machine has.
//!
//! While a thread records, it runs all tasks of its parallel regions itself, so that no task is timed while it waits
//! for a core. The work is still cut for the threads that it was meant for. When nothing is being recorded, a region or
//! a phase costs only the reading of a thread-local flag.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::time::Instant;

/// The name under which work outside any [`phase`] is recorded.
pub const NO_PHASE: &str = "Everything else";

/// What was recorded, by the names of the phases.
pub type Recording = BTreeMap<&'static str, Phase>;

/// All work of one kind.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Phase {
    /// The time outside any region.
    pub serial_seconds: f64,
    /// The regions, in the order in which they ran.
    pub regions: Vec<Region>,
}

/// Tasks that may run at the same time. A region inside a task counts as a part of that task.
#[derive(Clone, Debug, PartialEq)]
pub struct Region {
    /// The most threads that it would have run on.
    pub threads: usize,
    /// The time of each task, in the order in which threads take them.
    pub task_seconds: Vec<f64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Mode {
    Off,
    BetweenRegions,
    InRegion,
}

struct Recorder {
    recording: Recording,
    current_phase: &'static str,
    /// All time up to this has been booked.
    booked_until: Instant,
}

thread_local! {
    static MODE: Cell<Mode> = const { Cell::new(Mode::Off) };
    static RECORDER: RefCell<Option<Recorder>> = const { RefCell::new(None) };
}

impl Recorder {
    /// The time that has not been booked yet, which the caller must book.
    fn take_seconds(&mut self) -> f64 {
        let now = Instant::now();
        let earlier = std::mem::replace(&mut self.booked_until, now);
        (now - earlier).as_secs_f64()
    }

    fn phase_mut(&mut self) -> &mut Phase {
        self.recording.entry(self.current_phase).or_default()
    }

    fn book_serial_time(&mut self) {
        let seconds = self.take_seconds();
        self.phase_mut().serial_seconds += seconds;
    }

    /// Goes on in another phase, and returns the one that it was in.
    fn enter(&mut self, phase: &'static str) -> &'static str {
        self.book_serial_time();
        std::mem::replace(&mut self.current_phase, phase)
    }
}

fn with_recorder<T>(change: impl FnOnce(&mut Recorder) -> T) -> T {
    RECORDER.with_borrow_mut(|recorder| change(recorder.as_mut().expect("the mode is off unless there is one")))
}

/// Puts the thread's mode back when it is dropped, even by a panic.
struct ModeGuard(Mode);

impl Drop for ModeGuard {
    fn drop(&mut self) {
        MODE.set(self.0);
    }
}

/// Runs `work`, and records what it does on the calling thread.
///
/// # Panics
/// If the thread is recording already.
pub fn record<T>(work: impl FnOnce() -> T) -> (T, Recording) {
    assert!(!is_on(), "recordings cannot be nested");
    RECORDER.set(Some(Recorder { recording: Recording::new(), current_phase: NO_PHASE, booked_until: Instant::now() }));
    let _guard = ModeGuard(MODE.replace(Mode::BetweenRegions));
    let result = work();
    let mut recorder = RECORDER.take().expect("it was set above");
    recorder.book_serial_time();
    (result, recorder.recording)
}

pub(crate) fn is_on() -> bool {
    MODE.get() != Mode::Off
}

/// Has any recording book what follows under `name`, until the result is dropped.
pub fn phase(name: &'static str) -> PhaseGuard {
    if MODE.get() != Mode::BetweenRegions {
        return PhaseGuard { outer_phase: None };
    }
    PhaseGuard { outer_phase: Some(with_recorder(|recorder| recorder.enter(name))) }
}

/// Ends a [`phase`] when it is dropped.
#[derive(Debug)]
#[must_use]
pub struct PhaseGuard {
    outer_phase: Option<&'static str>,
}

impl Drop for PhaseGuard {
    #[inline]
    fn drop(&mut self) {
        if let Some(outer_phase) = self.outer_phase {
            with_recorder(|recorder| recorder.enter(outer_phase));
        }
    }
}

/// Times the tasks of a region that runs on the calling thread. The region ends when this is dropped.
pub(crate) struct RegionTimer {
    _guard: ModeGuard,
}

impl RegionTimer {
    /// Starts a region that was cut for `threads`, if it is to be recorded.
    pub fn start(threads: usize) -> Option<Self> {
        if MODE.get() != Mode::BetweenRegions {
            return None;
        }
        with_recorder(|recorder| {
            recorder.book_serial_time();
            recorder.phase_mut().regions.push(Region { threads, task_seconds: Vec::new() });
        });
        Some(Self { _guard: ModeGuard(MODE.replace(Mode::InRegion)) })
    }

    pub fn finish_task(&self) {
        with_recorder(|recorder| {
            let seconds = recorder.take_seconds();
            let region = recorder.phase_mut().regions.last_mut().expect("the timer added it");
            region.task_seconds.push(seconds);
        });
    }
}
