// Brings a target's statistics up to date with one chunk of logits, and replaces those with `exp(logit - largest)`
// times the slope of any cap. What was summed against a lower maximum shrinks to match.
//
// The list has each label's column, or one past the chunk.

fn logit_at(row: u32, column: u32) -> f32 {
    return capped(vec4f(logits[logits_at(row, column)]), args.cap).x;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = place.x;
    let in_statistics = statistics_at(row, 0u);
    let old_largest = statistics[in_statistics];
    var largest = old_largest;
    for (var column = thread; column < args.columns; column += THREADS) {
        largest = max(largest, logit_at(row, column));
    }
    largest = largest_of_all(thread, largest);

    var sum = 0.0;
    for (var column = thread; column < args.columns; column += THREADS) {
        let logit = logit_at(row, column);
        if column == list(row) {
            statistics[in_statistics + 2u] = logit;
        }
        let exponential = exp(logit - largest);
        logits[logits_at(row, column)] = exponential * cap_slopes(vec4f(logit), args.cap).x;
        sum += exponential;
    }
    sum = sum_of_all(thread, sum);

    // The maximum starts as the lowest float, and the limit keeps the difference from overflowing.
    let shrink = exp(max(old_largest, largest - 100.0) - largest);
    if largest != old_largest {
        for (var column = thread; column < args.summed_columns; column += THREADS) {
            weighted_sums[weighted_sums_at(row, column)] *= shrink;
        }
    }
    storageBarrier();
    if thread == 0u {
        statistics[in_statistics] = largest;
        statistics[in_statistics + 1u] = statistics[in_statistics + 1u] * shrink + sum;
    }
}
