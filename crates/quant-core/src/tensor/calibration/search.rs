//! The scale of each group that gives the least weighted error.

use crate::simd::{LANES, Simd};
use crate::tensor::encode::{Rounder, range};
use crate::tensor::scales::Group;
use crate::{Error, PackedTensor, Quantizer, Scheme, dispatch, parallel};

/// The group's range is tried at these fiftieths of its size. A wider one can put a level on an important value.
const STRETCHES: std::ops::RangeInclusive<u8> = 32..=60;

/// Sets the scales of `tensor`. `importance` has a weight for each column.
pub(super) fn choose_scales(
    quantizer: &Quantizer,
    tensor: &mut PackedTensor<'_>,
    scheme: Scheme,
    values: &[f32],
    importance: &[f32],
) -> Result<(), Error> {
    // Blocks cross rows, so a vector may start at any column and run past the last.
    let cyclic: Vec<f32> = importance.iter().copied().cycle().take(importance.len() + LANES).collect();
    let (layout, stored) = (tensor.layout, scheme.with_double_quant(false));
    tensor.layout.format = stored.into();
    let tasks = tensor.blank_scales(stored)?;
    parallel::for_each(tasks, |mut task| {
        for index in task.groups.clone() {
            let start = index * layout.group_len;
            let group = &values[start..values.len().min(start + layout.group_len)];
            task.store(index, dispatch!(best_group(quantizer, scheme, index, (start, group), &cyclic)));
        }
    });
    if scheme.double_quant() {
        tensor.nest_scales(scheme)?;
    }
    Ok(())
}

#[inline(always)]
fn best_group<S: Simd>(
    s: S,
    quantizer: &Quantizer,
    scheme: Scheme,
    index: usize,
    (start, values): (usize, &[f32]),
    cyclic: &[f32],
) -> Group {
    let (rounder, width) = (Rounder::new(s, scheme), cyclic.len() - LANES);
    let (low, high) = quantizer.static_range(index).unwrap_or(range(s, values));
    let (middle, half) = if low < 0.0 && high > 0.0 {
        (0.0, (low, high))
    } else {
        (low / 2.0 + high / 2.0, (low / 2.0 - high / 2.0, high / 2.0 - low / 2.0))
    };
    let mut best = (f32::INFINITY, scheme.fit(low, high, quantizer.scale_limits));
    for stretch in STRETCHES {
        let stretch = f32::from(stretch) / 50.0;
        let group = scheme.fit(middle + half.0 * stretch, middle + half.1 * stretch, quantizer.scale_limits);
        let (mut cost, mut column) = (s.splat(0.0), start % width);
        for line in values.chunks(LANES) {
            let level = rounder.nearest_level((s.read(line) - group.offset) / group.divisor() + group.zero);
            let (error, weights) = (group.apply(level) - s.read(line), s.read(&cyclic[column..column + line.len()]));
            cost = (error * weights).mul_add(error, cost);
            column = if column + LANES < width { column + LANES } else { (column + LANES) % width };
        }
        if cost.sum() < best.0 {
            best = (cost.sum(), group);
        }
    }
    best.1
}
