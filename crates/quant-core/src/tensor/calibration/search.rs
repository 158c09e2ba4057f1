//! Searching for the scale of each group that gives the least weighted error.

use std::ops::RangeInclusive;

use crate::simd::{LANES, Simd};
use crate::tensor::encode::Rounder;
use crate::tensor::group::Group;
use crate::{Error, PackedTensor, Quantizer, Scheme, dispatch, parallel};

/// The sizes at which a group's range is tried, in fiftieths of its own. A narrower range has finer levels, and a wider
/// one can put a level on an important value.
const STRETCHES: RangeInclusive<u8> = 32..=60;

/// Sets the scales of `tensor` for the weight's row-major `values`. `importance` has an entry for each column.
pub(super) fn choose_scales(
    quantizer: &Quantizer,
    tensor: &mut PackedTensor<'_>,
    scheme: Scheme,
    values: &[f32],
    importance: &[f32],
) -> Result<(), Error> {
    let search = Search {
        quantizer,
        scheme,
        values,
        group_len: tensor.layout.group_len,
        columns: importance.len(),
        importance: importance.iter().copied().cycle().take(importance.len() + LANES).collect(),
    };
    parallel::for_each(tensor.allocate_scales(scheme)?, |mut writer| {
        for index in writer.groups.clone() {
            writer.store(index, dispatch!(best_group(&search, index)));
        }
    });
    if scheme.double_quant() {
        tensor.quantize_scales(scheme)?;
    }
    Ok(())
}

/// What the searches of all groups share.
struct Search<'a> {
    quantizer: &'a Quantizer,
    scheme: Scheme,
    values: &'a [f32],
    group_len: usize,
    columns: usize,
    /// The importance of each column, continued from the first for one more vector. Blocks cross rows, so a vector
    /// may start at any column and run past the last.
    importance: Vec<f32>,
}

/// Tries each of the [`STRETCHES`] on group `index`, and returns the one with the least weighted squared error.
#[inline(always)]
fn best_group<S: Simd>(s: S, search: &Search<'_>, index: usize) -> Group {
    let Search { quantizer, scheme, columns, .. } = *search;
    let importance = search.importance.as_slice();
    let start = index * search.group_len;
    let values = &search.values[start..search.values.len().min(start + search.group_len)];
    let rounder = Rounder::new(s, scheme);

    // A range is stretched around zero if it includes zero, and otherwise around its middle.
    let (low, high) = quantizer.group_range(s, index, values);
    let includes_zero = low < 0.0 && high > 0.0;
    let centre = if includes_zero { 0.0 } else { low / 2.0 + high / 2.0 };
    let reach_down = if includes_zero { low } else { low / 2.0 - high / 2.0 };
    let reach_up = if includes_zero { high } else { high / 2.0 - low / 2.0 };

    let mut best = Group::fit(scheme, low, high, quantizer.scale_limits);
    let mut least_cost = f32::INFINITY;
    for fiftieths in STRETCHES {
        let stretch = f32::from(fiftieths) / 50.0;
        let stretched_low = centre + reach_down * stretch;
        let stretched_high = centre + reach_up * stretch;
        let group = Group::fit(scheme, stretched_low, stretched_high, quantizer.scale_limits);

        let mut costs = s.splat(0.0);
        let mut column = start % columns;
        for line in values.chunks(LANES) {
            let original = s.read(line);
            let levels = rounder.nearest_level((original - group.offset) / group.divisor() + group.zero);
            let errors = group.values(levels) - original;
            let weights = s.read(&importance[column..column + line.len()]);
            costs = (errors * weights).mul_add(errors, costs);
            column += LANES;
            if column >= columns {
                column %= columns;
            }
        }
        let cost = costs.sum();
        if cost < least_cost {
            best = group;
            least_cost = cost;
        }
    }
    best
}
