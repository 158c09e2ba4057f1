//! `tightfit.json`, which says what an adapter's base was, and how it was quantized.

use std::path::{Path, PathBuf};

use numpy::PyReadonlyArray1;
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use tightfit_model::Checkpoint;
use tightfit_planner::Quantization;
use tightfit_quant_core::Format;
use tightfit_trainer::Record;

use crate::invalid;
use crate::packed::borrow_packed;

/// Finds the options of the command that give `format`.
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

/// Opens the model in `folder`, unless there is no such folder or tightfit cannot read the model. The empty path, which a
/// model without a name has, is no folder.
fn checkpoint_at(folder: &Path) -> Option<Checkpoint> {
    if folder.is_dir() { Checkpoint::open(folder).ok() } else { None }
}

/// Writes the record of an adapter to `folder`.
///
/// `base_model` is a hub id or a folder, and `base_files` is the folder where its files may be. Its layers, but for
/// `unpacked_modules`, were packed as `weight` is.
///
/// # Errors
/// It raises `ValueError` if the command cannot give that format, and `OSError` if the file cannot be written.
#[pyfunction]
pub fn write_record(
    folder: PathBuf,
    base_model: String,
    revision: Option<String>,
    base_files: PathBuf,
    weight: PyReadonlyArray1<'_, u8>,
    unpacked_modules: Vec<String>,
) -> PyResult<()> {
    let options = options_for(borrow_packed(&weight)?.format())?;
    let mut record = Record::of_adapter(&base_model, options, unpacked_modules).map_err(invalid)?;
    record.base_revision = revision;
    weight.py().detach(|| {
        if let Some(checkpoint) = checkpoint_at(&base_files)
            && let Ok(fingerprint) = checkpoint.weights_fingerprint()
        {
            record.base_fingerprints.push(fingerprint);
        }
        record.write(&folder).map_err(|error| PyOSError::new_err(error.to_string()))
    })
}

/// What a record says of an adapter's base. Python gets it as a dict.
#[derive(IntoPyObject)]
pub struct RecordedBase {
    base_model: String,
    /// The format of its weights in words, if they were quantized for training.
    weight_format: Option<String>,
    /// The modules that were not in that format.
    unpacked_modules: Vec<String>,
}

/// Reads the record in `folder`, if it has one.
///
/// # Errors
/// It raises `ValueError` if the record cannot be read.
#[pyfunction]
pub fn read_record(folder: PathBuf) -> PyResult<Option<RecordedBase>> {
    let Some(record) = Record::read(&folder).map_err(invalid)? else { return Ok(None) };
    let weight_format = record.storage().quantization.map(|scheme| Format::from(scheme).to_string());
    Ok(Some(RecordedBase { base_model: record.base_model, weight_format, unpacked_modules: record.unpacked_modules }))
}

/// Whether the record in `folder` shows that the model in `base` is not the one that was trained on.
///
/// # Errors
/// It raises `ValueError` if the record or the model's weights cannot be read.
#[pyfunction]
pub fn has_other_weights(py: Python<'_>, base: PathBuf, folder: PathBuf) -> PyResult<bool> {
    py.detach(|| {
        let Some(record) = Record::read(&folder).map_err(invalid)? else { return Ok(false) };
        let Some(checkpoint) = checkpoint_at(&base) else { return Ok(false) };
        Ok(record.was_trained_on(&checkpoint).map_err(invalid)? == Some(false))
    })
}
