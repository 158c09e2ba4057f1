// For each row, the power of two that brings its largest magnitude to between 2^13 and 2^14. In f16, a small gradient
// would otherwise become zero, and a large activation infinite.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    var largest = 0.0;
    for (var column = thread; column < args.columns; column += THREADS) {
        largest = max(largest, abs(left[left_at(place.x, column)]));
    }
    let exponent = bitcast<u32>(largest_of_all(thread, largest)) >> 23u;
    if thread == 0u {
        // Both exponents are biased by 127. The limit keeps the scale and its reciprocal normal.
        row_scales[row_scales_at(0u, place.x)] = bitcast<f32>(min(267u - exponent, 240u) << 23u);
    }
}
