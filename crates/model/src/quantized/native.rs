//! Our own layout. Each part of a packed tensor is a tensor of bytes, and the scheme is in the file's metadata.

use serde_json::{Value, json};
use tightfit_quant_core::{Format, PackedTensor, Part, Scheme};
use tightfit_store::internal::{Dtype, TensorFileWriter, TensorInfo};

use super::{Layout, PartSource, QuantizedWeight};
use crate::config::Fields;
use crate::source::SafetensorsFiles;
use crate::{Error, TensorSpec};

/// The `quant_method` of this layout.
pub(super) const METHOD: &str = "tightfit";
const VERSION: u64 = 1;
const VERSION_KEY: &str = "tightfit.format_version";
const SCHEME_KEY: &str = "tightfit.scheme";
/// What each part adds to the weight's name. The codes keep that name, so that other programs refuse their shape
/// instead of finding the weight missing and starting it at random.
const SUFFIXES: [(Part, &str); 5] = [
    (Part::Codes, ""),
    (Part::Scales, ".scales"),
    (Part::Offsets, ".offsets"),
    (Part::NestedScales, ".nested_scales"),
    (Part::NestedOffset, ".nested_offset"),
];

pub(super) struct Native;

/// The tensor that holds one part of a weight.
struct PartTensor {
    part: Part,
    name: String,
    bytes: usize,
}

/// A tensor for each part that the scheme has.
fn part_tensors(spec: &TensorSpec, scheme: Scheme) -> Result<Vec<PartTensor>, tightfit_quant_core::Error> {
    let mut tensors = Vec::new();
    for (part, suffix) in SUFFIXES {
        let bytes = Format::from(scheme).part_bytes(&spec.shape, part)?;
        if bytes > 0 {
            tensors.push(PartTensor { part, name: format!("{}{suffix}", spec.name), bytes });
        }
    }
    Ok(tensors)
}

/// The scheme in a `quantization_config` of this layout.
pub(super) fn configured(fields: Fields<'_>) -> Result<Scheme, Error> {
    fields.only("format_version", json!(VERSION))?;
    let invalid = |cause: String| fields.error("scheme", format!("is not valid: {cause}"));
    let value = fields.get("scheme").cloned().unwrap_or_default();
    let scheme: Scheme = serde_json::from_value(value).map_err(|error| invalid(error.to_string()))?;
    // Working out any size checks that the scheme's options go together.
    Format::from(scheme).footprint(&[]).map_err(|error| invalid(error.to_string()))?;
    Ok(scheme)
}

impl Layout for Native {
    fn supports(&self, _scheme: Scheme) -> bool {
        true
    }

    fn find(&self, files: &SafetensorsFiles, spec: &TensorSpec) -> Result<Option<QuantizedWeight>, Error> {
        let Some((file, _)) = files.find(&format!("{}.scales", spec.name)) else { return Ok(None) };
        let Some(version) = file.header().metadata(VERSION_KEY) else { return Ok(None) };
        if version != VERSION.to_string() {
            let problem = format!("has format version {version}, not {VERSION}. Use a newer tightfit");
            return Err(file.tensor_error(&spec.name, problem).into());
        }

        let invalid =
            |cause: String| file.tensor_error(&spec.name, format!("has a `{SCHEME_KEY}` that is not valid: {cause}"));
        let text = file.header().metadata(SCHEME_KEY).unwrap_or_default();
        let scheme = serde_json::from_str(text).map_err(|error| invalid(error.to_string()))?;
        let tensors = part_tensors(spec, scheme).map_err(|error| invalid(error.to_string()))?;

        let names = tensors.iter().map(|tensor| tensor.name.clone()).collect();
        let parts = tensors.into_iter().map(|tensor| (tensor.part, PartSource::Bytes(tensor.name))).collect();
        Ok(Some(QuantizedWeight { scheme, names, parts }))
    }

    fn config(&self, scheme: Scheme) -> Value {
        json!({"quant_method": METHOD, "format_version": VERSION, "scheme": scheme})
    }

    fn metadata(&self, scheme: Scheme) -> Vec<(&'static str, String)> {
        vec![(VERSION_KEY, VERSION.to_string()), (SCHEME_KEY, json!(scheme).to_string())]
    }

    fn declare(&self, spec: &TensorSpec, scheme: Scheme) -> Result<Vec<TensorInfo>, Error> {
        let tensors = part_tensors(spec, scheme)?;
        Ok(tensors.into_iter().map(|tensor| TensorInfo::new(tensor.name, Dtype::U8, &[tensor.bytes])).collect())
    }

    fn write(
        &self,
        spec: &TensorSpec,
        scheme: Scheme,
        tensor: &PackedTensor<'_>,
        out: &mut TensorFileWriter,
    ) -> Result<(), Error> {
        if !tensor.part(Part::NestedMap).is_empty() {
            let reason = "this layout has no place for a tensor's own nested levels";
            return Err(tightfit_quant_core::Error::Unsupported { reason }.into());
        }
        for PartTensor { part, name, .. } in part_tensors(spec, scheme)? {
            out.append(&name, tensor.part(part))?;
        }
        Ok(())
    }
}
