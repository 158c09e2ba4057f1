//! The model that a job works on: a base, any adapter, and what training recorded.

mod base_check;
mod gguf_source;
mod ollama;
mod planning;
mod recorded_base;
mod source;

use std::path::{Path, PathBuf};

use tightfit_model::Architecture;
use tightfit_model::internal::{CONFIG_FILE, TableChanges};
use tightfit_planner::internal::message;
use tightfit_planner::{Job, Precision, Quantization, Setting, Task};
use tightfit_transformer::internal::Adapters;

use super::context::Context;
use super::inputs::Inputs;
use crate::adapters::stored_table_changes;
use crate::options::{ModelOptions, RunOptions};
use crate::output::ADAPTER_CONFIG_FILE;
use crate::paths::relative_path;
use crate::{Error, Prompting, Record, Tokenizer, load_adapters};
use recorded_base::RecordedBase;

pub use gguf_source::GgufSource;
pub use planning::{PlannedData, PlannedModel, load_for_inference};
pub use source::ModelSource;

/// A model that has been found, and whose weights have not been read.
pub struct ResolvedModel {
    /// The name that the options give.
    pub name: String,
    /// Where the base's files are.
    pub source: ModelSource,
    /// The base, as the user would name it in the working folder.
    pub base_name: String,
    /// The base, as far as is known without its weights, with any changes to its tables.
    pub architecture: Architecture,
    /// The base without those changes, if there are any.
    unchanged: Option<Architecture>,
    pub adapter: Option<PathBuf>,
    /// What tightfit recorded, if it trained the adapter or the model.
    pub record: Option<Record>,
    /// Whether it is only the base of the run that made that record.
    pub is_bare_base: bool,
    recorded_base: Option<RecordedBase>,
    allows_other_base: bool,
}

impl ResolvedModel {
    pub fn resolve(options: &ModelOptions, context: &Context<'_>) -> Result<Self, Error> {
        let name = &options.model;
        let folder = Path::new(name);
        // An adapter's folder stands for its base and itself.
        let names_adapter = folder.join(ADAPTER_CONFIG_FILE).exists() && !folder.join(CONFIG_FILE).exists();
        if names_adapter && options.adapter.is_some() {
            let adapter = Setting::named("adapter");
            return Err(Error::Usage(message!("{name} is an adapter already. With {}, name a base model", adapter)));
        }
        let adapter = if names_adapter { Some(folder.to_path_buf()) } else { options.adapter.clone() };
        let record = Record::read(adapter.as_deref().unwrap_or(folder))?;
        let recorded_base = match &adapter {
            Some(adapter) => RecordedBase::read(adapter, record.as_ref())?,
            None => None,
        };
        let (source, base_name) = if names_adapter {
            base_of_adapter(options, recorded_base.as_ref(), context)?
        } else {
            (named_base(options, recorded_base.as_ref(), context)?, name.clone())
        };
        let mut model = Self {
            name: name.clone(),
            architecture: source.architecture()?,
            unchanged: None,
            source,
            base_name,
            adapter,
            record,
            is_bare_base: false,
            recorded_base,
            allows_other_base: options.allow_other_base,
        };
        model.change_tables(&model.tables_of_adapter(&model.architecture)?)?;
        Ok(model)
    }

    /// The base that this run's output was trained on, with `adapter` or with none. It is stored and prompted as in that training.
    pub fn base_with(&self, adapter: Option<&Path>, context: &Context<'_>) -> Result<Self, Error> {
        let mut options = ModelOptions {
            adapter: adapter.map(PathBuf::from),
            allow_other_base: self.allows_other_base,
            ..ModelOptions::default()
        };
        (options.model, options.revision) = match (&self.adapter, &self.record) {
            (Some(_), _) => (self.source.name(), self.source.as_base(&self.base_name).revision),
            (None, Some(record)) => (record.base_model.clone(), record.base_revision.clone()),
            (None, None) => {
                return Err(Error::Usage(message!(
                    "{} is not the output of a run, and so has no base",
                    self.name.as_str()
                )));
            }
        };
        Ok(Self { record: self.record.clone(), is_bare_base: adapter.is_none(), ..Self::resolve(&options, context)? })
    }

    /// What any adapter does to the embedding and the head of `base`.
    pub fn tables_of_adapter(&self, base: &Architecture) -> Result<TableChanges, Error> {
        self.adapter.as_deref().map_or(Ok(TableChanges::default()), |adapter| stored_table_changes(adapter, base))
    }

    /// The base as its files have it.
    pub fn base_architecture(&self) -> &Architecture {
        self.unchanged.as_ref().unwrap_or(&self.architecture)
    }

    /// Gives the base these changes, in place of any earlier ones.
    pub fn change_tables(&mut self, changes: &TableChanges) -> Result<(), Error> {
        if self.unchanged.is_some() || !changes.are_none_for(self.architecture.dimensions().vocabulary) {
            let base = self.unchanged.get_or_insert_with(|| self.architecture.clone());
            self.architecture = base.clone().with_tables(changes)?;
        }
        Ok(())
    }

