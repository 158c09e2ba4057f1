// Reading a packed matrix, which `Slab::add_to` describes. Kernels call it the weight.

// The values of a group are `(level - zero) * scale + offset`.
struct Group {
    scale: f32,
    zero: f32,
    offset: f32,
}

fn side_float(index: u32) -> f32 {
    return bitcast<f32>(side[side_at(index)]);
}

fn side_byte(start: u32, index: u32) -> u32 {
    return (side[side_at(start + index / 4u)] >> (index % 4u * 8u)) & 0xFFu;
}

fn side_bf16(start: u32, index: u32) -> f32 {
    return bitcast<f32>((side[side_at(start + index / 2u)] >> (index % 2u * 16u)) << 16u);
}

// The group of the value at `position`, which counts from the slab's first.
fn group_of(position: u32) -> Group {
    let index = (args.first_position + position) / args.group_len;
    if IS_AFFINE {
        return Group(side_bf16(args.scales, index), 0.0, side_bf16(args.offsets, index));
    }
    var group = Group(0.0, 0.0, 0.0);
    if IS_DOUBLE_QUANTIZED {
        let level = side_float(args.nested_map + side_byte(args.scales, index));
        group.scale = level * side_float(args.nested_scales + index / 256u) + side_float(args.nested_offset);
    } else {
        group.scale = side_float(args.scales + index);
    }
    if HAS_ZERO_POINT {
        group.zero = f32(side_byte(args.offsets, index));
    }
    return group;
}

// How far up its word the code with this index lies. The first code of a byte is in the high nibble.
fn code_shift(index: u32) -> u32 {
    let shift = index * CODE_BITS % 32u;
    return select(shift, shift ^ 4u, CODE_BITS == 4u);
}

// The level, or the float, that the code with this index stands for. `word` is the one that holds it.
fn level_in(word: u32, index: u32) -> f32 {
    let bits = word >> code_shift(index);
    if CODE_BITS == 32u {
        return bitcast<f32>(bits);
    } else if IS_BF16 {
        return bitcast<f32>(bits << 16u);
    } else if CODE_BITS == 16u {
        return unpack2x16float(bits).x;
    } else if CODE_BITS == 4u {
        return side_float(bits & 15u);
    } else if HAS_ZERO_POINT || IS_AFFINE {
        return f32(bits & 0xFFu);
    }
    return f32(bitcast<i32>(bits << 24u) >> 24u);
}

fn scaled(levels: vec4f, group: Group) -> vec4f {
    if IS_AFFINE {
        return fma(levels, vec4f(group.scale), vec4f(group.offset));
    }
    return (levels - group.zero) * group.scale;
}

const CODES_IN_A_WORD = 32u / CODE_BITS;

fn weight(row: u32, column: u32) -> f32 {
    let position = row * args.weight_stride + column;
    let index = args.first_code + position;
    let level = level_in(codes[codes_at(index / CODES_IN_A_WORD)], index);
    if CODE_BITS > 8u {
        return level;
    }
    return scaled(vec4f(level), group_of(position)).x;
}

// The levels of four codes, from number `first` of those that start at `word`.
fn level_quad(word: u32, first: u32) -> vec4f {
    let indices = vec4u(first) + vec4u(0u, 1u, 2u, 3u);
    let words = vec4u(codes_at(word)) + indices / CODES_IN_A_WORD;
    return vec4f(
        level_in(codes[words.x], indices.x),
        level_in(codes[words.y], indices.y),
        level_in(codes[words.z], indices.z),
        level_in(codes[words.w], indices.w),
    );
}

// Eight values of a row, from a column that is a multiple of eight. Those outside the matrix are zero.
fn weight_octet(row: u32, column: u32) -> mat2x4f {
    var octet = mat2x4f();
    if row >= args.weight_rows || column >= args.weight_columns {
        return octet;
    }
    if !IS_ALIGNED {
        for (var index = 0u; index < min(8u, args.weight_columns - column); index++) {
            octet[index / 4u][index % 4u] = weight(row, column + index);
        }
        return octet;
    }
    let position = row * args.weight_stride + column;
    let word = position / CODES_IN_A_WORD;
    octet = mat2x4f(level_quad(word, 0u), level_quad(word, 4u));
    if CODE_BITS > 8u {
        return octet;
    }
    let group = group_of(position);
    return mat2x4f(scaled(octet[0], group), scaled(octet[1], group));
}
