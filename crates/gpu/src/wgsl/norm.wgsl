// A norm, and its backward pass. A workgroup has one vector, of which a row may hold several.
//
// The backward pass turns `out` from the gradient of the output into that of `x`, and leaves in `x` each vector's share of
// the weight's gradient.

fn gain(column: u32) -> f32 {
    if !HAS_GAINS {
        return 1.0;
    }
    return gains[gains_at(0u, column)] + args.added_to_gains;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    let in_x = x_at(place.x, place.y * args.width);
    let in_out = out_at(place.x, place.y * args.width);
    let width = f32(args.width);

    var mean = 0.0;
    if CENTRES {
        for (var column = thread; column < args.width; column += THREADS) {
            mean += x[in_x + column];
        }
        mean = sum_of_all(thread, mean) / width;
    }
    // These are the sums of the squares, of the gained gradient, and of that times the centred value.
    var sums = vec4f();
    for (var column = thread; column < args.width; column += THREADS) {
        let centred = x[in_x + column] - mean;
        sums.x += centred * centred;
        if IS_BACKWARD {
            let gained = out[in_out + column] * gain(column);
            sums.y += gained;
            sums.z += gained * centred;
        }
    }
    let means = reduce(thread, sums, false) / width;
    let inverse = 1.0 / sqrt(means.x + args.epsilon);

    for (var column = thread; column < args.width; column += THREADS) {
        let normalized = (x[in_x + column] - mean) * inverse;
        if IS_BACKWARD {
            let d_out = out[in_out + column];
            let d_centred = d_out * gain(column) - normalized * means.z * inverse;
            out[in_out + column] = (d_centred - select(0.0, means.y, CENTRES)) * inverse;
            x[in_x + column] = d_out * normalized;
        } else if HAS_BIAS {
            out[in_out + column] = normalized * gain(column) + bias[bias_at(0u, column)];
        } else {
            out[in_out + column] = normalized * gain(column);
        }
    }
}
