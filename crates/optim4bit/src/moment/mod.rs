//! Packing one moment of a span.
//!
//! A span is cut into blocks, whose values share one or two scales. The scales fix the block's [grid] of levels, and each
//! value is stored as the code of a level. The bytes hold all of the scales and then all of the codes. The kernels work
//! on lines, which are the sixteen values of one vector.
//!
//! The first moment is stored divided by the root of the second. Its values are then alike in size across a block,
//! however much the gradients' scales differ, and a rounding error cannot turn into a large step.

mod dither;
mod grid;
mod scales;
mod split;

use tightfit_quant_core::internal::simd::{Floats, Ints, LANES, Line, Simd, padded};

use crate::format::{Formats, Moment, MomentFormat, SPAN, Width};
pub(crate) use dither::Dither;
use grid::{Grid, with_grid};
use scales::{NESTED_HEADER, Scales};

/// A format together with the moment that it is used for, which decides its levels and scales.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Codec {
    pub format: MomentFormat,
    pub moment: Moment,
}

/// What [`encode`] needs beside the values.
#[derive(Clone, Copy)]
pub(crate) struct Encoding {
    /// The thresholds of rounding, from the span's first value on.
    pub dither: Dither,
    /// As many bytes as are encoded are prefetched from this address. Encoding is arithmetic alone, and would leave the
    /// memory idle.
    pub prefetch: usize,
}

/// Approximates the square root within 4%, and is never zero. Being cheap matters more than being close: it only has to
/// be the same when encoding and decoding.
#[inline(always)]
fn rough_root<S: Simd>(value: Floats<S>) -> Floats<S> {
    ((value.bits() >> 1) + 0x1FBD_1DF5).as_floats()
}

impl Codec {
    pub fn new(formats: Formats, moment: Moment) -> Self {
        let format = match moment {
            Moment::First => formats.first,
            Moment::Second => formats.second,
        };
        Self { format, moment }
    }

    fn scales_per_block(self) -> usize {
        self.format.scales_per_block(self.moment)
    }

    fn is_packed(self) -> bool {
        self.format.width != Width::Bits32
    }

    /// Whether the second moment, as stored, is needed to encode or decode this one.
    pub fn is_relative(self) -> bool {
        self.moment == Moment::First && self.is_packed()
    }

    /// Whether a block has the two floats that a [split] is stored in.
    fn can_split(self) -> bool {
        self.scales_per_block() == 2 && !self.format.double_quant
    }

    /// The codec that a span of `len` values falls back on if it is too wide for double-quantized scales: the same
    /// levels, with floats for scales, in the smallest blocks for which those fit after the header.
    pub fn widened(self, len: usize) -> Option<Self> {
        if self.scales_per_block() != 2 || !self.format.double_quant {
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
        self.format.scale_bytes(self.moment, len)
    }

    /// The bytes that a span of `len` values takes.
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
    let (mut scale_bytes, codes) = bytes[..codec.bytes(len)].split_at(codec.scale_bytes(len));
    if !codec.is_packed() {
        bytemuck::cast_slice_mut(out).copy_from_slice(codes);
        return;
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

/// Looks up each code in its block's grid. A line of codes takes `BYTES` bytes.
#[inline(always)]
fn decode_blocks<S: Simd, G: Grid<S>, const BYTES: usize>(
    s: S,
    codec: Codec,
    scales: &Scales,
    codes: &[u8],
    out: &mut [Line],
) {
    let codes = codes.as_chunks::<BYTES>().0;
    let grids = Grids::<S, G>::new(s, codec, scales);
    for_blocks(
        codec,
        out,
        #[inline(always)]
        |index, start, block| {
            let grid = grids.get(index);
            let codes = &codes[start..][..block.len()];
            for (line, bytes) in block.iter_mut().zip(codes) {
                *line = grid.value(line_of_codes(s, bytes)).to_array();
            }
        },
    );
}

/// Reads sixteen codes from as many bytes or, if they have 4 bits, from eight.
#[inline(always)]
fn line_of_codes<S: Simd>(s: S, bytes: &[u8]) -> Ints<S> {
    match bytes.first_chunk() {
        Some(bytes) => Ints::from_u8(s, bytes),
        None => Ints::from_nibbles(s, bytes.first_chunk().expect("eight bytes")) & 15,
    }
}

/// Encodes `values` to the start of `bytes`, and leaves them changed. `second` is read only for a relative moment.
#[inline(always)]
pub(crate) fn encode<S: Simd>(
    s: S,
    mut codec: Codec,
    values: &mut [Line],
    second: &[Line],
    encoding: Encoding,
    bytes: &mut [u8],
) {
    let len = values.len() * LANES;
    let (mut scale_bytes, codes) = bytes[..codec.bytes(len)].split_at_mut(codec.scale_bytes(len));
    if !codec.is_packed() {
        codes.copy_from_slice(bytemuck::cast_slice(values));
        return;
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
        split::encode(codec, values, &mut scales, with_zeros, scale_bytes, encoding.dither);
    }
    with_grid!(codec, encode_blocks(s, codec, &scales, values, encoding, codes));
    scales::store(s, codec, &scales, encoding.dither, scale_bytes);
}

/// Rounds each value to a code of its block's grid. A line of codes takes `BYTES` bytes.
#[inline(always)]
fn encode_blocks<S: Simd, G: Grid<S>, const BYTES: usize>(
    s: S,
    codec: Codec,
    scales: &Scales,
    values: &mut [Line],
    encoding: Encoding,
    codes: &mut [u8],
) {
    let Encoding { dither, prefetch } = encoding;
    let grids = Grids::<S, G>::new(s, codec, scales);
    let mut thresholds = dither.thresholds(s, codec.format.rounding);
    for_blocks(
        codec,
        values,
        #[inline(always)]
        |index, start, block| {
            // A split block holds its codes already.
            if grids.is_split(index) {
                thresholds.skip(block.len());
                return;
            }
            let grid = grids.get(index);
            for (number, line) in block.iter_mut().enumerate() {
                s.prefetch(prefetch.wrapping_add((start + number) * size_of::<Line>()));
                *line = grid.code(s.load(line), thresholds.next()).as_floats().to_array();
            }
        },
    );
    // Packing the codes has its own loop, as a long chain of dependent instructions keeps iterations from overlapping.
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
        Self { s, shape: G::shape(s, codec), scales, per_block: codec.scales_per_block() }
    }

    #[inline(always)]
    fn is_split(&self, block: usize) -> bool {
        split::is_split(self.scales[self.per_block * block])
    }

    #[inline(always)]
    fn get(&self, block: usize) -> G {
        let largest = self.scales[self.per_block * block];
        let smallest = self.scales[self.per_block * (block + 1) - 1];
        G::new(self.s, self.shape, largest, smallest)
    }
}
