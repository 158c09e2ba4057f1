//! `tightfit.json`, which tells the command how an adapter's base was quantized.

use std::path::PathBuf;

use numpy::PyReadonlyArray1;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use tightfit_planner::Quantization;
use tightfit_quant_core::Format;
use tightfit_trainer::Record;

use crate::invalid;
use crate::packed::borrow;

/// The command's options that give `format`.
fn options_for(format: Format) -> PyResult<Quantization> {
    let refusal = || invalid(format!("no options of the command give a base in {format}, so it cannot be recorded"));
    let Format::Quantized(scheme) = format else { return Err(refusal()) };
    let quant = scheme.code().into();
    let mut options = Quantization::default();
    options.quant = Some(quant);
    options.block_size = Some(scheme.grouping());
    options.symmetry = Some(scheme.symmetry());
    options.no_double_quant = !scheme.double_quant();
    if options.scheme(quant).map_err(invalid)? == Some(scheme) { Ok(options) } else { Err(refusal()) }
}

/// Records that the base's layers, but for `unpacked_modules`, were packed as `weight` is.
#[pyfunction]
pub fn write_record(
    folder: PathBuf,
    base: &str,
    weight: PyReadonlyArray1<'_, u8>,
    unpacked_modules: Vec<String>,
) -> PyResult<()> {
    let options = options_for(borrow(&weight)?.format())?;
    let record = Record::of_adapter(base, options, unpacked_modules).map_err(invalid)?;
    record.write(&folder).map_err(|error| PyOSError::new_err(error.to_string()))
}

/// If the base was quantized for training: its format in words, and the modules that were not in it.
#[pyfunction]
pub fn read_record(folder: PathBuf) -> PyResult<Option<(String, Vec<String>)>> {
    let Some(record) = Record::read(&folder).map_err(invalid)? else { return Ok(None) };
    Ok(record.storage().quantization.map(|scheme| (Format::from(scheme).to_string(), record.unpacked_modules)))
}
