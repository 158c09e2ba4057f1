//! Adding the caller's memory to a runtime's ledger, and summing the two.

use std::sync::Arc;

use tightfit_model::Outline;

use crate::ledger::{Ledger, to_count, total};
use crate::{ComponentName, Components, Error, Phase, PhasePlan};

/// Memory that the caller holds beside the job's own.
#[derive(Clone)]
pub(crate) struct CallerMemory<'a> {
    pub name: ComponentName,
    /// The phase in which it is held, or `None` for all phases.
    pub phase: Option<Phase>,
    /// Its size for a given model.
    pub bytes: Arc<dyn Fn(&Outline) -> usize + Send + Sync + 'a>,
}

/// All that is held in one kind of memory: the runtime's ledger, and what the caller holds there.
pub(crate) struct Account<'a> {
    ledger: Ledger,
    outline: &'a Outline,
    caller_memory: &'a [CallerMemory<'a>],
}

impl<'a> Account<'a> {
    pub fn new(mut ledger: Ledger, outline: &'a Outline, caller_memory: &'a [CallerMemory<'a>]) -> Self {
        for phase in caller_memory.iter().filter_map(|memory| memory.phase) {
            ledger.add_idle_phase(phase);
        }
        Self { ledger, outline, caller_memory }
    }

    /// The bytes of the largest phase and the reserve together, which is what a ceiling must allow.
    pub fn needed_bytes(&self) -> Result<usize, Error> {
        let mut peak = 0.0f64;
        for (phase, entries) in &self.ledger.phases {
            let caller_bytes: f64 = self.caller_memory_in(*phase).map(|(_, bytes)| bytes as f64).sum();
            peak = peak.max(total(entries) + caller_bytes);
        }
        to_count(peak + self.ledger.reserve_bytes)
    }

    pub fn reserve_bytes(&self) -> Result<usize, Error> {
        to_count(self.ledger.reserve_bytes)
    }

    /// The phases as a plan shows them, in whole bytes.
    pub fn phases(&self) -> Result<Vec<PhasePlan>, Error> {
        // If the peak can be counted, none of the sums below overflows.
        self.needed_bytes()?;
        let mut phases = Vec::new();
        for (phase, entries) in &self.ledger.phases {
            let mut components = Components::default();
            for &(component, bytes) in entries {
                components.add(component.into(), bytes.ceil() as usize);
            }
            for (name, bytes) in self.caller_memory_in(*phase) {
                components.add(name.clone(), bytes);
            }
            let bytes = components.iter().map(|(_, bytes)| bytes).sum();
            phases.push(PhasePlan { phase: *phase, bytes, components });
        }
        Ok(phases)
    }

    fn caller_memory_in(&self, phase: Phase) -> impl Iterator<Item = (&ComponentName, usize)> {
        let held = self.caller_memory.iter().filter(move |memory| memory.phase.is_none_or(|own| own.overlaps(phase)));
        held.map(|memory| (&memory.name, (memory.bytes)(self.outline)))
    }
}
