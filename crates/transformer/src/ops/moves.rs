//! Copying, adding and rearranging rows.

use tightfit_quant_core::ndarray::ArrayRef2;
use tightfit_quant_core::parallel;

use super::{bands, bands_mut, flat};

pub(crate) fn copy(from: &ArrayRef2<f32>, to: &mut ArrayRef2<f32>) {
    parallel::for_each(bands(from).zip(bands_mut(to)), |(from, mut to)| to.assign(&from));
}

pub(crate) fn add(from: &ArrayRef2<f32>, to: &mut ArrayRef2<f32>) {
    parallel::for_each(bands(from).zip(bands_mut(to)), |(from, mut to)| to += &from);
}

/// Moves the rows at `places`, which ascend, to the front.
pub(crate) fn gather(buffer: &mut ArrayRef2<f32>, places: &[u32]) {
    let width = buffer.ncols();
    for (row, place) in places.iter().map(|&place| place as usize).enumerate() {
        flat(buffer).copy_within(place * width..(place + 1) * width, row * width);
    }
}

/// Moves the first rows back to `places`, and clears all others.
pub(crate) fn scatter(buffer: &mut ArrayRef2<f32>, places: &[u32]) {
    let (width, values) = (buffer.ncols(), flat(buffer));
    let mut end = values.len();
    for (row, place) in places.iter().map(|&place| place as usize).enumerate().rev() {
        values.copy_within(row * width..(row + 1) * width, place * width);
        values[(place + 1) * width..end].fill(0.0);
        end = place * width;
    }
    values[..end].fill(0.0);
}
