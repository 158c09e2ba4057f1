//! Quantized weights in checkpoints: bitsandbytes' layouts, and our own for the formats that it lacks.

mod bitsandbytes;
mod native;
mod skipped;

use serde_json::Value;
use tightfit_quant_core::{Code, Grouping, PackedTensor, Part, Scheme, Symmetry};
use tightfit_store::{TensorFileWriter, TensorInfo};

use crate::config::Fields;
use crate::files::Files;
use crate::{Error, TensorSpec};
pub(crate) use skipped::Skipped;

pub(crate) const CONFIG_FIELD: &str = "quantization_config";
pub(crate) const MLX_FIELD: &str = "quantization";

/// How a scheme's tensors are named and laid out.
pub(crate) trait Layout: Sync {
    /// The value of `quantization_config`.
    fn config(&self, scheme: Scheme) -> Value;

    /// The entries of the safetensors header's metadata.
    fn metadata(&self, _: Scheme) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// The tensors that hold one weight.
    fn declare(&self, spec: &TensorSpec, scheme: Scheme) -> Result<Vec<TensorInfo>, Error>;

    fn write(&self, spec: &TensorSpec, tensor: &PackedTensor<'_>, out: &mut TensorFileWriter) -> Result<(), Error>;
}

/// A quantized weight found in a checkpoint.
#[derive(Clone, Debug)]
pub(crate) struct Found {
    pub scheme: Scheme,
    /// Every tensor that belongs to it.
    pub names: Vec<String>,
    pub parts: Vec<(Part, Origin)>,
}

/// Where a part's bytes come from.
#[derive(Clone, Debug)]
pub(crate) enum Origin {
    /// This tensor's, whatever type it claims.
    Bytes(String),
    /// This tensor's values as f32, divided by a constant.
    Floats(String, f32),
    Given(Vec<u8>),
}

/// Whether transformers and bitsandbytes load checkpoints of this scheme. Others take tightfit's own layout.
pub fn is_bitsandbytes_scheme(scheme: Scheme) -> bool {
    bitsandbytes::layout(scheme).is_some()
}

pub(crate) fn layout(scheme: Scheme) -> &'static dyn Layout {
    bitsandbytes::layout(scheme).unwrap_or(&native::Native)
}

/// The scheme that a config says its projections have.
pub(crate) fn configured(config: Fields<'_>) -> Result<Option<Scheme>, Error> {
    let Some(fields) = config.object(CONFIG_FIELD)? else { return Ok(None) };
    match fields.text("quant_method")?.unwrap_or(bitsandbytes::METHOD) {
        bitsandbytes::METHOD => bitsandbytes::configured(fields).map(Some),
        native::METHOD => native::configured(fields).map(Some),
        other => Err(fields.error(
            "quant_method",
            format!("is \"{other}\", which is not supported. Use a bitsandbytes or an unquantized model"),
        )),
    }
}

/// For a plan: the scheme that is nearest in size to another tool's quantization, if any is, and a note on it.
pub(crate) fn foreign(config: Fields<'_>) -> Result<Option<(Option<Scheme>, String)>, Error> {
    let Some(fields) = config.object(CONFIG_FIELD)?.or(config.object(MLX_FIELD)?) else { return Ok(None) };
    let method = match fields.text("quant_method")? {
        None if fields.get("group_size").is_some() => "mlx",
        None | Some(bitsandbytes::METHOD | native::METHOD) => return Ok(None),
        Some(other) => other,
    };
    let code = match fields.get("bits").and_then(Value::as_u64) {
        Some(..=4) => Code::Int4,
        Some(..=8) => Code::Int8,
        _ => return Ok(Some((None, format!("Its {method} weights are counted as floats, as training needs them.")))),
    };
    let group = fields.count("group_size", 1 << 20).ok().flatten().map_or(Grouping::Channel, Grouping::Block);
    let scheme = Scheme::new(code).with_symmetry(Symmetry::Affine).with_grouping(group);
    let note = format!("Its {method} weights are counted as {}.", tightfit_quant_core::Format::from(scheme));
    Ok(Some((Some(scheme), note)))
}

/// A weight's quantized form, if it has one. It is detected per tensor, as a checkpoint may leave any of them in floats.
pub(crate) fn find(files: &Files, spec: &TensorSpec) -> Result<Option<Found>, Error> {
    let Some(found) =
        bitsandbytes::find(files, spec)?.map(Ok).or_else(|| native::find(files, spec).transpose()).transpose()?
    else {
        return Ok(None);
    };
    for (part, origin) in &found.parts {
        let (Origin::Bytes(name) | Origin::Floats(name, _)) = origin else { continue };
        let (file, info) = files.locate(name)?;
        let expected = tightfit_quant_core::Format::from(found.scheme).part_bytes(&spec.shape, *part);
        let expected = expected
            .map_err(|cause| file.tensor_error(&spec.name, format!("has a format that cannot be used: {cause}")))?;
        let actual =
            if matches!(origin, Origin::Floats(..)) { info.bytes() / info.dtype().size() * 4 } else { info.bytes() };
        if actual != expected {
            let problem = format!("gives {actual} bytes of {part}, but a weight of {:?} needs {expected}", spec.shape);
            return Err(file.tensor_error(name, problem).into());
        }
    }
    Ok(Some(found))
}

impl Found {
    pub fn read(&self, files: &Files, spec: &TensorSpec) -> Result<PackedTensor<'static>, Error> {
        let read = |origin: &Origin| -> Result<Vec<u8>, Error> {
            match origin {
                Origin::Given(bytes) => Ok(bytes.clone()),
                Origin::Bytes(name) => files.bytes(name),
                Origin::Floats(name, divisor) => {
                    let values = files.floats(name)?;
                    let mut bytes = Vec::with_capacity(size_of_val(&values[..]));
                    bytes.extend(values.iter().flat_map(|value| (value / divisor).to_le_bytes()));
                    Ok(bytes)
                }
            }
        };
        let parts =
            self.parts.iter().map(|(part, origin)| Ok((*part, read(origin)?))).collect::<Result<Vec<_>, Error>>()?;
        PackedTensor::from_parts(&spec.shape, self.scheme, parts)
            .map_err(|cause| files.error(&spec.name, format!("is damaged: {cause}")))
    }

    /// Bytes that the weight takes beyond its format's footprint.
    pub fn extra_bytes(&self) -> usize {
        self.parts.iter().map(|part| if let (Part::NestedMap, Origin::Given(map)) = part { map.len() } else { 0 }).sum()
    }
}
