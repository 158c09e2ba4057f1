// Sums and maxima over a workgroup's threads, in a fixed order. Every thread must call them, and gets the result.

const THREADS = 128u;
const GATHERERS = 8u;

var<workgroup> shares: array<vec4f, THREADS>;
var<workgroup> gathered: array<vec4f, GATHERERS>;

fn combine(a: vec4f, b: vec4f, is_maximum: bool) -> vec4f {
    return select(a + b, max(a, b), is_maximum);
}

fn reduce(thread: u32, share: vec4f, is_maximum: bool) -> vec4f {
    shares[thread] = share;
    workgroupBarrier();
    if thread < GATHERERS {
        var part = share;
        for (var index = 1u; index < THREADS / GATHERERS; index++) {
            part = combine(part, shares[thread + index * GATHERERS], is_maximum);
        }
        gathered[thread] = part;
    }
    workgroupBarrier();
    var whole = gathered[0];
    for (var index = 1u; index < GATHERERS; index++) {
        whole = combine(whole, gathered[index], is_maximum);
    }
    return whole;
}

fn sum_of_all(thread: u32, share: f32) -> f32 {
    return reduce(thread, vec4f(share), false).x;
}

fn largest_of_all(thread: u32, share: f32) -> f32 {
    return reduce(thread, vec4f(share), true).x;
}
