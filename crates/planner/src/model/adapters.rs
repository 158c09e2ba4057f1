//! Where a job's adapters are in a model, and how large they are.

use std::collections::BTreeMap;

use tightfit_model::internal::{Projection, Slot, TensorSpec};

use super::{ModelSummary, Targets};
use crate::{Error, Job};

/// The adapters of a job. It is empty for a job without any.
///
/// It does not hold the job's `rank`, so jobs that differ only in that share one layout.
#[derive(Default)]
pub(crate) struct AdapterLayout {
    pub groups: Vec<AdapterGroup>,
    /// The adapters of each layer that the backward pass goes through, up to the model's last.
    pub layers: Vec<LayerAdapters>,
    /// The adapters of a language model that lie outside its layers.
    pub outer: LayerAdapters,
}

/// Adapters of one size.
pub(crate) struct AdapterGroup {
    /// The index of the [group](ModelSummary::groups) of the weights that they adapt.
    pub tensor_group: usize,
    /// Their rank, if the job's `rank_pattern` gives them one.
    pattern_rank: Option<usize>,
    /// How many there are.
    pub count: usize,
}

/// Sums over the adapters that a token passes through in one layer. Of a layer's experts, only the active ones count.
#[derive(Clone, Copy, Default)]
pub(crate) struct LayerAdapters {
    /// The sum of their input widths.
    pub inputs: usize,
    /// The sum of their output widths.
    pub outputs: usize,
    /// How many of them have the job's rank.
    with_job_rank: usize,
    /// The sum of the ranks of the others.
    pattern_ranks: usize,
    /// Whether an expert has an adapter of the job's rank, and the highest other rank that one has.
    experts: (bool, usize),
    /// The values in the matrices of those with the job's rank, for each unit of that rank. All experts count.
    values_per_rank: f64,
    /// The values in the matrices of the others.
    pattern_values: f64,
}

impl AdapterLayout {
    /// Fails if one of the job's targets or patterns matches no weight.
    pub fn new(model: &ModelSummary<'_>, job: &Job) -> Result<Self, Error> {
        let targets = Targets::new(job, model.outline)?;
        let mut counts: BTreeMap<(usize, Option<usize>), usize> = BTreeMap::new();
        let mut layers = vec![LayerAdapters::default(); model.outline.layers().len()];
        let mut outer = LayerAdapters::default();
        let mut lowest_layer = layers.len();
        for (spec, &tensor_group) in model.outline.tensors().iter().zip(&model.group_of_tensor) {
            if !targets.contains(spec) {
                continue;
            }
            let pattern_rank = targets.pattern_rank(spec);
            *counts.entry((tensor_group, pattern_rank)).or_default() += 1;
            let needed_layer = match spec.slot {
                Slot::Layer(layer, _) => layer,
                Slot::Embedding | Slot::LayerInputProjection => 0,
                Slot::Head => layers.len() - 1,
                _ => continue,
            };
            lowest_layer = lowest_layer.min(needed_layer);
            spec.layer().map_or(&mut outer, |layer| &mut layers[layer]).add(spec, pattern_rank);
        }

        let mut groups = Vec::new();
        for ((tensor_group, pattern_rank), count) in counts {
            groups.push(AdapterGroup { tensor_group, pattern_rank, count });
        }
        Ok(Self { groups, layers: layers.split_off(lowest_layer), outer })
    }

    /// Each set of adapters that is in memory at once when they are streamed.
    pub fn sets(&self) -> impl Iterator<Item = &LayerAdapters> {
        self.layers.iter().chain([&self.outer])
    }
}

impl AdapterGroup {
    /// The rank of these adapters in a job whose `rank` is `job_rank`.
    pub fn rank(&self, job_rank: usize) -> usize {
        self.pattern_rank.unwrap_or(job_rank)
    }
}

impl LayerAdapters {
    /// The sum of the adapters' ranks in a job whose `rank` is `job_rank`.
    pub fn ranks(&self, job_rank: usize) -> usize {
        let (has_job_rank, pattern_rank) = self.experts;
        let of_an_expert = Projection::OF_EXPERT.len() * pattern_rank.max(if has_job_rank { job_rank } else { 0 });
        self.with_job_rank * job_rank + self.pattern_ranks + of_an_expert
    }

    /// The number of trained values in a job whose `rank` is `job_rank`.
    pub fn values(&self, job_rank: usize, is_dora: bool) -> f64 {
        let magnitudes = if is_dora { self.outputs } else { 0 };
        self.values_per_rank * job_rank as f64 + self.pattern_values + magnitudes as f64
    }

    fn add(&mut self, spec: &TensorSpec, pattern_rank: Option<usize>) {
        let sides: f64 = spec.adapter_sides.into_iter().flatten().map(|side| side as f64).sum();
        match pattern_rank {
            Some(rank) => self.pattern_values += sides * rank as f64,
            None => self.values_per_rank += sides,
        }
        if spec.slot.expert().is_some() {
            // tightfit runs one expert at a time.
            self.experts = (self.experts.0 || pattern_rank.is_none(), self.experts.1.max(pattern_rank.unwrap_or(0)));
        } else if !spec.slot.is_table() {
            // The weight is [experts × outputs, inputs], and an ordinary weight counts as one expert.
            let (rows, inputs) = spec.matrix_shape();
            let (experts, active) = spec.experts();
            self.inputs += active * inputs;
            self.outputs += active * (rows / experts);
            self.pattern_ranks += active * pattern_rank.unwrap_or(0);
            self.with_job_rank += if pattern_rank.is_none() { active } else { 0 };
        }
    }
}
