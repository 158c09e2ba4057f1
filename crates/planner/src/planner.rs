//! From a job to its plan: the planner's inputs, and the choice of the base.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use tightfit_model::Outline;
use tightfit_transformer::internal::Adapters;

use crate::account::{Account, CallerMemory};
use crate::candidate::Candidate;
use crate::gpu::Amounts;
use crate::ledger::to_count;
use crate::model::{AdapterLayout, ModelSummary};
use crate::scenario::{LoadedAdapters, Scenario};
use crate::workload::DataSizes;
use crate::{
    Ceiling, Component, ComponentName, Error, GpuMemory, Job, MemoryKind, Method, Phase, PhasePlan, Plan, Precision,
    Quant, Runtime, Task, Workload, base_choice,
};

/// Plans jobs for one model under one ceiling. It can be sent to another thread, and shared among threads.
pub struct Planner<'a> {
    pub(crate) model: ModelSummary<'a>,
    pub(crate) data: DataSizes<'a>,
    pub(crate) ceiling: Ceiling,
    pub(crate) gpu: GpuMemory,
    pub(crate) loaded_adapters: LoadedAdapters,
    /// The code in which the model is stored, if it is stored quantized.
    stored_quant: Option<Quant>,
    caller_memory: Vec<CallerMemory<'a>>,
    temporary_files_are_in_ram: bool,
    /// Whether no layer's input may go to disk.
    pub(crate) spares_disk: bool,
    /// Whether no prefix is shared, even if there is room.
    pub(crate) repeats_prefix: bool,
    /// Matching targets takes a look at every tensor, so each layout is computed only once.
    adapter_layouts: Mutex<BTreeMap<LayoutKey, Arc<AdapterLayout>>>,
}

/// The settings of a job that decide its [`AdapterLayout`].
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct LayoutKey {
    layers: Option<usize>,
    targets: Vec<String>,
    rank_pattern: Vec<(String, usize)>,
    is_dora: bool,
}

impl<'a> Planner<'a> {
    /// Makes a planner that counts only the run's tensors, and assumes that every row has the job's full length.
    pub fn new(model: &'a impl AsRef<Outline>, ceiling: Ceiling) -> Self {
        let outline = model.as_ref();
        Self {
            model: ModelSummary::new(outline),
            data: DataSizes::full_rows(),
            ceiling,
            gpu: GpuMemory::dedicated(Ceiling::budget(usize::MAX)),
            loaded_adapters: LoadedAdapters::default(),
            stored_quant: Quant::stored_in(outline),
            caller_memory: Vec::new(),
            temporary_files_are_in_ram: false,
            spares_disk: false,
            repeats_prefix: false,
            adapter_layouts: Mutex::default(),
        }
    }

    /// Gives the memory that a job [on a GPU](Job::on_gpu) may use there. Without this, it may use any amount.
    pub fn with_gpu(self, gpu: GpuMemory) -> Self {
        Self { gpu, ..self }
    }

    pub(crate) fn limits(&self) -> Amounts {
        Amounts { ram: self.ceiling.bytes, gpu: self.gpu.ceiling.bytes }
    }

    /// Plans for the rows of real data, in place of rows of full length.
    pub fn with_workload(self, workload: &'a dyn Workload) -> Self {
        Self { data: DataSizes::of(workload), ..self }
    }

    /// Adds memory that the caller holds, such as a tokenizer's, in one phase or, with `None`, in all.
    ///
    /// `name` is a [`Component`](crate::Component), or a string for anything else. The bytes count against the ceiling
    /// whatever the phase. [`Phase::Step`] stands for the loss, the backward pass and the update, and each of those
    /// stands for the step. Any other phase that the job lacks is added, with what the job holds between its passes.
    pub fn with_component(self, name: impl Into<ComponentName>, bytes: usize, phase: Option<Phase>) -> Self {
        self.with_component_of(name, move |_| bytes, phase)
    }

