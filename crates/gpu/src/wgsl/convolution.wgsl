// A causal convolution over one row of a batch, and its backward pass. A column is a channel, whose taps start with that of the
// oldest token.

// Writes the result to `out`.
const FORWARD = 0u;
// Keeps the row's latest inputs in `state`.
const KEEP = 1u;
// Takes the gradient in `out` back through the function.
const D_SUMS = 2u;
// Adds to the gradient of the taps.
const D_WEIGHTS = 3u;
// Replaces `x` with its gradient.
const D_INPUTS = 4u;

const KEPT = TAPS - 1u;

// Counts from the oldest input that the row's first token reaches.
fn input(place: u32, channel: u32) -> f32 {
    if place >= KEPT {
        return x[x_at(place - KEPT, channel)];
    } else if args.has_past != 0u {
        return state[state_at(place, channel)];
    }
    return 0.0;
}

fn weighted_sum(token: u32, channel: u32) -> f32 {
    var sum = 0.0;
    for (var tap = 0u; tap < TAPS; tap++) {
        sum = fma(input(token + tap, channel), weights[weights_at(channel, tap)], sum);
    }
    return sum;
}

fn apply(index: u32, channel: u32) {
    let token = args.first + index;
    if STAGE == FORWARD {
        out[out_at(token, channel)] = function_and_slope(weighted_sum(token, channel)).x;
    } else if STAGE == KEEP {
        for (var place = 0u; place < KEPT; place++) {
            state[state_at(place, channel)] = input(args.tokens + place, channel);
        }
    } else if STAGE == D_SUMS {
        out[out_at(token, channel)] *= function_and_slope(weighted_sum(token, channel)).y;
    } else if STAGE == D_WEIGHTS {
        let tap = args.first + index;
        var sum = 0.0;
        for (var own = 0u; own < args.tokens; own++) {
            sum = fma(out[out_at(own, channel)], input(own + tap, channel), sum);
        }
        d_weights[d_weights_at(channel, tap)] += sum;
    } else {
        var sum = 0.0;
        for (var later = 0u; later < min(TAPS, args.tokens - token); later++) {
            sum = fma(out[out_at(token + later, channel)], weights[weights_at(channel, KEPT - later)], sum);
        }
        x[x_at(token, channel)] = sum;
    }
}
