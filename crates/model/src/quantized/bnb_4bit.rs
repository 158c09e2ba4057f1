//! bitsandbytes' layout for NF4 and FP4.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tightfit_quant_core::{Code, Format, Grouping, PackedTensor, Part, Scheme};
use tightfit_store::internal::{Dtype, TensorFileWriter, TensorInfo};

use super::{BITSANDBYTES, Layout, PartSource, QuantizedWeight};
use crate::source::SafetensorsFiles;
use crate::{Error, TensorSpec};

/// With double quantization, this many scales share a nested scale.
const NESTED_BLOCK: usize = 256;
/// The room for a state's JSON, which is padded with spaces. Its size is declared before its offset is known.
const STATE_BYTES: usize = 224;
/// How far a stored level may be from ours. Older versions stored them rounded, and the kernels have them built in.
const LEVEL_TOLERANCE: f32 = 2e-3;

pub(super) struct FourBit;

/// The names of the tensors beside a weight's codes, which have the weight's own name.
struct Names {
    state: String,
    scales: String,
    levels: String,
    nested_scales: String,
    nested_levels: String,
}

impl Names {
    fn new(spec: &TensorSpec, code: Code) -> Self {
        let name = |suffix: &str| format!("{}.{suffix}", spec.name);
        Self {
            state: name(&format!("quant_state.bitsandbytes__{code}")),
            scales: name("absmax"),
            levels: name("quant_map"),
            nested_scales: name("nested_absmax"),
            nested_levels: name("nested_quant_map"),
        }
    }
}

/// The JSON that describes one weight. bitsandbytes refuses any other field.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct State {
    quant_type: Code,
    blocksize: usize,
    dtype: String,
    shape: Vec<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nested_blocksize: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nested_dtype: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    nested_offset: Option<f64>,
}

impl State {
    fn describing(spec: &TensorSpec, scheme: Scheme, tensor: &PackedTensor<'_>) -> Self {
        let Grouping::Block(blocksize) = scheme.grouping() else { unreachable!("this layout supports only blocks") };
        let mut state = Self {
            quant_type: scheme.code(),
            blocksize,
            // bitsandbytes decodes to this type. A narrower one would round the weights a second time.
            dtype: "float32".into(),
            shape: spec.shape.clone(),
            nested_blocksize: None,
            nested_dtype: None,
            nested_offset: None,
        };
        if scheme.double_quant() {
            let offset: f32 = bytemuck::pod_read_unaligned(tensor.part(Part::NestedOffset));
            state.nested_blocksize = Some(NESTED_BLOCK);
            state.nested_dtype = Some("float32".into());
            state.nested_offset = Some(offset.into());
        }
        state
    }

    /// Reads the tensor called `name`, and checks that it describes `spec` in `code`.
    fn read(files: &SafetensorsFiles, name: &str, spec: &TensorSpec, code: Code) -> Result<Self, Error> {
        let state: Self = serde_json::from_slice(&files.settings_bytes(name)?)
            .map_err(|error| files.error(name, format!("is not a valid state: {error}")))?;
        if state.quant_type != code || state.shape != spec.shape {
            let problem =
                format!("describes {} {:?}, but {code} {:?} is called for", state.quant_type, state.shape, spec.shape);
            return Err(files.error(name, problem));
        }
        Ok(state)
    }

    fn scheme(&self) -> Scheme {
        Scheme::new(self.quant_type)
            .with_grouping(Grouping::Block(self.blocksize))
            .with_double_quant(self.nested_offset.is_some())
    }
}

