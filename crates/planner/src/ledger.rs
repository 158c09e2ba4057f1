//! Ledgers: what a run holds in each kind of memory, phase by phase.
//!
//! Bytes are summed as f64, which cannot overflow and is exact up to nine petabytes.

use serde::{Deserialize, Serialize};

use crate::{Component, Error, Phase};

/// The bytes of one f32.
pub(crate) const F32_BYTES: f64 = 4.0;
const EXABYTE: f64 = 1e18;

/// A place where a run keeps data. Each has a ledger of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum MemoryKind {
    /// The process's own memory.
    Ram,
    /// The memory of a GPU. On a Mac, it is the part of the shared memory that the GPU works on.
    Device,
    /// Temporary files, which are gone when the run ends. The run's outputs do not count.
    Disk,
}

/// A line of a ledger: a component and its bytes.
pub(crate) type Entry = (Component, f64);

/// What a run holds in one kind of memory.
#[derive(Default)]
pub(crate) struct Ledger {
    /// The entries of each phase, in the order of the phases. It is empty if the run does not use this memory.
    pub phases: Vec<(Phase, Vec<Entry>)>,
    /// What stays in this memory while no pass is running.
    pub between_passes: Vec<Entry>,
    /// What a device's context and allocator need beyond the peak.
    pub reserve_bytes: f64,
}

impl Ledger {
    /// Adds a phase in which the runtime is idle, unless a phase of the ledger already covers that time.
    pub fn add_idle_phase(&mut self, phase: Phase) {
        if self.phases.iter().any(|(existing, _)| existing.overlaps(phase)) {
            return;
        }
        // Nothing has been loaded while the data is prepared.
        let entries = if phase == Phase::Prepare { Vec::new() } else { self.between_passes.clone() };
        let position = self.phases.partition_point(|(existing, _)| *existing < phase);
        self.phases.insert(position, (phase, entries));
    }
}

/// A run's ledger for each kind of memory.
#[derive(Default)]
pub(crate) struct Ledgers {
    pub ram: Ledger,
    pub device: Ledger,
    pub disk: Ledger,
}

impl Ledgers {
    /// Adds what is on the disk or on the device in each phase to the RAM of that phase, as one `component`.
    pub fn count_as_ram(&mut self, memory: MemoryKind, component: Component) {
        let other = if memory == MemoryKind::Disk { &self.disk } else { &self.device };
        for (phase, entries) in &mut self.ram.phases {
            if let Some((_, held)) = other.phases.iter().find(|(own, _)| own == phase) {
                entries.push((component, total(held)));
            }
        }
        self.ram.between_passes.push((component, total(&other.between_passes)));
    }

    /// Keeps only the ledger for `memory`.
    pub fn into_ledger(self, memory: MemoryKind) -> Ledger {
        match memory {
            MemoryKind::Ram => self.ram,
            MemoryKind::Device => self.device,
            MemoryKind::Disk => self.disk,
        }
    }
}

/// The sum of the entries, each rounded up to whole bytes.
pub(crate) fn total(entries: &[Entry]) -> f64 {
    entries.iter().map(|(_, bytes)| bytes.ceil()).sum()
}

/// Rounds a count up to a whole number, and refuses one that is too large to be in a plan.
pub(crate) fn to_count(count: f64) -> Result<usize, Error> {
    if count <= EXABYTE.min(usize::MAX as f64) { Ok(count.ceil() as usize) } else { Err(Error::TooLarge) }
}
