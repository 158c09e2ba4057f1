//! Rounding values into llama.cpp's blocks. The decoder beside this says where each bit lies.

use half::f16;

use super::fit::{Candidates, Levels, inverse};
use crate::BlockType;
use crate::block_type::RUN;
use crate::simd::{Ints, LANES, Simd};

/// Fills `out`, which is zeros, with the blocks of `values`. Those must be within the range of f16.
#[inline(always)]
pub(in crate::tensor) fn encode_blocks<S: Simd>(s: S, block_type: BlockType, values: &[f32], out: &mut [u8]) {
    let with_offset = |top, highest_offset| Levels::WithOffset { top, highest_offset };
    let levels = match block_type {
        BlockType::Q4_0 => Levels::Centred { half: 8.0 },
        BlockType::Q5_0 => Levels::Centred { half: 16.0 },
        BlockType::Q6_K => Levels::Centred { half: 32.0 },
        BlockType::Q8_0 => Levels::Bytes,
        BlockType::IQ4_NL => Levels::Uneven,
        BlockType::Q4_1 => with_offset(15.0, f32::MAX),
        BlockType::Q5_1 => with_offset(31.0, f32::MAX),
        BlockType::Q4_K => with_offset(15.0, 0.0),
        BlockType::Q5_K => with_offset(31.0, 0.0),
    };
    for (values, block) in values.chunks_exact(block_type.values()).zip(out.chunks_exact_mut(block_type.bytes())) {
        match block_type {
            BlockType::Q4_K | BlockType::Q5_K => encode_with_offsets(s, levels, values, block),
            BlockType::Q6_K => encode_six_bits(s, levels, values, block),
            _ => encode_small(s, levels, values, block),
        }
    }
}

/// Stores `value` as an f16 at `start`, and returns what it became.
#[inline(always)]
fn put_half(value: f32, block: &mut [u8], start: usize) -> f32 {
    let half = f16::from_f32(value);
    block[start..start + 2].copy_from_slice(&half.to_le_bytes());
    half.to_f32()
}

/// The codes of sixteen or thirty-two values.
#[inline(always)]
fn codes<S: Simd>(s: S, levels: Levels, values: &[f32], scale: f32, offset: f32) -> [u8; RUN] {
    let mut codes = [[0; LANES]; 2];
    for (line, values) in values.chunks(LANES).enumerate() {
        codes[line] = levels.code(s, (s.read(values) - offset) * inverse(s, s.splat(scale))).to_bytes();
    }
    bytemuck::must_cast(codes)
}

#[inline(always)]
fn encode_small<S: Simd>(s: S, levels: Levels, values: &[f32], block: &mut [u8]) {
    let (scale, offset) = levels.fit(s, values, true);
    put_half(scale, block, 0);
    let mut rest = 2;
    if matches!(levels, Levels::WithOffset { .. }) {
        put_half(offset, block, rest);
        rest += 2;
    }
    let codes = codes(s, levels, values, scale, offset);
    if levels == Levels::Bytes {
        block[rest..].copy_from_slice(&codes);
        return;
    }
    let nibbles = block.len() - LANES;
    let has_five_bits = nibbles > rest;
    for (index, code) in codes.into_iter().enumerate() {
        block[nibbles + index % LANES] |= (code & 15) << (4 * (index / LANES));
        if has_five_bits {
            block[rest + index / 8] |= code >> 4 << (index % 8);
        }
    }
}

/// `value` in whole steps of `unit`, rounded down.
#[inline(always)]
fn steps_below(value: f32, unit: f32) -> f32 {
    if unit == 0.0 { 0.0 } else { (value / unit).floor() }
}

#[inline(always)]
fn encode_with_offsets<S: Simd>(s: S, levels: Levels, values: &[f32], block: &mut [u8]) {
    let mut fits = [(0.0, 0.0); 8];
    let (mut largest_scale, mut lowest_offset) = (0.0f32, 0.0f32);
    for (run, values) in values.chunks_exact(RUN).enumerate() {
        fits[run] = levels.fit(s, values, false);
        largest_scale = largest_scale.max(fits[run].0);
        lowest_offset = lowest_offset.min(fits[run].1);
    }
    let scale_unit = put_half(largest_scale / 63.0, block, 0);
    let offset_unit = -put_half(lowest_offset.abs() / 63.0, block, 2);

    let lanes = Ints::lane_numbers(s);
    let nibbles = block.len() - 128;
    let has_five_bits = nibbles > 16;
    for (run, values) in values.chunks_exact(RUN).enumerate() {
        // The lanes try the four 6-bit scales around the fitted one, each with four such offsets.
        let scales = ((lanes & 3).to_floats() + (steps_below(fits[run].0, scale_unit) - 1.0)).clamp(0.0, 63.0);
        let offsets = ((lanes >> 2).to_floats() + (steps_below(fits[run].1, offset_unit) - 1.0)).clamp(0.0, 63.0);
        let lane =
            levels.best_lane(s, values, Candidates { scale: scales * scale_unit, offset: offsets * offset_unit });
        let (scale, offset) = (scales.to_array()[lane], offsets.to_array()[lane]);
        put_six_bit_pair([scale as u8, offset as u8], block, run);
        for (index, code) in codes(s, levels, values, scale * scale_unit, offset * offset_unit).into_iter().enumerate()
        {
            block[nibbles + RUN * (run / 2) + index] |= (code & 15) << (4 * (run % 2));
            if has_five_bits {
                block[16 + index] |= code >> 4 << run;
            }
        }
    }
}

#[inline(always)]
fn put_six_bit_pair([scale, offset]: [u8; 2], block: &mut [u8], run: usize) {
    let packed = &mut block[4..16];
    if run < 4 {
        packed[run] |= scale;
        packed[run + 4] |= offset;
    } else {
        packed[run + 4] = scale & 15 | offset << 4;
        packed[run - 4] |= scale >> 4 << 6;
        packed[run] |= offset >> 4 << 6;
    }
}

#[inline(always)]
fn encode_six_bits<S: Simd>(s: S, levels: Levels, values: &[f32], block: &mut [u8]) {
    let mut fits = [0.0; 16];
    let mut extreme = 0.0f32;
    for (group, values) in values.chunks_exact(LANES).enumerate() {
        (fits[group], _) = levels.fit(s, values, false);
        extreme = if fits[group].abs() > extreme.abs() { fits[group] } else { extreme };
    }
    let unit = put_half(extreme / -128.0, block, 208);

    for (group, values) in values.chunks_exact(LANES).enumerate() {
        // The lanes try the sixteen 8-bit scales around the fitted one.
        let scales = (Ints::lane_numbers(s).to_floats() + (steps_below(fits[group], unit) - 7.0)).clamp(-128.0, 127.0);
        let lane = levels.best_lane(s, values, Candidates { scale: scales * unit, offset: s.splat(0.0) });
        let scale = scales.to_array()[lane];
        block[192 + group] = scale as i8 as u8;
        let (four, place) = (group / 8, group / 2 % 4);
        for (index, code) in (LANES * (group % 2)..).zip(&codes(s, levels, values, scale * unit, 0.0)[..LANES]) {
            block[64 * four + RUN * (place % 2) + index] |= (code & 15) << (4 * (place / 2));
            block[128 + RUN * four + index] |= code >> 4 << (2 * place);
        }
    }
}
