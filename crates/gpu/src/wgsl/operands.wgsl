// The left operand and the output of a product with a weight.

// Eight values of a row of `left` as it is stored, on their way from memory.
struct FetchedLeft {
    is_inside: bool,
    values: mat2x4f,
}

// `column` is a multiple of eight.
fn fetch_left(row: u32, column: u32) -> FetchedLeft {
    let is_inside = row < args.left_rows && column < args.left_columns;
    let at = select(0u, left_at(row, column), is_inside);
    if LEFT_IS_ALIGNED {
        return FetchedLeft(is_inside, mat2x4f(left[at / 4u], left[at / 4u + 1u]));
    }
    var octet = mat2x4f();
    for (var index = 0u; is_inside && index < min(8u, args.left_columns - column); index++) {
        octet[index / 4u][index % 4u] = left[(at + index) / 4u][(at + index) % 4u];
    }
    return FetchedLeft(is_inside, octet);
}

// The eight values. Those outside the matrix are zero.
fn decode_left(fetched: FetchedLeft) -> mat2x4f {
    return zero_unless(fetched.is_inside, fetched.values);
}

// An octet of each operand.
struct Fetched {
    on_left: FetchedLeft,
    on_right: FetchedWeights,
}

// Each is given by the row and the column at which it is stored.
fn fetch_both(in_left: vec2u, in_right: vec2u) -> Fetched {
    return Fetched(fetch_left(in_left.x, in_left.y), fetch_weights(in_right.x, in_right.y));
}

fn is_output(row: u32, column: u32) -> bool {
    return row < args.rows && column < args.columns;
}

// What an output becomes. A thread finishes several before it stores any, since a load cannot pass a store.
fn finished(row: u32, column: u32, sum: f32) -> f32 {
    let has_bias = args.has_bias != 0u && column < args.columns;
    let adds = args.adds != 0u && is_output(row, column);
    let own_bias = bias[select(0u, bias_at(0u, column), has_bias)];
    let before = out[select(0u, out_at(row, column), adds)];
    return fma(sum, args.scale, select(0.0, own_bias, has_bias)) + select(0.0, before, adds);
}

fn store(row: u32, column: u32, value: f32) {
    if is_output(row, column) {
        out[out_at(row, column)] = value;
    }
}
