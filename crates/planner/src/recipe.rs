//! What the trainer builds from a plan.

use tightfit_model::Architecture;
use tightfit_model::internal::{Storage, TensorSpec};
use tightfit_transformer::internal::Capacity;

use crate::error::refuse;
use crate::model::{AdapterLayout, ModelSummary, Targets};
use crate::scenario::Scenario;
use crate::{Error, Job, Plan, Runtime, Tactics, Task, native};

/// The parts of a training run, in the sizes that its plan counted.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Recipe<'a> {
    /// The job, with every choice made.
    pub job: Job,
    /// What the run does to save memory.
    pub tactics: Tactics,
    /// The formats that the weights take in memory.
    pub storage: Storage,
    /// The weights that get adapters, in the order of their slots, each with its adapter's rank and alpha.
    pub adapted: Vec<(&'a TensorSpec, usize, f64)>,
    /// The weights that are trained themselves: all of them in full fine-tuning, and otherwise none.
    pub trained: &'a [TensorSpec],
    /// The room for a training step. Its context is the prefix that all rows share.
    pub training: Capacity,
    /// The room for evaluation, if the run has evaluation data.
    pub evaluation: Option<Capacity>,
    /// The room for generation, if the run measures accuracy.
    pub generation: Option<Capacity>,
}

impl<'a> Recipe<'a> {
    /// Reads the recipe from `plan`, which must have been made for `architecture`.
    ///
    /// # Errors
    ///
    /// Fails if the plan is not for training in tightfit, or if its job is not [valid](Job::validate) for this model.
    pub fn new(plan: &Plan, architecture: &'a Architecture) -> Result<Self, Error> {
        let job = &plan.job;
        if job.runtime != Runtime::Tightfit || job.task != Task::Train {
            return refuse("runtime", "must be tightfit, and the plan must be one for training");
        }
        job.validate(architecture)?;

        let model = ModelSummary::new(architecture.as_ref());
        let mut adapted = Vec::new();
        let mut layout = AdapterLayout::default();
        if job.has_adapters() {
            let targets = Targets::new(job, model.outline)?;
            for spec in architecture.adaptable().into_iter().filter(|spec| targets.contains(spec)) {
                let rank = targets.pattern_rank(spec).unwrap_or(job.rank);
                let alpha = targets.pattern_alpha(spec).unwrap_or(job.alpha());
                adapted.push((spec, rank, alpha));
            }
            layout = AdapterLayout::new(&model, job)?;
        }

        let scenario = &Scenario::of_plan(plan, &model, &layout);
        Ok(Self {
            job: job.clone(),
            tactics: plan.tactics,
            storage: job.storage(architecture)?,
            adapted,
            trained: if job.trains_weights() { architecture.tensors() } else { &[] },
            training: native::training_capacity(scenario),
            evaluation: plan.evaluation_shape.map(|shape| native::forward_capacity(scenario, shape)),
            generation: plan.generation_shape.map(|shape| native::forward_capacity(scenario, shape)),
        })
    }
}
