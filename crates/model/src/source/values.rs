//! A float tensor's values in row-major order, whichever way its source has them.

use super::{ByteLayout, TensorSource};
use crate::{Error, TensorSpec};

/// Reads a tensor that is stored as floats, from any number of threads.
#[derive(Debug)]
pub struct Values<'a> {
    source: &'a dyn TensorSource,
    spec: TensorSpec,
    /// The whole of a tensor that is stored transposed, as each of its rows is scattered over the source.
    transposed: Option<Vec<f32>>,
}

impl<'a> Values<'a> {
    pub(crate) fn new(source: &'a dyn TensorSource, spec: &TensorSpec) -> Result<Self, Error> {
        require_floats(source, spec)?;
        let transposed = match source.byte_layout(spec) {
            ByteLayout::Transposed => Some(read_all_floats(source, spec)?),
            ByteLayout::Packed => None,
        };
        Ok(Self { source, spec: spec.clone(), transposed })
    }

    /// Fills `out` from row-major position `start`.
    ///
    /// # Errors
    /// If the source cannot be read, or the range goes beyond the tensor.
    pub fn read(&self, start: usize, out: &mut [f32]) -> Result<(), Error> {
        let Some(transposed) = &self.transposed else {
            return self.source.read_floats(&self.spec, start, out);
        };
        let end = start.saturating_add(out.len());
        if end > transposed.len() {
            return Err(tightfit_quant_core::Error::OutOfRange { start, end, len: transposed.len() }.into());
        }
        // The tensor is [rows, columns], and so what is stored is [columns, rows].
        let (_, columns) = self.spec.matrix_shape();
        read_transposed(transposed, columns, start, out);
        Ok(())
    }
}

fn require_floats(source: &dyn TensorSource, spec: &TensorSpec) -> Result<(), Error> {
    if spec.is_quantized() {
        return Err(source.tensor_error(spec, format!("is stored as {}, but is needed in floats", spec.stored)));
    }
    Ok(())
}

/// Reads all values of a float tensor, in the order in which they are stored. They must be finite.
pub(crate) fn read_all_floats(source: &dyn TensorSource, spec: &TensorSpec) -> Result<Vec<f32>, Error> {
    require_floats(source, spec)?;
    let mut values = vec![0.0; spec.parameters()];
    source.read_floats(spec, 0, &mut values)?;
    if let Some(position) = values.iter().position(|value| !value.is_finite()) {
        return Err(source.tensor_error(spec, format!("holds {} at position {position}", values[position])));
    }
    Ok(values)
}

/// Fills `out` from row-major position `start` of the transpose of `matrix`, which has `rows` rows.
pub(crate) fn read_transposed(matrix: &[f32], rows: usize, start: usize, out: &mut [f32]) {
    let columns = matrix.len() / rows;
    let mut row = start % rows;
    let mut column = start / rows;
    for value in out {
        *value = matrix[row * columns + column];
        row += 1;
        if row == rows {
            row = 0;
            column += 1;
        }
    }
}
