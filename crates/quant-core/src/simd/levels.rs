//! A table of what sixteen 4-bit codes stand for.

use super::{LANES, Line};

/// The sixteen levels in several layouts. AVX2 and NEON look up bytes faster than floats, so they use the planes.
#[derive(Debug)]
pub struct Levels {
    /// The level of each code.
    pub floats: Line,
    /// `planes[byte][code]` is one of the four little-endian bytes of `floats[code]`.
    pub planes: [[u8; LANES]; 4],
    /// The level of each code as the nearest multiple of `byte_unit`, for integer products.
    pub bytes: [i8; LANES],
    /// One over the greatest whole number that leaves every level within a byte. Whole levels so stay exact.
    pub byte_unit: f32,
}

impl Levels {
    /// The table in which code `i` stands for `floats[i]`.
    pub const fn new(floats: Line) -> Self {
        let mut largest: f32 = 0.0;
        let mut code = 0;
        while code < LANES {
            largest = largest.max(floats[code].abs());
            code += 1;
        }
        let factor = (127.0 / largest).floor();

        let mut planes = [[0; LANES]; 4];
        let mut bytes = [0; LANES];
        let mut code = 0;
        while code < LANES {
            [planes[0][code], planes[1][code], planes[2][code], planes[3][code]] = floats[code].to_le_bytes();
            bytes[code] = (floats[code] * factor).round() as i8;
            code += 1;
        }
        Self { floats, planes, bytes, byte_unit: 1.0 / factor }
    }
}
