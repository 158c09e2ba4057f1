//! The devices and the models that `plan` knows by name.

use serde::Serialize;
use tightfit_planner::{Device, Outline};

/// What `plan --list-devices` prints.
#[derive(Debug, Serialize)]
pub struct DeviceList {
    /// Every catalogued device.
    pub devices: Vec<Device>,
}

/// What `plan --list-models` prints.
#[derive(Debug, Serialize)]
pub struct ModelList {
    /// The models that can be planned without their files.
    pub models: Vec<BuiltInModel>,
    /// The values that a config's `model_type` may have.
    pub families: Vec<&'static str>,
}

#[derive(Debug, Serialize)]
pub struct BuiltInModel {
    pub id: &'static str,
    pub family: String,
    pub params: usize,
}

/// Lists the catalogued devices.
pub fn list_devices() -> DeviceList {
    DeviceList { devices: Device::all().collect() }
}

/// Lists the built-in models and the families.
pub fn list_models() -> ModelList {
    let mut models = Vec::new();
    for id in Outline::built_in_ids() {
        if let Some(outline) = Outline::built_in(id) {
            models.push(BuiltInModel { id, family: outline.family().into(), params: outline.parameters() });
        }
    }
    ModelList { models, families: Outline::families().collect() }
}
