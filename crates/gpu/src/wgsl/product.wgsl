// The product with a packed weight, plus that of two narrow matrices, in f32.
//
// A workgroup has a tile of the output, and goes along the summed axis in steps. In each, every thread decodes at most one
// octet of each operand into workgroup memory, and then adds to its own blocks of sums. Every output takes its terms in
// order, so the size of the tile changes no bit.
//
// A *line* is a row of the output in the left operand, and a column of it in the right one. An operand lies *across* if its
// lines are next to each other in memory, and otherwise the summed axis is. It lies the same way in workgroup memory, so
// threads write whole vectors there.

const STEP = 16u;
const THREADS = SIDE * SIDE;
const TILE_ROWS = 4u * SIDE * ROW_BLOCKS;
const TILE_COLUMNS = 4u * SIDE * COLUMN_BLOCKS;

var<workgroup> left_tile: array<vec4f, TILE_ROWS * STEP / 4u>;
var<workgroup> right_tile: array<vec4f, TILE_COLUMNS * STEP / 4u>;

// The octet of a step that a thread brings in.
struct Share {
    is_there: bool,
    // Its first line in the tile, and its first place in the step.
    line: u32,
    depth: u32,
    // Where its two vectors go.
    slots: vec2u,
}

fn share_of(thread: u32, lines: u32, is_across: bool) -> Share {
    // A thread that has none fetches another's again, which costs less than a branch.
    let is_there = thread < 2u * lines;
    let octet = thread % (2u * lines);
    if is_across {
        let slot = 2u * octet;
        return Share(is_there, 8u * octet % lines, 8u * octet / lines, vec2u(slot, slot + 1u));
    }
    let slot = octet % 2u * 2u * lines + octet / 2u;
    return Share(is_there, octet / 2u, octet % 2u * 8u, vec2u(slot, slot + lines));
}

// Where the four vectors lie that a thread's block has for one quarter of the step.
fn slots_of(place: u32, block: u32, quarter: u32, lines: u32, is_across: bool) -> vec4u {
    let counts = vec4u(0u, 1u, 2u, 3u);
    if is_across {
        return quarter * lines + place + SIDE * block + counts * (lines / 4u);
    }
    return quarter * lines + place + 4u * SIDE * block + counts * SIDE;
}

// The lines of a thread's block. Either way, neighbouring threads read neighbouring vectors.
fn lines_of(place: u32, block: u32, is_across: bool) -> vec4u {
    let counts = vec4u(0u, 1u, 2u, 3u);
    return 4u * SIDE * block + select(place + counts * SIDE, 4u * place + counts, is_across);
}

// A block's four lines, for each of four places along the summed axis.
fn left_block(place: u32, block: u32, quarter: u32) -> mat4x4f {
    let at = slots_of(place, block, quarter, TILE_ROWS, LEFT_IS_ACROSS);
    let vectors = mat4x4f(left_tile[at.x], left_tile[at.y], left_tile[at.z], left_tile[at.w]);
    if LEFT_IS_ACROSS {
        return vectors;
    }
    return transpose(vectors);
}

fn right_block(place: u32, block: u32, quarter: u32) -> mat4x4f {
    let at = slots_of(place, block, quarter, TILE_COLUMNS, RIGHT_IS_ACROSS);
    let vectors = mat4x4f(right_tile[at.x], right_tile[at.y], right_tile[at.z], right_tile[at.w]);
    if RIGHT_IS_ACROSS {
        return vectors;
    }
    return transpose(vectors);
}

// A thread's sums, of which a smaller tile uses only the first one or two blocks.
var<private> top_left: mat4x4f;
var<private> top_right: mat4x4f;
var<private> bottom_left: mat4x4f;
var<private> bottom_right: mat4x4f;

fn add_quarter(x: u32, y: u32, quarter: u32) {
    let top = left_block(y, 0u, quarter);
    let on_left = right_block(x, 0u, quarter);
    top_left = add_products(top_left, top, on_left);
    if COLUMN_BLOCKS > 1u {
        let on_right = right_block(x, 1u, quarter);
        top_right = add_products(top_right, top, on_right);
        if ROW_BLOCKS > 1u {
            let bottom = left_block(y, 1u, quarter);
            bottom_left = add_products(bottom_left, bottom, on_left);
            bottom_right = add_products(bottom_right, bottom, on_right);
        }
    }
}

// The row and the column at which an operand stores a line's place along the summed axis.
fn stored_at(place: vec2u, is_across: bool) -> vec2u {
    return select(place, place.yx, is_across);
}

