// Causal attention and its backward pass, with no more than 32 x 32 scores at a time.
//
// A workgroup *owns* 32 queries or 32 keys of one key head, and goes through the *others* that they meet. Queries are
// counted token by token, with all the heads that share the key head, so that one token of generation still fills several
// lines. Only its owner writes a result, so nothing needs atomics and every sum has one order.
//
// The list has four words for each row of the batch, and then two for each workgroup: its row, and its first line.

const FORWARD = 0u;
// For each query, the logarithm of its softmax's sum, and the mean of its weights' gradients.
const STATISTICS = 1u;
const D_QUERIES = 2u;
const D_KEYS = 3u;
const D_VALUES = 4u;
const OWNS_KEYS = STAGE >= D_KEYS;

// The row of a workgroup that owns cached keys, which the queries of every row may meet.
const CACHED = 0xFFFFFFFFu;
const LOWEST = -1e38;
const BLOCK = 32u;
// The results are summed in chunks of 32 columns.
const CHUNKS = (HEAD_SIZE + 31u) / 32u;

// The vectors that a line has. Its second is a key's value, or the gradient of a query's output.
const QUERY = 0u;
const D_OUT = 1u;
const KEY = 2u;
const VALUE = 3u;
const OWN = select(QUERY, KEY, OWNS_KEYS);
const OTHER = select(KEY, QUERY, OWNS_KEYS);

var<workgroup> own_tile: array<vec4f, 4u * BLOCK>;
var<workgroup> other_tile: array<vec4f, 4u * BLOCK>;
var<workgroup> weight_tile: array<vec4f, 8u * BLOCK>;
var<workgroup> vector_tile: array<vec4f, 8u * BLOCK>;
var<workgroup> shares: array<vec4f, 64u>;

var<private> thread: u32;
var<private> key_head: u32;

struct Row {
    first_token: u32,
    past: u32,
    tokens: u32,
    sequence: u32,
}

fn row_of(index: u32) -> Row {
    return Row(list(4u * index), list(4u * index + 1u), list(4u * index + 2u), list(4u * index + 3u));
}

// Where a query or a key lies.
struct Line {
    is_there: bool,
    is_cached: bool,
    // Its row in the batch's matrices, or in the cache.
    row: u32,
    head: u32,
}

fn line_of(kind: u32, row: Row, index: u32) -> Line {
    if kind == QUERY {
        let token = index / args.group;
        return Line(token < row.tokens, false, row.first_token + token, key_head * args.group + index % args.group);
    }
    if index >= row.past {
        return Line(index - row.past < row.tokens, false, row.first_token + index - row.past, key_head);
    }
    if index < args.shared_tokens {
        return Line(true, true, index, key_head);
    }
    let in_ring = (index - args.shared_tokens) % args.ring;
    return Line(true, true, args.shared_tokens + row.sequence * args.ring + in_ring, key_head);
}

// The column at which one of a line's vectors starts.
fn start_of(vector: u32, line: Line) -> u32 {
    let before = select(0u, args.query_width, vector >= KEY && !line.is_cached);
    return before + select(0u, args.key_width, vector == VALUE) + line.head * HEAD_SIZE;
}

// The four values that are stored together with the one at `column` of a line's vector. A branch around a load would make the
// GPU wait for it there, so a matrix that the line is not in is read at its start.
fn stored_quad(vector: u32, line: Line, column: u32) -> vec4f {
    let at = start_of(vector, line) + column;
    if vector == D_OUT {
        return d_out[select(0u, d_out_at(line.row, at), line.is_there) / 4u];
    }
    let in_batch = qkv[select(0u, qkv_at(line.row, at), line.is_there && !line.is_cached) / 4u];
    if vector == QUERY {
        return in_batch;
    }
    return select(in_batch, cache[select(0u, cache_at(line.row, at), line.is_cached) / 4u], line.is_cached);
}

// Where that value lies among the four.
fn place_in_quad(vector: u32, line: Line, column: u32) -> u32 {
    let in_qkv_or_cache = select(qkv_at(line.row, 0u), cache_at(line.row, 0u), line.is_cached);
    return (select(in_qkv_or_cache, d_out_at(line.row, 0u), vector == D_OUT) + start_of(vector, line) + column) % 4u;
}

// Four values of a vector. Those that do not exist are zero.
fn quad_of(vector: u32, line: Line, first: u32) -> vec4f {
    var quad: vec4f;
    if IS_ALIGNED {
        quad = stored_quad(vector, line, min(first, HEAD_SIZE - 1u));
    } else {
        for (var index = 0u; index < 4u; index++) {
            let column = min(first + index, HEAD_SIZE - 1u);
            quad[index] = stored_quad(vector, line, column)[place_in_quad(vector, line, column)];
        }
    }
    return select(vec4f(), quad, vec4(line.is_there) & (first + vec4u(0u, 1u, 2u, 3u) < vec4u(HEAD_SIZE)));
}

