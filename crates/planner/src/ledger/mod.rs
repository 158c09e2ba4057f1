//! What each runtime holds, phase by phase.
//!
//! Bytes are summed as f64, which cannot overflow and is exact up to nine petabytes.

mod assumptions;
mod attention;
mod framework;
mod native;

use tightfit_model::{LayerShape, Slot, TensorSpec};
use tightfit_transformer::AdapterRoom;

use crate::census::{Adapted, Census};
use crate::{Error, Job, Phase, Runtime, Shape, Tactics};

const F32: f64 = 4.0;

pub(crate) type Entry = (&'static str, f64);

/// A job with every choice made.
#[derive(Clone, Copy)]
pub(crate) struct Case<'a> {
    pub census: &'a Census<'a>,
    pub job: &'a Job,
    pub adapted: &'a Adapted,
    /// For adapters that were trained before.
    pub loaded: AdapterRoom,
    pub tactics: Tactics,
    pub shape: Shape,
    pub evaluation: Option<Shape>,
    pub generation: Option<Shape>,
    /// Whether the card lacks bf16 and FlashAttention 2.
    pub predates_ampere: bool,
}

pub(crate) struct Ledger {
    pub phases: Vec<(Phase, Vec<Entry>)>,
    /// What stays in memory between passes.
    pub at_rest: Vec<Entry>,
    /// What the device needs beyond the peak.
    pub reserve: f64,
}

impl Ledger {
    /// Adds a phase in which the runtime itself is idle, unless one of its own covers that time.
    pub fn include(&mut self, phase: Phase) {
        if self.phases.iter().any(|(own, _)| own.overlaps(phase)) {
            return;
        }
        let entries = if phase == Phase::Prepare { Vec::new() } else { self.at_rest.clone() };
        let place = self.phases.partition_point(|(own, _)| *own < phase);
        self.phases.insert(place, (phase, entries));
    }
}

impl Case<'_> {
    pub fn ledger(&self) -> Result<Ledger, Error> {
        if self.job.runtime == Runtime::Tightfit { self.native() } else { self.framework() }
    }

    /// The lines for the weights, given the bytes that each kind has in memory.
    fn weights(&self, bytes: &[f64]) -> [Entry; 3] {
        [
            ("weights", self.census.sum(bytes, |spec| !is_table(spec))),
            ("embeddings", self.census.sum(bytes, |spec| spec.slot == Slot::Embedding)),
            ("head", self.census.sum(bytes, |spec| spec.slot == Slot::Head)),
        ]
    }

    pub fn trainable_params(&self) -> f64 {
        self.census.trainable(self.job, self.adapted).iter().map(|&(len, count)| len as f64 * count as f64).sum()
    }

    /// The values in generation's cache.
    fn cached_values(&self, sequences: usize, context: usize) -> f64 {
        let of_layer = |layer: &LayerShape| {
            layer.cached as f64 * layer.window.map_or(context, |window| window.min(context)) as f64 + layer.state as f64
        };
        sequences as f64 * self.census.outline.layers().iter().map(of_layer).sum::<f64>()
    }

    /// For a list of linear layers: the inputs of the trained ones, and what their adapters keep, in values.
    fn linear_activations(&self) -> f64 {
        let inputs: Vec<_> = self.census.kinds.iter().map(|kind| kind.spec.matrix_shape().1 as f64).collect();
        let kept = match self.job.trains_weights() {
            true => self.census.sum(&inputs, |spec| spec.layer().is_some()),
            false => self.adapted.layers.iter().map(|layer| (layer.inputs + layer.ranks(self.job.rank)) as f64).sum(),
        };
        self.shape.tokens as f64 * (kept + self.census.largest_layer(&inputs))
    }
}

fn is_table(spec: &TensorSpec) -> bool {
    matches!(spec.slot, Slot::Embedding | Slot::Head)
}

pub(crate) fn total(entries: &[Entry]) -> f64 {
    entries.iter().map(|(_, bytes)| bytes.ceil()).sum()
}