// Starts to fetch the octets at a line and a place of each operand.
fn fetch(in_left: vec2u, in_right: vec2u) -> Fetched {
    return fetch_both(stored_at(in_left, LEFT_IS_ACROSS), stored_at(in_right, RIGHT_IS_ACROSS));
}

fn narrow_left_octet(line: u32, first: u32) -> mat2x4f {
    var octet = mat2x4f();
    for (var index = 0u; index < 8u; index++) {
        if line < args.rows && first + index < args.rank {
            octet[index / 4u][index % 4u] = narrow_left[narrow_left_at(line, first + index)];
        }
    }
    return octet;
}

fn narrow_right_octet(line: u32, first: u32) -> mat2x4f {
    var octet = mat2x4f();
    for (var index = 0u; index < 8u; index++) {
        let column = line + select(0u, index, RIGHT_IS_ACROSS);
        let place = first + select(index, 0u, RIGHT_IS_ACROSS);
        if column < args.columns && place < args.rank {
            let at = stored_at(vec2u(column, place), RIGHT_IS_ACROSS);
            octet[index / 4u][index % 4u] = narrow_right[narrow_right_at(at.x, at.y)];
        }
    }
    return octet;
}

fn store_block(rows: vec4u, columns: vec4u, sums: mat4x4f) {
    var values = sums;
    for (var index = 0u; index < 16u; index++) {
        values[index / 4u][index % 4u] = finished(rows[index / 4u], columns[index % 4u], values[index / 4u][index % 4u]);
    }
    for (var index = 0u; index < 16u; index++) {
        store(rows[index / 4u], columns[index % 4u], values[index / 4u][index % 4u]);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) tile: vec3u, @builtin(local_invocation_index) thread: u32) {
    // Workgroups that start together share a part of the weight, which is then read from the cache.
    let first_row = tile.x * TILE_ROWS;
    let first_column = (args.first_tile + tile.y) * TILE_COLUMNS;
    let x = thread % SIDE;
    let y = thread / SIDE;
    // Where an operand has fewer octets than there are threads, the two operands take different threads.
    let left_share = share_of(thread, TILE_ROWS, LEFT_IS_ACROSS);
    let right_share = share_of(THREADS - 1u - thread, TILE_COLUMNS, RIGHT_IS_ACROSS);
    let left_line = first_row + left_share.line;
    let right_line = first_column + right_share.line;

    // The steps of the weight come first, and those of the narrow matrices follow.
    let narrow_start = (args.depth + STEP - 1u) / STEP * STEP;
    let end = narrow_start + args.rank;
    var fetched = fetch(vec2u(left_line, left_share.depth), vec2u(right_line, right_share.depth));
    for (var depth = 0u; depth < end; depth += STEP) {
        let in_left = vec2u(left_line, depth + left_share.depth);
        let in_right = vec2u(right_line, depth + right_share.depth);
        var on_left = decode_left(fetched.on_left);
        var on_right = decode_weights(fetched.on_right);
        if depth >= narrow_start {
            on_left = narrow_left_octet(left_line, in_left.y - narrow_start);
            on_right = narrow_right_octet(right_line, in_right.y - narrow_start);
        }
        workgroupBarrier();
        if left_share.is_there {
            left_tile[left_share.slots.x] = on_left[0];
            left_tile[left_share.slots.y] = on_left[1];
        }
        if right_share.is_there {
            right_tile[right_share.slots.x] = on_right[0];
            right_tile[right_share.slots.y] = on_right[1];
        }
        workgroupBarrier();
        // The next step arrives while this one is summed. A compiler would put that off until after a loop over the quarters.
        fetched = fetch(in_left + vec2u(0u, STEP), in_right + vec2u(0u, STEP));
        add_quarter(x, y, 0u);
        add_quarter(x, y, 1u);
        add_quarter(x, y, 2u);
        add_quarter(x, y, 3u);
    }

    let top_rows = first_row + lines_of(y, 0u, LEFT_IS_ACROSS);
    let left_columns = first_column + lines_of(x, 0u, RIGHT_IS_ACROSS);
    store_block(top_rows, left_columns, top_left);
    if COLUMN_BLOCKS > 1u {
        let right_columns = first_column + lines_of(x, 1u, RIGHT_IS_ACROSS);
        store_block(top_rows, right_columns, top_right);
        if ROW_BLOCKS > 1u {
            let bottom_rows = first_row + lines_of(y, 1u, LEFT_IS_ACROSS);
            store_block(bottom_rows, left_columns, bottom_left);
            store_block(bottom_rows, right_columns, bottom_right);
        }
    }
}