    /// Like [`with_component`](Self::with_component), for memory that depends on the model.
    ///
    /// `bytes` is also called for the smaller models that a remedy may propose.
    pub fn with_component_of(
        mut self,
        name: impl Into<ComponentName>,
        bytes: impl Fn(&Outline) -> usize + Send + Sync + 'a,
        phase: Option<Phase>,
    ) -> Self {
        self.caller_memory.push(CallerMemory { name: name.into(), phase, bytes: Arc::new(bytes) });
        self
    }

    /// Says whether the folder for temporary files is really RAM, as a tmpfs is. They then count against the ceiling.
    pub fn with_temporary_files_in_ram(self, are_in_ram: bool) -> Self {
        Self { temporary_files_are_in_ram: are_in_ram, ..self }
    }

    /// Keeps the layers' inputs in memory, for a disk that has no room for them. A streamed model may then be read again
    /// for each micro-batch.
    #[doc(hidden)]
    pub fn sparing_disk(self) -> Self {
        Self { spares_disk: true, ..self }
    }

    /// Says whether every plan must have [`Tactics::repeats_prefix`](crate::Tactics::repeats_prefix), as a run that began
    /// with it must to keep its rounding.
    #[doc(hidden)]
    pub fn with_repeated_prefix(self, repeats_prefix: bool) -> Self {
        Self { repeats_prefix, ..self }
    }

    /// Makes room in the passes for adapters that were trained before. The caller adds the adapters' own bytes.
    #[doc(hidden)]
    pub fn with_room_for(self, adapters: &Adapters) -> Self {
        Self { loaded_adapters: LoadedAdapters::of(adapters), ..self }
    }

    /// A planner for another model, with the same ceiling and the same memory of the caller's.
    pub(crate) fn for_model<'b>(&'b self, outline: &'b Outline) -> Planner<'b> {
        let planner = Planner::new(outline, self.ceiling.clone());
        let planner = planner.with_temporary_files_in_ram(self.temporary_files_are_in_ram).with_gpu(self.gpu.clone());
        Planner { caller_memory: self.caller_memory.clone(), ..planner }
    }

    /// Plans a job, with its alternatives, remedies and limits.
    ///
    /// # Errors
    ///
    /// Returns [`Error::Option`] if a setting is out of range, contradicts another, or does not apply to this model,
    /// runtime or card. The other variants mean that a format is invalid or that a size is too large to count. A job
    /// that does not fit is not an error: its plan has the verdict [`WontFit`](crate::Verdict::WontFit).
    pub fn plan(&self, job: &Job) -> Result<Plan, Error> {
        let mut plan = self.plan_alone(job)?;
        self.add_advice(job, &mut plan);
        Ok(plan)
    }

    /// Plans only the job itself, which is much faster. The fields from [`Plan::methods`] on stay empty.
    ///
    /// # Errors
    ///
    /// Fails as [`plan`](Self::plan) does.
    pub fn plan_alone(&self, job: &Job) -> Result<Plan, Error> {
        let candidates = self.candidates(job)?;
        let (mut plan, choice) = base_choice::choose(&candidates, self.ceiling.bytes)?;
        self.add_disk_use(&mut plan)?;
        if job.precision == Precision::Auto && job.runtime == Runtime::Tightfit {
            plan.precision_choice = Some(plan.job.automatic_precision().1);
        }
        if job.method == Method::Auto {
            plan.choice = if choice.is_some() {
                choice
            } else if plan.job.method == Method::Full {
                Some("adapters need shapes".into())
            } else if self.stored_quant.is_some() {
                Some("the model is stored quantized".into())
            } else {
                None
            };
        }
        Ok(plan)
    }

    /// What the job of `plan` holds in one kind of memory, phase by phase. `plan` must be one of this planner's.
    ///
    /// For the memory that the ceiling limits, [`Job::limited_memory`], the result equals [`Plan::phases`]. It is empty
    /// if nothing is planned there: tightfit holds nothing on a device unless its job is on a GPU, and uses the disk only for what its
    /// [`Tactics`](crate::Tactics) put there. Plans for other runtimes cover only the device.
    ///
    /// # Errors
    ///
    /// Fails as [`plan`](Self::plan) does, which can only happen if `plan` was changed or is for another model.
    pub fn ledger(&self, plan: &Plan, memory: MemoryKind) -> Result<Vec<PhasePlan>, Error> {
        plan.job.validate_options(self.model.outline, self.stored_quant)?;
        self.with_scenario(plan, |scenario| self.account(scenario, memory)?.phases())
    }

