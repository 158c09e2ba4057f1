//! Reading and checking dense arrays by row-major position, whatever their strides.

use ndarray::{ArrayRef, ArrayViewD, Axis, Dimension};

use crate::convert::first_not_finite;
use crate::{Error, Format};

/// Returns an error that names the first value that is NaN or infinite.
pub(crate) fn check_finite<D: Dimension>(values: &ArrayRef<f32, D>) -> Result<(), Error> {
    let first = match values.as_slice() {
        Some(flat) => first_not_finite(Format::F32, bytemuck::cast_slice(flat)),
        None => values.iter().copied().enumerate().find(|(_, value)| !value.is_finite()),
    };
    match first {
        Some((index, value)) => Err(Error::NotFinite { position: unravel_index(values.shape(), index), value }),
        None => Ok(()),
    }
}

/// The index along each axis of row-major position `flat`.
pub(super) fn unravel_index(shape: &[usize], mut flat: usize) -> Vec<usize> {
    let mut indices = vec![0; shape.len()];
    for (index, &side) in indices.iter_mut().zip(shape).rev() {
        *index = flat % side;
        flat /= side;
    }
    indices
}

/// Fills `out` with the values from row-major position `start`.
pub(super) fn copy_span(values: &ArrayViewD<'_, f32>, start: usize, out: &mut [f32]) {
    if let Some(flat) = values.as_slice() {
        out.copy_from_slice(&flat[start..start + out.len()]);
        return;
    }
    let (&columns, outer_shape) = values.shape().split_last().expect("an array without axes is contiguous");
    let mut copied = 0;
    while copied < out.len() {
        let position = start + copied;
        let mut row = values.view();
        for index in unravel_index(outer_shape, position / columns) {
            row = row.index_axis_move(Axis(0), index);
        }
        let first_column = position % columns;
        let len = (columns - first_column).min(out.len() - copied);
        for (column, value) in (first_column..).zip(&mut out[copied..copied + len]) {
            *value = row[column];
        }
        copied += len;
    }
}
