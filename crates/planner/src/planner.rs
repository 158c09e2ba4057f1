//! From a job to its plan: choosing the base and the tactics, and adding up the phases.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use tightfit_model::Outline;
use tightfit_transformer::{AdapterRoom, Adapters};

use crate::census::{Adapted, Census};
use crate::ledger::{Case, Ledger, total};
use crate::tactics::{Ladder, Rung};
use crate::workload::Rows;
use crate::{Ceiling, Components, Error, Job, Method, Phase, PhasePlan, Plan, Quant, Runtime, Task, Workload};

const EXABYTE: f64 = 1e18;

/// Memory that the caller holds.
#[derive(Clone)]
struct Extra<'a> {
    name: String,
    phase: Option<Phase>,
    bytes: Rc<dyn Fn(&Outline) -> usize + 'a>,
}

type Selection = (Option<usize>, Vec<String>, Vec<(String, usize)>);

/// Plans jobs for one model under one ceiling.
pub struct Planner<'a> {
    pub(crate) census: Census<'a>,
    pub(crate) rows: Rows<'a>,
    ceiling: Ceiling,
    stored: Option<Quant>,
    extras: Vec<Extra<'a>>,
    loaded: AdapterRoom,
    adapted: RefCell<BTreeMap<Selection, Rc<Adapted>>>,
}

/// A job on one base, before its tactics are chosen.
struct Candidate<'a> {
    planner: &'a Planner<'a>,
    rows: &'a Rows<'a>,
    job: Job,
    adapted: Rc<Adapted>,
}

impl<'a> Planner<'a> {
    /// Plans the tensors of a run whose rows are all of full length.
    pub fn new(model: &'a impl AsRef<Outline>, ceiling: Ceiling) -> Self {
        let outline = model.as_ref();
        Self {
            census: Census::new(outline),
            rows: Rows::default(),
            ceiling,
            stored: outline.quantization().map(|scheme| scheme.code().into()),
            extras: Vec::new(),
            loaded: AdapterRoom::default(),
            adapted: RefCell::default(),
        }
    }

    /// Plans for real data instead.
    pub fn with_workload(self, workload: &'a dyn Workload) -> Self {
        Self { rows: Rows::of(workload), ..self }
    }

    /// Adds memory that the caller holds, such as a tokenizer's, in one phase or, with `None`, in all.
    ///
    /// It always counts. [`Phase::Step`] stands for the loss, the backward pass and the update, and each of those for
    /// the step. Any other phase that the job lacks is added, with what the job holds between its passes.
    pub fn with_component(self, name: &str, bytes: usize, phase: Option<Phase>) -> Self {
        self.with_component_of(name, move |_| bytes, phase)
    }

    /// The same for memory that depends on the model, which a remedy may exchange.
    pub fn with_component_of(
        mut self,
        name: &str,
        bytes: impl Fn(&Outline) -> usize + 'a,
        phase: Option<Phase>,
    ) -> Self {
        self.extras.push(Extra { name: name.into(), phase, bytes: Rc::new(bytes) });
        self
    }

    /// Makes room in the passes for adapters that were trained before. Their own bytes are the caller's.
    #[doc(hidden)]
    pub fn with_room_for(self, adapters: &Adapters) -> Self {
        Self { loaded: AdapterRoom::of(adapters), ..self }
    }

    /// The same planner for another model.
    pub(crate) fn for_model<'b>(&'b self, outline: &'b Outline) -> Planner<'b> {
        Planner { extras: self.extras.clone(), ..Planner::new(outline, self.ceiling.clone()) }
    }

    /// Plans a job, with its alternatives, remedies and limits.
    pub fn plan(&self, job: &Job) -> Result<Plan, Error> {
        let mut plan = self.plan_alone(job)?;
        self.advise(job, &mut plan);
        Ok(plan)
    }

