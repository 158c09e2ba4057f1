//! bitsandbytes' 4-bit and LLM.int8 checkpoints.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tightfit_quant_core::{Code, Format, Grouping, PackedTensor, Part, Scheme};
use tightfit_store::{Dtype, TensorFileWriter, TensorInfo};

use super::{Found, Layout, Origin};
use crate::config::Fields;
use crate::files::Files;
use crate::{Error, TensorSpec};

pub(super) const METHOD: &str = "bitsandbytes";
const NESTED_BLOCK: usize = 256;
/// Room for a state's JSON, which is declared before its offset is known and padded with spaces.
const STATE_BYTES: usize = 224;
/// LLM.int8 stores each row's largest size, which is this many steps.
const INT8_STEPS: f32 = 127.0;
const INT8: Scheme = Scheme::new(Code::Int8);

pub(super) fn layout(scheme: Scheme) -> Option<&'static dyn Layout> {
    match (scheme.code(), scheme.grouping()) {
        (Code::Nf4 | Code::Fp4, Grouping::Block(size @ 32..=4096)) if size.is_power_of_two() => Some(&FourBit),
        _ if scheme == INT8 => Some(&EightBit),
        _ => None,
    }
}

pub(super) fn configured(fields: Fields<'_>) -> Result<Scheme, Error> {
    let is_on = |name: &str| Ok::<_, Error>(fields.flag(name)?.or(fields.flag(&format!("_{name}"))?).unwrap_or(false));
    if is_on("load_in_8bit")? {
        return Ok(INT8);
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

pub(super) fn find(files: &Files, spec: &TensorSpec) -> Result<Option<Found>, Error> {
    let has = |name: &str| files.find(name).is_some();
    match [Code::Nf4, Code::Fp4].into_iter().find(|&code| has(&FourBit::names(spec, code).state)) {
        Some(code) => FourBit::find(files, spec, code).map(Some),
        None if has(&EightBit::names(spec)[0]) => EightBit::find(files, spec).map(Some),
        None => Ok(None),
    }
}

struct FourBit;

struct FourBitNames {
    state: String,
    scales: String,
    levels: String,
    nested_scales: String,
    nested_levels: String,
}

/// bitsandbytes refuses any other field.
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

impl FourBit {
    fn names(spec: &TensorSpec, code: Code) -> FourBitNames {
        let name = |suffix: &str| format!("{}.{suffix}", spec.name);
        FourBitNames {
            state: name(&format!("quant_state.bitsandbytes__{code}")),
            scales: name("absmax"),
            levels: name("quant_map"),
            nested_scales: name("nested_absmax"),
            nested_levels: name("nested_quant_map"),
        }
    }

    fn find(files: &Files, spec: &TensorSpec, code: Code) -> Result<Found, Error> {
        let FourBitNames { state: state_name, scales, levels, nested_scales, nested_levels } = Self::names(spec, code);
        let state: State = serde_json::from_slice(&files.small_bytes(&state_name)?)
            .map_err(|error| files.error(&state_name, format!("is not a valid state: {error}")))?;
        if (state.quant_type, &state.shape) != (code, &spec.shape) {
            let problem =
                format!("describes {} {:?}, but {code} {:?} is called for", state.quant_type, state.shape, spec.shape);
            return Err(files.error(&state_name, problem));
        }
        let scheme = Scheme::new(code)
            .with_grouping(Grouping::Block(state.blocksize))
            .with_double_quant(state.nested_offset.is_some());
        // bitsandbytes' kernels have the levels built in, and older versions stored them rounded.
        let is_near = |(stored, ours): (&f32, f32)| (stored - ours).abs() <= 2e-3;
        if !files.table::<16>(&levels)?.iter().zip(scheme.levels()).all(is_near) {
            return Err(files.error(&levels, format!("does not hold the levels of {code}")));
        }

        let mut parts = vec![(Part::Codes, Origin::Bytes(spec.name.clone()))];
        let mut names = vec![spec.name.clone(), scales.clone(), levels];
        if let Some(offset) = state.nested_offset {
            if state.nested_blocksize != Some(NESTED_BLOCK) {
                return Err(files.error(&state_name, format!("must have a `nested_blocksize` of {NESTED_BLOCK}")));
            }
            files.require_dtype(&scales, Dtype::U8)?;
            let map = files.table::<256>(&nested_levels)?;
            parts.push((Part::Scales, Origin::Bytes(scales)));
            parts.push((Part::NestedScales, Origin::Floats(nested_scales.clone(), 1.0)));
            parts.push((Part::NestedOffset, Origin::Given((offset as f32).to_le_bytes().into())));
            parts.extend(
                (&map != Scheme::nested_levels())
                    .then(|| (Part::NestedMap, Origin::Given(bytemuck::bytes_of(&map).into()))),
            );
            names.extend([nested_scales, nested_levels]);
        } else {
            parts.push((Part::Scales, Origin::Floats(scales, 1.0)));
        }
        names.push(state_name);
        Ok(Found { scheme, names, parts })
    }
}

impl Layout for FourBit {
    fn config(&self, scheme: Scheme) -> Value {
        json!({
            "quant_method": METHOD,
            "load_in_4bit": true,
            "load_in_8bit": false,
            "bnb_4bit_quant_type": scheme.code(),
            "bnb_4bit_use_double_quant": scheme.double_quant(),
            "bnb_4bit_compute_dtype": "float32",
            "bnb_4bit_quant_storage": "uint8",
        })
    }

    fn declare(&self, spec: &TensorSpec, scheme: Scheme) -> Result<Vec<TensorInfo>, Error> {
        let (names, bytes) =
            (Self::names(spec, scheme.code()), |part| Format::from(scheme).part_bytes(&spec.shape, part));
        let scale_type = if scheme.double_quant() { Dtype::U8 } else { Dtype::F32 };
        let mut tensors = vec![
            TensorInfo::new(&spec.name, Dtype::U8, &[bytes(Part::Codes)?, 1]),
            TensorInfo::new(names.scales, scale_type, &[bytes(Part::Scales)? / scale_type.size()]),
            TensorInfo::new(names.levels, Dtype::F32, &[16]),
            TensorInfo::new(names.state, Dtype::U8, &[STATE_BYTES]),
        ];
        if scheme.double_quant() {
            tensors.push(TensorInfo::new(names.nested_scales, Dtype::F32, &[bytes(Part::NestedScales)? / 4]));
            tensors.push(TensorInfo::new(names.nested_levels, Dtype::F32, &[256]));
        }
        Ok(tensors)
    }

    fn write(&self, spec: &TensorSpec, tensor: &PackedTensor<'_>, out: &mut TensorFileWriter) -> Result<(), Error> {
        let scheme = tensor.format().scheme().expect("chosen by its scheme");
        let (names, nested) = (Self::names(spec, scheme.code()), scheme.double_quant());
        let Grouping::Block(blocksize) = scheme.grouping() else { unreachable!("chosen by its scheme") };
        let state = State {
            quant_type: scheme.code(),
            blocksize,
            // What bitsandbytes decodes to. Anything narrower would round the weights a second time.
            dtype: "float32".into(),
            shape: spec.shape.clone(),
            nested_blocksize: nested.then_some(NESTED_BLOCK),
            nested_dtype: nested.then(|| "float32".into()),
            nested_offset: nested.then(|| bytemuck::pod_read_unaligned::<f32>(tensor.part(Part::NestedOffset)).into()),
        };
        out.append(&names.state, format!("{:STATE_BYTES$}", json!(state).to_string()).as_bytes())?;
        out.append(&spec.name, tensor.part(Part::Codes))?;
        out.append(&names.scales, tensor.part(Part::Scales))?;
        out.append(&names.levels, bytemuck::bytes_of(&scheme.levels()))?;
        if nested {
            let own_map = Some(tensor.part(Part::NestedMap)).filter(|map| !map.is_empty());
            out.append(&names.nested_scales, tensor.part(Part::NestedScales))?;
            out.append(&names.nested_levels, own_map.unwrap_or(bytemuck::bytes_of(Scheme::nested_levels())))?;
        }
        Ok(())
    }
}

struct EightBit;

impl EightBit {
    /// The rows' largest sizes, and the order of the codes.
    fn names(spec: &TensorSpec) -> [String; 2] {
        ["SCB", "weight_format"].map(|suffix| format!("{}.{suffix}", spec.module()))
    }

    fn find(files: &Files, spec: &TensorSpec) -> Result<Found, Error> {
        let [scales, order] = Self::names(spec);
        files.require_dtype(&spec.name, Dtype::I8)?;
        files.require_shape(&spec.name, &spec.shape)?;
        if files.find(&order).is_some() && files.small_bytes(&order)? != [0] {
            return Err(files.error(
                &order,
                "is not 0, so the codes are in a GPU's tile order. Save the model again with a current bitsandbytes",
            ));
        }
        let parts = vec![
            (Part::Codes, Origin::Bytes(spec.name.clone())),
            (Part::Scales, Origin::Floats(scales.clone(), INT8_STEPS)),
        ];
        Ok(Found { scheme: INT8, names: vec![spec.name.clone(), scales, order], parts })
    }
}

impl Layout for EightBit {
    fn config(&self, _: Scheme) -> Value {
        json!({"quant_method": METHOD, "load_in_4bit": false, "load_in_8bit": true, "llm_int8_threshold": 6.0})
    }

    fn declare(&self, spec: &TensorSpec, _: Scheme) -> Result<Vec<TensorInfo>, Error> {
        let [scales, order] = Self::names(spec);
        let codes = TensorInfo::new(&spec.name, Dtype::I8, &spec.shape);
        Ok(vec![codes, TensorInfo::new(scales, Dtype::F32, &spec.shape[..1]), TensorInfo::new(order, Dtype::U8, &[])])
    }

    fn write(&self, spec: &TensorSpec, tensor: &PackedTensor<'_>, out: &mut TensorFileWriter) -> Result<(), Error> {
        let ([scales, order], steps) = (Self::names(spec), tensor.part(Part::Scales).as_chunks().0);
        let sizes: Vec<f32> = steps.iter().map(|&step| f32::from_le_bytes(step) * INT8_STEPS).collect();
        out.append(&spec.name, tensor.part(Part::Codes))?;
        out.append(&scales, bytemuck::cast_slice(&sizes))?;
        Ok(out.append(&order, &[0])?)
    }
}
