// The codes of 4-bit and 8-bit moments, in blocks of 128. They are those of `optim4bit/src/moment/`, which gives the reasons
// for them, so a checkpoint moves freely between devices. A second moment is handled as its bits, which ascend as it does.

const LAST_CODE = (1u << min(MOMENT_BITS, 8u)) - 1u;
const OCTAVE = 1u << 23u;
// The most bit patterns that one grid spans.
const WIDEST = OCTAVE * select(64u, 24u, MOMENT_BITS == 4u);
const SPLIT_FLAG = 1u << 31u;

fn saturating_sub(a: u32, b: u32) -> u32 {
    return max(a, b) - b;
}

// What the first moment is stored relative to.
fn rough_root(second: u32) -> f32 {
    return bitcast<f32>((second >> 1u) + 0x1FBD1DF5u);
}

// The list has the sixteen levels of a 4-bit first moment.
fn first_level(code: u32, largest: f32) -> f32 {
    if MOMENT_BITS == 4u {
        return bitcast<f32>(list(code)) * largest;
    }
    return (f32(code) - 128.0) * (largest / 127.0);
}

fn first_code(value: f32, largest: f32, threshold: f32) -> u32 {
    if MOMENT_BITS == 8u {
        let gap = largest / 127.0;
        let gaps = select(0.0, value / gap, gap > 1e-37);
        return u32(round(clamp(gaps - (threshold - 0.5), -127.0, 127.0)) + 128.0);
    }
    var below = 0u;
    for (var code = 1u; code < 15u; code++) {
        below += u32(value > first_level(code, largest));
    }
    let level = first_level(below, largest);
    return below + u32(value - level > (first_level(below + 1u, largest) - level) * threshold);
}

// Levels that are evenly spaced in their bits.
struct Grid {
    lowest: u32,
    gap: u32,
    last: u32,
}

fn spanning(ends: vec2u, last: u32) -> Grid {
    return Grid(ends.x, saturating_sub(ends.y, ends.x) / last, last);
}

// The grid of a block that is not split. Its scales are its largest and its smallest value.
fn plain_grid(scales: vec2u) -> Grid {
    return spanning(vec2u(max(min(scales.y, scales.x), saturating_sub(scales.x, WIDEST)), scales.x), LAST_CODE);
}

fn grid_code(grid: Grid, value: u32, threshold: f32) -> u32 {
    let gaps = f32(bitcast<i32>(value - grid.lowest)) / f32(max(grid.gap, 1u));
    let bend = min(f32(grid.gap) * (0.6931472 / f32(OCTAVE) / 8.0), 1.0);
    let bent = (threshold - threshold * threshold) * bend + threshold;
    return u32(round(clamp(gaps - (bent - 0.5), 0.0, f32(grid.last))));
}

// A block with one grid over its small values and one over its large ones.
struct Split {
    lower: vec2u,
    upper: vec2u,
    // The lower grid's share of the levels. It is 0 in a block that is not split.
    eighths: u32,
}

fn split_of(scales: vec2u) -> Split {
    if (scales.x & SPLIT_FLAG) == 0u {
        return Split();
    }
    let fields = vec4u(scales.x >> 13u, (scales.x << 2u) | (scales.y >> 30u), scales.y >> 15u, scales.y);
    let ends = (fields & vec4u(0x7FFFu)) << vec4u(16u);
    return Split(ends.xy, ends.zw, max((scales.x >> 28u) & 7u, 1u));
}

fn scales_of(split: Split, carry: u32) -> vec2u {
    let ends = vec4u(split.lower, split.upper);
    let fields = clamp((ends + carry) >> vec4u(16u), min(ends, vec4u(1u)), vec4u(0x7F7Fu));
    let first = SPLIT_FLAG | (split.eighths << 28u) | (fields.x << 13u) | (fields.y >> 2u);
    return vec2u(first, (fields.y << 30u) | (fields.z << 15u) | fields.w);
}

fn lower_levels(split: Split) -> u32 {
    return (LAST_CODE + 1u) / 8u * split.eighths;
}

fn split_code(split: Split, value: u32, threshold: f32) -> u32 {
    let levels = lower_levels(split);
    if value > split.lower.y {
        return levels + grid_code(spanning(split.upper, LAST_CODE - levels), value, threshold);
    }
    return grid_code(spanning(split.lower, levels - 1u), value, threshold);
}

fn second_level(code: u32, scales: vec2u) -> u32 {
    let split = split_of(scales);
    let levels = lower_levels(split);
    var grid = plain_grid(scales);
    if code < levels {
        grid = spanning(split.lower, levels - 1u);
        return code * grid.gap + grid.lowest;
    } else if levels > 0u {
        grid = spanning(split.upper, LAST_CODE - levels);
    }
    return (code - levels) * grid.gap + grid.lowest;
}
