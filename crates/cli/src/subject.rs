//! The model that `eval`, `generate` and `export` work on: a base, any adapter, and what training recorded.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tightfit_lora::{Adapter, PeftAdapter};
use tightfit_model::{Architecture, Base, CONFIG_FILE, Checkpoint};
use tightfit_planner::{Ceiling, Job, Plan, Planner, Quantization, Task, Workload};
use tightfit_trainer::{Prompting, Record, Tokenizer, load_adapters};
use tightfit_transformer::Adapters;

use crate::args::{ModelOptions, RunOptions};
use crate::commands::fitting;
use crate::inputs::Inputs;
use crate::output::spill_folder;
use crate::process::Limits;
use crate::source::Source;
use crate::{Refusal, process};

pub struct Subject {
    /// As it was given.
    pub name: String,
    pub source: Source,
    /// As far as is known without the weights.
    pub architecture: Architecture,
    pub adapter: Option<PathBuf>,
    pub record: Option<Record>,
}

/// The base that the adapter in `folder` was trained on, if it says.
fn base_of(folder: &Path) -> Result<Option<String>> {
    let recorded = Record::read(folder)?.map(|record| record.base_model);
    Ok(recorded.or(PeftAdapter::open(folder)?.base_model().map(String::from)))
}

pub fn warn_of_another_base(adapter: &Path, source: &Source) -> Result<()> {
    if let Some(base) = base_of(adapter)?.filter(|base| !source.is_called(base)) {
        note!("warning: the adapter was trained on {base}, not {}", source.name());
    }
    Ok(())
}

/// An adapter's folder stands for its base and itself.
pub fn base_and_adapter(
    model: &str,
    adapter: Option<&Path>,
    revision: Option<&str>,
) -> Result<(Source, Option<PathBuf>)> {
    let folder = Path::new(model);
    if !folder.join("adapter_config.json").exists() || folder.join(CONFIG_FILE).exists() {
        let source = Source::resolve(model, revision)?;
        adapter.map_or(Ok(()), |adapter| warn_of_another_base(adapter, &source))?;
        return Ok((source, adapter.map(PathBuf::from)));
    }
    ensure!(
        adapter.is_none(),
        Refusal::bad_usage(format!("{model} is an adapter already. With --adapter, name a base model"))
    );
    let advice = format!("Name the base model, and pass --adapter {model}");
    let base = base_of(folder)?.with_context(|| format!("{model} does not say what it was trained on. {advice}"))?;
    let source = Source::resolve(&base, revision)
        .map_err(|cause| anyhow::anyhow!("{model} was trained on {base}, but {cause:#}. {advice}"))?;
    Ok((source, Some(folder.into())))
}

/// The quantization that is asked for or, if none is, that which an adapter was trained on.
pub fn quantization(asked: Quantization, record: Option<&Record>, architecture: &Architecture) -> Quantization {
    let inherits = asked == Quantization::default() && architecture.quantization().is_none();
    record
        .filter(|record| inherits && record.storage().quantization.is_some())
        .map_or(asked, |record| record.job.quantization)
}

/// A subject whose plan fits.
pub struct Planned {
    pub checkpoint: Checkpoint,
    pub adapters: Adapters,
    pub plan: Plan,
}

impl Planned {
    pub fn load_weights(&self) -> Result<Base> {
        let storage = self.plan.job.storage(self.checkpoint.architecture())?;
        Ok(Base::load(&self.checkpoint, &storage, self.plan.tactics.streamed, &spill_folder())?)
    }
}

impl Subject {
    pub fn open(options: &ModelOptions) -> Result<Self> {
        let (source, adapter) =
            base_and_adapter(&options.model, options.adapter.as_deref(), options.hub.revision.as_deref())?;
        let record = Record::read(adapter.as_deref().unwrap_or(Path::new(&options.model)))?;
        Ok(Self { name: options.model.clone(), architecture: source.architecture()?, source, adapter, record })
    }

    pub fn tokenizer(&self, prompting: &Prompting, limits: Limits<'_>) -> Result<Tokenizer> {
        self.source.tokenizer(&self.architecture, self.adapter.as_deref(), prompting, limits)
    }

    /// The files of the base and of any adapter.
    pub fn inputs(&self) -> Result<Inputs> {
        let base = Inputs::default().with_model(self.source.folder()?);
        Ok(self.adapter.iter().fold(base, |inputs, adapter| inputs.with_model(adapter)))
    }

    /// The base is as `quantization` asks, or else as it was in training, or else as it is stored.
    pub fn job(&self, task: Task, asked: Quantization, threads: usize) -> Job {
        let (mut job, record) = (Job::default(), self.record.as_ref());
        (job.task, job.threads, job.quantization) = (task, threads, quantization(asked, record, &self.architecture));
        job.seq_len = self.seq_len();
        job.dtype = record.and_then(|record| record.storage().floats);
        job
    }

    /// As in training, or the default.
    pub fn seq_len(&self) -> usize {
        self.record.as_ref().map_or(Job::default().seq_len, |record| record.job.seq_len)
    }

    /// The [`job`](Self::job) of a command that runs the model.
    pub fn running_job(&self, task: Task, options: &RunOptions) -> Job {
        let mut job = self.job(task, options.base.quantization(), options.resources.threads.count());
        (job.dtype, job.streaming) = (options.base.floats(job.dtype), options.resources.streaming);
        job
    }

    /// Whether it takes conversations. A model with no template does once it has been trained on them.
    pub fn is_chat(&self, tokenizer: &Tokenizer) -> bool {
        !tokenizer.uses_plain_format() || self.record.as_ref().is_some_and(|record| record.is_chat)
    }

    pub fn adapters(&self) -> Result<Adapters> {
        let load = |folder: &PathBuf| load_adapters(folder, &self.architecture);
        Ok(self.adapter.as_ref().map(load).transpose()?.unwrap_or_else(|| Adapters::new(&self.architecture)))
    }

    /// Fetches the weights if the job fits. `data_bytes` are the caller's own.
    pub fn plan(
        &self,
        job: &Job,
        ceiling: &Ceiling,
        (data, data_bytes): (Option<&dyn Workload>, usize),
        json: bool,
    ) -> Result<Planned> {
        let adapters = self.adapters()?;
        let held: usize = adapters.values().flat_map(Adapter::tensors).map(size_of_val).sum();
        let lengths: usize = adapters.values().filter_map(Adapter::magnitudes).map(size_of_val).sum();
        let plan_for = |architecture: &Architecture| {
            let planner = data
                .into_iter()
                .fold(Planner::new(architecture, ceiling.clone()), |planner, data| planner.with_workload(data));
            let planner = planner.with_room_for(&adapters).with_component("adapters", held + lengths, None);
            let planner = planner.with_component("data", data_bytes, None);
            let planner = process::from_now(planner, architecture.as_ref(), job.threads, held + data_bytes);
            fitting(&self.name, architecture, planner.plan(job)?, json)
        };
        // Once so that nothing is downloaded in vain, and again for the weights as they turn out to be stored.
        plan_for(&self.architecture)?;
        let checkpoint =
            if job.task == Task::Export { self.source.whole_checkpoint()? } else { self.source.checkpoint()? };
        Ok(Planned { plan: plan_for(checkpoint.architecture())?, checkpoint, adapters })
    }
}
