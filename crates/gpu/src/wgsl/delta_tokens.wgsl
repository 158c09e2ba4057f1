// The delta rule's work on one head of one token, before and between the passes through a row.

// Normalises a query and a key, and works out a value head's numbers.
const PREPARE = 0u;
// Replaces a value and its strength with their gradients, and `P^T k` with `u`.
const D_VALUES = 1u;
// Replaces a query or a key with its gradient.
const D_LENGTHS = 2u;

fn inverse_length(token: u32, start: u32) -> f32 {
    var sum = 0.0;
    for (var place = start; place < start + KEY_SIZE; place++) {
        sum = fma(features[features_at(token, place)], features[features_at(token, place)], sum);
    }
    return 1.0 / sqrt(sum + args.epsilon);
}

fn prepare(token: u32, head: u32) {
    let query_factor = inverse_length(token, query_start(head)) * args.query_scale;
    let key_factor = inverse_length(token, key_start(head));
    var overlap = 0.0;
    for (var place = 0u; place < KEY_SIZE; place++) {
        let query = features[features_at(token, query_start(head) + place)] * query_factor;
        let key = features[features_at(token, key_start(head) + place)] * key_factor;
        overlap = fma(query, key, overlap);
        if head % GROUP == 0u {
            normalized[normalized_at(token, query_start(head) + place)] = query;
            normalized[normalized_at(token, key_start(head) + place)] = key;
        }
    }
    numbers[number_at(token, head, OVERLAP)] = overlap;
    numbers[number_at(token, head, STRENGTH)] = sigmoid(controls[controls_at(token, head)]);
}

fn back_to_value(token: u32, head: u32) {
    let strength = numbers[number_at(token, head, STRENGTH)];
    let overlap = numbers[number_at(token, head, OVERLAP)];
    var d_strength = 0.0;
    var written_dot = 0.0;
    var decay_step = 0.0;
    for (var place = 0u; place < VALUE_SIZE; place++) {
        let column = head * VALUE_SIZE + place;
        let at_value = features_at(token, value_start(head) + place);
        let predicted = written[written_at(token, column)];
        let from_later = sums[sums_at(token, VALUE_HEADS * VALUE_SIZE + column)];
        let d_result = result[result_at(token, column)];
        let error = features[at_value] - predicted;
        let d_written = fma(overlap, d_result, from_later);
        d_strength += d_written * error;
        written_dot += strength * error * d_result;
        decay_step += sums[sums_at(token, column)] * d_result - strength * (predicted * d_written + from_later * error);
        written[written_at(token, column)] = strength * error;
        features[at_value] = strength * d_written;
    }
    controls[controls_at(token, head)] = d_strength * strength * (1.0 - strength);
    numbers[number_at(token, head, WRITTEN_DOT)] = written_dot;
    numbers[number_at(token, head, DECAY_TERM)] = decay_step;
}

// `vector` counts the keys after the queries.
fn back_through_length(token: u32, vector: u32) {
    let start = vector * KEY_SIZE;
    let inverse = inverse_length(token, start);
    var along = 0.0;
    for (var place = start; place < start + KEY_SIZE; place++) {
        along += features[features_at(token, place)] * sums[sums_at(token, place)];
    }
    let factor = inverse * select(1.0, args.query_scale, vector < KEY_HEADS);
    for (var place = start; place < start + KEY_SIZE; place++) {
        let at = features_at(token, place);
        features[at] = (sums[sums_at(token, place)] - features[at] * along * inverse * inverse) * factor;
    }
}

fn apply(token: u32, head: u32) {
    if STAGE == PREPARE {
        prepare(token, head);
    } else if STAGE == D_VALUES {
        back_to_value(token, head);
    } else {
        back_through_length(token, head);
    }
}
