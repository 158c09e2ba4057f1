//! What an adapter's folder says of the model that it was trained on.

use std::path::Path;

use serde_json::Value;
use tightfit_lora::PeftAdapter;

use crate::output::ADAPTER_CONFIG_FILE;
use crate::{Error, Record};

pub struct RecordedBase {
    /// The hub id, or the folder.
    pub location: String,
    /// The name that the user of that run typed.
    pub name: Option<String>,
    pub revision: Option<String>,
}

impl RecordedBase {
    /// Reads the folder `adapter`, whose `record` is there if tightfit wrote it. `None` if it names no base.
    pub fn read(adapter: &Path, record: Option<&Record>) -> Result<Option<Self>, Error> {
        let name = PeftAdapter::open_whole(adapter)?.base_model().map(String::from);
        let Some(record) = record else {
            let config: Value = tightfit_store::internal::read_json(&adapter.join(ADAPTER_CONFIG_FILE))?;
            let revision = config["revision"].as_str().map(String::from);
            return Ok(name.clone().map(|location| Self { location, name, revision }));
        };
        // An adapter that was moved without its base may still find that by the name that was typed.
        let exists = |name: &str| Path::new(name).exists();
        let location = match &name {
            Some(name) if !exists(&record.base_model) && exists(name) => name.clone(),
            _ => record.base_model.clone(),
        };
        Ok(Some(Self { location, name, revision: record.base_revision.clone() }))
    }
}
