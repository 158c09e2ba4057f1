// Curves that level off. The limits keep every exponential finite.

fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(min(-x, 80.0)));
}

// `cap * tanh(x / cap)`, or `x` itself if the cap is zero.
fn capped(x: vec4f, cap: f32) -> vec4f {
    if cap == 0.0 {
        return x;
    }
    return cap * tanh(clamp(x / cap, vec4f(-15.0), vec4f(15.0)));
}

// The slope of that curve, where it has given `y`.
fn cap_slopes(y: vec4f, cap: f32) -> vec4f {
    if cap == 0.0 {
        return vec4f(1.0);
    }
    let level = clamp(y, vec4f(-cap), vec4f(cap)) / cap;
    return 1.0 - level * level;
}
