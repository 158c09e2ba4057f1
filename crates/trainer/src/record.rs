//! `tightfit.json`: what an output was trained on, and how.

use std::path::Path;

use serde::{Deserialize, Serialize};
use tightfit_model::Storage;
use tightfit_planner::{Job, Recipe};
use tightfit_quant_core::{Format, Scheme};

use crate::{Curriculum, Error, Fields, Settings};

const FILE: &str = "tightfit.json";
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
    /// The other settings.
    pub settings: Settings,
    /// Whether the data was conversations, and not plain text.
    pub is_chat: bool,
    /// How its rows became conversations, as far as the user said.
    pub fields: Fields,
}

impl Record {
    pub(crate) fn new(base_model: &str, recipe: &Recipe<'_>, curriculum: Curriculum<'_>) -> Self {
        let Storage { quantization, floats: dtype, .. } = recipe.storage;
        Self {
            format_version: VERSION,
            base_model: base_model.into(),
            quantization,
            dtype,
            job: recipe.job.clone(),
            settings: curriculum.settings,
            is_chat: curriculum.data.is_chat(),
            fields: curriculum.fields.cloned().unwrap_or_default(),
        }
    }

    /// The record in an output folder, if it has one.
    pub fn read(folder: &Path) -> Result<Option<Self>, Error> {
        let path = folder.join(FILE);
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

    pub(crate) fn write(&self, folder: &Path) -> Result<(), Error> {
        Ok(tightfit_store::write_json(&folder.join(FILE), self)?)
    }

    /// The formats that the base had in training.
    #[doc(hidden)]
    pub fn storage(&self) -> Storage {
        Storage::new(self.quantization, self.dtype)
    }
}
