// Where the delta rule's values lie. `cpu/delta_rule/backward.rs` in `tightfit-transformer` explains the backward pass.

const KEY_WIDTH = KEY_HEADS * KEY_SIZE;
const GROUP = VALUE_HEADS / KEY_HEADS;

// The `numbers` of a token in a value head.
const DECAY = 0u;
const STRENGTH = 1u;
// The dot product of the query and the key, and that of `u` and the result's gradient.
const OVERLAP = 2u;
const WRITTEN_DOT = 3u;
// First the step of the running sum, and then the token's share of the gradient of the rate's logarithm.
const DECAY_TERM = 4u;

fn number_at(token: u32, head: u32, which: u32) -> u32 {
    return numbers_at(token, which * VALUE_HEADS + head);
}

// The first column of a value head's query, of its key and of its value, among the features.
fn query_start(head: u32) -> u32 {
    return head / GROUP * KEY_SIZE;
}

fn key_start(head: u32) -> u32 {
    return KEY_WIDTH + query_start(head);
}

fn value_start(head: u32) -> u32 {
    return 2u * KEY_WIDTH + head * VALUE_SIZE;
}
