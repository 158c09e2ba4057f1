//! The processes that `torchrun` started, as the peers of a run.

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
    /// How many of the processes are on this machine.
    pub local_count: usize,
    sum: Py<PyAny>,
}

impl Group {
    /// Sums `pieces` over the processes in one call.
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
            let count = pieces_in_bucket(rest);
            let bucket = rest.split_off_mut(..count).unwrap_or_default();
            Python::attach(|py| {
                self.sum_bucket(py, bucket).map_err(|error| io::Error::other(error.value(py).to_string()))
            })?;
        }
        Ok(())
    }
}

/// How many pieces, from the first, fit in one bucket together.
fn pieces_in_bucket(pieces: &[&mut [f32]]) -> usize {
    let mut values = 0;
    for (index, piece) in pieces.iter().enumerate() {
        values += piece.len();
        if values > BUCKET {
            return index;
        }
    }
    pieces.len()
}
