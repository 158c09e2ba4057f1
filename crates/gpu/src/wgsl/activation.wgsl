// The function of an MLP or of a gate, and its backward pass in place.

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
