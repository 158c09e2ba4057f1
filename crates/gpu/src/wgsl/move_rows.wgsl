// Moves rows one after another, so that a later move may replace or add to an earlier one. A thread has one column.
//
// The list has the destination and the source of each move. A source that is `NO_ROW` stands for zeros.

const NO_ROW = 0xFFFFFFFFu;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) thread: vec3u) {
    let column = thread.x;
    for (var index = 0u; index < args.moves && column < args.columns; index++) {
        let row = list(2u * index + 1u);
        var value = 0.0;
        // A compiler may assume that two bindings never meet, so rows that move in place are read through `out`.
        if row != NO_ROW && IS_IN_PLACE {
            value = out[out_at(row, column)];
        } else if row != NO_ROW {
            value = source[source_at(row, column)];
        }
        let at = out_at(list(2u * index), column);
        if ADDS {
            value = out[at] + value * args.scale;
        }
        out[at] = value;
    }
}
