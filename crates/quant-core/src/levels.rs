//! The values that codes stand for.

use std::sync::LazyLock;

use crate::simd::Line;

/// The level of each NormalFloat4 code.
#[allow(clippy::excessive_precision, reason = "these are the published digits")]
pub(crate) const NF4: Line = [
    -1.0,
    -0.696_192_800_998_687_7,
    -0.525_073_051_452_636_7,
    -0.394_917_488_098_144_53,
    -0.284_441_381_692_886_35,
    -0.184_773_430_228_233_34,
    -0.091_050_036_251_544_95,
    0.0,
    0.079_580_299_556_255_34,
    0.160_930_201_411_247_25,
    0.246_112_301_945_686_34,
    0.337_915_241_718_292_24,
    0.440_709_829_330_444_34,
    0.562_617_003_917_694_1,
    0.722_956_836_223_602_3,
    1.0,
];

/// The level of each FP4 code. The top bit of a code is the sign.
pub(crate) const FP4: Line = {
    let twelfths = [0.0, 0.0625, 8.0, 12.0, 4.0, 6.0, 2.0, 3.0];
    let mut levels = [0.0; 16];
    let mut code = 0;
    while code < 8 {
        levels[code] = twelfths[code] / 12.0;
        levels[code + 8] = 0.0 - levels[code];
        code += 1;
    }
    levels
};

/// FP4's codes in ascending order of value. Of the two zeros, bitsandbytes puts code 0 first.
pub(crate) const FP4_ASCENDING: [u32; 16] = [11, 10, 13, 12, 15, 14, 9, 0, 8, 1, 6, 7, 4, 5, 2, 3];

/// The level of each code of asymmetric INT4.
pub(crate) const UINT4: Line = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
/// The level of each code of symmetric INT4.
pub(crate) const INT4: Line = [-8., -7., -6., -5., -4., -3., -2., -1., 0., 1., 2., 3., 4., 5., 6., 7.];

/// bitsandbytes' signed 8-bit dynamic map, whose entries are the levels of double-quantized scales.
///
/// It ascends from almost -1 to 1. Each power of ten has twice as many levels as the one below it, at the middles of
/// equal intervals. Every step is rounded as PyTorch rounds it, so that the bits are the same.
pub(crate) static DYNAMIC_MAP: LazyLock<[f32; 256]> = LazyLock::new(|| {
    const ZERO_CODE: usize = 127;
    let mut map = [0.0; 256];
    map[255] = 1.0;
    for decade in 0..7 {
        let intervals = 1usize << decade;
        let step = (1.0 - 0.1f32) / intervals as f32;
        // PyTorch's `linspace` counts from the nearer end.
        let edge = |k: usize| {
            if k < intervals.div_ceil(2) {
                step.mul_add(k as f32, 0.1)
            } else {
                step.mul_add(-((intervals - k) as f32), 1.0)
            }
        };
        let magnitude = 10f64.powi(decade - 6) as f32;
        for k in 0..intervals {
            let middle = (edge(k) + edge(k + 1)) / 2.0;
            map[ZERO_CODE + intervals + k] = magnitude * middle;
            map[ZERO_CODE - intervals - k] = -(magnitude * middle);
        }
    }
    map
});
