// The product with a packed weight on cooperative matrices, which multiply in f16 and sum in f32.
//
// A workgroup has a square tile of the output, in four parts of 4 x 4 fragments, and each part belongs to a subgroup. Each
// row of the left operand is multiplied by a power of two that suits f16, and its outputs are divided by it again.

const TILE = 8u * FRAGMENT;
const STEP = 32u;
// Lines are padded, so that the rows of a fragment lie in different banks.
const PITCH = STEP + 8u;
const PITCH_ACROSS = TILE + 8u;
const FRAGMENT_LEN = FRAGMENT * FRAGMENT;
// The octets of each operand in a step, and the most that one thread brings in.
const OCTETS = TILE * STEP / 8u;
const OWN_OCTETS = (OCTETS + THREADS - 1u) / THREADS;
// The same for the outputs that are stored at a time.
const RESULTS = 4u * FRAGMENT_LEN;
const OWN_RESULTS = (RESULTS + THREADS - 1u) / THREADS;

var<workgroup> left_tile: array<f16, TILE * PITCH>;
var<workgroup> right_tile: array<f16, TILE * PITCH>;
var<workgroup> results: array<f32, RESULTS>;

// The sums of one row of a part's fragments.
struct Strip {
    first: Sums,
    second: Sums,
    third: Sums,
    fourth: Sums,
}

fn row_scale(row: u32) -> f32 {
    return row_scales[row_scales_at(0u, min(row, args.rows - 1u))];
}

// An octet's line in the tile and its first place in the step, where the summed axis runs along the rows.
fn place_of(octet: u32) -> vec2u {
    return vec2u(octet / 4u, octet % 4u * 8u);
}

// Its place in the step and its first line, where the lines do.
fn place_across(octet: u32) -> vec2u {
    return vec2u(8u * octet / TILE, 8u * octet % TILE);
}

fn fetch(octet: u32, corner: vec2u, depth: u32) -> Fetched {
    let in_left = vec2u(corner.x, depth) + place_of(octet);
    var in_right = vec2u(corner.y, depth) + place_of(octet);
    if RIGHT_IS_ACROSS {
        in_right = vec2u(depth, corner.y) + place_across(octet);
    }
    return fetch_both(in_left, in_right);
}

fn bring_in(octet: u32, fetched: Fetched, scale: f32) {
    var on_left = decode_left(fetched.on_left) * scale;
    var on_right = decode_weights(fetched.on_right);
    let left_start = dot(place_of(octet), vec2u(PITCH, 1u));
    let right_start = select(left_start, dot(place_across(octet), vec2u(PITCH_ACROSS, 1u)), RIGHT_IS_ACROSS);
    for (var index = 0u; index < 8u; index++) {
        left_tile[left_start + index] = f16(on_left[index / 4u][index % 4u]);
        right_tile[right_start + index] = f16(on_right[index / 4u][index % 4u]);
    }
}

fn left_fragment(line: u32, place: u32) -> Left {
    return coopLoadT<Left>(&left_tile[line * PITCH + place], PITCH);
}

fn right_fragment(line: u32, place: u32) -> Right {
    if RIGHT_IS_ACROSS {
        return coopLoadT<Right>(&right_tile[place * PITCH_ACROSS + line], PITCH_ACROSS);
    }
    return coopLoad<Right>(&right_tile[line * PITCH + place], PITCH);
}

fn add_to_strip(sums: Strip, on_left: Left, first: Right, second: Right, third: Right, fourth: Right) -> Strip {
    return Strip(
        coopMultiplyAdd(on_left, first, sums.first),
        coopMultiplyAdd(on_left, second, sums.second),
        coopMultiplyAdd(on_left, third, sums.third),
        coopMultiplyAdd(on_left, fourth, sums.fourth),
    );
}

// Where a part starts in the tile.
fn corner_of(part: u32) -> vec2u {
    return vec2u(part / 2u, part % 2u) * (TILE / 2u);
}