    /// Plans a job, leaving out everything from [`Plan::methods`] on.
    pub fn plan_alone(&self, job: &Job) -> Result<Plan, Error> {
        let (mut candidates, mut passed_over) = (self.candidates(job)?, Vec::new());
        let (may_choose, mut chosen) = (candidates.len() > 1, candidates.pop().expect("every method has a base"));
        for candidate in candidates {
            // A model that has to be streamed would be read from disk at every step, and a smaller one reads faster.
            let least = candidate.ladder().with_resident_layers().smallest(|rung| candidate.need(rung))?.1;
            if least <= self.ceiling.bytes {
                chosen = candidate;
                break;
            }
            let name = if candidate.job.is_quantized() { "an INT8" } else { "a float" };
            passed_over.push(format!("{name} base needs {:.0} MB", least as f64 / 1e6));
        }
        let mut plan = chosen.plan(chosen.climb()?)?;
        plan.choice = match (may_choose, &passed_over[..]) {
            (true, []) => Some("the float base fits".into()),
            (true, _) => Some(format!("to keep its layers in memory {}, which is too much", passed_over.join(" and "))),
            _ if job.method == Method::Auto && plan.job.method == Method::Full => Some("adapters need shapes".into()),
            _ if job.method == Method::Auto && self.stored.is_some() => Some("the model is stored quantized".into()),
            _ => None,
        };
        Ok(plan)
    }

    /// Whether the job is valid and can be run under the ceiling. Much cheaper than its plan.
    pub(crate) fn fits(&self, job: &Job) -> bool {
        let least = |last: Candidate<'_>| last.ladder().smallest(|rung| last.need(rung)).ok();
        let last = self.candidates(job).ok().and_then(|mut candidates| candidates.pop());
        last.and_then(least).is_some_and(|(_, least)| least <= self.ceiling.bytes)
    }

    pub(crate) fn is_valid(&self, job: &Job) -> bool {
        self.candidates(job).is_ok()
    }

    fn candidates(&self, job: &Job) -> Result<Vec<Candidate<'_>>, Error> {
        let outline = self.census.outline;
        let has_shapes = || self.census.kinds.iter().any(|kind| kind.spec.adapter_sides.is_some());
        if job.method == Method::Auto && job.task == Task::Train && !has_shapes() {
            return self.candidates(&Job { method: Method::Full, ..job.clone() });
        }
        job.validate_options(outline, self.stored)?;
        job.validate_card(&self.ceiling)?;
        let adapted = if job.has_adapters() { self.adapted(job)? } else { Rc::default() };
        let candidate = |quant| Candidate {
            planner: self,
            rows: &self.rows,
            job: job.resolved(quant, outline, &self.ceiling),
            adapted: adapted.clone(),
        };
        Ok(job.bases(self.stored)?.into_iter().map(candidate).collect())
    }

    fn adapted(&self, job: &Job) -> Result<Rc<Adapted>, Error> {
        let (mut known, key) = (self.adapted.borrow_mut(), (job.layers, job.targets.clone(), job.rank_pattern.clone()));
        if !known.contains_key(&key) {
            known.insert(key.clone(), self.census.adapted(job)?.into());
        }
        Ok(known[&key].clone())
    }

    fn extras(&self, phase: Phase) -> impl Iterator<Item = (&str, usize)> {
        let extras = self.extras.iter().filter(move |extra| extra.phase.is_none_or(|when| when.overlaps(phase)));
        extras.map(|extra| (extra.name.as_str(), (extra.bytes)(self.census.outline)))
    }

    /// The case's ledger, with every phase in which the caller holds memory.
    fn ledger(&self, case: &Case<'_>) -> Result<Ledger, Error> {
        let mut ledger = case.ledger()?;
        self.extras.iter().filter_map(|extra| extra.phase).for_each(|phase| ledger.include(phase));
        Ok(ledger)
    }
}

fn checked(bytes: f64) -> Result<usize, Error> {
    if bytes <= EXABYTE.min(usize::MAX as f64) { Ok(bytes.ceil() as usize) } else { Err(Error::TooLarge) }
}

