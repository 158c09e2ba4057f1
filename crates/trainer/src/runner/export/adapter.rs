//! Exporting an adapter alone, which needs none of its base's weights.

use std::path::Path;

use tightfit_lora::{PeftAdapter, PeftModule};
use tightfit_model::internal::{GgufModel, GgufType};
use tightfit_planner::Setting;
use tightfit_planner::internal::message;

use super::modelfile::PendingModelfile;
use super::{AdapterBase, Export, ExportOutcome};
use crate::export::write_gguf_adapter;
use crate::runner::memory::resident_bytes;
use crate::runner::model::ModelSource;
use crate::units::bytes;
use crate::{Error, GgufText};

/// Beside an adapter's own matrices: the code that first runs to write them, and what a reading of the memory misses.
const WRITING_BYTES: usize = 4 << 20;
/// A matrix is rounded up to whole pages.
const PAGE_BYTES: usize = 4 << 10;

impl Export<'_> {
    pub fn gguf_adapter(&self) -> Result<ExportOutcome, Error> {
        let Self { options, model, context, .. } = self;
        let Some(adapter) = &model.adapter else {
            return Err(Error::Usage(message!(
                "there is no adapter to write. Pass {}, or for a whole model use {}",
                Setting::named("adapter"),
                Setting::with_value("to", "gguf")
            )));
        };
        if options.system.is_some() || options.prompting.is_given() {
            let problem = "a GGUF adapter holds no prompt. Give the prompt's options to the export of its base";
            return Err(Error::Usage(problem.into()));
        }
        let path = self.output_file("adapter.gguf")?;
        let (tokenizer, style) = self.tokenizer()?;
        let gguf = if let ModelSource::Gguf(gguf) = &model.source { Some(gguf) } else { None };
        let mut modelfile = None;
        if let Some(gguf) = gguf.filter(|_| !options.no_modelfile) {
            let text = GgufText::new("tightfit", &tokenizer, style.is_chat)?;
            modelfile = Some(PendingModelfile::new(self, &text, &path, Some(&gguf.name_in_ollama()))?);
        }
        drop(tokenizer);

        let planned_peak_bytes = self.require_room_for(adapter)?;
        // Weights that take a download, or the memory of a packed tensor, are checked when the base is exported.
        if let Some(checkpoint) = model.source.local_checkpoint()?
            && checkpoint.architecture().quantization().is_none()
        {
            model.require_same_base(&checkpoint, context)?;
        }
        context.check_stop()?;
        write_gguf_adapter(&model.architecture, &model.load_adapters()?, &path, options.output_type(GgufType::F32))?;

        let modelfile = modelfile.map(PendingModelfile::write).transpose()?;

        let file = gguf.map(|gguf| GgufModel::paths(&gguf.path).swap_remove(0));
        let base = AdapterBase {
            model: model.source.name(),
            quantization: self.job.quantization,
            adapter: adapter.clone(),
            file,
        };
        Ok(ExportOutcome { adapter_base: Some(base), modelfile, ..self.outcome(&path, planned_peak_bytes, style) })
    }

    /// Returns the peak of writing the adapter in `folder`, which its file's header tells, unless that is too high.
    fn require_room_for(&self, folder: &Path) -> Result<usize, Error> {
        let module_bytes = |module: &PeftModule| {
            size_of::<f32>() * (module.rank * (module.inputs + module.outputs) + module.outputs) + 2 * PAGE_BYTES
        };
        let sizes: Vec<usize> = PeftAdapter::open_whole(folder)?.modules().iter().map(module_bytes).collect();
        // One module at a time is copied in llama.cpp's order, and then packed.
        let in_progress = 2 * sizes.iter().max().unwrap_or(&0);
        let writing = resident_bytes().unwrap_or(0) + sizes.iter().sum::<usize>() + in_progress;

        let memory = &self.context.memory;
        let needed = writing.max(memory.measured_peak().unwrap_or(0)) + WRITING_BYTES;
        if needed <= memory.ceiling.bytes {
            return Ok(needed);
        }
        let problem = format!(
            "writing the adapter needs {}, but the run may use {} ({})",
            bytes(needed),
            bytes(memory.ceiling.bytes),
            memory.ceiling.source
        );
        Err(Error::WillNotFit { problem: problem.into(), plan: None })
    }
}
