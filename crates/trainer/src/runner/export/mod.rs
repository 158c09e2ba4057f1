//! Exporting a model as a merged folder, a GGUF file, or a GGUF adapter.

mod adapter;
mod modelfile;

use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};
use tightfit_model::internal::{GgufType, GgufWriter};
use tightfit_planner::internal::message;
use tightfit_planner::{Format, Job, Quantization, Setting, Task};
use tightfit_transformer::internal::Adapters;

use super::Activity;
use super::context::Context;
use super::destination::{OutputFolder, check_file, lossy_path};
use super::memory::{ModelPlan, peak_resident_bytes};
use super::model::{PlannedData, PlannedModel, ResolvedModel};
use crate::options::{ExportFormat, ExportOptions};
use crate::units::counted;
use crate::{Error, FineTuned, GgufText, Tokenizer};
use modelfile::PendingModelfile;

/// What [`Runner::export`](super::Runner::export) wrote.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ExportOutcome {
    /// The folder or the file.
    #[serde(serialize_with = "lossy_path")]
    pub out: PathBuf,
    /// Its format.
    pub to: ExportFormat,
    /// The Modelfile for Ollama, if one was written.
    #[serde(serialize_with = "optional_lossy_path")]
    pub modelfile: Option<PathBuf>,
    /// The most memory that the plan allowed for.
    pub planned_peak_bytes: usize,
    /// The job's plan. A GGUF adapter needs none, as its base is not read.
    pub plan: Option<ModelPlan>,
    /// The most memory that the process has held, where the system tells.
    pub peak_rss_bytes: Option<usize>,
    /// The type of the matrices in a merged folder.
    #[serde(skip)]
    pub floats: Option<Format>,
    /// How another program should prompt the model.
    #[serde(skip)]
    pub prompt_style: PromptStyle,
    /// For a GGUF adapter, what to export as its base.
    #[serde(skip)]
    pub adapter_base: Option<AdapterBase>,
}

fn optional_lossy_path<S: Serializer>(path: &Option<PathBuf>, serializer: S) -> Result<S::Ok, S::Error> {
    path.as_deref().map(Path::to_string_lossy).serialize(serializer)
}

/// How a model was prompted in training.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PromptStyle {
    /// Whether it takes conversations, rather than continuing text.
    pub is_chat: bool,
    /// Whether its prompt ends inside a block of thoughts.
    pub opens_thoughts: bool,
    /// The system prompt for conversations that have none.
    pub system: Option<String>,
}

/// The base that a GGUF adapter belongs on.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AdapterBase {
    /// Its hub id, or its absolute path.
    pub model: String,
    /// How it was quantized in training.
    pub quantization: Quantization,
    /// The PEFT adapter's folder, which has the prompt of training.
    pub adapter: PathBuf,
    /// Its file, if it is in GGUF already. It then needs no export.
    pub file: Option<PathBuf>,
}

pub fn export(options: &ExportOptions, context: &Context<'_>) -> Result<ExportOutcome, Error> {
    let model = ResolvedModel::resolve(&options.model, context)?;
    let job = model.job(Task::Export, options.base.quantization(), context)?;
    job.validate(&model.architecture)?;
    let export = Export { options, model, job, context };
    match options.target() {
        ExportFormat::Merged => export.merged(),
        ExportFormat::Gguf => export.gguf(),
        ExportFormat::GgufAdapter => export.gguf_adapter(),
    }
}

struct Export<'a> {
    options: &'a ExportOptions,
    model: ResolvedModel,
    job: Job,
    context: &'a Context<'a>,
}

