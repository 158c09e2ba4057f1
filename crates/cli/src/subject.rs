//! The model that a command works on: a base, any adapter, and what training recorded.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;
use tightfit_lora::{Adapter, PeftAdapter};
use tightfit_model::{Architecture, Base, CONFIG_FILE, Checkpoint};
use tightfit_planner::{Ceiling, Job, Plan, Planner, Quantization, Task, Workload};
use tightfit_trainer::{ADAPTER_CONFIG_FILE, Prompting, Record, Tokenizer, load_adapters, relative_path};
use tightfit_transformer::Adapters;

use crate::args::{ModelOptions, RunOptions};
use crate::base_check::require_same_base;
use crate::commands::{WholeRows, fitting};
use crate::inputs::Inputs;
use crate::output::spill_folder;
use crate::process::Limits;
use crate::source::Source;
use crate::{Refusal, process};

pub struct Subject {
    /// As it was given.
    pub name: String,
    pub source: Source,
    /// The base, as the user would name it here.
    pub base_name: String,
    /// As far as is known without the weights.
    pub architecture: Architecture,
    pub adapter: Option<PathBuf>,
    pub record: Option<Record>,
    pub allows_other_base: bool,
}

/// What an adapter says of its base.
pub struct RecordedBase {
    /// The hub id, or the folder.
    pub location: String,
    /// What the user of that run typed.
    name: Option<String>,
    pub revision: Option<String>,
}

pub fn recorded_base(adapter: &Path) -> Result<Option<RecordedBase>> {
    let name = PeftAdapter::open(adapter)?.base_model().map(String::from);
    let Some(record) = Record::read(adapter)? else {
        let config: Value = tightfit_store::read_json(&adapter.join(ADAPTER_CONFIG_FILE))?;
        let revision = config["revision"].as_str().map(String::from);
        return Ok(name.clone().map(|location| RecordedBase { location, name, revision }));
    };
    // An adapter that was moved without its base may still find that by the name that was typed.
    let is_folder = |name: &str| Path::new(name).is_dir();
    let location = match &name {
        Some(name) if !is_folder(&record.base_model) && is_folder(name) => name.clone(),
        _ => record.base_model,
    };
    Ok(Some(RecordedBase { location, name, revision: record.base_revision }))
}

/// The base, its name for the user, and the adapter. An adapter's folder stands for its base and itself.
fn base_and_adapter(options: &ModelOptions) -> Result<(Source, String, Option<PathBuf>)> {
    let model = &options.model;
    let folder = Path::new(model);
    let asked_revision = options.hub.revision.clone();
    if !folder.join(ADAPTER_CONFIG_FILE).exists() || folder.join(CONFIG_FILE).exists() {
        let recorded = options.adapter.as_deref().map(recorded_base).transpose()?.flatten();
        let trained_revision = recorded.filter(|base| base.location == *model).and_then(|base| base.revision);
        let source = Source::resolve(model, asked_revision.or(trained_revision).as_deref())?;
        return Ok((source, model.clone(), options.adapter.clone()));
    }
    ensure!(
        options.adapter.is_none(),
        Refusal::bad_usage(format!("{model} is an adapter already. With --adapter, name a base model"))
    );
    let advice = format!("Name the base model, and pass --adapter {model}");
    let RecordedBase { location, name, revision } =
        recorded_base(folder)?.with_context(|| format!("{model} does not say what it was trained on. {advice}"))?;
    let source = Source::resolve(&location, asked_revision.or(revision).as_deref())
        .map_err(|cause| anyhow::anyhow!("{model} was trained on {location}, but {cause:#}. {advice}"))?;
    let name = name.filter(|name| source.is_called(name)).or(relative_path(location.as_ref(), ".".as_ref()));
    Ok((source, name.unwrap_or(location), Some(folder.into())))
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
        let (source, base_name, adapter) = base_and_adapter(options)?;
        Ok(Self {
            name: options.model.clone(),
            record: Record::read(adapter.as_deref().unwrap_or(Path::new(&options.model)))?,
            architecture: source.architecture()?,
            source,
            base_name,
            adapter,
            allows_other_base: options.allow_other_base,
        })
    }

    /// The folder that training wrote, if it is a run's output.
    pub fn run_folder(&self) -> &Path {
        self.adapter.as_deref().unwrap_or(Path::new(&self.name))
    }

    pub fn tokenizer(&self, prompting: &Prompting, limits: Limits<'_>) -> Result<Tokenizer> {
        self.source.tokenizer(&self.architecture, self.adapter.as_deref(), prompting, limits)
    }

    /// The files of the base and of any adapter.
    pub fn inputs(&self) -> Result<Inputs> {
        let base = Inputs::default().with_model(self.source.folder()?);
        Ok(self.adapter.iter().fold(base, |inputs, adapter| inputs.with_model(adapter)))
    }

    /// The quantization that is asked for or, if none is, that which an adapter was trained on.
    pub fn quantization(&self, asked: Quantization) -> Result<Quantization> {
        let inherits = asked == Quantization::default() && self.architecture.quantization().is_none();
        let Some(record) = self.record.as_ref().filter(|record| inherits && record.storage().quantization.is_some())
        else {
            return Ok(asked);
        };
        let mut projections = self.architecture.tensors().iter().filter(|spec| spec.is_projection());
        if let Some(spec) = projections.find(|spec| record.unpacked_modules.iter().any(|name| name == spec.module())) {
            bail!(
                "the adapter was trained on a base that was quantized but for `{}`, and tightfit quantizes all of a \
                 model's layers or none. Choose one of those with --quant",
                spec.module()
            );
        }
        Ok(record.job.quantization)
    }

    /// The base is as `quantization` asks, or else as it was in training, or else as it is stored.
    pub fn job(&self, task: Task, asked: Quantization, threads: usize) -> Result<Job> {
        let mut job = Job::default();
        job.task = task;
        job.threads = threads;
        job.quantization = self.quantization(asked)?;
        job.dtype = self.record.as_ref().and_then(|record| record.storage().floats);
        Ok(job)
    }

    /// The length of a window of plain text: that which training was given, or the default.
    pub fn window(&self) -> usize {
        let cut = self.record.as_ref().filter(|record| !record.keeps_rows_whole);
        cut.map_or(Job::default().seq_len, |record| record.job.seq_len)
    }

    /// The [`job`](Self::job) of a command that runs the model.
    pub fn running_job(&self, task: Task, options: &RunOptions) -> Result<Job> {
        let mut job = self.job(task, options.base.quantization(), options.resources.threads.count())?;
        job.dtype = options.base.floats(job.dtype);
        job.streaming = options.resources.streaming;
        Ok(job)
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
        self.plan_for_rows(job, ceiling, (data, data_bytes), None, json)
    }

    /// The same for data whose rows are all whole, so that a refusal can say what length would fit.
    pub fn plan_for_rows(
        &self,
        job: &Job,
        ceiling: &Ceiling,
        (data, data_bytes): (Option<&dyn Workload>, usize),
        whole_rows: Option<&WholeRows>,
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
                .map_err(|refusal| WholeRows::explain(whole_rows, refusal, planner, job))
        };
        // Once so that nothing is downloaded in vain, and again for the weights as they turn out to be stored.
        plan_for(&self.architecture)?;
        let checkpoint =
            if job.task == Task::Export { self.source.whole_checkpoint()? } else { self.source.checkpoint()? };
        let plan = plan_for(checkpoint.architecture())?;
        require_same_base(self, &checkpoint)?;
        Ok(Planned { plan, checkpoint, adapters })
    }
}
