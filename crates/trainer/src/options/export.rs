//! The options of exporting.

use std::path::PathBuf;

use tightfit_model::internal::GgufType;
use tightfit_planner::Setting;
use tightfit_planner::internal::message;

use super::checks::{check_model, check_threads, missing};
use super::named::{Field, NamedOptions, Parsed, parse_size};
use super::resources::thread_count;
use super::{ModelOptions, PromptingOptions, QuantOptions};
use crate::Error;

/// What an export writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum ExportFormat {
    /// A Hugging Face folder, with the adapter merged into the weights.
    Merged,
    /// A file for llama.cpp, and a Modelfile for Ollama.
    Gguf,
    /// The adapter alone, for llama.cpp to apply to a base.
    GgufAdapter,
}

/// Which model to write for another program, and in what form.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ExportOptions {
    /// The model.
    pub model: ModelOptions,
    /// The folder or the file to write.
    pub out: PathBuf,
    /// Replaces what is at `out`.
    pub overwrite: bool,
    /// What to write. The default is GGUF if `out` ends in `.gguf`, and otherwise a merged folder.
    pub to: Option<ExportFormat>,
    /// The type of the matrices that are written. The default is f16 for a GGUF model, and otherwise f32.
    pub dtype: Option<GgufType>,
    /// Writes nothing for Ollama beside a GGUF model.
    pub no_modelfile: bool,
    /// Writes the base as GGUF with the adapter's prompt but not its weights, for llama.cpp to apply the adapter to.
    pub no_merge: bool,
    /// The system prompt for conversations that have none. The default is the one used in training.
    pub system: Option<String>,
    /// How a conversation becomes a prompt.
    pub prompting: PromptingOptions,
    /// The most memory for the whole process, in bytes. The default is what the machine has free.
    pub budget: Option<usize>,
    /// The number of worker threads. The default is one for each core.
    pub threads: Option<usize>,
    /// How the base is quantized before the adapter is merged into it. What is unset is as it was in training.
    pub base: QuantOptions,
}

impl ExportOptions {
    /// Writes `model` to `out`, as GGUF if that ends in `.gguf`, and otherwise as a Hugging Face folder.
    pub fn new(model: impl Into<String>, out: impl Into<PathBuf>) -> Self {
        Self { model: ModelOptions::new(model), out: out.into(), ..Self::default() }
    }

    pub(crate) fn target(&self) -> ExportFormat {
        let is_named_gguf = self.out.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gguf"));
        self.to.unwrap_or(if is_named_gguf { ExportFormat::Gguf } else { ExportFormat::Merged })
    }

    pub(crate) fn output_type(&self, default: GgufType) -> GgufType {
        self.dtype.unwrap_or(default)
    }

    pub(crate) fn thread_count(&self) -> usize {
        thread_count(self.threads)
    }

    pub(crate) fn validate(&self) -> Result<(), Error> {
        check_model(&self.model.model)?;
        if self.out.as_os_str().is_empty() {
            return Err(missing("out"));
        }
        if self.no_merge && self.target() != ExportFormat::Gguf
            || self.no_modelfile && self.target() == ExportFormat::Merged
        {
            return Err(Error::Usage(message!(
                "{} and {} are for {}",
                Setting::named("no_merge"),
                Setting::named("no_modelfile"),
                Setting::with_value("to", "gguf")
            )));
        }
        check_threads(self.threads)
    }
}

impl NamedOptions for ExportOptions {
    fn named_fields(&mut self) -> Vec<Field<'_>> {
        let mut fields = vec![
            Field::new("out", &mut self.out),
            Field::new("overwrite", &mut self.overwrite),
            Field::new("to", &mut self.to),
            Field::new("dtype", &mut self.dtype).also_named("outtype"),
            Field::new("no_modelfile", &mut self.no_modelfile),
            Field::new("no_merge", &mut self.no_merge),
            Field::new("system", &mut self.system),
            Field::new("budget", Parsed::new(&mut self.budget, parse_size)),
            Field::new("threads", &mut self.threads),
        ];
        fields.extend(self.model.named_fields());
        fields.extend(self.prompting.named_fields());
        fields.extend(self.base.named_fields());
        fields
    }
}
