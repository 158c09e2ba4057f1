//! `tightfit.json`: what an output was trained on, and how.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tightfit_model::internal::{ReadingProgress, Storage};
use tightfit_model::{Checkpoint, Fingerprint};
use tightfit_planner::internal::Recipe;
use tightfit_planner::{Job, Quant, Quantization};
use tightfit_quant_core::{Format, Scheme};

use crate::paths::relative_path;
use crate::{BaseModel, Curriculum, Error, Fields, Prompting, Settings};

/// The format that is written. Version 1, which is still read, has a base's folder as an absolute path, and has no
/// fingerprints.
const VERSION: u64 = 2;

/// What an output was trained on, and how. With it, the output is loaded and prompted as it was trained.
// A missing field takes its default, unless a guess would load another base or give it other prompts: the base's name,
// the job and `is_chat` must be there.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    format_version: u64,
    /// The base's hub id or folder. In the file, a folder is relative to the output's, and starts with a dot.
    pub base_model: String,
    /// The commit of a hub id.
    #[serde(default)]
    pub base_revision: Option<String>,
    /// The fingerprints of the weights that count as the base: as they were stored, as they were before that if they
    /// were a quantized copy, and as they were quantized for training.
    #[serde(default)]
    pub base_fingerprints: Vec<Fingerprint>,
    /// How the base's projections were quantized for training, if they were.
    #[serde(default)]
    quantization: Option<Scheme>,
    /// The format that the base's floats were converted to, if they were.
    #[serde(default)]
    dtype: Option<Format>,
    /// The adapter that the run trained further, if it did. In the file, it is relative to the output's folder.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub starting_adapter: Option<PathBuf>,
    /// What that adapter is recognised by, if the run ranked answers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) starting_fingerprint: Option<String>,
    /// The job, with every choice made.
    pub job: Job,
    /// The other settings, unless another framework trained it.
    #[serde(default)]
    pub settings: Option<Settings>,
    /// Whether no row was cut, so that the job's `seq_len` was not the user's choice.
    #[serde(default)]
    pub keeps_rows_whole: bool,
    /// Whether the data was conversations, and not plain text.
    pub is_chat: bool,
    /// The fields that the user named for making conversations of the rows.
    #[serde(default)]
    pub fields: Fields,
    /// How the conversations became prompts.
    #[serde(default)]
    pub prompting: Prompting,
    /// Modules that stayed floats, though the base was quantized.
    #[serde(default)]
    pub unpacked_modules: Vec<String>,
}

impl Record {
    /// Its name in an output folder.
    pub const FILE: &str = "tightfit.json";

    /// The record of a run of our own.
    pub(crate) fn new(
        base: &BaseModel,
        base_fingerprints: &[Fingerprint],
        recipe: &Recipe<'_>,
        curriculum: Curriculum<'_>,
    ) -> Self {
        let base_model = match &base.folder {
            Some(folder) => folder.to_string_lossy().into(),
            None => base.name.clone(),
        };
        Self {
            format_version: VERSION,
            base_model,
            base_revision: base.revision.clone(),
            base_fingerprints: base_fingerprints.into(),
            keeps_rows_whole: curriculum.keeps_rows_whole,
            quantization: recipe.storage.quantization,
            dtype: recipe.storage.floats,
            starting_adapter: curriculum.starting_adapter.map(PathBuf::from),
            starting_fingerprint: None,
            job: recipe.job.clone(),
            settings: Some(curriculum.settings),
            is_chat: curriculum.data.is_chat(),
            fields: curriculum.fields.cloned().unwrap_or_default(),
            prompting: curriculum.prompting.cloned().unwrap_or_default().without_files(),
            unpacked_modules: Vec::new(),
        }
    }

