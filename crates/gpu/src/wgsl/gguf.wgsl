// Reading a matrix in llama.cpp's blocks, for `packed.wgsl`. A block's bytes are aligned only to two.

const UNEVEN_LEVELS = array(-127.0f, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113);

// The 16 bits at an even byte.
fn bits_at(byte: u32) -> u32 {
    return (codes[codes_at(byte / 4u)] >> (byte % 4u * 8u)) & 0xFFFFu;
}

fn byte_at(byte: u32) -> u32 {
    return (codes[codes_at(byte / 4u)] >> (byte % 4u * 8u)) & 0xFFu;
}

// In integers, as some GPUs would flush the smallest scales to zero.
fn half_at(byte: u32) -> f32 {
    let bits = bits_at(byte);
    let is_subnormal = (bits & 0x7C00u) == 0u;
    let normal = bitcast<f32>(((bits & 0x7FFFu) << 13u) + (112u << 23u));
    let magnitude = select(normal, f32(bits & 0x3FFu) / 16777216.0, is_subnormal);
    return select(magnitude, -magnitude, bits >= 0x8000u);
}

// Of the four bytes from an even one, the bits that `mask` leaves after a `shift`.
fn fields_at(byte: u32, shift: u32, mask: u32) -> vec4u {
    let word = bits_at(byte) | (bits_at(byte + 2u) << 16u);
    return (vec4u(word) >> (vec4u(0u, 8u, 16u, 24u) + shift)) & vec4u(mask);
}

fn small_block_values(block: u32, index: u32) -> vec4f {
    let scale = half_at(block);
    if LEVEL_BITS == 8u {
        return vec4f(bitcast<vec4i>(fields_at(block + 2u + index, 0u, 0xFFu) << vec4u(24u)) >> vec4u(24u)) * scale;
    }
    let nibbles = block + BLOCK_BYTES - 16u;
    var code = fields_at(nibbles + index % 16u, index / 16u * 4u, 15u);
    if LEVEL_BITS == 5u {
        let fifth = vec4u(byte_at(nibbles - 4u + index / 8u)) >> (vec4u(0u, 1u, 2u, 3u) + index % 8u);
        code |= (fifth & vec4u(1u)) << vec4u(4u);
    }
    if HAS_UNEVEN_LEVELS {
        return vec4f(UNEVEN_LEVELS[code.x], UNEVEN_LEVELS[code.y], UNEVEN_LEVELS[code.z], UNEVEN_LEVELS[code.w]) * scale;
    } else if BLOCK_HAS_OFFSET {
        return vec4f(code) * scale + half_at(block + 2u);
    }
    return (vec4f(code) - f32(1u << (LEVEL_BITS - 1u))) * scale;
}

// Q4_K and Q5_K.
fn offset_block_values(block: u32, index: u32) -> vec4f {
    let run = index / 32u;
    let packed = block + 4u + run % 4u;
    let whole = vec2u(byte_at(packed), byte_at(packed + 4u));
    let split = ((vec2u(byte_at(packed + 8u)) >> vec2u(0u, 4u)) & vec2u(15u)) | ((whole >> vec2u(6u)) << vec2u(4u));
    let pair = vec2f(select(split, whole & vec2u(63u), run < 4u)) * vec2f(half_at(block), half_at(block + 2u));
    var code = fields_at(block + BLOCK_BYTES - 128u + run / 2u * 32u + index % 32u, run % 2u * 4u, 15u);
    if LEVEL_BITS == 5u {
        code |= fields_at(block + 16u + index % 32u, run, 1u) << vec4u(4u);
    }
    return vec4f(code) * pair.x - pair.y;
}

fn six_bit_values(block: u32, index: u32) -> vec4f {
    let four = index / 128u;
    let low = fields_at(block + 64u * four + index % 64u, index % 128u / 64u * 4u, 15u);
    let high = fields_at(block + 128u + 32u * four + index % 32u, index % 128u / 32u * 2u, 3u);
    let scale = half_at(block + 208u) * f32(bitcast<i32>(byte_at(block + 192u + index / 16u) << 24u) >> 24u);
    return (vec4f(low | (high << vec4u(4u))) - 32.0) * scale;
}

// The four values from `position`, which is a multiple of four.
fn block_values(position: u32) -> vec4f {
    let head = position / HEAD_VALUES % (HEAD_GROUPS * GROUP_HEADS);
    let stored = position + (head % GROUP_HEADS * HEAD_GROUPS + head / GROUP_HEADS - head) * HEAD_VALUES;
    let block = args.first_code + stored / BLOCK_VALUES * BLOCK_BYTES;
    let index = stored % BLOCK_VALUES;
    if LEVEL_BITS == 6u {
        return six_bit_values(block, index);
    } else if BLOCK_VALUES == 256u {
        return offset_block_values(block, index);
    }
    return small_block_values(block, index);
}
