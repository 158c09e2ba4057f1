//! The command, alone or among the processes that `torchrun` started.

use std::ffi::OsString;
use std::io;

use numpy::{PyArray1, PyArrayMethods};
use pyo3::prelude::*;
use tightfit_trainer::Peers;

/// Values that are summed at once. Adapters have hundreds of small tensors, and each sum waits for the network.
const BUCKET: usize = 1 << 20;

/// A `tightfit._distributed.Group`.
#[derive(Debug, FromPyObject)]
pub struct Group {
    rank: usize,
    count: usize,
    local_count: usize,
    sum: Py<PyAny>,
}

impl Group {
    fn sum_bucket(&self, py: Python<'_>, pieces: &mut [&mut [f32]]) -> PyResult<()> {
        let bucket = PyArray1::from_vec(py, pieces.concat());
        self.sum.call1(py, (&bucket,))?;
        let sums = bucket.try_readonly()?;
        let mut rest = sums.as_slice()?;
        for piece in pieces {
            piece.copy_from_slice(rest.split_off(..piece.len()).unwrap_or_default());
        }
        Ok(())
    }
}

impl Peers for Group {
    fn rank(&self) -> usize {
        self.rank
    }

    fn count(&self) -> usize {
        self.count
    }

    fn sum(&self, tensors: &mut [&mut [f32]]) -> io::Result<()> {
        let mut pieces: Vec<_> = tensors.iter_mut().flat_map(|tensor| tensor.chunks_mut(BUCKET)).collect();
        let mut rest = &mut pieces[..];
        while !rest.is_empty() {
            let ends = rest.iter().scan(0, |end, piece| {
                *end += piece.len();
                Some(*end)
            });
            let count = ends.take_while(|&end| end <= BUCKET).count();
            let bucket = rest.split_off_mut(..count).unwrap_or_default();
            Python::attach(|py| {
                self.sum_bucket(py, bucket).map_err(|error| io::Error::other(error.value(py).to_string()))
            })?;
        }
        Ok(())
    }
}

/// Returns the exit code.
#[pyfunction]
pub fn run(py: Python<'_>, arguments: Vec<OsString>, group: Option<Group>) -> u8 {
    py.detach(|| tightfit::run_hosted(arguments, group.as_ref().map(|group| (group as &dyn Peers, group.local_count))))
}
