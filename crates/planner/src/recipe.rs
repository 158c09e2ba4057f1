//! What the trainer builds from a plan.

use tightfit_model::{Architecture, Storage, TensorSpec};
use tightfit_transformer::{AdapterRoom, Capacity};

use crate::census::{Adapted, Census};
use crate::error::refuse;
use crate::ledger::Case;
use crate::targets::Targets;
use crate::{Error, Job, Plan, Runtime, Tactics, Task};

/// The parts of a run, in the sizes that its plan counted.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Recipe<'a> {
    pub job: Job,
    pub tactics: Tactics,
    pub storage: Storage,
    /// The weights that get adapters, in the model's order, each with its rank and alpha.
    pub adapted: Vec<(&'a TensorSpec, usize, f64)>,
    /// The weights that are trained themselves.
    pub trained: &'a [TensorSpec],
    /// Its context is the prefix that all rows share.
    pub training: Capacity,
    pub evaluation: Option<Capacity>,
    pub generation: Option<Capacity>,
}

impl<'a> Recipe<'a> {
    /// `plan` is one for this model.
    pub fn new(plan: &Plan, architecture: &'a Architecture) -> Result<Self, Error> {
        let (job, census) = (&plan.job, &Census::new(architecture.as_ref()));
        if (job.runtime, job.task) != (Runtime::Tightfit, Task::Train) {
            return refuse("runtime", "must be tightfit, and the plan one for training");
        }
        job.validate(architecture)?;
        let (mut specs, mut adapted) = (Vec::new(), Adapted::default());
        if job.has_adapters() {
            let targets = Targets::new(job, census.outline)?;
            let sized = |spec| {
                (spec, targets.own_rank(spec).unwrap_or(job.rank), targets.own_alpha(spec).unwrap_or(job.alpha()))
            };
            specs = architecture.tensors().iter().filter(|spec| targets.has(spec)).map(sized).collect();
            adapted = census.adapted(job)?;
        }
        let &Plan { tactics, shape, evaluation_shape: evaluation, generation_shape: generation, .. } = plan;
        let case = Case {
            census,
            job,
            adapted: &adapted,
            loaded: AdapterRoom::default(),
            tactics,
            shape,
            evaluation,
            generation,
            predates_ampere: false,
        };
        Ok(Self {
            job: job.clone(),
            tactics,
            storage: job.storage(architecture)?,
            adapted: specs,
            trained: if job.trains_weights() { architecture.tensors() } else { &[] },
            training: case.training_capacity(),
            evaluation: evaluation.map(|shape| case.capacity(shape)),
            generation: generation.map(|shape| case.capacity(shape)),
        })
    }
}
