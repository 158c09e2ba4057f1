//! Where the Modelfile for Ollama goes, so that it replaces nobody's work.

use std::path::{Path, PathBuf};

use tightfit_planner::Setting;
use tightfit_planner::internal::message;
use tightfit_store::internal::AtomicFile;

use super::Export;
use crate::runner::destination::check_file;
use crate::runner::inputs::is_same_file;
use crate::{Error, GgufText};

/// A Modelfile that has been checked, and is written once its model is.
pub struct PendingModelfile {
    path: PathBuf,
    text: String,
}

impl PendingModelfile {
    /// It will be `Modelfile` beside the `model` or, if that is another model's, a file that is named after the model.
    /// That is an adapter if it has a `base`.
    pub fn new(export: &Export<'_>, text: &GgufText, model: &Path, base: Option<&str>) -> Result<Self, Error> {
        let file_name = model.file_name().unwrap_or_default().to_string_lossy();
        let modelfile = match base {
            Some(base) => text.adapter_modelfile(base, &file_name),
            None => text.modelfile(&file_name),
        };
        let modelfile = modelfile.map_err(|problem| {
            Error::Export(message!(
                "no Modelfile could run this model in Ollama as it was trained: {}. Pass {} to export it for llama.cpp \
                 alone",
                problem.message(),
                Setting::named("no_modelfile")
            ))
        })?;
        if let Some(reason) = &modelfile.lacks_tools {
            export.context.note(format!(
                "Ollama will refuse requests with tools for this model, as {reason}. llama.cpp takes them"
            ));
        }

        let overwrite = export.options.overwrite;
        let is_ours = |path: &Path| {
            let old = if path.is_file() { std::fs::read_to_string(path).unwrap_or_default() } else { String::new() };
            old == modelfile.text || overwrite && modelfile.succeeds(&old)
        };
        let mut path = model.with_file_name("Modelfile");
        let is_taken = path.symlink_metadata().is_ok() && !is_ours(&path);
        if is_taken || is_same_file(&path, model) {
            path = model.with_added_extension("Modelfile");
        }
        check_file(&path, overwrite || is_ours(&path), &export.model.inputs()?)?;
        Ok(Self { path, text: modelfile.text })
    }

    pub fn write(self) -> Result<PathBuf, Error> {
        AtomicFile::with_text(&self.path, &self.text)?.commit()?;
        Ok(self.path)
    }
}
