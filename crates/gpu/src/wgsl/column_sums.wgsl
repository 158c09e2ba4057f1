// Adds `term(row, column)` over all rows to each of `sums`. Eight threads share a column, and are added in order.

const WIDTH = 32u;
const SPLITS = 8u;

var<workgroup> shares: array<f32, WIDTH * SPLITS>;

@compute @workgroup_size(WIDTH * SPLITS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    let column = place.x * WIDTH + thread % WIDTH;
    var sum = 0.0;
    for (var row = thread / WIDTH; row < args.rows && column < args.columns; row += SPLITS) {
        sum += term(row, column);
    }
    shares[thread] = sum;
    workgroupBarrier();
    if thread < WIDTH && column < args.columns {
        for (var split = 1u; split < SPLITS; split++) {
            sum += shares[thread + split * WIDTH];
        }
        sums[sums_at(0u, column)] += sum;
    }
}
