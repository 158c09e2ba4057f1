//! A model's tensors by kind, so that a count costs the same at any depth, and those of them that a job adapts.

use std::collections::{BTreeMap, BTreeSet};

use tightfit_model::{Outline, TensorSpec};

use crate::targets::Targets;
use crate::{Error, Job, Method};

/// How far back to look for a tensor's kind. A layer has fewer tensors than this.
const RECENT: usize = 64;

/// Tensors that take the same memory.
pub(crate) struct Kind<'a> {
    pub spec: &'a TensorSpec,
    pub count: usize,
}

pub(crate) struct Census<'a> {
    pub outline: &'a Outline,
    pub kinds: Vec<Kind<'a>>,
    /// Each tensor's index in `kinds`.
    kind_of: Vec<usize>,
    /// The kinds in each different sort of layer.
    layers: BTreeSet<Vec<usize>>,
}

impl<'a> Census<'a> {
    pub fn new(outline: &'a Outline) -> Self {
        let (mut kinds, mut kind_of) = (Vec::<Kind<'_>>::new(), Vec::new());
        let mut layers = vec![Vec::new(); outline.layers().len()];
        for spec in outline.tensors() {
            let mut recent = (0..kinds.len()).rev().take(RECENT);
            let index = recent.find(|&index| kinds[index].spec.is_like(spec)).unwrap_or_else(|| {
                kinds.push(Kind { spec, count: 0 });
                kinds.len() - 1
            });
            kinds[index].count += 1;
            kind_of.push(index);
            if let Some(layer) = spec.layer() {
                layers[layer].push(index);
            }
        }
        Self { outline, kinds, kind_of, layers: layers.into_iter().collect() }
    }

    /// The sum over all tensors of something that is given for each kind.
    pub fn sum(&self, each: &[f64], has: impl Fn(&TensorSpec) -> bool) -> f64 {
        self.kinds
            .iter()
            .zip(each)
            .filter(|(kind, _)| has(kind.spec))
            .map(|(kind, each)| kind.count as f64 * each)
            .sum()
    }

    /// How far loading rises above its end. Tensors load in order, so what `passes` through one can use the room of
    /// what `stays` of the later ones.
    pub fn overshoot(&self, stays: &[f64], passes: &[f64]) -> f64 {
        let (most, mut later, mut overshoot) = (passes.iter().copied().fold(0.0, f64::max), 0.0, 0.0f64);
        for &kind in self.kind_of.iter().rev() {
            if most - later <= overshoot {
                break;
            }
            overshoot = overshoot.max(passes[kind] - later);
            later += stays[kind];
        }
        overshoot
    }

    /// [`Self::sum`] over the layer in which it is largest.
    pub fn largest_layer(&self, each: &[f64]) -> f64 {
        self.layers.iter().map(|kinds| kinds.iter().map(|&kind| each[kind]).sum()).fold(0.0, f64::max)
    }

    /// What the job's adapters come to.
    pub fn adapted(&self, job: &Job) -> Result<Adapted, Error> {
        let (targets, layers) = (Targets::new(job, self.outline)?, self.outline.layers().len());
        let mut adapted = Adapted { counts: BTreeMap::new(), layers: vec![Widths::default(); layers] };
        for (spec, &kind) in self.outline.tensors().iter().zip(&self.kind_of).filter(|(spec, _)| targets.has(spec)) {
            let own_rank = targets.own_rank(spec);
            *adapted.counts.entry((kind, own_rank)).or_default() += 1;
            if let Some(layer) = spec.layer() {
                let (widths, (rows, inputs), (count, active)) =
                    (&mut adapted.layers[layer], spec.matrix_shape(), spec.experts());
                widths.adapters += active;
                widths.with_own_rank += active * usize::from(own_rank.is_some());
                widths.own_ranks += active * own_rank.unwrap_or(0);
                widths.inputs += active * inputs;
                widths.outputs += active * (rows / count);
            }
        }
        adapted.layers.drain(..adapted.layers.iter().take_while(|widths| widths.adapters == 0).count());
        Ok(adapted)
    }

    /// The layers that the backward pass goes through.
    pub fn depth(&self, job: &Job, adapted: &Adapted) -> usize {
        if job.trains_weights() { self.outline.layers().len() } else { adapted.layers.len() }
    }

    /// Each length of trainable tensor, and how many have it.
    pub fn trainable(&self, job: &Job, adapted: &Adapted) -> Vec<(usize, usize)> {
        if job.trains_weights() {
            return self.kinds.iter().map(|kind| (kind.spec.parameters(), kind.count)).collect();
        }
        let mut tensors = Vec::new();
        for (&(kind, own_rank), &count) in &adapted.counts {
            let (spec, rank) = (self.kinds[kind].spec, own_rank.unwrap_or(job.rank));
            let matrices = spec.adapter_sides.into_iter().flatten().map(|side| side.saturating_mul(rank));
            let magnitudes = (job.method == Method::Dora).then(|| spec.matrix_shape().0);
            tensors.extend(matrices.chain(magnitudes).map(|len| (len, count)));
        }
        tensors
    }
}

/// The adapters that a token meets in one layer, and the sums of their sides.
#[derive(Clone, Copy, Default)]
pub(crate) struct Widths {
    pub adapters: usize,
    pub inputs: usize,
    pub outputs: usize,
    with_own_rank: usize,
    own_ranks: usize,
}

impl Widths {
    /// The sum of their ranks, if the job's is `rank`.
    pub fn ranks(&self, rank: usize) -> usize {
        (self.adapters - self.with_own_rank) * rank + self.own_ranks
    }
}

#[derive(Default)]
pub(crate) struct Adapted {
    /// How many tensors of each kind have an adapter, by its rank where that is not the job's.
    pub counts: BTreeMap<(usize, Option<usize>), usize>,
    /// From the lowest layer that has an adapter to the last.
    pub layers: Vec<Widths>,
}
