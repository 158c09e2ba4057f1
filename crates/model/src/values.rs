//! A float tensor's values in row-major order, however its file has them.

use tightfit_store::{TensorFile, TensorInfo};

use crate::files::Files;
use crate::{Error, TensorSpec};

/// Reads a tensor that is stored as floats, from any number of threads.
#[derive(Debug)]
pub struct Values<'a> {
    file: &'a TensorFile,
    info: &'a TensorInfo,
    /// The whole of a tensor that is stored transposed, as its rows are scattered over the file.
    columns: Vec<f32>,
}

impl<'a> Values<'a> {
    pub(crate) fn new(files: &'a Files, spec: &TensorSpec) -> Result<Self, Error> {
        files.require_shape(&spec.name, &spec.float_shape())?;
        let (file, info) = files.locate(&spec.name)?;
        Ok(Self { file, info, columns: if spec.is_transposed { file.read_finite(info)? } else { Vec::new() } })
    }

    /// Fills `out` from row-major position `start`.
    pub fn read(&self, start: usize, out: &mut [f32]) -> Result<(), Error> {
        let (end, len) = (start.saturating_add(out.len()), self.columns.len());
        if len == 0 {
            return Ok(self.file.read_floats(self.info, start, out)?);
        } else if end > len {
            return Err(tightfit_quant_core::Error::OutOfRange { start, end, len }.into());
        }
        read_transposed(&self.columns, self.info.shape()[0], start, out);
        Ok(())
    }
}

/// Fills `out` from row-major position `start` of the transpose of a matrix with `rows` rows.
pub(crate) fn read_transposed(matrix: &[f32], rows: usize, start: usize, out: &mut [f32]) {
    let (width, mut row, mut column) = (matrix.len() / rows, start % rows, start / rows);
    for value in out {
        *value = matrix[row * width + column];
        (row, column) = if row + 1 == rows { (0, column + 1) } else { (row + 1, column) };
    }
}
