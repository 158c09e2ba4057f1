//! Summing footprints into phases.

use tightfit_lora::Adapter;
use tightfit_model::{Architecture, CheckpointWriter, Slot, Slots, Tensor, TensorSpec};
use tightfit_quant_core::ndarray::Array2;
use tightfit_transformer::{Batch, Capacity};

use crate::workload::FullRows;
use crate::{Ceiling, Component, Error, Job, Phase, PhasePlan, Plan, Recipe, Verdict, Workload, remedy};

/// Bounds what describes one tensor: its name and shape in file headers, the architecture and the optimizer.
const DESCRIPTION_BYTES: usize = 1024;
/// Bounds file buffers and the thread pool's queues.
const FIXED_BYTES: usize = 64 << 10;

/// Plans jobs for one model under one ceiling.
pub struct Planner<'a> {
    pub(crate) architecture: &'a Architecture,
    ceiling: Ceiling,
    workload: &'a dyn Workload,
    extras: Vec<(Option<Phase>, Component)>,
}

type Bytes = (&'static str, usize);

impl<'a> Planner<'a> {
    /// Plans the heap of a run whose rows are all of full length.
    pub fn new(architecture: &'a Architecture, ceiling: Ceiling) -> Self {
        Self { architecture, ceiling, workload: &FullRows, extras: Vec::new() }
    }

    /// Plans for real data instead.
    pub fn with_workload(self, workload: &'a dyn Workload) -> Self {
        Self { workload, ..self }
    }

    /// Adds memory that the caller holds, such as a tokenizer's, in one phase or, with `None`, in all.
    pub fn with_component(mut self, name: &str, bytes: usize, phase: Option<Phase>) -> Self {
        self.extras.push((phase, Component { name: name.into(), bytes }));
        self
    }

    /// Plans a job, choosing the method if it is `auto`.
    pub fn plan(&self, job: &Job) -> Result<Plan, Error> {
        let mut plan = self.choose(job)?;
        if plan.verdict != Verdict::Fits {
            plan.remedies = remedy::find(self, job, &plan);
        }
        Ok(plan)
    }

    /// The plan on the most accurate base that fits, or else on the last.
    pub(crate) fn choose(&self, job: &Job) -> Result<Plan, Error> {
        job.validate(self.architecture)?;
        let mut chosen = None;
        for quant in job.bases(self.architecture)? {
            let plan = self.count(Recipe::new(job, quant, self.architecture, self.workload)?)?;
            if chosen.insert(plan).verdict != Verdict::WontFit {
                break;
            }
        }
        Ok(chosen.expect("every method has a base"))
    }

    fn count(&self, recipe: Recipe) -> Result<Plan, Error> {
        let (base, trained) = (self.base(&recipe)?, trained(&recipe)?);
        let packing = self
            .architecture
            .tensors()
            .iter()
            .try_fold(0, |most, spec| recipe.storage.working_bytes(spec).map(|bytes| bytes.max(most)))?;
        let mut phases = vec![
            self.phase(Phase::Prepare, &[]),
            self.phase(Phase::Load, &[&base, &[("scratch", packing)]]),
            self.phase(Phase::Step, &[&base, &trained, &self.passes(recipe.training)?]),
        ];
        if let Some(capacity) = recipe.evaluation {
            phases.push(self.phase(Phase::Evaluate, &[&base, &trained, &self.passes(capacity)?]));
        }
        let writing = if recipe.trained.is_empty() { 0 } else { CheckpointWriter::WORKING_BYTES };
        phases.push(self.phase(Phase::Save, &[&base, &trained, &[("scratch", writing)]]));

        let (precision, trainable_params) = (recipe.job.optimizer.precision(), recipe.trainable().sum());
        let packed: usize = recipe.trainable().filter(|&len| precision.formats(len)[0].bits() < 32).sum();
        Ok(Plan {
            params: self.architecture.parameters(),
            trainable_params,
            packed_moments_share: packed as f64 / trainable_params as f64,
            verdict: self.ceiling.judge(phases.iter().map(PhasePlan::bytes).max().unwrap_or(0)),
            ceiling: self.ceiling.clone(),
            remedies: Vec::new(),
            phases,
            recipe,
        })
    }

    fn phase(&self, phase: Phase, groups: &[&[Bytes]]) -> PhasePlan {
        let own = groups.iter().copied().flatten().map(|&(name, bytes)| Component { name: name.into(), bytes });
        let extras = self.extras.iter().filter(|(when, _)| when.is_none_or(|when| when == phase));
        let components = own.chain(extras.map(|(_, component)| component.clone()));
        PhasePlan { phase, components: components.filter(|component| component.bytes > 0).collect() }
    }

    /// What is there from loading on.
    fn base(&self, recipe: &Recipe) -> Result<[Bytes; 4], Error> {
        let architecture = self.architecture;
        let sum = |has: fn(Slot) -> bool| -> Result<usize, tightfit_model::Error> {
            architecture.tensors().iter().filter(|spec| has(spec.slot)).map(|spec| recipe.storage.footprint(spec)).sum()
        };
        let containers = Slots::<Tensor>::footprint(architecture)
            + Slots::<Adapter>::footprint(architecture)
            + Slots::<tightfit_lora::Gradients>::footprint(architecture)
            + Slots::<Array2<f32>>::footprint(architecture);
        let descriptions = DESCRIPTION_BYTES * (architecture.tensors().len() + recipe.trainable().count());
        Ok([
            ("weights", sum(|slot| !matches!(slot, Slot::Embedding | Slot::Head))?),
            ("embeddings", sum(|slot| slot == Slot::Embedding)?),
            ("head", sum(|slot| slot == Slot::Head)?),
            ("bookkeeping", containers + descriptions + FIXED_BYTES),
        ])
    }

    fn passes(&self, capacity: Capacity) -> Result<[Bytes; 3], Error> {
        let footprint = capacity.footprint(self.architecture.dimensions())?;
        let scratch = footprint.scratch + Batch::footprint(capacity.tokens());
        Ok([("activations", footprint.activations), ("logits", footprint.logits), ("scratch", scratch)])
    }
}

/// What training adds for good.
fn trained(recipe: &Recipe) -> Result<[Bytes; 3], Error> {
    let footprint = |spec: &TensorSpec| Adapter::footprint(spec.shape[1], spec.shape[0], recipe.job.rank);
    let adapters = recipe.adapted.iter().map(footprint).sum::<Result<usize, _>>()?;
    let moments =
        recipe.trainable().map(|len| recipe.job.optimizer.precision().footprint(len)).sum::<Result<usize, _>>()?;
    Ok([
        ("adapters", adapters),
        ("gradients", size_of::<f32>() * recipe.trainable().sum::<usize>()),
        ("optimizer", moments),
    ])
}
