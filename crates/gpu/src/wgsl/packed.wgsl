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

// The word of the side that has this one of the `bits`-bit numbers from word `start` on.
fn side_word(start: u32, index: u32, bits: u32) -> u32 {
    return side[side_at(start + index / (32u / bits))];
}

fn byte_in(word: u32, index: u32) -> u32 {
    return (word >> (index % 4u * 8u)) & 0xFFu;
}

fn bf16_in(word: u32, index: u32) -> f32 {
    return bitcast<f32>((word >> (index % 2u * 16u)) << 16u);
}

// The words that have a group's numbers. Fetching is apart from decoding, so that a kernel can work while they arrive.
struct FetchedGroup {
    index: u32,
    scale: u32,
    offset: u32,
    nested_scale: f32,
}

// The group of the value at `position`, which counts from the slab's first.
fn fetch_group(position: u32) -> FetchedGroup {
    const SCALE_BITS = select(select(32u, 8u, IS_DOUBLE_QUANTIZED), 16u, IS_AFFINE);
    let index = (args.first_position + position) / args.group_len;
    var fetched = FetchedGroup(index, side_word(args.scales, index, SCALE_BITS), 0u, 0.0);
    if IS_AFFINE || HAS_ZERO_POINT {
        fetched.offset = side_word(args.offsets, index, select(8u, 16u, IS_AFFINE));
    }
    if IS_DOUBLE_QUANTIZED {
        fetched.nested_scale = side_float(args.nested_scales + index / 256u);
    }
    return fetched;
}

fn decode_group(fetched: FetchedGroup) -> Group {
    if IS_AFFINE {
        return Group(bf16_in(fetched.scale, fetched.index), 0.0, bf16_in(fetched.offset, fetched.index));
    }
    var group = Group(bitcast<f32>(fetched.scale), f32(byte_in(fetched.offset, fetched.index)), 0.0);
    if IS_DOUBLE_QUANTIZED {
        let level = side_float(args.nested_map + byte_in(fetched.scale, fetched.index));
        group.scale = level * fetched.nested_scale + side_float(args.nested_offset);
    }
    return group;
}

fn group_of(position: u32) -> Group {
    return decode_group(fetch_group(position));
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
    if HAS_BLOCKS {
        return block_values(position - position % 4u)[position % 4u];
    }
    let index = args.first_code + position;
    let level = level_in(codes[codes_at(index / CODES_IN_A_WORD)], index);
    if CODE_BITS > 8u {
        return level;
    }
    return scaled(vec4f(level), group_of(position)).x;
}

// Eight values of a row, on their way from memory. `first` and `second` have the word of each one's code, or in a matrix that
// is not aligned, the bits of the values themselves.
struct FetchedWeights {
    is_inside: bool,
    first: vec4u,
    second: vec4u,
    group: FetchedGroup,
}

// The words of four codes, from number `first` of those that start at `word`.
fn words_of_codes(word: u32, first: u32) -> vec4u {
    let at = codes_at(word) + (first + vec4u(0u, 1u, 2u, 3u)) / CODES_IN_A_WORD;
    return vec4u(codes[at.x], codes[at.y], codes[at.z], codes[at.w]);
}

// `column` is a multiple of eight.
fn fetch_weights(row: u32, column: u32) -> FetchedWeights {
    let is_inside = row < args.weight_rows && column < args.weight_columns;
    if HAS_BLOCKS {
        let position = select(0u, row * args.weight_stride + column, is_inside);
        let octet = zero_unless(is_inside, mat2x4f(block_values(position), block_values(position + 4u)));
        return FetchedWeights(is_inside, bitcast<vec4u>(octet[0]), bitcast<vec4u>(octet[1]), FetchedGroup());
    } else if !IS_ALIGNED {
        var octet = mat2x4f();
        for (var index = 0u; is_inside && index < min(8u, args.weight_columns - column); index++) {
            octet[index / 4u][index % 4u] = weight(row, column + index);
        }
        return FetchedWeights(is_inside, bitcast<vec4u>(octet[0]), bitcast<vec4u>(octet[1]), FetchedGroup());
    }
    // A branch around a load would make the GPU wait for it there, so the first octet stands in for those outside.
    let position = select(0u, row * args.weight_stride + column, is_inside);
    let word = position / CODES_IN_A_WORD;
    var fetched = FetchedWeights(is_inside, words_of_codes(word, 0u), words_of_codes(word, 4u), FetchedGroup());
    if CODE_BITS <= 8u {
        fetched.group = fetch_group(position);
    }
    return fetched;
}

fn levels_in(words: vec4u, first: u32) -> vec4f {
    return vec4f(
        level_in(words.x, first),
        level_in(words.y, first + 1u),
        level_in(words.z, first + 2u),
        level_in(words.w, first + 3u),
    );
}

// The eight values. Those outside the matrix are zero.
fn decode_weights(fetched: FetchedWeights) -> mat2x4f {
    if !IS_ALIGNED {
        return mat2x4f(bitcast<vec4f>(fetched.first), bitcast<vec4f>(fetched.second));
    }
    var octet = mat2x4f(levels_in(fetched.first, 0u), levels_in(fetched.second, 4u));
    if CODE_BITS <= 8u {
        let group = decode_group(fetched.group);
        octet = mat2x4f(scaled(octet[0], group), scaled(octet[1], group));
    }
    return zero_unless(fetched.is_inside, octet);
}

fn zero_unless(is_kept: bool, octet: mat2x4f) -> mat2x4f {
    return mat2x4f(select(vec4f(), octet[0], is_kept), select(vec4f(), octet[1], is_kept));
}