impl Export<'_> {
    fn merged(&self) -> Result<ExportOutcome, Error> {
        let floats = self.options.output_type(GgufType::F32).usual_format();
        if !floats.is_float() {
            return Err(Error::Usage(message!(
                "a quantized {} is for {}. For a merged folder choose f32, f16 or bf16",
                Setting::named("dtype"),
                Setting::with_value("to", "gguf")
            )));
        }
        let out = OutputFolder::claim(&self.options.out, self.options.overwrite, &self.model.inputs()?)?;
        let (tokenizer, style) = self.tokenizer()?;
        let files = tokenizer.amended_files(style.is_chat, style.system.as_deref());
        drop(tokenizer);

        let plan = self.write_weights(|model, progress| model.write_merged(out.path(), floats, &files, progress))?;
        let outcome = self.outcome(out.path(), plan.plan.peak_bytes, style);
        Ok(ExportOutcome { plan: Some(plan), floats: Some(floats), ..outcome })
    }

    fn gguf(&self) -> Result<ExportOutcome, Error> {
        let architecture = &self.model.architecture;
        if let Some(window) = GgufWriter::check(architecture)? {
            self.context.note(format!(
                "llama.cpp ignores this family's sliding window, so the file's context is that window: {}",
                counted(window, "token")
            ));
        }
        let path = self.output_file("model.gguf")?;
        let (tokenizer, style) = self.tokenizer()?;
        // llama.cpp changes its tokenizer if it finds a family such as `phi3` in this name, so it is always the same.
        let text = GgufText::new("tightfit", &tokenizer, style.is_chat)?;
        drop(tokenizer);

        // Ollama could not add the adapter to an unmerged base.
        let mut modelfile = None;
        if !self.options.no_modelfile && !self.options.no_merge {
            modelfile = Some(PendingModelfile::new(self, &text, &path, None)?);
        }
        let kind = self.options.output_type(GgufType::F16);
        let plan = self.write_weights(|model, progress| model.write_gguf(&path, kind, &text, progress))?;
        let modelfile = modelfile.map(PendingModelfile::write).transpose()?;
        let outcome = self.outcome(&path, plan.plan.peak_bytes, style);
        Ok(ExportOutcome { plan: Some(plan), modelfile, ..outcome })
    }

    /// The tokenizer with the prompt of training, unless the options change that.
    fn tokenizer(&self) -> Result<(Tokenizer, PromptStyle), Error> {
        let record = self.model.record.as_ref();
        let system = self.options.system.as_deref().or_else(|| record?.fields.system.as_deref());
        let prompting = self.context.prompting(&self.options.prompting, record)?;
        let tokenizer = self.model.tokenizer(&prompting, self.context)?.for_export(system)?;
        let is_chat = system.is_some() || self.model.is_chat(&tokenizer);
        let opens_thoughts = is_chat && tokenizer.prompt_opens_thoughts();
        Ok((tokenizer, PromptStyle { is_chat, opens_thoughts, system: system.map(String::from) }))
    }

    /// Runs `write` on the model, if that fits. It is given a function to call after each tensor.
    fn write_weights(
        &self,
        write: impl FnOnce(FineTuned<'_>, &mut dyn FnMut() -> Result<(), Error>) -> Result<(), Error>,
    ) -> Result<ModelPlan, Error> {
        let PlannedModel { checkpoint, mut adapters, plan } =
            self.model.plan(&self.job, PlannedData::default(), self.context)?;
        let architecture = checkpoint.architecture();
        let base_format = &plan.plan.base_format;
        if self.model.adapter.is_some() && !self.options.no_merge {
            self.context.note(format!("The base is in {base_format}, with the adapter merged in"));
        } else {
            self.context.note(format!("The base is in {base_format}"));
            adapters = Adapters::new(architecture);
        }

        let storage = plan.plan.job.storage(architecture)?;
        let mut progress = self.context.begin(Activity::Writing, architecture.tensors().len());
        let mut written = 0;
        write(FineTuned::new(&checkpoint, storage, &adapters), &mut || {
            written += 1;
            progress(written)
        })?;
        Ok(plan)
    }

    /// The file that the options name or, if they name a folder, `default_name` inside it.
    fn output_file(&self, default_name: &str) -> Result<PathBuf, Error> {
        let out = &self.options.out;
        let is_folder = out.is_dir() || out.to_string_lossy().ends_with(std::path::is_separator);
        let path = if is_folder { out.join(default_name) } else { out.clone() };
        check_file(&path, self.options.overwrite, &self.model.inputs()?)?;
        Ok(path)
    }

    /// The part of an outcome that every format has.
    fn outcome(&self, out: &Path, planned_peak_bytes: usize, prompt_style: PromptStyle) -> ExportOutcome {
        ExportOutcome {
            out: out.into(),
            to: self.options.target(),
            modelfile: None,
            planned_peak_bytes,
            plan: None,
            peak_rss_bytes: peak_resident_bytes(),
            floats: None,
            prompt_style,
            adapter_base: None,
        }
    }
}
