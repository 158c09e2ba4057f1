// The function of an MLP, of a gate or of a convolution. `FUNCTION` is one of these.

const IDENTITY = 0u;
const SIGMOID = 1u;
const SILU = 2u;
const GELU = 3u;

// The function's value and its slope. SiLU and the tanh form of GELU are both `x * sigmoid(u(x))`.
fn function_and_slope(x: f32) -> vec2f {
    if FUNCTION == IDENTITY {
        return vec2f(x, 1.0);
    }
    var inner = x;
    var inner_slope = 1.0;
    if FUNCTION == GELU {
        // This is twice the root of 2 / pi.
        const FACTOR = 1.5957691216057308;
        inner = FACTOR * (x + 0.044715 * x * x * x);
        inner_slope = FACTOR * (1.0 + 3.0 * 0.044715 * x * x);
    }
    let share = sigmoid(inner);
    if FUNCTION == SIGMOID {
        return vec2f(share, share * (1.0 - share));
    }
    return vec2f(x * share, share + x * share * (1.0 - share) * inner_slope);
}
