//! Writing quantized weights, in the layout that suits their scheme.

use serde_json::{Map, Value};
use tightfit_quant_core::{PackedTensor, Scheme};
use tightfit_store::internal::{TensorFileWriter, TensorInfo};

use super::{CONFIG_FIELD, layout};
use crate::{Error, TensorSpec};

/// Everything that a checkpoint needs in order to hold weights of one scheme.
#[derive(Clone, Copy, Debug)]
pub struct SchemeWriter(pub Scheme);

impl SchemeWriter {
    /// Names the scheme in a model's config.
    pub fn add_to_config(self, config: &mut Map<String, Value>) {
        config.insert(CONFIG_FIELD.into(), layout(self.0).config(self.0));
    }

    /// The entries for the metadata of the safetensors header.
    pub fn metadata(self) -> Vec<(&'static str, String)> {
        layout(self.0).metadata(self.0)
    }

    /// The tensors that hold one weight.
    ///
    /// # Errors
    /// If the scheme is not valid for the weight's shape.
    pub fn declare(self, spec: &TensorSpec) -> Result<Vec<TensorInfo>, Error> {
        layout(self.0).declare(spec, self.0)
    }

    /// Fills those tensors from `tensor`, which must be of the scheme.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn write(self, spec: &TensorSpec, tensor: &PackedTensor<'_>, out: &mut TensorFileWriter) -> Result<(), Error> {
        layout(self.0).write(spec, self.0, tensor, out)
    }
}
