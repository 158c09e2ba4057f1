//! The MLP's activation. Without a gate, `gate` has no columns and the function applies to `up`.

use tightfit_model::Activation;
use tightfit_quant_core::ndarray::ArrayRef2;
use tightfit_quant_core::simd::{Floats, LANES, Simd};
use tightfit_quant_core::{dispatch, parallel};

use super::{runs, runs_mut, task_rows};

/// `out = f(gate) · up`, or `f(up)`.
pub(crate) fn forward(f: Activation, gate: &ArrayRef2<f32>, up: &ArrayRef2<f32>, out: &mut ArrayRef2<f32>) {
    let rows = task_rows(up.ncols());
    let tasks = runs(up, rows).zip(runs_mut(out, rows));
    match gate.ncols() {
        0 => parallel::for_each(tasks, |(up, out)| dispatch!(activate(f, up, None, out))),
        _ => parallel::for_each(tasks.zip(runs(gate, rows)), |((up, out), gate)| {
            dispatch!(activate(f, gate, Some(up), out))
        }),
    }
}

/// Replaces `gate` and `up` with their gradients.
pub(crate) fn backward(f: Activation, gate: &mut ArrayRef2<f32>, up: &mut ArrayRef2<f32>, d_out: &ArrayRef2<f32>) {
    let rows = task_rows(up.ncols());
    let tasks = runs_mut(up, rows).zip(runs(d_out, rows));
    match gate.ncols() {
        0 => parallel::for_each(tasks, |(up, d_out)| dispatch!(activate_backward(f, up, None, d_out))),
        _ => parallel::for_each(tasks.zip(runs_mut(gate, rows)), |((up, d_out), gate)| {
            dispatch!(activate_backward(f, gate, Some(up), d_out));
        }),
    }
}

/// The function and its slope. Both functions are `x · sigmoid(a·x + b·x³)`.
#[inline(always)]
fn value_and_slope<S: Simd>(f: Activation, x: Floats<S>) -> (Floats<S>, Floats<S>) {
    const GELU: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    let (a, b) = if f == Activation::Gelu { (GELU, 0.044_715 * GELU) } else { (1.0, 0.0) };
    // The sigmoid has long been flat by here, and beyond it the cube could overflow.
    let near = x.clamp(-1e4, 1e4);
    let sigmoid = (near * (near * near * b + a)).sigmoid();
    let value = x * sigmoid;
    (value, (value - value * sigmoid).mul_add(near * near * (3.0 * b) + a, sigmoid))
}

#[inline(always)]
fn activate<S: Simd>(s: S, f: Activation, x: &[f32], factors: Option<&[f32]>, out: &mut [f32]) {
    for (line, (x, out)) in x.chunks(LANES).zip(out.chunks_mut(LANES)).enumerate() {
        let value = value_and_slope(f, s.read(x)).0;
        if let Some(factors) = factors { value * s.read(&factors[line * LANES..]) } else { value }.write(out);
    }
}

#[inline(always)]
fn activate_backward<S: Simd>(s: S, f: Activation, x: &mut [f32], mut factors: Option<&mut [f32]>, d_out: &[f32]) {
    for (line, (x, d_out)) in x.chunks_mut(LANES).zip(d_out.chunks(LANES)).enumerate() {
        let (value, mut slope) = value_and_slope(f, s.read(x));
        if let Some(factors) = &mut factors {
            let factors = &mut factors[line * LANES..];
            slope = slope * s.read(factors);
            (s.read(d_out) * value).write(factors);
        }
        (s.read(d_out) * slope).write(x);
    }
}