fn place_of_result(index: u32) -> vec2u {
    return corner_of(index / FRAGMENT_LEN) + vec2u(index / FRAGMENT % FRAGMENT, index % FRAGMENT);
}

// Stores the same fragment of all four parts. They pass through workgroup memory, as the output may end inside one.
fn store_fragments(sums: Sums, part: u32, corner: vec2u, thread: u32) {
    workgroupBarrier();
    coopStoreT(sums, &results[part * FRAGMENT_LEN], FRAGMENT);
    workgroupBarrier();
    var values: array<f32, OWN_RESULTS>;
    for (var own = 0u; own < OWN_RESULTS; own++) {
        let index = (thread + own * THREADS) % RESULTS;
        let place = corner + place_of_result(index);
        values[own] = finished(place.x, place.y, results[index] / row_scale(place.x));
    }
    for (var own = 0u; own < OWN_RESULTS; own++) {
        let index = thread + own * THREADS;
        let place = corner + place_of_result(index);
        if index < RESULTS {
            store(place.x, place.y, values[own]);
        }
    }
}

fn store_strip(sums: Strip, part: u32, corner: vec2u, thread: u32) {
    store_fragments(sums.first, part, corner, thread);
    store_fragments(sums.second, part, corner + vec2u(0u, FRAGMENT), thread);
    store_fragments(sums.third, part, corner + vec2u(0u, 2u * FRAGMENT), thread);
    store_fragments(sums.fourth, part, corner + vec2u(0u, 3u * FRAGMENT), thread);
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) tile: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let corner = vec2u(tile.x, args.first_tile + tile.y) * TILE;
    // A driver may choose subgroups that are smaller than its largest. The further ones then repeat a part.
    let part = subgroup % 4u;
    let lines = corner_of(part);

    var first = Strip();
    var second = Strip();
    var third = Strip();
    var fourth = Strip();
    var scales: array<f32, OWN_OCTETS>;
    var fetched: array<Fetched, OWN_OCTETS>;
    for (var index = 0u; index < OWN_OCTETS; index++) {
        let octet = thread + index * THREADS;
        scales[index] = row_scale(corner.x + place_of(octet).x);
        fetched[index] = fetch(octet, corner, 0u);
    }
    for (var depth = 0u; depth < args.depth; depth += STEP) {
        workgroupBarrier();
        for (var index = 0u; index < OWN_OCTETS; index++) {
            let octet = thread + index * THREADS;
            if octet < OCTETS {
                bring_in(octet, fetched[index], scales[index]);
            }
        }
        workgroupBarrier();
        // The next step arrives while this one is summed.
        for (var index = 0u; index < OWN_OCTETS; index++) {
            fetched[index] = fetch(thread + index * THREADS, corner, depth + STEP);
        }
        for (var place = 0u; place < STEP; place += FRAGMENT) {
            let a = right_fragment(lines.y, place);
            let b = right_fragment(lines.y + FRAGMENT, place);
            let c = right_fragment(lines.y + 2u * FRAGMENT, place);
            let d = right_fragment(lines.y + 3u * FRAGMENT, place);
            first = add_to_strip(first, left_fragment(lines.x, place), a, b, c, d);
            second = add_to_strip(second, left_fragment(lines.x + FRAGMENT, place), a, b, c, d);
            third = add_to_strip(third, left_fragment(lines.x + 2u * FRAGMENT, place), a, b, c, d);
            fourth = add_to_strip(fourth, left_fragment(lines.x + 3u * FRAGMENT, place), a, b, c, d);
        }
    }
    store_strip(first, part, corner, thread);
    store_strip(second, part, corner + vec2u(FRAGMENT, 0u), thread);
    store_strip(third, part, corner + vec2u(2u * FRAGMENT, 0u), thread);
    store_strip(fourth, part, corner + vec2u(3u * FRAGMENT, 0u), thread);
}
