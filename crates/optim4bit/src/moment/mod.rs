//! Packing a span of one moment: first its blocks' scales, then its codes.
//!
//! The first moment is stored divided by the root of the second. Its values are then alike in size across a block,
//! however much the gradients' scales differ, and a rounding error cannot turn into a large step.

mod grid;

use tightfit_quant_core::Random;
use tightfit_quant_core::simd::{Floats, Ints, LANES, Line, Simd};

use crate::format::{Moment, MomentFormat, Rounding, SPAN, Width};
use grid::{Grid, with_grid};

const MOST_SCALES: usize = 2 * SPAN / LANES;

/// One moment's format.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Codec {
    pub format: MomentFormat,
    pub moment: Moment,
}

/// The thresholds of stochastic rounding. Each value starts at a random point and moves on by the golden ratio every
/// step. That covers the interval more evenly than fresh draws would, so errors cancel sooner.
#[derive(Clone, Copy)]
pub(crate) struct Dither {
    random: Random,
    turn: u32,
    position: usize,
}

impl Dither {
    pub fn new(random: Random, step: u64, position: usize) -> Self {
        Self { random, turn: (step as u32).wrapping_mul(0x9E37_79B9), position }
    }

    #[inline(always)]
    fn next<S: Simd>(&mut self, s: S) -> Floats<S> {
        self.position += LANES;
        ((self.random.lanes(s, self.position - LANES) + self.turn) >> 16).fraction()
    }
}

/// Within 4% of the square root, and never zero. Being cheap matters more than being close: it only has to be the same
/// when encoding and decoding.
#[inline(always)]
fn rough_root<S: Simd>(value: Floats<S>) -> Floats<S> {
    ((value.bits() >> 1) + 0x1FBD_1DF5).as_floats()
}

impl Codec {
    fn is_packed(self) -> bool {
        self.format.width != Width::Bits32
    }

    /// Whether the second moment, as stored, is needed to encode or decode this one.
    pub fn is_relative(self) -> bool {
        self.moment == Moment::First && self.is_packed()
    }

    fn split_at(self, lines: usize) -> usize {
        self.format.span_parts(self.moment, lines * LANES).0
    }
}

/// Decodes as many lines as `out` holds. `second` is read only for a relative moment.
#[inline(always)]
pub(crate) fn decode<S: Simd>(s: S, codec: Codec, bytes: &[u8], second: &[Line], out: &mut [Line]) {
    let (scale_bytes, codes) = bytes.split_at(codec.split_at(out.len()));
    if !codec.is_packed() {
        return bytemuck::cast_slice_mut(out).copy_from_slice(codes);
    }
    let mut scales = [0.0; MOST_SCALES];
    bytemuck::cast_slice_mut(&mut scales)[..scale_bytes.len()].copy_from_slice(scale_bytes);
    with_grid!(codec, decode_blocks(s, codec, &scales, codes, out));
    if codec.is_relative() {
        for (line, second) in out.iter_mut().zip(second) {
            *line = (s.load(line) * rough_root(s.load(second))).to_array();
        }
    }
}

#[inline(always)]
fn decode_blocks<S: Simd, G: Grid<S>, const BYTES: usize>(
    s: S,
    codec: Codec,
    scales: &[f32],
    codes: &[u8],
    out: &mut [Line],
) {
    let (block, count) = (codec.format.block / LANES, codec.format.scales_per_block(codec.moment));
    let codes = codes.as_chunks::<BYTES>().0;
    for (index, (out, codes)) in out.chunks_mut(block).zip(codes.chunks(block)).enumerate() {
        let grid = G::new(s, codec, scales[count * index], scales[count * index + count - 1]);
        for (line, bytes) in out.iter_mut().zip(codes) {
            let codes = match bytes.first_chunk() {
                Some(bytes) => Ints::from_u8(s, bytes),
                None => Ints::from_nibbles(s, bytes.first_chunk().expect("eight bytes")) & 15,
            };
            *line = grid.value(codes).to_array();
        }
    }
}

/// Encodes `values`, and leaves them changed.
#[inline(always)]
pub(crate) fn encode<S: Simd>(
    s: S,
    codec: Codec,
    values: &mut [Line],
    second: &[Line],
    dither: Dither,
    bytes: &mut [u8],
) {
    let (scale_bytes, codes) = bytes.split_at_mut(codec.split_at(values.len()));
    if !codec.is_packed() {
        return codes.copy_from_slice(bytemuck::cast_slice(values));
    }
    if codec.is_relative() {
        for (line, second) in values.iter_mut().zip(second) {
            *line = (s.load(line) / rough_root(s.load(second))).to_array();
        }
    }
    let mut scales = [0.0; MOST_SCALES];
    measure_blocks(s, codec, values, &mut scales);
    with_grid!(codec, encode_blocks(s, codec, &scales, values, dither, codes));
    scale_bytes.copy_from_slice(&bytemuck::cast_slice(&scales)[..scale_bytes.len()]);
}

/// Each block's largest size and, if the format has it, its smallest positive value.
#[inline(always)]
fn measure_blocks<S: Simd>(s: S, codec: Codec, values: &[Line], scales: &mut [f32]) {
    let (zero, count) = (s.splat(0.0), codec.format.scales_per_block(codec.moment));
    for (block, scales) in values.chunks(codec.format.block / LANES).zip(scales.chunks_mut(count)) {
        let (mut high, mut low) = (zero, s.splat(f32::MAX));
        if let [largest, smallest] = scales {
            for line in block {
                let line = s.load(line);
                (high, low) = (high.max(line), line.if_greater(zero, low.min(line), low));
            }
            (*largest, *smallest) = (high.largest(), low.smallest());
        } else {
            for line in block {
                high = high.max(s.load(line).abs());
            }
            scales[0] = high.largest();
        }
    }
}

#[inline(always)]
fn encode_blocks<S: Simd, G: Grid<S>, const BYTES: usize>(
    s: S,
    codec: Codec,
    scales: &[f32],
    values: &[Line],
    mut dither: Dither,
    codes: &mut [u8],
) {
    let (block, count) = (codec.format.block / LANES, codec.format.scales_per_block(codec.moment));
    let codes = codes.as_chunks_mut::<BYTES>().0;
    for (index, (values, codes)) in values.chunks(block).zip(codes.chunks_mut(block)).enumerate() {
        let grid = G::new(s, codec, scales[count * index], scales[count * index + count - 1]);
        for (line, bytes) in values.iter().zip(codes) {
            let threshold = match codec.format.rounding {
                Rounding::Nearest => s.splat(0.5),
                Rounding::Stochastic => dither.next(s),
            };
            let codes = grid.code(s.load(line), threshold);
            if BYTES == LANES {
                bytes.copy_from_slice(&codes.to_bytes())
            } else {
                bytes.copy_from_slice(&codes.to_nibbles())
            }
        }
    }
}
