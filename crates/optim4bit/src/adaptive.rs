//! Choosing a tensor's formats from the shape of its gradients.

use crate::format::Formats;
use crate::{Levels, MomentFormat};

/// The kurtosis above which tails count as heavy, and below which they count as light again. The gap keeps a tensor
/// from switching back and forth, as each switch rounds the moments once more.
const HEAVY_ABOVE: f64 = 6.0;
const LIGHT_BELOW: f64 = 4.5;

const fn double_quantized(levels: Levels, block: usize) -> MomentFormat {
    MomentFormat::bits_4(levels).with_block_size(block).with_double_quant(true)
}

// Of all pairs that fit in the default's bytes, these give the step the least error.
const FOR_LIGHT_TAILS: Formats = Formats {
    first: double_quantized(Levels::Nf4, 16),
    second: MomentFormat::bits_4(Levels::Nf4).with_block_size(512),
};
const FOR_HEAVY_TAILS: Formats =
    Formats { first: double_quantized(Levels::Nf4, 32), second: double_quantized(Levels::Log, 64) };

/// The formats for a tensor that is in the `current` ones, and whose gradients have this `kurtosis`.
pub(crate) fn choose(current: Formats, kurtosis: f64) -> Formats {
    let threshold = if current == FOR_HEAVY_TAILS { LIGHT_BELOW } else { HEAVY_ABOVE };
    if kurtosis > threshold { FOR_HEAVY_TAILS } else { FOR_LIGHT_TAILS }
}
