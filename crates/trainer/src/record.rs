//! `tightfit.json`: what an output was trained on, and how.

use std::path::Path;

use serde::{Deserialize, Serialize};
use tightfit_model::Storage;
use tightfit_planner::{Job, Quant, Quantization, Recipe};
use tightfit_quant_core::{Format, Scheme};

use crate::{Curriculum, Error, Fields, Prompting, Settings};

const VERSION: u64 = 1;

/// What an output was trained on, and how.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Record {
    format_version: u64,
    /// The base's hub id or folder.
    pub base_model: String,
    quantization: Option<Scheme>,
    dtype: Option<Format>,
    /// The job, with every choice made.
    pub job: Job,
    /// The other settings, unless another framework trained it.
    pub settings: Option<Settings>,
    /// Whether the data was conversations, and not plain text.
    pub is_chat: bool,
    /// How its rows became conversations, as far as the user said.
    pub fields: Fields,
    /// How those became prompts.
    #[serde(default)]
    pub prompting: Prompting,
    /// Modules that stayed floats, though the base was quantized.
    #[serde(default)]
    pub unpacked_modules: Vec<String>,
}

impl Record {
    /// Its name in an output folder.
    pub const FILE: &str = "tightfit.json";

    pub(crate) fn new(base_model: &str, recipe: &Recipe<'_>, curriculum: Curriculum<'_>) -> Self {
        let Storage { quantization, floats: dtype, .. } = recipe.storage;
        Self {
            format_version: VERSION,
            base_model: base_model.into(),
            quantization,
            dtype,
            job: recipe.job.clone(),
            settings: Some(curriculum.settings),
            is_chat: curriculum.data.is_chat(),
            fields: curriculum.fields.cloned().unwrap_or_default(),
            prompting: curriculum.prompting.cloned().unwrap_or_default(),
            unpacked_modules: Vec::new(),
        }
    }

    /// The record of an adapter that was trained in another framework, on a base that was packed with `quantization`
    /// but for `unpacked_modules`.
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
            quantization: quantization.scheme(quantization.quant.unwrap_or(Quant::None))?,
            dtype: None,
            job,
            settings: None,
            is_chat: false,
            fields: Fields::default(),
            prompting: Prompting::default(),
            unpacked_modules,
        })
    }

    /// The record in an output folder, if it has one.
    pub fn read(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join(Self::FILE);
        if !path.exists() {
            return Ok(None);
        }
        let value: serde_json::Value = tightfit_store::read_json(&path)?;
        if value["format_version"] != VERSION {
            let found = &value["format_version"];
            return Err(Error::content(
                &path,
                format!("its format version is {found}, not {VERSION}. Use a newer tightfit"),
            ));
        }
        serde_json::from_value(value)
            .map(Some)
            .map_err(|error| Error::content(&path, format!("it is damaged: {error}")))
    }

    /// Writes it into an output folder.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn write(&self, folder: &Path) -> Result<(), Error> {
        Ok(tightfit_store::write_json(&folder.join(Self::FILE), self)?)
    }

    /// The formats that the base had in training.
    #[doc(hidden)]
    pub fn storage(&self) -> Storage {
        Storage::new(self.quantization, self.dtype)
    }
}