impl Candidate<'_> {
    fn ladder(&self) -> Ladder {
        let census = &self.planner.census;
        let depth = census.outline.dimensions().map(|_| census.depth(&self.job, &self.adapted));
        Ladder::new(&self.job, depth, self.rows.micro_batch(&self.job))
    }

    fn climb(&self) -> Result<Rung, Error> {
        let mut limit = self.planner.ceiling.bytes;
        // A plan for full rows is an upper bound, so shorter ones may not spend more than it on speed.
        if self.rows.are_real() {
            let full_rows = Rows::default();
            let bound = Candidate { rows: &full_rows, job: self.job.clone(), adapted: self.adapted.clone(), ..*self };
            if let Some(rung) = bound.climb().ok().filter(|&rung| rung != bound.ladder().fastest()) {
                limit = limit.min(bound.need(rung)?);
            }
        }
        self.ladder().climb(limit, |rung| self.need(rung))
    }

    fn with_case<T>(&self, (tactics, rows): Rung, work: impl FnOnce(Case<'_>) -> Result<T, Error>) -> Result<T, Error> {
        let (job, Planner { census, loaded, .. }) =
            (&Job { micro_batch: Some(rows), ..self.job.clone() }, self.planner);
        let (shape, model) = (self.rows.shape(census.outline, job, rows), census.outline);
        let (evaluation, generation) = (self.rows.evaluation(model, job), self.rows.generation(model, job));
        let predates_ampere = self.planner.ceiling.predates_ampere;
        work(Case {
            census,
            job,
            adapted: &self.adapted,
            loaded: *loaded,
            tactics,
            shape,
            evaluation,
            generation,
            predates_ampere,
        })
    }

    /// The peak and the reserve.
    fn need(&self, rung: Rung) -> Result<usize, Error> {
        let ledger = |case: Case<'_>| checked(case.trainable_params()).and_then(|_| self.planner.ledger(&case));
        let Ledger { phases, reserve, .. } = self.with_case(rung, ledger)?;
        let extras = |phase| self.planner.extras(phase).map(|(_, bytes)| bytes as f64).sum::<f64>();
        checked(phases.iter().map(|(phase, entries)| total(entries) + extras(*phase)).fold(0.0, f64::max) + reserve)
    }

    fn plan(&self, rung: Rung) -> Result<Plan, Error> {
        let verdict = self.planner.ceiling.judge(self.need(rung)?);
        self.with_case(rung, |case| {
            let ledger = self.planner.ledger(&case)?;
            let outline = case.census.outline;
            let mut phases = Vec::new();
            for (phase, entries) in ledger.phases {
                let mut components = Components::default();
                let own = entries.into_iter().map(|(name, bytes)| (name, bytes.ceil() as usize));
                own.chain(self.planner.extras(phase)).for_each(|(name, bytes)| components.add(name, bytes));
                phases.push(PhasePlan { phase, bytes: components.iter().map(|(_, bytes)| bytes).sum(), components });
            }
            let peak = phases.iter().rev().max_by_key(|phase| phase.bytes).expect("a plan has phases").clone();

            let (tensors, optimizer) = (case.census.trainable(case.job, case.adapted), case.job.optimizer());
            let count = |has: &dyn Fn(usize) -> bool| -> usize {
                tensors.iter().filter(|(len, _)| has(*len)).map(|(len, count)| len * count).sum()
            };
            let is_packed = |len| optimizer.precision().formats(len)[0].bits() < 32;
            let trainable_params = count(&|_| true);
            Ok(Plan {
                params: outline.parameters(),
                trainable_params,
                packed_moments_share: count(&is_packed) as f64 / trainable_params.max(1) as f64,
                approximate: outline.is_approximate(),
                job: case.job.clone(),
                choice: None,
                base_format: case.base_format()?,
                tactics: case.tactics,
                shape: case.shape,
                evaluation_shape: case.evaluation,
                generation_shape: case.generation,
                peak_bytes: peak.bytes,
                peak_phase: peak.phase,
                components: peak.components,
                phases,
                reserve_bytes: checked(ledger.reserve)?,
                ceiling: self.planner.ceiling.clone(),
                verdict,
                cannot_run: if case.job.runtime == Runtime::Tightfit {
                    outline.obstacle().map(String::from)
                } else {
                    None
                },
                assumptions: case.assumptions()?,
                notes: notes(case.job, outline),
                methods: Vec::new(),
                saving_against_full: None,
                remedies: Vec::new(),
                smallest_set: None,
                largest_micro_batch: None,
                largest_seq_len: None,
            })
        })
    }
}

fn notes(job: &Job, outline: &Outline) -> Vec<String> {
    let mut notes = outline.notes().to_vec();
    match (job.runtime, outline.obstacle()) {
        (Runtime::Tightfit, Some(_)) => {
            notes.push("tightfit can plan this model but not run it, so the plan is unmeasured.".into());
        }
        (Runtime::Mlx, _) => notes.push("MLX plans are unverified: none has been compared with a run.".into()),
        _ => {}
    }
    if let Some(limit) = outline.max_positions().filter(|&limit| job.seq_len > limit) {
        notes.push(format!("The model was made for at most {limit} tokens."));
    }
    notes
}
