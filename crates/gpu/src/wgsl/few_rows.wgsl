// `x * W^T` for a few rows, as in generation, where the time goes into reading the weight. Thirty-two threads share an
// output, for up to four rows. No row's sums depend on the rows beside it.

const LANES = 32u;
const OUTPUTS = 8u;

var<workgroup> shares: array<vec4f, LANES * OUTPUTS>;

fn octet_product(a: mat2x4f, b: mat2x4f) -> f32 {
    let pairs = fma(a[1], b[1], a[0] * b[0]);
    return (pairs.x + pairs.y) + (pairs.z + pairs.w);
}

@compute @workgroup_size(LANES * OUTPUTS)
fn main(@builtin(workgroup_id) tile: vec3u, @builtin(local_invocation_index) thread: u32) {
    let lane = thread % LANES;
    let column = (args.first_tile + tile.y) * OUTPUTS + thread / LANES;
    let first_row = 4u * tile.x;
    let rows = min(4u, args.rows - first_row);

    var sums = vec4f();
    for (var depth = 8u * lane; depth < args.depth; depth += 8u * LANES) {
        let weights = decode_weights(fetch_weights(column, depth));
        for (var row = 0u; row < rows; row++) {
            sums[row] += octet_product(decode_left(fetch_left(first_row + row, depth)), weights);
        }
    }
    for (var place = lane; place < args.rank && column < args.columns; place += LANES) {
        let factor = narrow_right[narrow_right_at(column, place)];
        for (var row = 0u; row < rows; row++) {
            sums[row] += narrow_left[narrow_left_at(first_row + row, place)] * factor;
        }
    }
    shares[thread] = sums;
    workgroupBarrier();

    if lane < rows {
        var sum = 0.0;
        for (var other = 0u; other < LANES; other++) {
            sum += shares[thread - lane + other][lane];
        }
        store(first_row + lane, column, finished(first_row + lane, column, sum));
    }
}