/// Finds the parts of a weight that has a state for `code`.
fn find_parts(files: &SafetensorsFiles, spec: &TensorSpec, code: Code, names: Names) -> Result<QuantizedWeight, Error> {
    let state = State::read(files, &names.state, spec, code)?;
    let scheme = state.scheme();
    let levels = files.float_array::<16>(&names.levels)?;
    let has_our_levels = levels.iter().zip(scheme.levels()).all(|(own, ours)| (own - ours).abs() <= LEVEL_TOLERANCE);
    if !has_our_levels {
        return Err(files.error(&names.levels, format!("does not hold the levels of {code}")));
    }

    let mut weight = QuantizedWeight {
        scheme,
        names: vec![spec.name.clone(), names.state.clone(), names.scales.clone(), names.levels],
        parts: vec![(Part::Codes, PartSource::Bytes(spec.name.clone()))],
    };
    let Some(offset) = state.nested_offset else {
        weight.parts.push((Part::Scales, PartSource::floats(names.scales)));
        return Ok(weight);
    };

    // The scales are themselves quantized.
    if state.nested_blocksize != Some(NESTED_BLOCK) {
        return Err(files.error(&names.state, format!("must have a `nested_blocksize` of {NESTED_BLOCK}")));
    }
    files.require_dtype(&names.scales, Dtype::U8)?;
    let nested_levels = files.float_array::<256>(&names.nested_levels)?;
    weight.parts.push((Part::Scales, PartSource::Bytes(names.scales)));
    weight.parts.push((Part::NestedScales, PartSource::floats(names.nested_scales.clone())));
    weight.parts.push((Part::NestedOffset, PartSource::Known((offset as f32).to_le_bytes().into())));
    if &nested_levels != Scheme::nested_levels() {
        weight.parts.push((Part::NestedMap, PartSource::Known(bytemuck::bytes_of(&nested_levels).into())));
    }
    weight.names.extend([names.nested_scales, names.nested_levels]);
    Ok(weight)
}

impl Layout for FourBit {
    fn supports(&self, scheme: Scheme) -> bool {
        let is_usual_block = matches!(scheme.grouping(), Grouping::Block(size @ 32..=4096) if size.is_power_of_two());
        matches!(scheme.code(), Code::Nf4 | Code::Fp4) && is_usual_block
    }

    fn find(&self, files: &SafetensorsFiles, spec: &TensorSpec) -> Result<Option<QuantizedWeight>, Error> {
        for code in [Code::Nf4, Code::Fp4] {
            let names = Names::new(spec, code);
            if files.contains(&names.state) {
                return find_parts(files, spec, code, names).map(Some);
            }
        }
        Ok(None)
    }

    fn config(&self, scheme: Scheme) -> Value {
        json!({
            "quant_method": BITSANDBYTES,
            "load_in_4bit": true,
            "load_in_8bit": false,
            "bnb_4bit_quant_type": scheme.code(),
            "bnb_4bit_use_double_quant": scheme.double_quant(),
            "bnb_4bit_compute_dtype": "float32",
            "bnb_4bit_quant_storage": "uint8",
        })
    }

    fn declare(&self, spec: &TensorSpec, scheme: Scheme) -> Result<Vec<TensorInfo>, Error> {
        let names = Names::new(spec, scheme.code());
        let bytes = |part| Format::from(scheme).part_bytes(&spec.shape, part);
        let scale_type = if scheme.double_quant() { Dtype::U8 } else { Dtype::F32 };
        let mut tensors = vec![
            TensorInfo::new(&spec.name, Dtype::U8, &[bytes(Part::Codes)?, 1]),
            TensorInfo::new(names.scales, scale_type, &[bytes(Part::Scales)? / scale_type.size()]),
            TensorInfo::new(names.levels, Dtype::F32, &[16]),
            TensorInfo::new(names.state, Dtype::U8, &[STATE_BYTES]),
        ];
        if scheme.double_quant() {
            let nested_scales = bytes(Part::NestedScales)? / size_of::<f32>();
            tensors.push(TensorInfo::new(names.nested_scales, Dtype::F32, &[nested_scales]));
            tensors.push(TensorInfo::new(names.nested_levels, Dtype::F32, &[256]));
        }
        Ok(tensors)
    }

    fn write(
        &self,
        spec: &TensorSpec,
        scheme: Scheme,
        tensor: &PackedTensor<'_>,
        out: &mut TensorFileWriter,
    ) -> Result<(), Error> {
        let names = Names::new(spec, scheme.code());
        let state = json!(State::describing(spec, scheme, tensor)).to_string();
        out.append(&names.state, format!("{state:STATE_BYTES$}").as_bytes())?;
        out.append(&spec.name, tensor.part(Part::Codes))?;
        out.append(&names.scales, tensor.part(Part::Scales))?;
        out.append(&names.levels, bytemuck::bytes_of(&scheme.levels()))?;
        if scheme.double_quant() {
            let own_levels = tensor.part(Part::NestedMap);
            let levels = if own_levels.is_empty() { bytemuck::bytes_of(Scheme::nested_levels()) } else { own_levels };
            out.append(&names.nested_scales, tensor.part(Part::NestedScales))?;
            out.append(&names.nested_levels, levels)?;
        }
        Ok(())
    }
}
