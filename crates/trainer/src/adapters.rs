//! Fitting a PEFT adapter to a model.

use std::path::Path;

use tightfit_lora::PeftAdapter;
use tightfit_model::Architecture;
use tightfit_transformer::Adapters;

use crate::Error;

/// Reads a PEFT folder. It must have matrices for exactly the layers that its settings name, in this model's shapes.
pub fn load_adapters(folder: &Path, architecture: &Architecture) -> Result<Adapters, Error> {
    let peft = PeftAdapter::open(folder)?;
    let refuse = |problem: String| {
        let advice = match peft.base_model() {
            Some(base) => format!("It was trained on {base}"),
            None => "Check which model it was trained on".into(),
        };
        Err(Error::content(folder, format!("{problem}. {advice}")))
    };
    let projections = || architecture.tensors().iter().filter(|spec| spec.is_projection());
    let mut adapters = Adapters::new(architecture);
    for module in peft.modules() {
        let (name, shape) = (&module.name, [module.outputs, module.inputs]);
        match projections().find(|spec| spec.module() == name) {
            None => {
                return refuse(format!("the adapter has `{name}`, which is not a projection in this model's layers"));
            }
            Some(spec) if spec.shape != shape => {
                return refuse(format!(
                    "the adapter's `{name}` is for a weight of {shape:?}, but this model's is {:?}",
                    spec.shape
                ));
            }
            Some(spec) => adapters.insert(spec.slot, peft.read(name)?),
        }
    }
    match projections().find(|spec| peft.targets(spec.module()) && adapters.get(spec.slot).is_none()) {
        Some(spec) => refuse(format!("the adapter targets `{}`, but has no matrices for it", spec.module())),
        None => Ok(adapters),
    }
}
