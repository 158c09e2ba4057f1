//! Packing a span of one moment: first its blocks' scales, then its codes.
//!
//! The first moment is stored divided by the root of the second. Its values are then alike in size across a block,
//! however much the gradients' scales differ, and a rounding error cannot turn into a large step.

mod dither;
mod grid;
mod scales;

use tightfit_quant_core::simd::{Floats, Ints, LANES, Line, Simd};

use crate::format::{Moment, MomentFormat, Width};
pub(crate) use dither::Dither;
use grid::{Grid, with_grid};
use scales::Scales;

/// One moment's format.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Codec {
    pub format: MomentFormat,
    pub moment: Moment,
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

    /// Bytes of a span of `len` values.
    pub fn bytes(self, len: usize) -> usize {
        self.format.span_bytes(self.moment, len)
    }
}

/// Runs `work` on each block, with its number and that of its first line. The default size gets a loop of its own, as a
/// known length unrolls.
#[inline(always)]
fn for_blocks(codec: Codec, lines: &mut [Line], mut work: impl FnMut(usize, usize, &mut [Line])) {
    const USUAL: usize = MomentFormat::BITS_8.block_size() / LANES;
    let size = codec.format.block / LANES;
    if size == USUAL && lines.len().is_multiple_of(USUAL) {
        for (index, block) in lines.as_chunks_mut::<USUAL>().0.iter_mut().enumerate() {
            work(index, index * USUAL, block);
        }
    } else {
        for (index, block) in lines.chunks_mut(size).enumerate() {
            work(index, index * size, block);
        }
    }
}

/// Decodes as many lines as `out` holds, from the start of `bytes`. `second` is read only for a relative moment.
#[inline(always)]
pub(crate) fn decode<S: Simd>(s: S, codec: Codec, bytes: &[u8], second: &[Line], out: &mut [Line]) {
    let (scales_len, codes_len) = codec.format.span_parts(codec.moment, out.len() * LANES);
    let (scale_bytes, codes) = bytes[..scales_len + codes_len].split_at(scales_len);
    if !codec.is_packed() {
        return bytemuck::cast_slice_mut(out).copy_from_slice(codes);
    }
    let mut scales: Scales = [0.0; _];
    scales::load(s, codec, scale_bytes, &mut scales);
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
    scales: &Scales,
    codes: &[u8],
    out: &mut [Line],
) {
    let (codes, grids) = (codes.as_chunks::<BYTES>().0, Grids::<S, G>::new(s, codec, scales));
    for_blocks(
        codec,
        out,
        #[inline(always)]
        |index, start, block| {
            let (grid, codes) = (grids.get(index), &codes[start..][..block.len()]);
            for (line, bytes) in block.iter_mut().zip(codes) {
                let codes = match bytes.first_chunk() {
                    Some(bytes) => Ints::from_u8(s, bytes),
                    None => Ints::from_nibbles(s, bytes.first_chunk().expect("eight bytes")) & 15,
                };
                *line = grid.value(codes).to_array();
            }
        },
    );
}

/// Encodes `values`, and leaves them changed. Meanwhile it prefetches as many bytes from address `upcoming`: encoding
/// is arithmetic alone, and would leave the memory idle.
#[inline(always)]
pub(crate) fn encode<S: Simd>(
    s: S,
    codec: Codec,
    values: &mut [Line],
    second: &[Line],
    (dither, upcoming): (Dither, usize),
    bytes: &mut [u8],
) {
    let (scales_len, codes_len) = codec.format.span_parts(codec.moment, values.len() * LANES);
    let (scale_bytes, codes) = bytes[..scales_len + codes_len].split_at_mut(scales_len);
    if !codec.is_packed() {
        return codes.copy_from_slice(bytemuck::cast_slice(values));
    }
    if codec.is_relative() {
        for (line, second) in values.iter_mut().zip(second) {
            *line = (s.load(line) / rough_root(s.load(second))).to_array();
        }
    }
    let mut scales: Scales = [0.0; _];
    scales::measure(s, codec, values, &mut scales);
    with_grid!(codec, encode_blocks(s, codec, &scales, values, (dither, upcoming), codes));
    scales::store(s, codec, &scales, dither, scale_bytes);
}

#[inline(always)]
fn encode_blocks<S: Simd, G: Grid<S>, const BYTES: usize>(
    s: S,
    codec: Codec,
    scales: &Scales,
    values: &mut [Line],
    (dither, upcoming): (Dither, usize),
    codes: &mut [u8],
) {
    let (grids, mut thresholds) = (Grids::<S, G>::new(s, codec, scales), dither.thresholds(s, codec.format.rounding));
    for_blocks(
        codec,
        values,
        #[inline(always)]
        |index, start, block| {
            let grid = grids.get(index);
            for (number, line) in block.iter_mut().enumerate() {
                s.prefetch(upcoming.wrapping_add((start + number) * size_of::<Line>()));
                *line = grid.code(s.load(line), thresholds.next()).as_floats().to_array();
            }
        },
    );
    // A loop of its own: one long chain of dependent instructions keeps the CPU from overlapping iterations.
    for (line, bytes) in values.iter().zip(codes.as_chunks_mut::<BYTES>().0) {
        let codes = s.load(line).bits();
        if BYTES == LANES {
            bytes.copy_from_slice(&codes.to_bytes())
        } else {
            bytes.copy_from_slice(&codes.to_nibbles())
        }
    }
}

/// The grid of each block of a span.
struct Grids<'a, S: Simd, G: Grid<S>> {
    s: S,
    shape: G::Shape,
    scales: &'a Scales,
    per_block: usize,
}

impl<'a, S: Simd, G: Grid<S>> Grids<'a, S, G> {
    #[inline(always)]
    fn new(s: S, codec: Codec, scales: &'a Scales) -> Self {
        Self { s, shape: G::shape(s, codec), scales, per_block: codec.format.scales_per_block(codec.moment) }
    }

    #[inline(always)]
    fn get(&self, block: usize) -> G {
        G::new(self.s, self.shape, self.scales[self.per_block * block], self.scales[self.per_block * (block + 1) - 1])
    }
}
