//! A table of what sixteen 4-bit codes stand for.

use super::{LANES, Line};

/// Sixteen floats, and the same split into their four bytes. Byte shuffles look those up faster than AVX2 and NEON
/// can look up floats.
#[derive(Debug)]
pub struct Levels {
    pub floats: Line,
    pub planes: [[u8; LANES]; 4],
}

impl Levels {
    pub const fn new(floats: Line) -> Self {
        let (mut planes, mut at) = ([[0; LANES]; 4], 0);
        while at < 4 * LANES {
            planes[at % 4][at / 4] = floats[at / 4].to_le_bytes()[at % 4];
            at += 1;
        }
        Self { floats, planes }
    }
}
