//! PEFT's adapter folders.

use std::path::PathBuf;

use numpy::{PyArray1, PyArray2, PyReadonlyArray1, PyReadonlyArray2, ToPyArray};
use pyo3::exceptions::PyOSError;
use pyo3::prelude::*;
use tightfit_lora::{Adapter, Error, PeftAdapter, save_peft};

use crate::invalid;

fn raised(error: Error) -> PyErr {
    if matches!(error, Error::File(_)) { PyOSError::new_err(error.to_string()) } else { invalid(error) }
}

/// `A`, `B`, any magnitudes, alpha, whether it is rsLoRA, and the dropout.
type Parts<Matrix, Vector> = (Matrix, Matrix, Option<Vector>, f64, bool, f64);
type Given<'py> = Parts<PyReadonlyArray2<'py, f32>, PyReadonlyArray1<'py, f32>>;
type Read<'py> = Parts<Bound<'py, PyArray2<f32>>, Bound<'py, PyArray1<f32>>>;

fn adapter((a, b, magnitudes, alpha, is_rank_stabilized, dropout): &Given<'_>) -> Result<Adapter, Error> {
    let adapter = Adapter::from_matrices(a.as_array().to_owned(), b.as_array().to_owned(), *alpha)?;
    let adapter = adapter.with_rank_stabilized(*is_rank_stabilized).with_dropout(*dropout)?;
    magnitudes.iter().try_fold(adapter, |adapter, magnitudes| adapter.with_magnitudes(magnitudes.as_array().to_vec()))
}

#[pyfunction]
pub fn write_adapters(py: Python<'_>, folder: PathBuf, base: &str, modules: Vec<(String, Given<'_>)>) -> PyResult<()> {
    let adapters: Vec<_> = modules.iter().map(|(_, parts)| adapter(parts)).collect::<Result<_, _>>().map_err(raised)?;
    let named: Vec<_> = modules.iter().map(|(name, _)| name).zip(&adapters).collect();
    py.detach(|| save_peft(&folder, base, &named)).map_err(raised)
}

#[pyfunction]
pub fn read_adapters(py: Python<'_>, folder: PathBuf) -> PyResult<Vec<(String, Read<'_>)>> {
    let file = PeftAdapter::open(&folder).map_err(raised)?;
    let read = |name: &str| {
        let adapter = file.read(name).map_err(raised)?;
        let (a, b) = (adapter.a().to_pyarray(py), adapter.b().to_pyarray(py));
        let magnitudes = adapter.magnitudes().map(|magnitudes| magnitudes.to_pyarray(py));
        Ok((name.into(), (a, b, magnitudes, adapter.alpha(), adapter.is_rank_stabilized(), adapter.dropout())))
    };
    file.modules().iter().map(|module| read(&module.name)).collect()
}