    /// The folder that training wrote, if the model is a run's output.
    pub fn run_folder(&self) -> &Path {
        self.adapter.as_deref().unwrap_or(Path::new(&self.name))
    }

    /// The files of the base and of any adapter.
    pub fn inputs(&self) -> Result<Inputs, Error> {
        let mut inputs = Inputs::default().with_model(self.source.path()?);
        if let Some(adapter) = &self.adapter {
            inputs = inputs.with_model(adapter);
        }
        Ok(inputs)
    }

    pub fn tokenizer(&self, prompting: &Prompting, context: &Context<'_>) -> Result<Tokenizer, Error> {
        self.source.tokenizer(&self.architecture, self.adapter.as_deref(), prompting, &context.memory)
    }

    /// Whether it takes conversations. A model with no template does once it has been trained on them.
    pub fn is_chat(&self, tokenizer: &Tokenizer) -> bool {
        !tokenizer.uses_plain_format() || self.record.as_ref().is_some_and(|record| record.is_chat)
    }

    /// The length of a window of plain text: that which training was given, or the default.
    pub fn text_window(&self) -> usize {
        match &self.record {
            Some(record) if !record.keeps_rows_whole => record.job.seq_len,
            _ => Job::default().seq_len,
        }
    }

    pub fn load_adapters(&self) -> Result<Adapters, Error> {
        match &self.adapter {
            Some(folder) => load_adapters(folder, &self.architecture),
            None => Ok(Adapters::new(&self.architecture)),
        }
    }

    /// The quantization that is asked for or, if none is, that which the adapter was trained on.
    pub fn quantization(&self, asked: Quantization) -> Result<Quantization, Error> {
        let Some(record) = &self.record else { return Ok(asked) };
        let is_settled = asked != Quantization::default() || self.architecture.is_quantized();
        if is_settled || record.storage().quantization.is_none() {
            return Ok(asked);
        }
        let mut projections = self.architecture.tensors().iter().filter(|spec| spec.is_projection());
        if let Some(spec) = projections.find(|spec| record.unpacked_modules.iter().any(|name| name == spec.module())) {
            return Err(Error::OtherBase(message!(
                "the adapter was trained on a base that was quantized but for `{}`, and tightfit quantizes all of a \
                 model's layers or none. Choose one of those with {}",
                spec.module(),
                Setting::named("quant")
            )));
        }
        Ok(record.job.quantization)
    }

    /// A job whose base is as `asked`, or else as it was in training, or else as it is stored.
    pub fn job(&self, task: Task, asked: Quantization, context: &Context<'_>) -> Result<Job, Error> {
        let mut job = Job::default();
        job.task = task;
        job.threads = context.memory.threads;
        job.quantization = self.quantization(asked)?;
        job.dtype = self.record.as_ref().and_then(|record| record.storage().floats);
        Ok(job)
    }

    /// The [`job`](Self::job) for evaluating or generating.
    pub fn inference_job(&self, task: Task, options: &RunOptions, context: &Context<'_>) -> Result<Job, Error> {
        let mut job = self.job(task, options.base.quantization(), context)?;
        job.dtype = options.base.floats(job.dtype);
        job.keep_floats = options.base.keeps_floats();
        job.streaming = options.resources.streaming;
        // An evaluation's figures should match PEFT's.
        let default_precision = if task == Task::Evaluate { Precision::F32 } else { Precision::Auto };
        job.precision = options.resources.precision.unwrap_or(default_precision);
        job.on_gpu = context.gpu.is_some();
        context.require_precisions(&job)?;
        Ok(job)
    }
}

/// The base that the options name. If an adapter was trained on that very id, it gives the default revision.
fn named_base(
    options: &ModelOptions,
    recorded: Option<&RecordedBase>,
    context: &Context<'_>,
) -> Result<ModelSource, Error> {
    let trained_revision = match recorded {
        Some(base) if base.location == options.model => base.revision.as_deref(),
        _ => None,
    };
    ModelSource::resolve(&options.model, options.revision.as_deref().or(trained_revision), context.hub)
}

/// The base of the adapter that the options name as their model, and what the user would call that base.
fn base_of_adapter(
    options: &ModelOptions,
    recorded: Option<&RecordedBase>,
    context: &Context<'_>,
) -> Result<(ModelSource, String), Error> {
    let adapter = &options.model;
    let advice = message!("Name the base model, and pass {}", Setting::with_value("adapter", adapter));
    let Some(RecordedBase { location, name, revision }) = recorded else {
        return Err(Error::ModelSource(message!("{adapter} does not say what it was trained on. {}", advice)));
    };
    let revision = options.revision.as_deref().or(revision.as_deref());
    let source = ModelSource::resolve(location, revision, context.hub).map_err(|cause| {
        Error::ModelSource(message!("{adapter} was trained on {location}, but {}. {}", cause.message(), advice))
    })?;
    let name = match name {
        Some(name) if source.is_called(name) => name.clone(),
        _ => relative_path(location.as_ref(), ".".as_ref()).unwrap_or(location.clone()),
    };
    Ok((source, name))
}
