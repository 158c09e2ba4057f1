//! A table of what sixteen 4-bit codes stand for.

use super::{LANES, Line};

/// The sixteen levels in two layouts. AVX2 and NEON look up bytes faster than floats, so they use the planes.
#[derive(Debug)]
pub struct Levels {
    /// The level of each code.
    pub floats: Line,
    /// `planes[byte][code]` is one of the four little-endian bytes of `floats[code]`.
    pub planes: [[u8; LANES]; 4],
}

impl Levels {
    /// The table in which code `i` stands for `floats[i]`.
    pub const fn new(floats: Line) -> Self {
        let mut planes = [[0; LANES]; 4];
        let mut code = 0;
        while code < LANES {
            let bytes = floats[code].to_le_bytes();
            planes[0][code] = bytes[0];
            planes[1][code] = bytes[1];
            planes[2][code] = bytes[2];
            planes[3][code] = bytes[3];
            code += 1;
        }
        Self { floats, planes }
    }
}
