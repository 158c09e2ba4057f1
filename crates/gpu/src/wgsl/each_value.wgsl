// Calls `apply` for each row and column.

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) thread: vec3u) {
    if thread.x < args.rows * args.columns {
        apply(thread.x / args.columns, thread.x % args.columns);
    }
}