    /// The record of an adapter that was trained in another framework, on a base whose modules, apart from
    /// `unpacked_modules`, were packed with `quantization`.
    ///
    /// # Errors
    /// If there is no such quantization.
    pub fn of_adapter(
        base_model: &str,
        quantization: Quantization,
        unpacked_modules: Vec<String>,
    ) -> Result<Self, Error> {
        let mut job = Job::default();
        job.quantization = quantization;
        Ok(Self {
            format_version: VERSION,
            base_model: base_model.into(),
            base_revision: None,
            base_fingerprints: Vec::new(),
            keeps_rows_whole: true,
            quantization: quantization.scheme(quantization.quant.unwrap_or(Quant::None))?,
            dtype: None,
            starting_adapter: None,
            starting_fingerprint: None,
            job,
            settings: None,
            is_chat: false,
            fields: Fields::default(),
            prompting: Prompting::default(),
            unpacked_modules,
        })
    }

    /// The record in an output folder, if it has one.
    ///
    /// # Errors
    /// If the file cannot be read, is damaged, or was written by a later version.
    pub fn read(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join(Self::FILE);
        if !path.exists() {
            return Ok(None);
        }
        let value: serde_json::Value = tightfit_store::internal::read_json(&path)?;
        let version = &value["format_version"];
        if !matches!(version.as_u64(), Some(1..=VERSION)) {
            let problem = format!("its format version is {version}, not {VERSION}. Use a newer tightfit");
            return Err(Error::content(&path, problem));
        }
        let mut record: Self =
            serde_json::from_value(value).map_err(|error| Error::content(&path, format!("it is damaged: {error}")))?;
        let is_relative_to_output = record.format_version > 1 && record.base_model.starts_with('.');
        if is_relative_to_output {
            record.base_model = folder.join(&record.base_model).to_string_lossy().into();
        }
        record.starting_adapter = record.starting_adapter.map(|adapter| folder.join(adapter));
        Ok(Some(record))
    }

    /// Whether `checkpoint` has the weights that the output was trained on, or is a quantized copy of them. It is
    /// `None` if the record has no fingerprint.
    ///
    /// # Errors
    /// If the weights cannot be read.
    pub fn was_trained_on(&self, checkpoint: &Checkpoint) -> Result<Option<bool>, Error> {
        self.was_trained_on_with_progress(checkpoint, ReadingProgress::default())
    }

    pub(crate) fn was_trained_on_with_progress(
        &self,
        checkpoint: &Checkpoint,
        progress: ReadingProgress<'_>,
    ) -> Result<Option<bool>, Error> {
        if self.base_fingerprints.is_empty() {
            return Ok(None);
        }
        // A quantized copy names its original, so its weights need not be read.
        if checkpoint.original_fingerprint().is_some_and(|original| self.base_fingerprints.contains(&original)) {
            return Ok(Some(true));
        }
        Ok(Some(self.base_fingerprints.contains(&checkpoint.weights_fingerprint_with_progress(progress)?)))
    }

    /// Writes it into an output folder.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn write(&self, folder: &Path) -> Result<(), Error> {
        std::fs::create_dir_all(folder).map_err(tightfit_store::Error::writing(folder))?;
        // With no path to it, its name still tells the user what to look for.
        let seen_from_folder = |adapter: &PathBuf| {
            relative_path(adapter, folder).map_or(adapter.file_name().unwrap_or_default().into(), PathBuf::from)
        };
        let starting_adapter = self.starting_adapter.as_ref().map(seen_from_folder);
        let stored = Self {
            format_version: VERSION,
            starting_adapter,
            base_model: self.base_model_seen_from(folder),
            ..self.clone()
        };
        Ok(tightfit_store::internal::write_json(&folder.join(Self::FILE), &stored)?)
    }

    /// The base as the file in `folder` names it: by its hub id, or by a relative path that starts with a dot.
    fn base_model_seen_from(&self, folder: &Path) -> String {
        let base = Path::new(&self.base_model);
        let is_path = base.exists() || base.is_absolute();
        if !is_path {
            return self.base_model.clone();
        }
        let path = match relative_path(base, folder) {
            Some(path) => path,
            // With no path to the base, its name still tells the user what to look for.
            None => base.file_name().unwrap_or_default().to_string_lossy().into(),
        };
        if path.starts_with('.') { path } else { format!("./{path}") }
    }

    /// The formats that the base had in training.
    #[doc(hidden)]
    pub fn storage(&self) -> Storage {
        Storage::new(self.quantization, self.dtype)
    }
}
