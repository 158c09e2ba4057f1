// For DoRA, the reciprocal of the length of each row of `W + scale * B * A`. A workgroup has four rows, which share each
// value of `A` that it reads.

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    let rows = min(4u * place.x + vec4u(0u, 1u, 2u, 3u), vec4u(args.weight_rows - 1u));
    let in_b = b_at(0u, 0u) + rows * args.b_stride;
    var squares = vec4f();
    for (var column = thread; column < args.weight_columns; column += THREADS) {
        var update = vec4f();
        for (var index = 0u; index < args.rank; index++) {
            let at = in_b + index;
            update += vec4f(b[at.x], b[at.y], b[at.z], b[at.w]) * a[a_at(index, column)];
        }
        let frozen = vec4f(weight(rows.x, column), weight(rows.y, column), weight(rows.z, column), weight(rows.w, column));
        let merged = frozen + args.scale * update;
        squares += merged * merged;
    }
    let lengths = sqrt(reduce(thread, squares, false));
    if thread < 4u && 4u * place.x + thread < args.weight_rows {
        // A row of zeros has no direction, so it gets zero and stays as it is.
        let inverse = select(1.0 / lengths[thread], 0.0, lengths[thread] == 0.0);
        inverse_lengths[inverse_lengths_at(0u, rows[thread])] = inverse;
    }
}
