// A product whose output is as narrow as an adapter's rank. It has too few tiles to fill a GPU, so sixteen sets of threads
// each take every sixteenth term of a 16 x 16 tile, and their sums are added in order.

const SPLITS = 16u;

var<workgroup> shares: array<mat4x4f, 16u * SPLITS>;

@compute @workgroup_size(16u * SPLITS)
fn main(@builtin(workgroup_id) tile: vec3u, @builtin(local_invocation_index) thread: u32) {
    let counts = vec4u(0u, 1u, 2u, 3u);
    let block = thread / SPLITS;
    let corner = 16u * tile.xy + 4u * vec2u(block / 4u, block % 4u);
    // Lines past the end repeat the last, and are not stored.
    let rows = min(corner.x + counts, vec4u(args.rows - 1u));
    let columns = min(corner.y + counts, vec4u(args.columns - 1u));
    let left_starts = left_at(0u, 0u) + rows * args.left_line_step;
    let right_starts = right_at(0u, 0u) + columns * args.right_line_step;

    var sums = mat4x4f();
    for (var depth = thread % SPLITS; depth < args.depth; depth += SPLITS) {
        let a = left_starts + depth * args.left_depth_step;
        let b = right_starts + depth * args.right_depth_step;
        let on_left = vec4f(left[a.x], left[a.y], left[a.z], left[a.w]);
        sums = add_outer(sums, on_left, vec4f(right[b.x], right[b.y], right[b.z], right[b.w]));
    }
    shares[thread] = sums;
    workgroupBarrier();

    // Each thread now adds up one output of its block.
    let place = vec2u(thread % SPLITS / 4u, thread % 4u);
    var sum = 0.0;
    for (var split = 0u; split < SPLITS; split++) {
        sum += shares[block * SPLITS + split][place.x][place.y];
    }
    if all(corner + place < vec2u(args.rows, args.columns)) {
        let at = out_at(corner.x + place.x, corner.y + place.y);
        out[at] = sum * args.scale + select(0.0, out[at], args.adds != 0u);
    }
}
