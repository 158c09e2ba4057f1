//! A packed tensor as one array of bytes that Python owns: a line of JSON, and then its parts end to end.

use numpy::{IntoPyArray, PyArray1, PyArrayDyn, PyReadonlyArray1, PyReadonlyArray2, PyReadonlyArrayDyn};
use numpy::{PyReadwriteArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use serde::{Deserialize, Serialize};
use tightfit_planner::{Quant, Quantization};
use tightfit_quant_core::half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use tightfit_quant_core::half::{bf16, f16};
use tightfit_quant_core::{Error, Format, Output, PackedTensor, Part, Product, Quantizer, matmul};

use crate::invalid;
use crate::threads::detached;

const VERSION: u32 = 1;
const PARTS: [Part; 5] = [Part::Codes, Part::Scales, Part::Offsets, Part::NestedScales, Part::NestedOffset];
const CACHE_LINE: usize = 64;

#[derive(Serialize, Deserialize)]
struct Header {
    format_version: u32,
    shape: Vec<usize>,
    format: Format,
}

fn to_bytes(tensor: &PackedTensor<'_>) -> Vec<u8> {
    let header = Header { format_version: VERSION, shape: tensor.shape().into(), format: tensor.format() };
    let mut bytes = serde_json::json!(header).to_string().into_bytes();
    bytes.resize((bytes.len() + 1).next_multiple_of(CACHE_LINE) - 1, b' ');
    bytes.push(b'\n');
    bytes.reserve_exact(tensor.bytes());
    PARTS.into_iter().for_each(|part| bytes.extend(tensor.part(part)));
    bytes
}

/// Checks the bytes, and borrows them.
pub fn borrow<'a>(data: &'a PyReadonlyArray1<'_, u8>) -> PyResult<PackedTensor<'a>> {
    let damaged = |problem: &dyn std::fmt::Display| invalid(format!("the packed tensor is damaged: {problem}"));
    let bytes = data.as_slice()?;
    let (line, mut rest) = bytes.split_at(bytes.iter().position(|&byte| byte == b'\n').map_or(0, |end| end + 1));
    let Header { format_version, shape, format } = serde_json::from_slice(line).map_err(|error| damaged(&error))?;
    if format_version != VERSION {
        let advice = "Use a newer tightfit";
        return Err(invalid(format!("the tensor's format version is {format_version}, not {VERSION}. {advice}")));
    }
    let expected = format.footprint(&shape).map_err(|error| damaged(&error))?;
    if rest.len() != expected {
        return Err(damaged(&format!("it has {} bytes of values, and shape {shape:?} needs {expected}", rest.len())));
    }
    let mut take = |part| rest.split_off(..format.part_bytes(&shape, part).ok()?);
    let parts = PARTS.map(|part| (part, take(part).unwrap_or_default()));
    PackedTensor::from_parts(&shape, format, parts).map_err(|error| damaged(&error))
}

/// NumPy has no bf16, so 16-bit floats come as their bits.
#[derive(FromPyObject)]
pub enum Floats<'py> {
    Single(PyReadonlyArrayDyn<'py, f32>),
    Half(PyReadonlyArrayDyn<'py, u16>),
}

/// `options` is a [`Quantization`] in JSON.
#[pyfunction]
pub fn pack<'py>(
    py: Python<'py>,
    values: Floats<'py>,
    is_bf16: bool,
    options: &str,
    threads: usize,
) -> PyResult<Bound<'py, PyArray1<u8>>> {
    let options: Quantization = serde_json::from_str(options).map_err(invalid)?;
    let scheme = options.scheme(options.quant.unwrap_or(Quant::Nf4)).map_err(invalid)?;
    let quantizer = Quantizer::new(scheme.ok_or_else(|| invalid("choose nf4, fp4, int4 or int8"))?);
    let packed = match &values {
        Floats::Single(values) => {
            let values = values.as_array();
            detached(py, threads, |_| quantizer.pack(values))
        }
        Floats::Half(values) => {
            let (shape, bits) = (values.shape(), values.as_slice()?);
            let read = |start: usize, out: &mut [f32]| {
                match &bits[start..start + out.len()] {
                    bits if is_bf16 => bits.reinterpret_cast::<bf16>().convert_to_f32_slice(out),
                    bits => bits.reinterpret_cast::<f16>().convert_to_f32_slice(out),
                }
                Ok::<_, Error>(())
            };
            detached(py, threads, |_| quantizer.pack_with(shape, read))
        }
    }?;
    Ok(to_bytes(&packed).into_pyarray(py))
}

/// Its shape, its format in words, and the bytes of its values.
#[pyfunction]
pub fn describe(data: PyReadonlyArray1<'_, u8>) -> PyResult<(Vec<usize>, String, usize)> {
    borrow(&data).map(|tensor| (tensor.shape().into(), tensor.format().to_string(), tensor.bytes()))
}

#[pyfunction]
pub fn unpack<'py>(data: PyReadonlyArray1<'py, u8>, threads: usize) -> PyResult<Bound<'py, PyArrayDyn<f32>>> {
    let tensor = borrow(&data)?;
    Ok(detached(data.py(), threads, |_| Ok::<_, Error>(tensor.to_array()))?.into_pyarray(data.py()))
}

/// `out = x · W`, or `x · Wᵀ`.
#[pyfunction]
pub fn multiply(
    x: PyReadonlyArray2<'_, f32>,
    data: PyReadonlyArray1<'_, u8>,
    transposed: bool,
    mut out: PyReadwriteArray2<'_, f32>,
    threads: usize,
) -> PyResult<()> {
    let (tensor, x, out) = (borrow(&data)?, x.as_array(), Output::Set(out.as_array_mut()));
    let weight = if transposed { tensor.matrix().t() } else { tensor.matrix() };
    detached(data.py(), threads, |scratch| matmul(&[Product::new(x.view(), weight)], out, scratch))
}
