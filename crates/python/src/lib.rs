//! `tightfit._native`. It borrows NumPy's arrays, and releases the GIL while it works.

mod adapters;
mod command;
mod group;
mod jobs;
mod linear;
mod openmp;
mod optimizer;
mod options;
mod packed;
mod record;
mod threads;

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

fn invalid(error: impl ToString) -> PyErr {
    PyValueError::new_err(error.to_string())
}

#[pymodule]
mod _native {
    #[pymodule_export]
    #[allow(non_upper_case_globals)]
    const __version__: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    use crate::adapters::{read_adapters, write_adapters};
    #[pymodule_export]
    use crate::command::run;
    #[pymodule_export]
    use crate::jobs::run_job;
    #[pymodule_export]
    use crate::linear::{backward, forward, row_lengths};
    #[pymodule_export]
    use crate::optimizer::{Moments, step};
    #[pymodule_export]
    use crate::options::option_names;
    #[pymodule_export]
    use crate::packed::{check_precision, describe, multiply, pack, unpack};
    #[pymodule_export]
    use crate::record::{has_other_weights, read_record, write_record};

    #[pymodule_init]
    fn init(_module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::openmp::is_first_process();
        Ok(())
    }
}
