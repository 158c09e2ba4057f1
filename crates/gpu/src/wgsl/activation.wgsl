// The MLP's function, and its backward pass in place. SiLU and the tanh form of GELU are both `x * sigmoid(u(x))`.

// The function's value and its slope.
fn function_and_slope(x: f32) -> vec2f {
    var inner = x;
    var inner_slope = 1.0;
    if IS_GELU {
        // This is twice the root of 2 / pi.
        const FACTOR = 1.5957691216057308;
        inner = FACTOR * (x + 0.044715 * x * x * x);
        inner_slope = FACTOR * (1.0 + 3.0 * 0.044715 * x * x);
    }
    // The limit keeps the exponential finite.
    let sigmoid = 1.0 / (1.0 + exp(min(-inner, 80.0)));
    return vec2f(x * sigmoid, sigmoid + x * sigmoid * (1.0 - sigmoid) * inner_slope);
}

// In the backward pass, `out` holds the output's gradient.
fn apply(row: u32, column: u32) {
    let in_gate = gate_at(row, column);
    let in_up = up_at(row, column);
    let in_out = out_at(row, column);
    let input = up[in_up];
    if !IS_GATED {
        let activated = function_and_slope(input);
        if IS_BACKWARD {
            up[in_up] = activated.y * out[in_out];
        } else {
            out[in_out] = activated.x;
        }
        return;
    }
    let activated = function_and_slope(gate[in_gate]);
    if IS_BACKWARD {
        let d_out = out[in_out];
        gate[in_gate] = activated.y * input * d_out;
        up[in_up] = activated.x * d_out;
    } else {
        out[in_out] = activated.x * input;
    }
}
