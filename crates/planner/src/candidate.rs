//! Planning a job on one base: choosing its tactics and its micro-batch, and filling in the plan.

use std::sync::Arc;

use tightfit_model::Outline;

use crate::gpu::Amounts;
use crate::model::AdapterLayout;
use crate::scenario::{Scenario, backward_layers};
use crate::strategy::{Strategy, StrategySpace, largest_where};
use crate::workload::DataSizes;
use crate::{Error, GpuPlan, Job, MemoryKind, PhasePlan, Plan, Planner, Runtime, Task};

/// A job that does not train may grow to this many bytes, or to twice its size, to generate several answers at once.
const BYTES_FOR_SEQUENCES: usize = 1 << 30;

/// A valid job on one base, whose tactics and micro-batch are still to be chosen.
#[derive(Clone)]
pub(crate) struct Candidate<'a> {
    pub planner: &'a Planner<'a>,
    pub data: &'a DataSizes<'a>,
    pub job: Job,
    pub adapters: Arc<AdapterLayout>,
    /// The most tokens that a prompt and its answer may have when training measures accuracy. With 0, it measures none.
    pub longest_answered: usize,
    /// Whether the layers stay in memory even where streaming them would be faster than the other ways to fit.
    pub keeps_layers_resident: bool,
}

impl Candidate<'_> {
    /// The least memory that the job can run in.
    pub fn least_bytes(&self) -> Result<usize, Error> {
        self.without_accuracy().least_bytes_in(self.strategies())
    }

    /// The least memory that the job can run in without streaming its layers, unless the job asks for that.
    pub fn least_bytes_with_resident_layers(&self) -> Result<usize, Error> {
        self.with_affordable_accuracy()?.least_bytes_in(self.strategies().with_resident_layers())
    }

    fn least_bytes_in(&self, strategies: StrategySpace) -> Result<usize, Error> {
        strategies.least_bytes(|strategy| Ok(self.least_needs(strategy)?.joined(self.planner.limits())))
    }

    fn without_accuracy(&self) -> Self {
        Self { longest_answered: 0, ..self.clone() }
    }

    /// The candidate with no more generation than there is memory for. A run that could train is not refused because it
    /// could not also measure accuracy, which takes a cache of keys and values for every layer.
    fn with_affordable_accuracy(&self) -> Result<Self, Error> {
        if self.job.task != Task::Train {
            return Ok(self.clone());
        }
        // Keeping the layers in memory is not worth the loss of accuracy.
        let free = Self { keeps_layers_resident: false, ..self.clone() };
        let least_bytes = free.least_bytes_in(free.strategies())?;
        if least_bytes <= self.planner.ceiling.bytes || least_bytes == free.least_bytes()? {
            return Ok(self.clone());
        }
        let without = self.without_accuracy();
        if self.data.is_real() {
            return Ok(without);
        }
        // No rows are known, so the plan covers those that can be answered in the memory that training takes anyway.
        let strategy = without.choose_strategy()?;
        let limits = without.needs(strategy)?;
        let up_to = |longest_answered| Self { longest_answered, ..self.clone() };
        let fits = |tokens| up_to(tokens).needs(strategy).is_ok_and(|needs| needs.is_within(limits));
        Ok(up_to(largest_where(0, self.job.seq_len, fits).unwrap_or(0)))
    }

    /// The plan for the fastest strategy that fits, or for the smallest if none does. It holds no advice yet.
    pub fn plan(&self) -> Result<Plan, Error> {
        self.with_affordable_accuracy()?.plan_as_it_is()
    }

    fn plan_as_it_is(&self) -> Result<Plan, Error> {
        let strategy = self.choose_strategy()?;
        let sequences = self.choose_sequences(strategy)?;
        let mut job = self.job_with(strategy);
        if job.task == Task::Inference {
            job.batch_size = Some(sequences);
            job.micro_batch = Some(sequences);
        }
        let scenario = self.scenario(&job, strategy, sequences);
        let account = self.planner.account(&scenario, job.limited_memory())?;
        let phases = account.phases()?;
        let peak = peak_of(&phases);
        let mut verdict = self.planner.ceiling.judge(account.needed_bytes()?);
        let mut gpu_bytes = 0;
        let mut gpu = None;
        if job.on_gpu {
            let peak = peak_of(&self.planner.account(&scenario, MemoryKind::Device)?.phases()?);
            let memory = self.planner.gpu.clone();
            let on_gpu = memory.ceiling.judge(peak.bytes);
            verdict = verdict.max(on_gpu);
            gpu_bytes = peak.bytes;
            gpu = Some(GpuPlan { memory, components: peak.components, verdict: on_gpu });
        }

        let precision = job.optimizer().precision();
        let mut trainable_params = 0;
        let mut params_with_packed_moments = 0;
        for tensors in scenario.trained_tensors() {
            trainable_params += tensors.len * tensors.count;
            let [first_moment, _] = precision.formats(tensors.len);
            if first_moment.bits() < 32 {
                params_with_packed_moments += tensors.len * tensors.count;
            }
        }

        let outline = self.planner.model.outline;
        let obstacle = if job.runtime == Runtime::Tightfit { outline.obstacle() } else { None };
        Ok(Plan {
            params: outline.parameters(),
            trainable_params,
            packed_moments_share: params_with_packed_moments as f64 / trainable_params.max(1) as f64,
            approximate: outline.is_approximate(),
            job: job.clone(),
            choice: None,
            precision_choice: None,
            base_format: scenario.base_format()?,
            tactics: scenario.tactics,
            shape: scenario.shape,
            evaluation_shape: scenario.evaluation_shape,
            generation_shape: scenario.generation_shape,
            peak_bytes: peak.bytes,
            peak_phase: peak.phase,
            components: peak.components,
            phases,
            reserve_bytes: account.reserve_bytes()?,
            disk_bytes: 0,
            bytes_read_per_update: 0,
            ceiling: self.planner.ceiling.clone(),
            gpu_bytes,
            gpu,
            verdict,
            cannot_run: obstacle.map(String::from),
            assumptions: scenario.assumptions()?,
            notes: notes(&job, outline).into_iter().chain(self.note_on_accuracy()).collect(),
            methods: Vec::new(),
            saving_against_full: None,
            remedies: Vec::new(),
            smallest_set: None,
            largest_micro_batch: None,
            largest_seq_len: None,
        })
    }

    fn note_on_accuracy(&self) -> Option<String> {
        let tokens = self.longest_answered;
        (tokens < self.job.seq_len && !self.data.is_real()).then(|| {
            format!(
                "Measuring accuracy on rows of more than {tokens} tokens needs more memory than this. A run leaves it \
                 out if there is no room."
            )
        })
    }

    fn strategies(&self) -> StrategySpace {
        let model = &self.planner.model;
        let is_transformer = model.outline.dimensions().is_some();
        let depth = if is_transformer { Some(backward_layers(&self.job, model, &self.adapters)) } else { None };
        let mut space = StrategySpace::new(
            &self.job,
            depth,
            self.data.preferred_micro_batch(&self.job),
            self.data.update_rows(&self.job),
        );
        if self.planner.spares_disk && !self.job.on_gpu {
            space = space.without_inputs_on_disk();
        }
        if self.planner.repeats_prefix {
            space = space.repeating_prefix();
        }
        if self.keeps_layers_resident { space.with_resident_layers() } else { space }
    }

    fn choose_strategy(&self) -> Result<Strategy, Error> {
        let mut limits = self.planner.limits();
        // The plan for rows of full length is promised as an upper bound. If that plan has to save memory, a plan for
        // shorter rows must not spend more than it does on speed.
        if self.data.is_real() && self.job.task != Task::Inference {
            let full_rows = DataSizes::full_rows();
            let bound = Candidate { data: &full_rows, longest_answered: usize::MAX, ..self.clone() };
            if let Ok(bound) = bound.with_affordable_accuracy()
                && let Ok(strategy) = bound.choose_strategy()
                && strategy != bound.placements(bound.strategies().fastest())[0]
            {
                limits = limits.min(bound.needs(strategy)?);
            }
        }
        let joined = |strategy| Ok(self.least_needs(strategy)?.joined(limits));
        let strategy = self.strategies().fastest_within(limits.ram, joined)?;

        let most_ram = limits.ram.max(self.least_needs(strategy)?.ram);
        let fits = |&placed: &Strategy| self.needs(placed).is_ok_and(|needs| needs.ram <= most_ram);
        Ok(self.placements(strategy).into_iter().find(fits).expect("one needs the least"))
    }

    /// How many answers are generated at once. They take only the memory that `strategy` has left over.
    fn choose_sequences(&self, strategy: Strategy) -> Result<usize, Error> {
        let (fewest, most) = self.data.sequence_counts(&self.job).into_inner();
        if fewest == most {
            return Ok(fewest);
        }
        let needs = self.needs(strategy)?;
        // Measuring accuracy never raises the peak of a training run.
        let worthwhile =
            |bytes: usize| if self.job.task == Task::Train { bytes } else { BYTES_FOR_SEQUENCES.max(2 * bytes) };
        let limits = Amounts { ram: worthwhile(needs.ram), gpu: worthwhile(needs.gpu) }.min(self.planner.limits());
        let fits = |count| self.needs_with(strategy, count).is_ok_and(|needs| needs.is_within(limits));
        Ok(largest_where(fewest, most, fits).unwrap_or(fewest))
    }

    fn placements(&self, strategy: Strategy) -> Vec<Strategy> {
        strategy.placements(&self.job, self.planner.spares_disk)
    }

    /// The needs of the placement of `strategy` that takes the least RAM. All take the same on a GPU.
    fn least_needs(&self, strategy: Strategy) -> Result<Amounts, Error> {
        let mut least = Amounts { ram: usize::MAX, gpu: usize::MAX };
        for placed in self.placements(strategy) {
            least = least.min(self.needs(placed)?);
        }
        Ok(least)
    }

    /// The peak and the reserve of the job under `strategy`, in each memory that has a ceiling.
    fn needs(&self, strategy: Strategy) -> Result<Amounts, Error> {
        self.needs_with(strategy, *self.data.sequence_counts(&self.job).start())
    }

    fn needs_with(&self, strategy: Strategy, sequences: usize) -> Result<Amounts, Error> {
        let job = self.job_with(strategy);
        let scenario = self.scenario(&job, strategy, sequences);
        let needed_in = |memory| self.planner.account(&scenario, memory)?.needed_bytes();
        let gpu = if job.on_gpu { needed_in(MemoryKind::Device)? } else { 0 };
        Ok(Amounts { ram: needed_in(job.limited_memory())?, gpu })
    }

    fn job_with(&self, strategy: Strategy) -> Job {
        Job { micro_batch: Some(strategy.micro_batch), ..self.job.clone() }
    }

    /// `job` is what [`job_with`](Self::job_with) returns for `strategy`.
    fn scenario<'s>(&'s self, job: &'s Job, strategy: Strategy, sequences: usize) -> Scenario<'s> {
        let model = &self.planner.model;
        Scenario {
            model,
            job,
            adapters: &self.adapters,
            loaded_adapters: self.planner.loaded_adapters,
            tactics: strategy.tactics,
            shape: self.data.shape(model.outline, job, strategy),
            evaluation_shape: self.data.evaluation_shape(model.outline, job, strategy.tactics),
            generation_shape: self.data.generation_shape(model.outline, job, sequences, self.longest_answered),
            predates_ampere: self.planner.ceiling.predates_ampere,
        }
    }
}

/// The first of the phases that need the most.
fn peak_of(phases: &[PhasePlan]) -> PhasePlan {
    phases.iter().rev().max_by_key(|phase| phase.bytes).expect("a plan has phases").clone()
}

/// What the plan guessed, left out or has never been checked against.
fn notes(job: &Job, outline: &Outline) -> Vec<String> {
    let mut notes = outline.notes().to_vec();
    if job.runtime == Runtime::Tightfit && outline.obstacle().is_some() {
        notes.push("tightfit can plan this model but not run it, so the plan is unmeasured.".into());
    }
    if job.on_gpu {
        notes
            .push("tightfit's GPU back end has run only in software, so a real driver may need more than this.".into());
    }
    if job.runtime == Runtime::Mlx {
        notes.push("MLX plans are unverified: none has been compared with a run.".into());
    }
    if let Some(max_positions) = outline.max_positions()
        && job.seq_len > max_positions
    {
        notes.push(format!("The model was made for at most {max_positions} tokens."));
    }
    notes
}
