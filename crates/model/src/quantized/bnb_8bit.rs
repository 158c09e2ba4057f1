//! bitsandbytes' layout for LLM.int8.

use serde_json::{Value, json};
use tightfit_quant_core::{Code, PackedTensor, Part, Scheme};
use tightfit_store::internal::{Dtype, TensorFileWriter, TensorInfo};

use super::{BITSANDBYTES, Layout, PartSource, QuantizedWeight};
use crate::source::SafetensorsFiles;
use crate::{Error, TensorSpec};

/// The one scheme that it stores, which is symmetric with a scale for each row.
pub(super) const SCHEME: Scheme = Scheme::new(Code::Int8);
/// It stores each row's largest magnitude, which is this many times our scale.
const LARGEST_CODE: f32 = 127.0;

pub(super) struct EightBit;

/// The names of the tensors beside a weight's codes, which have the weight's own name.
struct Names {
    /// Each row's largest magnitude.
    absmax: String,
    /// One byte, which is 0 if the codes are in row-major order.
    order: String,
}

impl Names {
    fn new(spec: &TensorSpec) -> Self {
        let module = spec.module();
        Self { absmax: format!("{module}.SCB"), order: format!("{module}.weight_format") }
    }
}

impl Layout for EightBit {
    fn supports(&self, scheme: Scheme) -> bool {
        scheme == SCHEME
    }

    fn find(&self, files: &SafetensorsFiles, spec: &TensorSpec) -> Result<Option<QuantizedWeight>, Error> {
        let Names { absmax, order } = Names::new(spec);
        // The scales are named after the module, which may also have a bias.
        if spec.is_vector() || !files.contains(&absmax) {
            return Ok(None);
        }
        files.require_dtype(&spec.name, Dtype::I8)?;
        files.require_shape(&spec.name, &spec.shape)?;
        if files.contains(&order) && files.settings_bytes(&order)? != [0] {
            let problem =
                "is not 0, so the codes are in a GPU's tile order. Save the model again with a current bitsandbytes";
            return Err(files.error(&order, problem));
        }
        let parts = vec![
            (Part::Codes, PartSource::Bytes(spec.name.clone())),
            (Part::Scales, PartSource::Floats { name: absmax.clone(), divisor: LARGEST_CODE }),
        ];
        Ok(Some(QuantizedWeight { scheme: SCHEME, names: vec![spec.name.clone(), absmax, order], parts }))
    }

    fn config(&self, _scheme: Scheme) -> Value {
        json!({"quant_method": BITSANDBYTES, "load_in_4bit": false, "load_in_8bit": true, "llm_int8_threshold": 6.0})
    }

    fn declare(&self, spec: &TensorSpec, _scheme: Scheme) -> Result<Vec<TensorInfo>, Error> {
        let names = Names::new(spec);
        let rows = spec.shape[0];
        Ok(vec![
            TensorInfo::new(&spec.name, Dtype::I8, &spec.shape),
            TensorInfo::new(names.absmax, Dtype::F32, &[rows]),
            TensorInfo::new(names.order, Dtype::U8, &[]),
        ])
    }

    fn write(
        &self,
        spec: &TensorSpec,
        _scheme: Scheme,
        tensor: &PackedTensor<'_>,
        out: &mut TensorFileWriter,
    ) -> Result<(), Error> {
        let names = Names::new(spec);
        let (scales, _) = tensor.part(Part::Scales).as_chunks();
        let absmax: Vec<f32> = scales.iter().map(|&scale| f32::from_le_bytes(scale) * LARGEST_CODE).collect();
        out.append(&spec.name, tensor.part(Part::Codes))?;
        out.append(&names.absmax, bytemuck::cast_slice(&absmax))?;
        out.append(&names.order, &[0])?;
        Ok(())
    }
}
