// One step of AdamW. A workgroup decodes one block of both moments, updates it with its weights, and encodes it again.

const BLOCK = 128u;
const SPAN = 2048u;
// The places at which a block may be split are tried by this many threads.
const CUTS = 16u;
// The thresholds of rounding turn by this much from one position to the next.
const PER_POSITION = 0x6A09E667u;

var<workgroup> seconds: array<u32, BLOCK>;
var<workgroup> packing: array<u32, BLOCK>;
// The block's largest second moment, its smallest, its smallest above zero, and the largest relative first moment.
var<workgroup> extremes: array<atomic<u32>, 4>;
var<workgroup> cut_splits: array<Split, CUTS>;
var<workgroup> cut_errors: array<f32, CUTS>;

var<private> thread: u32;

// The words at which a block's parts start, and its number of values with the padding that fills their last sixteen.
struct Block {
    first_scale: u32,
    first_codes: u32,
    second_scales: u32,
    second_codes: u32,
    padded_len: u32,
}

fn span_words(len: u32) -> vec2u {
    let scales = select((len + BLOCK - 1u) / BLOCK, 0u, MOMENT_BITS == 32u);
    return vec2u(scales, (len + 15u) / 16u * MOMENT_BITS / 2u);
}

// A span has the first moment's scales and codes, and then the second's, which has two scales a block.
fn block_of(number: u32) -> Block {
    let span = number / (SPAN / BLOCK);
    let index = number % (SPAN / BLOCK);
    let len = min(SPAN, args.len - span * SPAN);
    let whole = span_words(SPAN);
    let words = span_words(len);
    let start = moments_at(span * (3u * whole.x + 2u * whole.y));
    let second = start + words.x + words.y;
    let before = index * BLOCK * MOMENT_BITS / 32u;
    let padded_len = min(BLOCK, (len + 15u) / 16u * 16u - index * BLOCK);
    return Block(start + index, start + words.x + before, second + 2u * index, second + 2u * words.x + before, padded_len);
}

// The first code of a byte is in the high nibble.
fn shift_of(index: u32) -> u32 {
    return (index * MOMENT_BITS % 32u) ^ select(0u, 4u, MOMENT_BITS == 4u);
}

fn own_code(start: u32) -> u32 {
    let word = moments[start + thread * MOMENT_BITS / 32u];
    return select((word >> shift_of(thread)) & LAST_CODE, word, MOMENT_BITS == 32u);
}

fn store_codes(code: u32, start: u32, padded_len: u32) {
    const PER_WORD = 32u / MOMENT_BITS;
    workgroupBarrier();
    packing[thread] = code;
    workgroupBarrier();
    if thread < padded_len / PER_WORD {
        var word = 0u;
        for (var index = 0u; index < PER_WORD; index++) {
            word |= packing[thread * PER_WORD + index] << shift_of(index);
        }
        moments[start + thread] = word;
    }
}

fn load_weight(index: u32) -> f32 {
    if IS_BF16 {
        return bitcast<f32>((values[values_at(index / 2u)] >> (index % 2u * 16u)) << 16u);
    }
    return bitcast<f32>(values[values_at(index)]);
}

// A weight in bf16 is rounded at random, so that small steps add up.
fn store_weight(index: u32, value: f32) {
    if !IS_BF16 {
        if index < args.len {
            values[values_at(index)] = bitcast<u32>(value);
        }
        return;
    }
    let carry = draw(vec2u(args.rounding_low, args.rounding_high), args.first_position + index);
    packing[thread] = (bitcast<u32>(value) + carry) >> 16u;
    workgroupBarrier();
    if index % 2u == 0u && index < args.len {
        values[values_at(index / 2u)] = packing[thread] | (packing[thread + 1u] << 16u);
    }
}

// Finds the best split of the block at this thread's cut. The last thread tries that of `previous`, and favours it.
fn try_cut(ends: vec2u, previous: Split) {
    let is_previous = thread == CUTS - 1u && previous.eighths > 0u;
    let spacing = (ends.y - ends.x) / (CUTS - 1u);
    var cut = thread % (CUTS - 1u) * spacing + ends.x + spacing / 2u;
    if is_previous {
        cut = (previous.lower.y + previous.upper.x) / 2u;
    }
    var gap = ends;
    var lower_count = 0.0;
    for (var index = 0u; index < BLOCK; index++) {
        let value = seconds[index];
        if value > cut {
            gap.y = min(gap.y, value);
        } else {
            gap.x = max(gap.x, value);
            lower_count += 1.0;
        }
    }
    let widths = vec2f(f32(gap.x - ends.x), f32(ends.y - gap.y));
    let weights = vec2f(lower_count, f32(BLOCK) - lower_count) * widths * widths;
    for (var eighths = 1u; eighths < 8u; eighths++) {
        let gaps = vec2f(f32(2u * eighths - 1u), f32(15u - 2u * eighths));
        let errors = weights / (gaps * gaps);
        let error = (errors.x + errors.y) * select(1.0, 0.5, is_previous && eighths == previous.eighths);
        if eighths == 1u || error < cut_errors[thread] {
            cut_errors[thread] = error;
            cut_splits[thread] = Split(vec2u(ends.x, gap.x), vec2u(gap.y, ends.y), eighths);
        }
    }
}

