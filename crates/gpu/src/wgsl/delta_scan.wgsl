// Takes the delta rule's state, or its gradient, through each row's tokens.
//
// A thread keeps one column in its registers, so no sum crosses threads. The vectors that all threads multiply their columns by
// come through workgroup memory. The list has the first token, the past, the tokens and the sequence of each row.

// A column belongs to a value in these three, and `first` and `second` are the key and the query.
const FORWARD = 0u;
const REPLAY = 1u;
const D_VALUES = 2u;
// In these two it belongs to a key, and `first`, `second` and `third` are dv, do and u.
const D_KEYS_FROM_EARLIER = 3u;
const D_KEYS_FROM_LATER = 4u;

const BY_KEYS = STAGE >= D_KEYS_FROM_EARLIER;
const RUNS_BACK = STAGE == D_VALUES || STAGE == D_KEYS_FROM_LATER;
const LEN = select(KEY_SIZE, VALUE_SIZE, BY_KEYS);
const COLUMNS = select(VALUE_SIZE, KEY_SIZE, BY_KEYS);
const QUADS = (LEN + 3u) / 4u;
const THREADS = 64u;

var<workgroup> first: array<vec4f, QUADS>;
var<workgroup> second: array<vec4f, QUADS>;
var<workgroup> third: array<vec4f, QUADS>;
var<private> state: array<vec4f, QUADS>;

fn share_vectors(token: u32, head: u32, thread: u32) {
    var own = mat3x4f();
    for (var index = 0u; index < 4u; index++) {
        let place = 4u * thread + index;
        if place < LEN && BY_KEYS {
            own[0][index] = features[features_at(token, value_start(head) + place)];
            own[1][index] = result[result_at(token, head * VALUE_SIZE + place)];
            own[2][index] = written[written_at(token, head * VALUE_SIZE + place)];
        } else if place < LEN {
            own[0][index] = normalized[normalized_at(token, key_start(head) + place)];
            own[1][index] = normalized[normalized_at(token, query_start(head) + place)];
        }
    }
    workgroupBarrier();
    if thread < QUADS {
        first[thread] = own[0];
        second[thread] = own[1];
        third[thread] = own[2];
    }
    workgroupBarrier();
}

// The column's dot products with the three vectors.
fn look_up() -> vec3f {
    var sums = mat3x4f();
    for (var quad = 0u; quad < QUADS; quad++) {
        let own = state[quad];
        sums = mat3x4f(fma(own, first[quad], sums[0]), fma(own, second[quad], sums[1]), fma(own, third[quad], sums[2]));
    }
    return vec4f(1.0) * sums;
}

// Multiplies the column by `decay`, and adds these multiples of the vectors.
fn update(decay: f32, factors: vec3f) {
    for (var quad = 0u; quad < QUADS; quad++) {
        var own = state[quad] * decay;
        if STAGE != D_KEYS_FROM_EARLIER {
            own = fma(first[quad], vec4f(factors.x), own);
        }
        if RUNS_BACK {
            own = fma(second[quad], vec4f(factors.y), own);
        }
        if STAGE == D_KEYS_FROM_EARLIER {
            own = fma(third[quad], vec4f(factors.z), own);
        }
        state[quad] = own;
    }
}

// `result` holds the result's gradient in the backward pass. `sums` takes `P^T q` and `H^T k` side by side, and later the
// gradients of the normalised queries and keys.
fn take_token(token: u32, head: u32, column: u32, decay: f32) {
    let found = look_up() * decay;
    let in_values = head * VALUE_SIZE + column;
    let strength = numbers[number_at(token, head, STRENGTH)];
    let overlap = numbers[number_at(token, head, OVERLAP)];
    if STAGE <= REPLAY {
        let new_value = strength * (features[features_at(token, value_start(head) + column)] - found.x);
        update(decay, vec3f(new_value, 0.0, 0.0));
        if STAGE == FORWARD {
            result[result_at(token, in_values)] = fma(overlap, new_value, found.y);
        } else {
            written[written_at(token, in_values)] = found.x;
            sums[sums_at(token, in_values)] = found.y;
        }
    } else if STAGE == D_VALUES {
        let d_result = result[result_at(token, in_values)];
        update(decay, vec3f(-strength * fma(overlap, d_result, found.x), d_result, 0.0));
        sums[sums_at(token, VALUE_HEADS * VALUE_SIZE + in_values)] = found.x;
    } else {
        let query = normalized[normalized_at(token, query_start(head) + column)];
        let key = normalized[normalized_at(token, key_start(head) + column)];
        let written_dot = numbers[number_at(token, head, WRITTEN_DOT)];
        let at_query = sums_at(token, query_start(head) + column);
        let at_key = sums_at(token, key_start(head) + column);
        update(decay, vec3f(-key, query, key));
        if STAGE == D_KEYS_FROM_LATER {
            sums[at_key] += fma(written_dot, query, found.z);
        } else {
            let is_first = head % GROUP == 0u;
            sums[at_query] = select(sums[at_query], 0.0, is_first) + fma(written_dot, key, found.y);
            sums[at_key] = select(sums[at_key], 0.0, is_first) - found.x;
        }
    }
}

// Where a value of the column is kept between batches in generation.
fn kept_at(sequence: u32, head: u32, column: u32, place: u32) -> u32 {
    return states_at(sequence, (head * KEY_SIZE + place) * VALUE_SIZE + column);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) task: vec3u, @builtin(local_invocation_index) thread: u32) {
    const STRIPS = (COLUMNS + THREADS - 1u) / THREADS;
    let column = task.y % STRIPS * THREADS + thread;
    let is_there = column < COLUMNS;
    // The value heads of a key head add to the same gradients, so a call has one of each group.
    let head = select(task.y / STRIPS, task.y / STRIPS * GROUP + args.member, BY_KEYS);
    let first_token = list(4u * task.x);
    let tokens = list(4u * task.x + 2u);
    let sequence = list(4u * task.x + 3u);

    let has_past = HAS_STATES && is_there && list(4u * task.x + 1u) > 0u;
    for (var quad = 0u; quad < QUADS; quad++) {
        var kept = vec4f();
        for (var index = 0u; index < 4u; index++) {
            if has_past && 4u * quad + index < LEN {
                kept[index] = states[kept_at(sequence, head, column, 4u * quad + index)];
            }
        }
        state[quad] = kept;
    }
    var next_decay = 0.0;
    for (var step = 0u; step < tokens; step++) {
        let token = first_token + select(step, tokens - 1u - step, RUNS_BACK);
        let decay = numbers[number_at(token, head, DECAY)];
        share_vectors(token, head, thread);
        if is_there {
            take_token(token, head, column, select(decay, next_decay, RUNS_BACK));
        }
        next_decay = decay;
    }
    for (var quad = 0u; quad < QUADS; quad++) {
        for (var index = 0u; index < 4u; index++) {
            if HAS_STATES && is_there && 4u * quad + index < LEN {
                states[kept_at(sequence, head, column, 4u * quad + index)] = state[quad][index];
            }
        }
    }
}
