//! Our own layout: each part of a packed tensor as a tensor of bytes, and the scheme in the file's metadata.

use serde_json::{Value, json};
use tightfit_quant_core::{Format, PackedTensor, Part, Scheme};
use tightfit_store::{Dtype, TensorFileWriter, TensorInfo};

use super::{Found, Layout, Origin};
use crate::config::Fields;
use crate::files::Files;
use crate::{Error, TensorSpec};

pub(super) const METHOD: &str = "tightfit";
const VERSION: u64 = 1;
const VERSION_KEY: &str = "tightfit.format_version";
const SCHEME_KEY: &str = "tightfit.scheme";
/// The codes keep the weight's own name. Other readers then stop at its shape, instead of starting it at random.
const SUFFIXES: [(Part, &str); 5] = [
    (Part::Codes, ""),
    (Part::Scales, ".scales"),
    (Part::Offsets, ".offsets"),
    (Part::NestedScales, ".nested_scales"),
    (Part::NestedOffset, ".nested_offset"),
];

pub(super) struct Native;

/// The name and size of each part that the scheme has.
fn parts(spec: &TensorSpec, scheme: Scheme) -> Result<Vec<(Part, String, usize)>, tightfit_quant_core::Error> {
    let sized = |&(part, suffix)| {
        Ok((part, format!("{}{suffix}", spec.name), Format::from(scheme).part_bytes(&spec.shape, part)?))
    };
    SUFFIXES.iter().map(sized).filter(|part| !matches!(part, Ok((_, _, 0)))).collect()
}

pub(super) fn configured(fields: Fields<'_>) -> Result<Scheme, Error> {
    fields.only("format_version", json!(VERSION))?;
    let scheme = serde_json::from_value::<Scheme>(fields.get("scheme").cloned().unwrap_or_default())
        .map_err(|error| error.to_string());
    let checked = scheme
        .and_then(|scheme| Format::from(scheme).footprint(&[]).map(|_| scheme).map_err(|error| error.to_string()));
    checked.map_err(|cause| fields.error("scheme", format!("is not valid: {cause}")))
}

pub(super) fn find(files: &Files, spec: &TensorSpec) -> Result<Option<Found>, Error> {
    let Some((file, _)) = files.find(&format!("{}.scales", spec.name)) else { return Ok(None) };
    let refuse = |problem: String| Error::from(file.tensor_error(&spec.name, problem));
    match file.header().metadata(VERSION_KEY) {
        None => return Ok(None),
        Some(version) if version == VERSION.to_string() => {}
        Some(version) => {
            return Err(refuse(format!("has format version {version}, not {VERSION}. Use a newer tightfit")));
        }
    }
    let invalid = |cause: String| refuse(format!("has a `{SCHEME_KEY}` that is not valid: {cause}"));
    let scheme = serde_json::from_str(file.header().metadata(SCHEME_KEY).unwrap_or_default())
        .map_err(|error| invalid(error.to_string()))?;
    let parts = parts(spec, scheme).map_err(|error| invalid(error.to_string()))?;
    let names = parts.iter().map(|(_, name, _)| name.clone()).collect();
    Ok(Some(Found {
        scheme,
        names,
        parts: parts.into_iter().map(|(part, name, _)| (part, Origin::Bytes(name))).collect(),
    }))
}

impl Layout for Native {
    fn config(&self, scheme: Scheme) -> Value {
        json!({"quant_method": METHOD, "format_version": VERSION, "scheme": scheme})
    }

    fn metadata(&self, scheme: Scheme) -> Vec<(&'static str, String)> {
        vec![(VERSION_KEY, VERSION.to_string()), (SCHEME_KEY, json!(scheme).to_string())]
    }

    fn declare(&self, spec: &TensorSpec, scheme: Scheme) -> Result<Vec<TensorInfo>, Error> {
        Ok(parts(spec, scheme)?
            .into_iter()
            .map(|(_, name, bytes)| TensorInfo::new(name, Dtype::U8, &[bytes]))
            .collect())
    }

    fn write(&self, spec: &TensorSpec, tensor: &PackedTensor<'_>, out: &mut TensorFileWriter) -> Result<(), Error> {
        if !tensor.part(Part::NestedMap).is_empty() {
            return Err(tightfit_quant_core::Error::Unsupported {
                reason: "this layout has no place for a tensor's own nested levels",
            }
            .into());
        }
        let parts = parts(spec, tensor.format().scheme().expect("chosen by its scheme"))?;
        Ok(parts.iter().try_for_each(|(part, name, _)| out.append(name, tensor.part(*part)))?)
    }
}