// The split that the block needs now, if any.
fn choose_split(ends: vec2u, has_zeros: bool, previous: Split) -> Split {
    let margin = select(0u, 4u * OCTAVE, previous.lower.x > 0u);
    let is_too_wide = ends.y - ends.x > WIDEST - margin;
    if is_too_wide && thread < CUTS {
        try_cut(ends, previous);
    }
    workgroupBarrier();
    if !is_too_wide {
        return Split(vec2u(), ends, u32(has_zeros));
    }
    var best = 0u;
    for (var cut = 1u; cut < CUTS; cut++) {
        best = select(best, cut, cut_errors[cut] < cut_errors[best]);
    }
    return cut_splits[best];
}

fn threshold_at(dither: u32, position: u32) -> f32 {
    return fraction((dither + position * PER_POSITION) >> 16u);
}

fn encode(block: Block, position: u32, first: f32, second: u32, old_scales: vec2u) {
    atomicMax(&extremes[0], second);
    atomicMin(&extremes[1], second);
    atomicMin(&extremes[2], select(second, 0xFFFFFFFFu, second == 0u));
    workgroupBarrier();
    let largest = atomicLoad(&extremes[0]);
    let ends = vec2u(min(atomicLoad(&extremes[2]), largest), largest);
    let split = choose_split(ends, atomicLoad(&extremes[1]) == 0u && largest > 0u, split_of(old_scales));

    let threshold = threshold_at(args.second_dither, position);
    var scales = ends.yx;
    var code = grid_code(plain_grid(scales), second, threshold);
    if split.eighths > 0u {
        code = split_code(split, second, threshold);
        let of_span = args.second_dither + (position - position % SPAN) * PER_POSITION;
        scales = scales_of(split, (7u * of_span + position % SPAN / BLOCK * PER_POSITION) >> 16u);
    }
    // The first moment is relative to the second as that will be read back.
    let relative = first / rough_root(second_level(code, scales));
    atomicMax(&extremes[3], bitcast<u32>(abs(relative)));
    store_codes(code, block.second_codes, block.padded_len);

    let first_scale = atomicLoad(&extremes[3]);
    let relative_code = first_code(relative, bitcast<f32>(first_scale), threshold_at(args.first_dither, position));
    store_codes(relative_code, block.first_codes, block.padded_len);
    if thread == 0u {
        moments[block.first_scale] = first_scale;
        moments[block.second_scales] = scales.x;
        moments[block.second_scales + 1u] = scales.y;
    }
}

@compute @workgroup_size(BLOCK)
fn main(@builtin(workgroup_id) place: vec3u, @builtin(local_invocation_index) index_in_block: u32) {
    thread = index_in_block;
    let block = block_of(place.x);
    let index = place.x * BLOCK + thread;
    var old_scales = vec2u();
    if MOMENT_BITS < 32u {
        old_scales = vec2u(moments[block.second_scales], moments[block.second_scales + 1u]);
    }

    var first = 0.0;
    var second = 0.0;
    var value = 0.0;
    if index < args.len {
        first = bitcast<f32>(own_code(block.first_codes));
        second = bitcast<f32>(own_code(block.second_codes));
        if MOMENT_BITS < 32u {
            let level = second_level(own_code(block.second_codes), old_scales);
            second = bitcast<f32>(level);
            first = first_level(own_code(block.first_codes), bitcast<f32>(moments[block.first_scale])) * rough_root(level);
        }
        let g = gradient[gradient_at(0u, index)] * args.gradient_scale;
        first = fma(g - first, args.one_minus_beta1, first);
        second = fma(g * args.one_minus_beta2, g, second * args.beta2);
        let denominator = fma(sqrt(second), args.root_correction, args.epsilon);
        value = load_weight(index) * args.decay_factor - first * args.step_size / denominator;
    }
    seconds[thread] = bitcast<u32>(second);
    if thread < 4u {
        atomicStore(&extremes[thread], select(0u, 0xFFFFFFFFu, thread == 1u || thread == 2u));
    }
    // Nothing is written until every thread has read.
    storageBarrier();
    workgroupBarrier();
    store_weight(index, value);

    // Lanes past the end repeat the last second moment, so that they do not stretch the block's range.
    let own_second = seconds[min(thread, args.len - place.x * BLOCK - 1u)];
    workgroupBarrier();
    seconds[thread] = own_second;
    if MOMENT_BITS < 32u {
        encode(block, args.first_position + index, first, own_second, old_scales);
    } else if thread < block.padded_len {
        moments[block.first_codes + thread] = bitcast<u32>(first);
        moments[block.second_codes + thread] = own_second;
    }
}