// A thread computes for every eighth line of each side, and brings in half of one line of each.
fn own_lines() -> vec4u {
    return thread / 8u + vec4u(0u, 8u, 16u, 24u);
}

fn other_lines() -> vec4u {
    return thread % 8u + vec4u(0u, 8u, 16u, 24u);
}

// The dot products of the lines' first vectors, or with `second` 1, of their second ones. Each of the four others has a
// vector over the four own lines.
fn dot_products(second: u32, own: Line, other: Line) -> mat4x4f {
    var sums = mat4x4f();
    for (var depth = 0u; depth < HEAD_SIZE; depth += 16u) {
        let first = depth + thread % 2u * 8u;
        let of_own = mat2x4f(quad_of(OWN + second, own, first), quad_of(OWN + second, own, first + 4u));
        let of_other = mat2x4f(quad_of(OTHER + second, other, first), quad_of(OTHER + second, other, first + 4u));
        let slot = thread % 2u * 2u * BLOCK + thread / 2u;
        workgroupBarrier();
        own_tile[slot] = of_own[0];
        own_tile[slot + BLOCK] = of_own[1];
        other_tile[slot] = of_other[0];
        other_tile[slot + BLOCK] = of_other[1];
        workgroupBarrier();
        for (var quarter = 0u; quarter < 4u; quarter++) {
            let a = quarter * BLOCK + other_lines();
            let b = quarter * BLOCK + own_lines();
            let others = mat4x4f(other_tile[a.x], other_tile[a.y], other_tile[a.z], other_tile[a.w]);
            let owns = mat4x4f(own_tile[b.x], own_tile[b.y], own_tile[b.z], own_tile[b.w]);
            sums = add_products(sums, transpose(others), transpose(owns));
        }
    }
    return sums;
}

// The sum or the maximum over the eight threads that have the same own lines.
fn across_threads(share: vec4f, is_maximum: bool) -> vec4f {
    workgroupBarrier();
    shares[thread] = share;
    workgroupBarrier();
    let first = thread - thread % 8u;
    var whole = shares[first];
    for (var index = 1u; index < 8u; index++) {
        whole = select(whole + shares[first + index], max(whole, shares[first + index]), is_maximum);
    }
    return whole;
}

// Whether each query sees its key. `key_end` is the position after the last key that may be seen.
fn sees(row: Row, queries: vec4u, keys: vec4u, key_end: u32) -> vec4<bool> {
    let tokens = queries / args.group;
    let positions = row.past + tokens;
    let is_in_window = (keys <= positions) & (positions - keys < vec4u(args.window));
    return is_in_window & (tokens < vec4u(row.tokens)) & (keys < vec4u(key_end));
}

fn statistics_of(row: Row, query: u32) -> vec2f {
    let line = line_of(QUERY, row, query);
    if !line.is_there {
        return vec2f();
    }
    let at = statistics_at(line.row, 2u * line.head);
    return vec2f(statistics[at], statistics[at + 1u]);
}

// For each chunk, each own line's four columns.
var<private> results: array<mat4x4f, CHUNKS>;
// For each own query, its largest score so far. Then this thread's shares of two sums of `exp(score - largest)`: the plain
// one, and the one that weights the gradients of its weights.
var<private> largest: vec4f;
var<private> total: vec4f;
var<private> weighted_total: vec4f;

// Adds each other line's `vector`, times its weights, to the results.
fn add_weighted(weights: mat4x4f, vector: u32, other: Line) {
    let slots = 8u * other_lines() + thread / 8u;
    weight_tile[slots.x] = weights[0];
    weight_tile[slots.y] = weights[1];
    weight_tile[slots.z] = weights[2];
    weight_tile[slots.w] = weights[3];
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        for (var index = 0u; index < 4u; index++) {
            vector_tile[4u * thread + index] = quad_of(vector, other, 32u * chunk + thread % 2u * 16u + 4u * index);
        }
        workgroupBarrier();
        var sums = results[chunk];
        for (var line = 0u; line < BLOCK; line++) {
            sums = add_outer(sums, weight_tile[8u * line + thread / 8u], vector_tile[8u * line + thread % 8u]);
        }
        results[chunk] = sums;
        workgroupBarrier();
    }
}

