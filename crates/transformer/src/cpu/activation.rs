//! The function of an MLP or of a gate. All of a call's matrices have one shape.

use tightfit_model::internal::Activation;
use tightfit_quant_core::internal::simd::{Floats, LANES, Simd};
use tightfit_quant_core::internal::{dispatch, parallel, recorder};
use tightfit_quant_core::ndarray::ArrayRef2;

use super::rows::{flat_tasks, flat_tasks_mut};

const PHASE: &str = "Activations";

/// Writes `function(x)` to `out`.
pub(super) fn plain(function: Activation, x: &ArrayRef2<f32>, out: &mut ArrayRef2<f32>) {
    let _phase = recorder::phase(PHASE);
    let tasks = flat_tasks(x).zip(flat_tasks_mut(out));
    parallel::for_each(tasks, |(x, out)| dispatch!(activate(function, x, None, out)));
}

/// Replaces `x` with its gradient.
pub(super) fn plain_backward(function: Activation, x: &mut ArrayRef2<f32>, d_out: &ArrayRef2<f32>) {
    let _phase = recorder::phase(PHASE);
    let tasks = flat_tasks_mut(x).zip(flat_tasks(d_out));
    parallel::for_each(tasks, |(x, d_out)| dispatch!(activate_backward(function, x, None, d_out)));
}

/// Writes `function(gate) · up` to `out`.
pub(super) fn gated(function: Activation, gate: &ArrayRef2<f32>, up: &ArrayRef2<f32>, out: &mut ArrayRef2<f32>) {
    let _phase = recorder::phase(PHASE);
    let tasks = flat_tasks(gate).zip(flat_tasks(up)).zip(flat_tasks_mut(out));
    parallel::for_each(tasks, |((gate, up), out)| dispatch!(activate(function, gate, Some(up), out)));
}

/// Replaces `gate` and `up` with their gradients.
pub(super) fn gated_backward(
    function: Activation,
    gate: &mut ArrayRef2<f32>,
    up: &mut ArrayRef2<f32>,
    d_out: &ArrayRef2<f32>,
) {
    let _phase = recorder::phase(PHASE);
    let tasks = flat_tasks_mut(gate).zip(flat_tasks_mut(up)).zip(flat_tasks(d_out));
    parallel::for_each(tasks, |((gate, up), d_out)| dispatch!(activate_backward(function, gate, Some(up), d_out)));
}

/// The function's value and its slope.
#[inline(always)]
pub(super) fn value_and_slope<S: Simd>(s: S, function: Activation, x: Floats<S>) -> (Floats<S>, Floats<S>) {
    const GELU: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    // The other two have the form `x · sigmoid(a·x + b·x³)`.
    let (a, b) = match function {
        Activation::Identity => return (x, s.splat(1.0)),
        Activation::Sigmoid => {
            let sigmoid = x.sigmoid();
            return (sigmoid, sigmoid - sigmoid * sigmoid);
        }
        Activation::Gelu => (GELU, 0.044_715 * GELU),
        _ => (1.0, 0.0),
    };
    // The sigmoid is flat long before these bounds, and beyond them the cube could overflow.
    let clamped = x.clamp(-1e4, 1e4);
    let sigmoid = (clamped * (clamped * clamped * b + a)).sigmoid();
    let value = x * sigmoid;
    let slope = (value - value * sigmoid).mul_add(clamped * clamped * (3.0 * b) + a, sigmoid);
    (value, slope)
}

/// Writes `function(x)`, times any `factors`, to `out`.
#[inline(always)]
fn activate<S: Simd>(s: S, function: Activation, x: &[f32], factors: Option<&[f32]>, out: &mut [f32]) {
    for (line, (x, out)) in x.chunks(LANES).zip(out.chunks_mut(LANES)).enumerate() {
        let (mut value, _) = value_and_slope(s, function, s.read(x));
        if let Some(factors) = factors {
            value = value * s.read(&factors[line * LANES..]);
        }
        value.write(out);
    }
}

/// Replaces `x` and any `factors` with their gradients.
#[inline(always)]
fn activate_backward<S: Simd>(
    s: S,
    function: Activation,
    x: &mut [f32],
    mut factors: Option<&mut [f32]>,
    d_out: &[f32],
) {
    for (line, (x, d_out)) in x.chunks_mut(LANES).zip(d_out.chunks(LANES)).enumerate() {
        let (value, mut slope) = value_and_slope(s, function, s.read(x));
        if let Some(factors) = &mut factors {
            let factors = &mut factors[line * LANES..];
            slope = slope * s.read(factors);
            (s.read(d_out) * value).write(factors);
        }
        (s.read(d_out) * slope).write(x);
    }
}
