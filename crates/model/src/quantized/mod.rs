//! Quantized weights in safetensors files: bitsandbytes' two layouts, and our own for the schemes that it lacks.

mod bnb_4bit;
mod bnb_8bit;
mod fp8;
mod native;
mod scheme_writer;
mod skipped;
mod weight;

use serde_json::Value;
use tightfit_quant_core::{Code, Format, Grouping, PackedTensor, Scheme, Symmetry};
use tightfit_store::internal::{TensorFileWriter, TensorInfo};

use crate::config::Fields;
use crate::source::SafetensorsFiles;
use crate::{Error, TensorSpec};
pub(crate) use fp8::Fp8Weight;
pub use scheme_writer::SchemeWriter;
pub(crate) use skipped::SkippedModules;
use weight::PartSource;
pub(crate) use weight::QuantizedWeight;

/// The field of a config that says how the model is quantized.
pub(crate) const CONFIG_FIELD: &str = "quantization_config";
/// The field that MLX uses for the same.
pub(crate) const MLX_FIELD: &str = "quantization";
/// The `quant_method` of both of bitsandbytes' layouts.
const BITSANDBYTES: &str = "bitsandbytes";

/// How a quantized weight is stored as several tensors of a safetensors file.
pub(crate) trait Layout: Sync {
    /// Whether it can store weights of this scheme.
    fn supports(&self, scheme: Scheme) -> bool;

    /// Finds the tensors of a weight, if `files` have it in this layout.
    fn find(&self, files: &SafetensorsFiles, spec: &TensorSpec) -> Result<Option<QuantizedWeight>, Error>;

    /// The value of the config's `quantization_config`.
    fn config(&self, scheme: Scheme) -> Value;

    /// The entries that it adds to the metadata of the safetensors header.
    fn metadata(&self, _scheme: Scheme) -> Vec<(&'static str, String)> {
        Vec::new()
    }

    /// The tensors that hold one weight.
    fn declare(&self, spec: &TensorSpec, scheme: Scheme) -> Result<Vec<TensorInfo>, Error>;

    /// Fills those tensors from `tensor`, which is of this `scheme`.
    fn write(
        &self,
        spec: &TensorSpec,
        scheme: Scheme,
        tensor: &PackedTensor<'_>,
        out: &mut TensorFileWriter,
    ) -> Result<(), Error>;
}

/// Every layout, the most widely readable first.
const LAYOUTS: [&dyn Layout; 3] = [&bnb_4bit::FourBit, &bnb_8bit::EightBit, &native::Native];

/// Whether transformers and bitsandbytes can load a checkpoint of this scheme. Others take tightfit's own layout.
pub fn is_bitsandbytes_scheme(scheme: Scheme) -> bool {
    bnb_4bit::FourBit.supports(scheme) || bnb_8bit::EightBit.supports(scheme)
}

/// The layout that a scheme is written in.
fn layout(scheme: Scheme) -> &'static dyn Layout {
    LAYOUTS.into_iter().find(|layout| layout.supports(scheme)).expect("our own layout supports every scheme")
}

/// A weight's quantized form, if it has one. Each weight is looked at, as a checkpoint may leave any of them in floats.
pub(crate) fn find(files: &SafetensorsFiles, spec: &TensorSpec) -> Result<Option<QuantizedWeight>, Error> {
    for layout in LAYOUTS {
        if let Some(weight) = layout.find(files, spec)? {
            weight.check_sizes(files, spec)?;
            return Ok(Some(weight));
        }
    }
    Ok(None)
}

/// The scheme that a config says its projections have.
pub(crate) fn configured(config: Fields<'_>) -> Result<Option<Scheme>, Error> {
    let Some(fields) = config.object(CONFIG_FIELD)? else { return Ok(None) };
    match fields.text("quant_method")?.unwrap_or(BITSANDBYTES) {
        BITSANDBYTES => bitsandbytes_scheme(fields).map(Some),
        fp8::METHOD => Ok(None),
        native::METHOD => native::configured(fields).map(Some),
        other => {
            let problem = format!("is \"{other}\", which is not supported. Use a bitsandbytes or an unquantized model");
            Err(fields.error("quant_method", problem))
        }
    }
}

fn bitsandbytes_scheme(fields: Fields<'_>) -> Result<Scheme, Error> {
    // Some versions of transformers save a flag with an underscore before its name.
    let is_on = |name: &str| -> Result<bool, Error> {
        let flag = fields.flag(name)?.or(fields.flag(&format!("_{name}"))?);
        Ok(flag == Some(true))
    };
    if is_on("load_in_8bit")? {
        return Ok(bnb_8bit::SCHEME);
    }
    if !is_on("load_in_4bit")? {
        return Err(fields.error("load_in_4bit", "or `load_in_8bit` must be true"));
    }
    let code = match fields.text("bnb_4bit_quant_type")?.unwrap_or("fp4") {
        "nf4" => Code::Nf4,
        "fp4" => Code::Fp4,
        other => return Err(fields.error("bnb_4bit_quant_type", format!("is \"{other}\", but must be nf4 or fp4"))),
    };
    Ok(Scheme::new(code).with_double_quant(is_on("bnb_4bit_use_double_quant")?))
}

/// How a plan counts a quantization that tightfit cannot read, such as GPTQ or AWQ.
pub(crate) struct Approximation {
    /// The scheme that is nearest in size, or `None` to count the weights as floats.
    pub scheme: Option<Scheme>,
    /// A sentence that says so.
    pub note: String,
}

/// What stands in for the config's quantization, if that is another tool's.
pub(crate) fn approximate_foreign(config: Fields<'_>) -> Result<Option<Approximation>, Error> {
    let Some(fields) = config.object(CONFIG_FIELD)?.or(config.object(MLX_FIELD)?) else { return Ok(None) };
    let method = match fields.text("quant_method")? {
        None if fields.get("group_size").is_some() => "mlx",
        None | Some(BITSANDBYTES | native::METHOD) => return Ok(None),
        Some(other) => other,
    };
    let code = match fields.get("bits").and_then(Value::as_u64) {
        Some(..=4) => Code::Int4,
        Some(..=8) => Code::Int8,
        _ => {
            let note = format!("Its {method} weights are counted as floats, as training needs them.");
            return Ok(Some(Approximation { scheme: None, note }));
        }
    };
    let grouping = match fields.count("group_size", 1 << 20) {
        Ok(Some(size)) => Grouping::Block(size),
        // GPTQ writes -1 for one scale a row.
        Ok(None) | Err(_) => Grouping::Channel,
    };
    let scheme = Scheme::new(code).with_symmetry(Symmetry::Affine).with_grouping(grouping);
    let note = format!("Its {method} weights are counted as {}.", Format::from(scheme));
    Ok(Some(Approximation { scheme: Some(scheme), note }))
}
