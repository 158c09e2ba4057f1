//! Reading and writing PEFT's adapter folders.

use std::path::PathBuf;

use numpy::{PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2, ToPyArray};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use tightfit_lora::{Adapter, Error, PeftAdapter, save_peft};

use crate::invalid;

fn to_exception(error: Error) -> PyErr {
    match error {
        Error::File(_) => PyOSError::new_err(error.to_string()),
        _ => invalid(error),
    }
}

/// The attributes of a `LayerAdapter` in `torch/_adapters.py`.
#[derive(FromPyObject)]
pub struct AdapterToWrite<'py> {
    module: String,
    a: PyReadonlyArray2<'py, f32>,
    b: PyReadonlyArray2<'py, f32>,
    magnitudes: Option<PyReadonlyArray1<'py, f32>>,
    alpha: f64,
    rslora: bool,
    dropout: f64,
}

impl AdapterToWrite<'_> {
    fn to_adapter(&self) -> Result<Adapter, Error> {
        let adapter = Adapter::from_matrices(self.a.as_array().to_owned(), self.b.as_array().to_owned(), self.alpha)?
            .with_rank_stabilized(self.rslora)
            .with_dropout(self.dropout)?;
        match &self.magnitudes {
            Some(magnitudes) => adapter.with_magnitudes(magnitudes.as_array().to_vec()),
            None => Ok(adapter),
        }
    }
}

/// The same fields for the way back. Python gets them as a dict.
#[derive(IntoPyObject)]
pub struct AdapterRead<'py> {
    module: String,
    a: Bound<'py, PyArray2<f32>>,
    b: Bound<'py, PyArray2<f32>>,
    magnitudes: Option<Bound<'py, PyArray1<f32>>>,
    alpha: f64,
    rslora: bool,
    dropout: f64,
}

/// Writes `adapters` as a PEFT folder for the model `base`.
///
/// # Errors
/// It raises `OSError` if a file cannot be written, and `ValueError` if one folder cannot hold these adapters.
#[pyfunction]
pub fn write_adapters(py: Python<'_>, folder: PathBuf, base: &str, adapters: Vec<AdapterToWrite<'_>>) -> PyResult<()> {
    let copies: Result<Vec<Adapter>, Error> = adapters.iter().map(AdapterToWrite::to_adapter).collect();
    let copies = copies.map_err(to_exception)?;
    let modules: Vec<_> = adapters.iter().map(|adapter| &adapter.module).zip(&copies).collect();
    py.detach(|| save_peft(&folder, base, &modules)).map_err(to_exception)
}

/// Reads every adapter in a PEFT folder.
///
/// # Errors
/// It raises `OSError` if a file is missing or damaged, and `ValueError` if a setting is not supported.
#[pyfunction]
pub fn read_adapters(py: Python<'_>, folder: PathBuf) -> PyResult<Vec<AdapterRead<'_>>> {
    let file = PeftAdapter::open(&folder).map_err(to_exception)?;
    let mut adapters = Vec::new();
    for module in file.modules() {
        let adapter = file.read(&module.name).map_err(to_exception)?;
        adapters.push(AdapterRead {
            module: module.name.clone(),
            a: adapter.a().to_pyarray(py),
            b: adapter.b().to_pyarray(py),
            magnitudes: adapter.magnitudes().map(|magnitudes| magnitudes.to_pyarray(py)),
            alpha: adapter.alpha(),
            rslora: adapter.is_rank_stabilized(),
            dropout: adapter.dropout(),
        });
    }
    Ok(adapters)
}
