// The least and the greatest value of each group of a matrix, on its way to another format. A thread has a run of values.
//
// Each is kept as the maximum of an integer key, which starts as zero and is the same in any order.

// A key that ascends as the value does.
fn key_of(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select(bits | 0x80000000u, ~bits, bits >= 0x80000000u);
}

fn apply(unused: u32, run: u32) {
    let end = min((run + 1u) * RUN, args.weight_rows * args.weight_columns);
    var keys = vec2u();
    for (var position = run * RUN; position < end; position++) {
        let key = key_of(weight(0u, position));
        keys = max(keys, vec2u(~key, key));
        let in_groups = args.into_first_group + position;
        if position + 1u == end || (in_groups + 1u) % args.new_group_len == 0u {
            let at = ranges_at(in_groups / args.new_group_len * 2u);
            atomicMax(&ranges[at], keys.x);
            atomicMax(&ranges[at + 1u], keys.y);
            keys = vec2u();
        }
    }
}
