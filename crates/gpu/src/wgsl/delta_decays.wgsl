// The delta rule's decays. Forward, a thread has one token of a value head. Backward, it has a whole row, whose first token
// and number of tokens are in the list, and replaces each `a` with its gradient.

fn softplus(x: f32) -> f32 {
    let small = exp(-abs(x));
    // The logarithm loses its precision near one, where the start of its series has it.
    let series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * (0.25 - small * 0.2))));
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.05);
}

fn apply(index: u32, head: u32) {
    let rate = exp(log_rates[log_rates_at(0u, head)]);
    let bias = decay_biases[decay_biases_at(0u, head)];
    if !IS_BACKWARD {
        numbers[number_at(index, head, DECAY)] = exp(-rate * softplus(controls[controls_at(index, VALUE_HEADS + head)] + bias));
        return;
    }
    var d_log_decay = 0.0;
    for (var remaining = list(2u * index + 1u); remaining > 0u; remaining--) {
        let token = list(2u * index) + remaining - 1u;
        let at = controls_at(token, VALUE_HEADS + head);
        let shifted = controls[at] + bias;
        d_log_decay += numbers[number_at(token, head, DECAY_TERM)];
        numbers[number_at(token, head, DECAY_TERM)] = -d_log_decay * rate * softplus(shifted);
        controls[at] = -d_log_decay * rate * sigmoid(shifted);
    }
}
