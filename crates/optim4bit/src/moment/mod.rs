//! Packing a span of one moment: first its blocks' scales, then its codes.
//!
//! The first moment is stored divided by the root of the second. Its values are then alike in size across a block,
//! however much the gradients' scales differ, and a rounding error cannot turn into a large step.

mod dither;
mod grid;
mod scales;
mod split;

use tightfit_quant_core::simd::{Floats, Ints, LANES, Line, Simd, padded};

use crate::format::{Moment, MomentFormat, SPAN, Width};
pub(crate) use dither::Dither;
use grid::{Grid, with_grid};
use scales::{NESTED_HEADER, Scales};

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

    /// Whether a block has the two floats that a [split] is stored in.
    fn can_split(self) -> bool {
        self.format.scales_per_block(self.moment) == 2 && !self.format.double_quant
    }

    /// The codec that a span of `len` values falls back on if it is too wide for double-quantized scales: the same
    /// levels, with floats for scales, in the smallest blocks for which those fit after the header.
    pub fn widened(self, len: usize) -> Option<Self> {
        if self.format.scales_per_block(self.moment) != 2 || !self.format.double_quant {
            return None;
        }
        let room = self.scale_bytes(len).checked_sub(NESTED_HEADER)?;
        let sizes = (self.format.block.ilog2()..=SPAN.ilog2()).map(|power| 1 << power);
        let plain = self.format.with_double_quant(false);
        let mut codecs = sizes.map(|block| Self { format: plain.with_block_size(block), ..self });
        codecs.find(|codec| codec.scale_bytes(len) <= room)
    }

    /// Whether the span of `len` values that starts at `bytes` is widened or has a split block.
    pub fn has_split(self, bytes: &[u8], len: usize) -> bool {
        let scales = &bytes[..self.scale_bytes(len)];
        if self.can_split() {
            scales.chunks(8).any(|pair| split::is_split(f32::from_le_bytes(padded(pair, 0))))
        } else {
            self.widened(len).is_some() && scales::is_widened(scales)
        }
    }

    fn scale_bytes(self, len: usize) -> usize {
        self.format.span_parts(self.moment, len).0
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
pub(crate) fn decode<S: Simd>(s: S, mut codec: Codec, bytes: &[u8], second: &[Line], out: &mut [Line]) {
    let len = out.len() * LANES;
    let (scales_len, codes_len) = codec.format.span_parts(codec.moment, len);
    let (mut scale_bytes, codes) = bytes[..scales_len + codes_len].split_at(scales_len);
    if !codec.is_packed() {
        return bytemuck::cast_slice_mut(out).copy_from_slice(codes);
    }
    if let Some(widened) = codec.widened(len)
        && scales::is_widened(scale_bytes)
    {
        codec = widened;
        scale_bytes = &scale_bytes[NESTED_HEADER..][..codec.scale_bytes(len)];
    }
    let mut scales: Scales = [0.0; _];
    scales::load(s, codec, scale_bytes, &mut scales);
    with_grid!(codec, decode_blocks(s, codec, &scales, codes, out));
    if codec.can_split() {
        split::decode(s, codec, &scales, codes, out);
    }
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
                *line = grid.value(line_of_codes(s, bytes)).to_array();
            }
        },
    );
}

/// Sixteen codes, from as many bytes or from eight.
#[inline(always)]
fn line_of_codes<S: Simd>(s: S, bytes: &[u8]) -> Ints<S> {
    match bytes.first_chunk() {
        Some(bytes) => Ints::from_u8(s, bytes),
        None => Ints::from_nibbles(s, bytes.first_chunk().expect("eight bytes")) & 15,
    }
}

/// Encodes `values`, and leaves them changed. Meanwhile it prefetches as many bytes from address `upcoming`: encoding
/// is arithmetic alone, and would leave the memory idle.
#[inline(always)]
pub(crate) fn encode<S: Simd>(
    s: S,
    mut codec: Codec,
    values: &mut [Line],
    second: &[Line],
    (dither, upcoming): (Dither, usize),
    bytes: &mut [u8],
) {
    let len = values.len() * LANES;
    let (scales_len, codes_len) = codec.format.span_parts(codec.moment, len);
    let (mut scale_bytes, codes) = bytes[..scales_len + codes_len].split_at_mut(scales_len);
    if !codec.is_packed() {
        return codes.copy_from_slice(bytemuck::cast_slice(values));
    }
    if codec.is_relative() {
        for (line, second) in values.iter_mut().zip(second) {
            *line = (s.load(line) / rough_root(s.load(second))).to_array();
        }
    }
    let mut scales: Scales = [0.0; _];
    let mut with_zeros = scales::measure(s, codec, values, &mut scales);
    if let Some(widened) = codec.widened(len)
        && (with_zeros != 0 || scales::too_wide_to_nest(&scales, scale_bytes))
    {
        codec = widened;
        scale_bytes = &mut scales::mark_widened(scale_bytes)[..codec.scale_bytes(len)];
        with_zeros = scales::measure(s, codec, values, &mut scales);
    }
    if codec.can_split() {
        split::encode(codec, values, &mut scales, with_zeros, scale_bytes, dither);
    }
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
            // A split block holds its codes already.
            if grids.is_split(index) {
                return thresholds.skip(block.len());
            }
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
    fn is_split(&self, block: usize) -> bool {
        split::is_split(self.scales[self.per_block * block])
    }

    #[inline(always)]
    fn get(&self, block: usize) -> G {
        G::new(self.s, self.shape, self.scales[self.per_block * block], self.scales[self.per_block * (block + 1) - 1])
    }
}
