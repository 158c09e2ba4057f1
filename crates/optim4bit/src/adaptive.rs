//! Choosing a tensor's formats from the shape of its gradients.

use crate::{Levels, MomentFormat};

/// The kurtosis above which tails count as heavy, and below which they count as light again. The gap keeps a tensor
/// from switching back and forth, as each switch rounds the moments once more.
const HEAVY_ABOVE: f64 = 6.0;
const LIGHT_BELOW: f64 = 4.5;

const fn nested(levels: Levels, block: usize) -> MomentFormat {
    MomentFormat::bits_4(levels).with_block_size(block).with_double_quant(true)
}

/// Chosen by the error of the step, among all pairs that fit in the default's bytes.
const LIGHT: [MomentFormat; 2] = [nested(Levels::Nf4, 16), MomentFormat::bits_4(Levels::Nf4).with_block_size(512)];
const HEAVY: [MomentFormat; 2] = [nested(Levels::Nf4, 32), nested(Levels::Log, 64)];

pub(crate) fn choose(current: [MomentFormat; 2], kurtosis: f64) -> [MomentFormat; 2] {
    if kurtosis > if current == HEAVY { LIGHT_BELOW } else { HEAVY_ABOVE } { HEAVY } else { LIGHT }
}
