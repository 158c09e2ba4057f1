//! The description of a model from which the plans for all runtimes are made.
//!
//! A model's layers repeat the same few tensors. Those are put into groups here, so that summing over a model costs
//! the same at any depth. That matters because one plan tries hundreds of variants of a job.

mod adapters;
mod targets;

use std::collections::BTreeSet;

use tightfit_model::Outline;
use tightfit_model::internal::{Slot, TensorSpec};

use crate::Component;
use crate::ledger::Entry;

pub(crate) use adapters::{AdapterLayout, LayerAdapters};
pub(crate) use targets::{Targets, ends_in_name};

/// How many of the latest groups are searched for a tensor's own. A layer has fewer tensors than this.
const GROUPS_SEARCHED: usize = 64;

/// Tensors that take the same memory in every job, such as the query projections of all layers.
pub(crate) struct TensorGroup<'a> {
    /// The first of the tensors.
    pub spec: &'a TensorSpec,
    /// How many there are.
    pub count: usize,
}

/// A model's outline, with its tensors in groups.
///
/// A slice called `per_group` has one number for each of the [`groups`](Self::groups), which holds for each single
/// tensor of that group.
pub(crate) struct ModelSummary<'a> {
    pub outline: &'a Outline,
    pub groups: Vec<TensorGroup<'a>>,
    /// For each tensor of the outline, the index of its group.
    group_of_tensor: Vec<usize>,
    /// For each different kind of layer, the group of each of its tensors.
    distinct_layers: BTreeSet<Vec<usize>>,
}

impl<'a> ModelSummary<'a> {
    pub fn new(outline: &'a Outline) -> Self {
        let mut groups: Vec<TensorGroup<'a>> = Vec::new();
        let mut group_of_tensor = Vec::new();
        let mut layers = vec![Vec::new(); outline.layers().len()];
        for spec in outline.tensors() {
            let mut latest = (0..groups.len()).rev().take(GROUPS_SEARCHED);
            let group = match latest.find(|&group| groups[group].spec.is_like(spec)) {
                Some(group) => group,
                None => {
                    groups.push(TensorGroup { spec, count: 0 });
                    groups.len() - 1
                }
            };
            groups[group].count += 1;
            group_of_tensor.push(group);
            if let Some(layer) = spec.layer() {
                layers[layer].push(group);
            }
        }
        Self { outline, groups, group_of_tensor, distinct_layers: layers.into_iter().collect() }
    }

    /// One tensor of each group, in the order of the groups.
    pub fn specs(&self) -> impl Iterator<Item = &'a TensorSpec> {
        self.groups.iter().map(|group| group.spec)
    }

    /// The sum of `per_group` over all tensors that `include` accepts.
    pub fn sum(&self, per_group: &[f64], include: impl Fn(&TensorSpec) -> bool) -> f64 {
        let mut sum = 0.0;
        for (group, value) in self.groups.iter().zip(per_group) {
            if include(group.spec) {
                sum += group.count as f64 * value;
            }
        }
        sum
    }

    /// The sum of `per_group` over the tensors of one layer, for the layer in which it is largest.
    pub fn largest_layer(&self, per_group: &[f64]) -> f64 {
        let layer_sum = |groups: &Vec<usize>| groups.iter().map(|&group| per_group[group]).sum();
        self.distinct_layers.iter().map(layer_sum).fold(0.0, f64::max)
    }

    /// Divides the model's bytes among the components for the weights, the embeddings and the head.
    pub fn weight_entries(&self, bytes_per_group: &[f64]) -> [Entry; 3] {
        [
            (Component::Weights, self.sum(bytes_per_group, |spec| !is_table(spec))),
            (Component::Embeddings, self.sum(bytes_per_group, |spec| is_table(spec) && spec.slot != Slot::Head)),
            (Component::Head, self.sum(bytes_per_group, |spec| spec.slot == Slot::Head)),
        ]
    }

    /// How far the memory in use rises, while the model is loaded, above what the loaded model takes.
    ///
    /// Loading a tensor leaves `kept_per_group` bytes, and needs `temporary_per_group` more for a moment. Tensors are
    /// loaded in order, so a tensor's temporary bytes can use the room that the later tensors will take.
    pub fn loading_overshoot(&self, kept_per_group: &[f64], temporary_per_group: &[f64]) -> f64 {
        let largest_temporary = temporary_per_group.iter().copied().fold(0.0, f64::max);
        let mut loaded_later = 0.0;
        let mut overshoot = 0.0f64;
        for &group in self.group_of_tensor.iter().rev() {
            // No earlier tensor can raise the result any further.
            if largest_temporary - loaded_later <= overshoot {
                break;
            }
            overshoot = overshoot.max(temporary_per_group[group] - loaded_later);
            loaded_later += kept_per_group[group];
        }
        overshoot
    }

    /// The number of values that generation caches for `sequences` sequences of `context` tokens each.
    pub fn cached_values(&self, sequences: usize, context: usize) -> f64 {
        let mut per_sequence = 0.0;
        for layer in self.outline.layers() {
            let tokens = layer.window.map_or(context, |window| window.min(context));
            per_sequence += layer.cached as f64 * tokens as f64 + layer.state as f64;
        }
        sequences as f64 * per_sequence
    }
}

/// Whether the tensor is a matrix that has a row for each token of the vocabulary.
pub(crate) fn is_table(spec: &TensorSpec) -> bool {
    spec.slot.is_table()
}
