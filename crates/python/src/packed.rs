//! A packed tensor as one array of bytes that Python owns: a line of JSON, and then its parts end to end.

use numpy::{IntoPyArray, PyArray1, PyArrayDyn, PyReadonlyArray1, PyReadonlyArray2, PyReadonlyArrayDyn};
use numpy::{PyReadwriteArray2, PyUntypedArrayMethods};
use pyo3::prelude::*;
use serde::{Deserialize, Serialize};
use tightfit_planner::{Quant, Quantization};
use tightfit_quant_core::half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use tightfit_quant_core::half::{bf16, f16};
use tightfit_quant_core::{Error, Format, Isa, Output, PackedTensor, Part, Precision, Product, Quantizer, matmul};

use crate::invalid;
use crate::threads::without_gil;

const VERSION: u32 = 1;
const PARTS: [Part; 5] = [Part::Codes, Part::Scales, Part::Offsets, Part::NestedScales, Part::NestedOffset];
const CACHE_LINE: usize = 64;

/// The line of JSON that the bytes start with.
#[derive(Serialize, Deserialize)]
struct Header {
    format_version: u32,
    shape: Vec<usize>,
    format: Format,
}

fn to_bytes(tensor: &PackedTensor<'_>) -> Vec<u8> {
    let header = Header { format_version: VERSION, shape: tensor.shape().into(), format: tensor.format() };
    let mut bytes = serde_json::json!(header).to_string().into_bytes();
    // Spaces before the newline make the values start at a multiple of a cache line.
    let header_len = (bytes.len() + 1).next_multiple_of(CACHE_LINE);
    bytes.resize(header_len - 1, b' ');
    bytes.push(b'\n');
    bytes.reserve_exact(tensor.bytes());
    for part in PARTS {
        bytes.extend(tensor.part(part));
    }
    bytes
}

fn damaged(problem: impl std::fmt::Display) -> PyErr {
    invalid(format!("the packed tensor is damaged: {problem}"))
}

/// Checks the bytes of a packed tensor, and borrows them as one.
///
/// # Errors
/// It raises `ValueError` if the bytes are damaged, or are of another format version.
pub fn borrow_packed<'a>(data: &'a PyReadonlyArray1<'_, u8>) -> PyResult<PackedTensor<'a>> {
    let bytes = data.as_slice()?;
    let header_len = bytes.iter().position(|&byte| byte == b'\n').map_or(0, |newline| newline + 1);
    let (header, mut rest) = bytes.split_at(header_len);
    let Header { format_version, shape, format } = serde_json::from_slice(header).map_err(damaged)?;
    if format_version != VERSION {
        return Err(invalid(format!(
            "the tensor's format version is {format_version}, not {VERSION}. Use a newer tightfit"
        )));
    }
    let expected = format.footprint(&shape).map_err(damaged)?;
    if rest.len() != expected {
        return Err(damaged(format!("it has {} bytes of values, and shape {shape:?} needs {expected}", rest.len())));
    }
    // The parts add up to the footprint. If one could not be cut, it stays empty and `from_parts` refuses it.
    let mut take_next = |part| {
        let len = format.part_bytes(&shape, part).ok()?;
        rest.split_off(..len)
    };
    let parts = PARTS.map(|part| (part, take_next(part).unwrap_or_default()));
    PackedTensor::from_parts(&shape, format, parts).map_err(damaged)
}

/// The values of a tensor that is to be packed. NumPy has no bf16, so both kinds of 16-bit floats come as their bits.
#[derive(FromPyObject)]
pub enum Floats<'py> {
    F32(PyReadonlyArrayDyn<'py, f32>),
    Bits16(PyReadonlyArrayDyn<'py, u16>),
}

/// Quantizes `values`, and returns the packed tensor's bytes. `options` is a [`Quantization`] in JSON.
///
/// # Errors
/// It raises `ValueError` if the options give no quantized format, or a value is not finite.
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
        Floats::F32(values) => {
            let values = values.as_array();
            without_gil(py, threads, |_| quantizer.pack(values))?
        }
        Floats::Bits16(values) => {
            // They are converted a piece at a time, so that no whole copy in f32 exists.
            let shape = values.shape();
            let bits = values.as_slice()?;
            let read = |start: usize, out: &mut [f32]| {
                let piece = &bits[start..start + out.len()];
                if is_bf16 {
                    piece.reinterpret_cast::<bf16>().convert_to_f32_slice(out);
                } else {
                    piece.reinterpret_cast::<f16>().convert_to_f32_slice(out);
                }
                Ok::<_, Error>(())
            };
            without_gil(py, threads, |_| quantizer.pack_with(shape, read))?
        }
    };
    Ok(to_bytes(&packed).into_pyarray(py))
}

/// What a packed tensor's header says. Python gets it as a dict.
#[derive(IntoPyObject)]
pub struct Description {
    shape: Vec<usize>,
    /// The format, in words.
    format: String,
    /// The bytes that the codes and scales take.
    nbytes: usize,
}

/// Checks and describes a packed tensor.
///
/// # Errors
/// It raises `ValueError` if the bytes are damaged.
#[pyfunction]
pub fn describe(data: PyReadonlyArray1<'_, u8>) -> PyResult<Description> {
    let tensor = borrow_packed(&data)?;
    Ok(Description { shape: tensor.shape().into(), format: tensor.format().to_string(), nbytes: tensor.bytes() })
}

/// Decodes a packed tensor into a new array.
///
/// # Errors
/// It raises `ValueError` if the bytes are damaged.
#[pyfunction]
pub fn unpack<'py>(data: PyReadonlyArray1<'py, u8>, threads: usize) -> PyResult<Bound<'py, PyArrayDyn<f32>>> {
    let py = data.py();
    let tensor = borrow_packed(&data)?;
    let array = without_gil(py, threads, |_| Ok::<_, Error>(tensor.to_array()))?;
    Ok(array.into_pyarray(py))
}

/// Computes `out = x·W` or, if `transposed`, `out = x·Wᵀ`, where `W` is the packed tensor in `data`.
///
/// # Errors
/// It raises `ValueError` if the bytes are damaged, the shapes do not fit, or the CPU lacks the precision.
#[pyfunction]
pub fn multiply(
    x: PyReadonlyArray2<'_, f32>,
    data: PyReadonlyArray1<'_, u8>,
    transposed: bool,
    mut out: PyReadwriteArray2<'_, f32>,
    precision: &str,
    threads: usize,
) -> PyResult<()> {
    let precision = parse_precision(precision)?;
    let tensor = borrow_packed(&data)?;
    let weight = if transposed { tensor.matrix().t() } else { tensor.matrix() };
    let x = x.as_array();
    let out = Output::Set(out.as_array_mut());
    let product = Product::new(x.view(), weight).with_precision(precision);
    without_gil(data.py(), threads, |scratch| matmul(&[product], out, scratch))
}

/// Reads the name of a precision that this CPU has.
pub fn parse_precision(name: &str) -> PyResult<Precision> {
    let precision = name.parse().map_err(invalid)?;
    Isa::current().require(precision).map_err(invalid)?;
    Ok(precision)
}

/// Checks that `name` is a precision that this CPU has.
///
/// # Errors
/// It raises `ValueError`, which lists those that it has.
#[pyfunction]
pub fn check_precision(name: &str) -> PyResult<()> {
    parse_precision(name).map(drop)
}
