//! The gated activation, and copies.

use tightfit_quant_core::ndarray::ArrayRef2;
use tightfit_quant_core::simd::{LANES, Simd};
use tightfit_quant_core::{dispatch, parallel};

use super::{runs, runs_mut, task_rows};

pub(crate) fn copy(from: &ArrayRef2<f32>, to: &mut ArrayRef2<f32>) {
    let rows = task_rows(from.ncols());
    parallel::for_each(runs(from, rows).zip(runs_mut(to, rows)), |(from, to)| to.copy_from_slice(from));
}

/// `out = silu(gate) · up`.
pub(crate) fn swiglu(gate: &ArrayRef2<f32>, up: &ArrayRef2<f32>, out: &mut ArrayRef2<f32>) {
    let rows = task_rows(gate.ncols());
    parallel::for_each(runs(gate, rows).zip(runs(up, rows)).zip(runs_mut(out, rows)), |((gate, up), out)| {
        dispatch!(activate(gate, up, out));
    });
}

#[inline(always)]
fn activate<S: Simd>(s: S, gate: &[f32], up: &[f32], out: &mut [f32]) {
    for ((gate, up), out) in gate.chunks(LANES).zip(up.chunks(LANES)).zip(out.chunks_mut(LANES)) {
        (s.read(gate) * s.read(gate).sigmoid() * s.read(up)).write(out);
    }
}

/// Replaces `gate` and `up` with their gradients.
pub(crate) fn swiglu_backward(gate: &mut ArrayRef2<f32>, up: &mut ArrayRef2<f32>, d_out: &ArrayRef2<f32>) {
    let rows = task_rows(gate.ncols());
    parallel::for_each(runs_mut(gate, rows).zip(runs_mut(up, rows)).zip(runs(d_out, rows)), |((gate, up), d_out)| {
        dispatch!(activate_backward(gate, up, d_out));
    });
}

#[inline(always)]
fn activate_backward<S: Simd>(s: S, gate: &mut [f32], up: &mut [f32], d_out: &[f32]) {
    for ((gate, up), d_out) in gate.chunks_mut(LANES).zip(up.chunks_mut(LANES)).zip(d_out.chunks(LANES)) {
        let sigmoid = s.read(gate).sigmoid();
        let silu = s.read(gate) * sigmoid;
        (s.read(d_out) * s.read(up) * (sigmoid + silu - silu * sigmoid)).write(gate);
        (s.read(d_out) * silu).write(up);
    }
}
