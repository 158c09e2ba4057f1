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

/// `None` for a folder that is not here, or holds a model that tightfit cannot read. A model without a name has "".
fn checkpoint_at(folder: &Path) -> Option<Checkpoint> {
    if folder.is_dir() { Checkpoint::open(folder).ok() } else { None }
}

/// Its hub id or folder, its revision, and where its files may be.
#[derive(FromPyObject)]
pub struct Base(String, Option<String>, PathBuf);

/// Records the base, whose layers but for `unpacked_modules` were packed as `weight` is.
#[pyfunction]
pub fn write_record(
    folder: PathBuf,
    base: Base,
    weight: PyReadonlyArray1<'_, u8>,
    unpacked_modules: Vec<String>,
) -> PyResult<()> {
    let Base(name, revision, files) = base;
    let options = options_for(borrow(&weight)?.format())?;
    let mut record = Record::of_adapter(&name, options, unpacked_modules).map_err(invalid)?;
    record.base_revision = revision;
    weight.py().detach(|| {
        let fingerprint = checkpoint_at(&files).and_then(|checkpoint| checkpoint.weights_fingerprint().ok());
        record.base_fingerprints.extend(fingerprint);
        record.write(&folder).map_err(|error| PyOSError::new_err(error.to_string()))
    })
}

/// The base's name, its format in words if it was quantized for training, and the modules that were not in that.
type Summary = (String, Option<String>, Vec<String>);

#[pyfunction]
pub fn read_record(folder: PathBuf) -> PyResult<Option<Summary>> {
    let Some(record) = Record::read(&folder).map_err(invalid)? else { return Ok(None) };
    let format = record.storage().quantization.map(|scheme| Format::from(scheme).to_string());
    Ok(Some((record.base_model, format, record.unpacked_modules)))
}

/// Whether the record in `folder` shows that the model in `base` is not the one that was trained on.
#[pyfunction]
pub fn has_other_weights(py: Python<'_>, base: PathBuf, folder: PathBuf) -> PyResult<bool> {
    py.detach(|| match (Record::read(&folder).map_err(invalid)?, checkpoint_at(&base)) {
        (Some(record), Some(checkpoint)) => Ok(record.was_trained_on(&checkpoint).map_err(invalid)? == Some(false)),
        _ => Ok(false),
    })
}
