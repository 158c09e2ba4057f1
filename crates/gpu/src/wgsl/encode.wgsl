// Writes one word of a packed matrix's codes from values in f32. Its side is there already.

// The code whose level is nearest. A value between two goes to the lower.
fn nearest_in_table(value: f32) -> u32 {
    var best = 0u;
    for (var code = 1u; code < 16u; code++) {
        let level = side_float(code);
        let best_level = side_float(best);
        let is_above_middle = value > (level + best_level) * 0.5;
        // Of FP4's two zeros, the second takes the values above zero.
        if is_above_middle == (level >= best_level) {
            best = code;
        }
    }
    return best;
}

fn code_of(value: f32, position: u32) -> u32 {
    if CODE_BITS == 32u {
        return bitcast<u32>(value);
    } else if IS_BF16 {
        return to_bf16(value);
    } else if CODE_BITS == 16u {
        return to_f16(value);
    }
    let group = group_of(position);
    let level = select((value - group.offset) * (1.0 / group.scale), 0.0, group.scale == 0.0) + group.zero;
    let top = f32((1u << min(CODE_BITS, 8u)) - 1u);
    if !IS_INTEGER {
        return nearest_in_table(level);
    } else if HAS_ZERO_POINT || IS_AFFINE {
        return u32(round(clamp(level, 0.0, top)));
    }
    let limit = floor(top / 2.0);
    let rounded = i32(round(clamp(level, -limit, limit)));
    // INT4 is stored as its level plus eight.
    return bitcast<u32>(rounded + select(0, 8, CODE_BITS == 4u)) & u32(top);
}

fn apply(unused: u32, index: u32) {
    let len = args.weight_rows * args.weight_columns;
    var word = 0u;
    for (var position = index * CODES_IN_A_WORD; position < (index + 1u) * CODES_IN_A_WORD; position++) {
        // An odd count is padded with the code of zero.
        let last = min(position, len - 1u);
        word |= code_of(select(0.0, source[source_at(0u, last)], position < len), last) << code_shift(position);
    }
    codes[codes_at(index)] = word;
}
