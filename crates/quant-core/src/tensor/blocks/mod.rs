//! Decoding llama.cpp's blocks. Every step is exact but the last, so all instruction sets give llama.cpp's bits.

mod encode;
mod fit;

use half::f16;

use crate::block_type::RUN;
use crate::simd::{Floats, Ints, LANES, Line, Simd};
use crate::{BlockType, Blocks};
pub(super) use encode::encode_blocks;

/// The levels of IQ4_NL.
const UNEVEN_LEVELS: Line =
    [-127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0];

/// The sixteen bytes from `start`, one in each lane.
#[inline(always)]
fn bytes_at<S: Simd>(s: S, block: &[u8], start: usize) -> Ints<S> {
    Ints::from_u8(s, block[start..].first_chunk().expect("the block has them"))
}

/// The 16 bits at `start`.
#[inline(always)]
fn bits_at(block: &[u8], start: usize) -> u16 {
    u16::from_le_bytes([block[start], block[start + 1]])
}

/// The f16 at `start`, in every lane.
#[inline(always)]
fn half_at<S: Simd>(s: S, block: &[u8], start: usize) -> Floats<S> {
    Floats::from_f16(s, &bytemuck::must_cast([bits_at(block, start); LANES]))
}

/// Sixteen in each lane whose own one of these `bits` is set, and zero in the others.
#[inline(always)]
fn fifth_bits<S: Simd>(s: S, bits: u16) -> Ints<S> {
    const TO_TOP: [u32; LANES] = [32768, 16384, 8192, 4096, 2048, 1024, 512, 256, 128, 64, 32, 16, 8, 4, 2, 1];
    (s.load_ints(&TO_TOP) * u32::from(bits)) >> 11 & 16
}

/// The codes of a block of 32 values. Its last sixteen bytes have the first half's low bits in their low nibbles.
#[inline(always)]
fn small_codes<S: Simd>(s: S, block: &[u8], has_five_bits: bool) -> [Floats<S>; 2] {
    let start = block.len() - LANES;
    let nibbles = bytes_at(s, block, start);
    let mut first = nibbles & 15;
    let mut second = nibbles >> 4;
    if has_five_bits {
        first = first + fifth_bits(s, bits_at(block, start - 4));
        second = second + fifth_bits(s, bits_at(block, start - 2));
    }
    [first.to_floats(), second.to_floats()]
}

/// The 6-bit scale and offset of one run of a Q4_K or Q5_K block. Those of the last four runs are split in two.
#[inline(always)]
fn six_bit_pair(block: &[u8], run: usize) -> [u8; 2] {
    let packed = &block[4..16];
    if run < 4 {
        return [packed[run] & 63, packed[run + 4] & 63];
    }
    [packed[run + 4] & 15 | packed[run - 4] >> 6 << 4, packed[run + 4] >> 4 | packed[run] >> 6 << 4]
}

/// One run of a Q4_K or Q5_K block. Two runs share 32 bytes, and all eight share those of the fifth bits.
#[inline(always)]
fn offset_run<S: Simd>(s: S, block: &[u8], run: usize, has_five_bits: bool) -> [Floats<S>; 2] {
    let [scale, offset] = six_bit_pair(block, run);
    let scale = half_at(s, block, 0) * f32::from(scale);
    let offset = half_at(s, block, 2) * f32::from(offset);
    let nibbles = block.len() - 128 + RUN * (run / 2);
    let mut values = [scale; 2];
    for (half, values) in values.iter_mut().enumerate() {
        let mut codes = bytes_at(s, block, nibbles + LANES * half) >> (4 * (run as u32 % 2)) & 15;
        if has_five_bits {
            codes = codes + ((bytes_at(s, block, 16 + LANES * half) >> run as u32 & 1) << 4);
        }
        *values = codes.to_floats() * scale - offset;
    }
    values
}

/// One run of a Q6_K block. Four runs share 64 bytes of low bits, and 32 of high ones.
#[inline(always)]
fn six_bit_run<S: Simd>(s: S, block: &[u8], run: usize) -> [Floats<S>; 2] {
    let unit = half_at(s, block, 208);
    let (four, place) = (run / 4, run % 4);
    let mut values = [unit; 2];
    for (half, values) in values.iter_mut().enumerate() {
        let low = bytes_at(s, block, 64 * four + RUN * (place % 2) + LANES * half) >> (4 * (place as u32 / 2)) & 15;
        let high = bytes_at(s, block, 128 + RUN * four + LANES * half) >> (2 * place as u32) & 3;
        let scale = unit * f32::from(block[192 + 2 * run + half] as i8);
        *values = ((low + (high << 4)).to_floats() - 32.0) * scale;
    }
    values
}