// Takes in the block of others from `first_other`. `row` is that of the queries.
fn meet(row: Row, own: Line, first_own: u32, first_other: u32, key_end: u32) {
    let other = line_of(OTHER, row, first_other + thread / 2u);
    let owns = first_own + own_lines();
    let others = first_other + other_lines();
    var scores = dot_products(0u, own, other) * args.scale;
    var d_weights = mat4x4f();
    if STAGE != FORWARD && STAGE != D_VALUES {
        d_weights = dot_products(1u, own, other);
    }
    var is_seen: array<vec4<bool>, 4>;
    for (var index = 0u; index < 4u; index++) {
        let one = vec4u(others[index]);
        is_seen[index] = sees(row, select(owns, one, OWNS_KEYS), select(one, owns, OWNS_KEYS), key_end);
        scores[index] = select(vec4f(LOWEST), capped(scores[index], CAP), is_seen[index]);
    }

    var weights = mat4x4f();
    if STAGE <= STATISTICS {
        let own_largest = max(max(scores[0], scores[1]), max(scores[2], scores[3]));
        let new_largest = max(largest, across_threads(own_largest, true));
        // A block that a query does not see must leave its sums as they are, to the bit.
        let shrink = select(exp(largest - new_largest), vec4f(1.0), largest == new_largest);
        largest = new_largest;
        total *= shrink;
        weighted_total *= shrink;
        for (var index = 0u; index < 4u; index++) {
            weights[index] = select(vec4f(), exp(scores[index] - largest), is_seen[index]);
            total += weights[index];
            weighted_total += weights[index] * d_weights[index];
        }
        if STAGE == FORWARD {
            for (var chunk = 0u; chunk < CHUNKS; chunk++) {
                let sums = results[chunk];
                results[chunk] = mat4x4f(sums[0] * shrink.x, sums[1] * shrink.y, sums[2] * shrink.z, sums[3] * shrink.w);
            }
            add_weighted(weights, VALUE, other);
        }
        return;
    }

    let queries = select(owns, others, OWNS_KEYS);
    var known = transpose(mat4x2f(
        statistics_of(row, queries.x), statistics_of(row, queries.y),
        statistics_of(row, queries.z), statistics_of(row, queries.w),
    ));
    for (var index = 0u; index < 4u; index++) {
        let log_total = select(known[0], vec4f(known[0][index]), OWNS_KEYS);
        let mean = select(known[1], vec4f(known[1][index]), OWNS_KEYS);
        weights[index] = select(vec4f(), exp(scores[index] - log_total), is_seen[index]);
        if STAGE != D_VALUES {
            weights[index] *= (d_weights[index] - mean) * args.scale * cap_slopes(scores[index], CAP);
        }
    }
    add_weighted(weights, select(OTHER, D_OUT, STAGE == D_VALUES), other);
}

// Writes the results of one own line, each times `factor`. Those of a cached key are added to what waits there.
fn store_line(line: Line, index: u32, factor: f32) {
    let start = start_of(select(OWN, VALUE, STAGE == D_VALUES), line);
    for (var chunk = 0u; chunk < CHUNKS; chunk++) {
        for (var place = 0u; place < 4u; place++) {
            let column = 32u * chunk + thread % 8u * 4u + place;
            let value = results[chunk][index][place] * factor;
            if column < HEAD_SIZE && OWNS_KEYS && line.is_cached {
                d_cache[d_cache_at(line.row, start + column)] += value;
            } else if column < HEAD_SIZE {
                out[out_at(line.row, start + column)] = value;
            }
        }
    }
}

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) index_in_group: u32) {
    thread = index_in_group;
    key_head = place.y;
    largest = vec4f(LOWEST);
    let task = 4u * args.rows + 2u * place.x;
    let first_own = list(task + 1u);

    var own_row = Row(0u, args.longest_past, 0u, 0u);
    var rows = vec2u(0u, args.rows);
    if list(task) != CACHED {
        own_row = row_of(list(task));
        rows = list(task) + vec2u(0u, 1u);
    }
    let own = line_of(OWN, own_row, first_own + thread / 2u);
    for (var index = rows.x; index < rows.y; index++) {
        let row = row_of(index);
        let key_end = select(row.past + row.tokens, row.past, list(task) == CACHED);
        var start: u32;
        var end: u32;
        if OWNS_KEYS {
            start = (max(first_own, row.past) - row.past) * args.group;
            end = min(max(first_own + BLOCK + args.window, row.past) - row.past, row.tokens) * args.group;
        } else {
            // Blocks of keys start at multiples of 32, so a query's sums do not depend on the queries beside it.
            let first_position = row.past + first_own / args.group;
            start = (max(first_position + 1u, args.window) - args.window) / BLOCK * BLOCK;
            end = min(row.past + (first_own + BLOCK - 1u) / args.group + 1u, key_end);
        }
        for (var first_other = start; first_other < end; first_other += BLOCK) {
            meet(row, own, first_own, first_other, key_end);
        }
    }

    var factors = vec4f(1.0);
    if STAGE <= STATISTICS {
        total = across_threads(total, false);
        factors /= total;
    }
    if STAGE == STATISTICS {
        weighted_total = across_threads(weighted_total, false);
    }
    for (var index = 0u; index < 4u; index++) {
        let line = line_of(OWN, own_row, first_own + own_lines()[index]);
        if line.is_there && STAGE != STATISTICS {
            store_line(line, index, factors[index]);
        } else if line.is_there && thread % 8u == 0u {
            let at = statistics_at(line.row, 2u * line.head);
            statistics[at] = largest[index] + log(total[index]);
            statistics[at + 1u] = weighted_total[index] * factors[index];
        }
    }
}