    /// Gives `work` the scenario that `plan` chose.
    pub(crate) fn with_scenario<T>(
        &self,
        plan: &Plan,
        work: impl FnOnce(&Scenario<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let adapters = self.adapter_layout(&plan.job)?;
        let mut scenario = Scenario::of_plan(plan, &self.model, &adapters);
        scenario.loaded_adapters = self.loaded_adapters;
        work(&scenario)
    }

    /// What the scenario and the caller together hold in one kind of memory.
    pub(crate) fn account(&self, scenario: &Scenario<'_>, memory: MemoryKind) -> Result<Account<'_>, Error> {
        // The ledgers count trained values in integers, which must not overflow.
        to_count(scenario.trained_values())?;
        let mut ledgers = scenario.ledgers()?;
        if self.temporary_files_are_in_ram {
            ledgers.count_as_ram(MemoryKind::Disk, Component::TemporaryFiles);
        }
        if scenario.job.on_gpu && self.gpu.is_shared {
            ledgers.count_as_ram(MemoryKind::Device, Component::Gpu);
        }
        // The caller's memory is of the kind that the ceiling limits.
        let caller_memory = if memory == scenario.job.limited_memory() { &self.caller_memory[..] } else { &[] };
        Ok(Account::new(ledgers.into_ledger(memory), self.model.outline, caller_memory))
    }

    /// Whether the job is valid and can be run under the ceiling. This is much cheaper than its plan.
    pub(crate) fn fits(&self, job: &Job) -> bool {
        let Ok(candidates) = self.candidates(job) else { return false };
        // The last base is the smallest, unless its temporary files count as memory.
        candidates.iter().rev().any(|candidate| candidate.least_bytes().is_ok_and(|bytes| bytes <= self.ceiling.bytes))
    }

    pub(crate) fn is_valid(&self, job: &Job) -> bool {
        self.candidates(job).is_ok()
    }

    /// Validates the job, and returns it on each base that its method allows, the most accurate first.
    fn candidates(&self, job: &Job) -> Result<Vec<Candidate<'_>>, Error> {
        let can_have_adapters = self.model.specs().any(|spec| spec.adapter_sides.is_some());
        if job.method == Method::Auto && job.task == Task::Train && !can_have_adapters {
            return self.candidates(&Job { method: Method::Full, ..job.clone() });
        }
        job.validate_options(self.model.outline, self.stored_quant)?;
        job.validate_card(&self.ceiling)?;
        let adapters = self.adapter_layout(job)?;
        let mut candidates = Vec::new();
        for quant in job.bases(self.stored_quant)? {
            let job = job.resolved(quant, self.model.outline, &self.ceiling);
            candidates.push(Candidate {
                planner: self,
                data: &self.data,
                job,
                adapters: adapters.clone(),
                longest_answered: usize::MAX,
                keeps_layers_resident: false,
            });
        }
        Ok(candidates)
    }

    fn adapter_layout(&self, job: &Job) -> Result<Arc<AdapterLayout>, Error> {
        if !job.has_adapters() {
            return Ok(Arc::default());
        }
        let key = LayoutKey {
            layers: job.layers,
            targets: job.targets.clone(),
            rank_pattern: job.rank_pattern.clone(),
            is_dora: job.method == Method::Dora,
        };
        // A panic on another thread cannot leave a wrong entry in the cache.
        let mut layouts = self.adapter_layouts.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(layout) = layouts.get(&key) {
            return Ok(layout.clone());
        }
        let layout = Arc::new(AdapterLayout::new(&self.model, job)?);
        layouts.insert(key, layout.clone());
        Ok(layout)
    }
}
