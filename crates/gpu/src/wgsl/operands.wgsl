// The left operand and the output of a product with a weight.

// Eight values of a row of `left` as it is stored. Those outside it are zero.
fn left_octet(row: u32, column: u32) -> mat2x4f {
    var octet = mat2x4f();
    if row >= args.left_rows || column >= args.left_columns {
        return octet;
    }
    let at = left_at(row, column);
    if column + 8u <= args.left_columns {
        return mat2x4f(
            left[at], left[at + 1u], left[at + 2u], left[at + 3u],
            left[at + 4u], left[at + 5u], left[at + 6u], left[at + 7u],
        );
    }
    for (var index = 0u; index < args.left_columns - column; index++) {
        octet[index / 4u][index % 4u] = left[at + index];
    }
    return octet;
}

fn store(row: u32, column: u32, sum: f32) {
    if row >= args.rows || column >= args.columns {
        return;
    }
    var value = sum * args.scale;
    if args.has_bias != 0u {
        value += bias[bias_at(0u, column)];
    }
    let at = out_at(row, column);
    if args.adds != 0u {
        value += out[at];
    }
    out[at] = value;
}
