// The 4 x 4 blocks of sums that a thread keeps in its registers.

// Adds `a[i] * b` to each `sums[i]`.
fn add_outer(sums: mat4x4f, a: vec4f, b: vec4f) -> mat4x4f {
    return mat4x4f(
        fma(vec4f(a.x), b, sums[0]),
        fma(vec4f(a.y), b, sums[1]),
        fma(vec4f(a.z), b, sums[2]),
        fma(vec4f(a.w), b, sums[3]),
    );
}

// Does so for four steps along the summed axis, in order.
fn add_products(sums: mat4x4f, a: mat4x4f, b: mat4x4f) -> mat4x4f {
    return add_outer(add_outer(add_outer(add_outer(sums, a[0], b[0]), a[1], b[1]), a[2], b[2]), a[3], b[3]);
}