/// Decodes the run with this index among those in `bytes`.
#[inline(always)]
fn decode_run<S: Simd>(s: S, block_type: BlockType, bytes: &[u8], run: usize) -> [Floats<S>; 2] {
    // With a constant type in each arm, a block's length is one too, and its bounds are checked once.
    macro_rules! block {
        ($type:ident) => {
            &bytes[run / (BlockType::$type.values() / RUN) * BlockType::$type.bytes()..][..BlockType::$type.bytes()]
        };
    }
    match block_type {
        BlockType::Q4_0 => centred(s, block!(Q4_0), false),
        BlockType::Q5_0 => centred(s, block!(Q5_0), true),
        BlockType::Q4_1 => with_offset(s, block!(Q4_1), false),
        BlockType::Q5_1 => with_offset(s, block!(Q5_1), true),
        BlockType::Q8_0 => {
            let block = block!(Q8_0);
            let scale = half_at(s, block, 0);
            let (codes, _) = block[2..].as_chunks();
            [Ints::from_i8(s, &codes[0]).to_floats() * scale, Ints::from_i8(s, &codes[1]).to_floats() * scale]
        }
        BlockType::IQ4_NL => {
            let block = block!(IQ4_NL);
            let table = s.load(&UNEVEN_LEVELS) * half_at(s, block, 0);
            let nibbles = bytes_at(s, block, 2);
            [table.lookup(nibbles), table.lookup(nibbles >> 4)]
        }
        BlockType::Q4_K => offset_run(s, block!(Q4_K), run % 8, false),
        BlockType::Q5_K => offset_run(s, block!(Q5_K), run % 8, true),
        BlockType::Q6_K => six_bit_run(s, block!(Q6_K), run % 8),
    }
}

#[inline(always)]
fn centred<S: Simd>(s: S, block: &[u8], has_five_bits: bool) -> [Floats<S>; 2] {
    let centre = if has_five_bits { 16.0 } else { 8.0 };
    let scale = half_at(s, block, 0);
    let [first, second] = small_codes(s, block, has_five_bits);
    [(first - centre) * scale, (second - centre) * scale]
}

#[inline(always)]
fn with_offset<S: Simd>(s: S, block: &[u8], has_five_bits: bool) -> [Floats<S>; 2] {
    let (scale, offset) = (half_at(s, block, 0), half_at(s, block, 2));
    let [first, second] = small_codes(s, block, has_five_bits);
    [first * scale + offset, second * scale + offset]
}

/// Like [`PackedTensor::decode`](super::PackedTensor::decode), for a tensor of these `bytes`.
#[inline(always)]
pub(super) fn decode<S: Simd>(
    s: S,
    blocks: Blocks,
    bytes: &[u8],
    start: usize,
    len: usize,
    mut sink: impl FnMut(usize, Floats<S>),
) {
    let whole_runs = if start.is_multiple_of(RUN) { len / RUN } else { 0 };
    for index in 0..whole_runs {
        let [first, second] = decode_run(s, blocks.block_type(), bytes, blocks.stored_run(start / RUN + index));
        sink(2 * index, first);
        sink(2 * index + 1, second);
    }
    for line in 2 * whole_runs..len.div_ceil(LANES) {
        let first = line * LANES;
        sink(line, s.load(&decode_line(s, blocks, bytes, start + first, LANES.min(len - first))));
    }
}

/// Decodes up to sixteen values that are not half of a whole run.
#[inline(never)]
fn decode_line<S: Simd>(s: S, blocks: Blocks, bytes: &[u8], start: usize, len: usize) -> Line {
    let mut runs = [[[0.0; LANES]; 2]; 2];
    s.enable(
        #[inline(always)]
        || {
            for run in start / RUN..(start + len).div_ceil(RUN) {
                let [first, second] = decode_run(s, blocks.block_type(), bytes, blocks.stored_run(run));
                runs[run - start / RUN] = [first.to_array(), second.to_array()];
            }
        },
    );
    let mut line = [0.0; LANES];
    line[..len].copy_from_slice(&runs.as_flattened().as_flattened()[start % RUN..][..len]);
    line
}

/// The index of the first block that has a scale or an offset which is not finite.
pub(super) fn first_invalid_block(block_type: BlockType, bytes: &[u8]) -> Option<usize> {
    let halves: &[usize] = match block_type {
        BlockType::Q4_0 | BlockType::Q5_0 | BlockType::Q8_0 | BlockType::IQ4_NL => &[0],
        BlockType::Q4_1 | BlockType::Q5_1 | BlockType::Q4_K | BlockType::Q5_K => &[0, 2],
        BlockType::Q6_K => &[208],
    };
    let is_valid = |block: &[u8]| halves.iter().all(|&start| f16::from_bits(bits_at(block, start)).is_finite());
    bytes.chunks_exact(block_type.bytes()).position(|block| !is_valid(block))
}
