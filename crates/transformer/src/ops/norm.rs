//! RMS normalisation.

use tightfit_quant_core::ndarray::ArrayRef2;
use tightfit_quant_core::simd::{LANES, Simd};
use tightfit_quant_core::{dispatch, parallel};

use super::{runs, runs_mut, task_rows};

#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub weight: &'a [f32],
    pub epsilon: f32,
}

impl Norm<'_> {
    pub fn forward(self, x: &ArrayRef2<f32>, out: &mut ArrayRef2<f32>) {
        let rows = task_rows(x.ncols());
        parallel::for_each(runs(x, rows).zip(runs_mut(out, rows)), |(x, out)| dispatch!(normalize(self, x, out)));
    }

    /// Adds the gradient of `x` to `dx`. Leaves in `d_out` each row's share of the weight's gradient.
    pub fn backward(self, x: &ArrayRef2<f32>, d_out: &mut ArrayRef2<f32>, dx: &mut ArrayRef2<f32>) {
        let rows = task_rows(x.ncols());
        parallel::for_each(runs(x, rows).zip(runs_mut(d_out, rows)).zip(runs_mut(dx, rows)), |((x, d_out), dx)| {
            dispatch!(normalize_backward(self, x, d_out, dx));
        });
    }
}

#[inline(always)]
fn inverse_rms<S: Simd>(s: S, x: &[f32], epsilon: f32) -> f32 {
    let mut squares = s.splat(0.0);
    for line in x.chunks(LANES) {
        squares = s.read(line).mul_add(s.read(line), squares);
    }
    (squares.sum() / x.len() as f32 + epsilon).sqrt().recip()
}

#[inline(always)]
fn normalize<S: Simd>(s: S, norm: Norm<'_>, x: &[f32], out: &mut [f32]) {
    for (x, out) in x.chunks(norm.weight.len()).zip(out.chunks_mut(norm.weight.len())) {
        let scale = inverse_rms(s, x, norm.epsilon);
        for ((x, weight), out) in x.chunks(LANES).zip(norm.weight.chunks(LANES)).zip(out.chunks_mut(LANES)) {
            (s.read(x) * scale * s.read(weight)).write(out);
        }
    }
}

#[inline(always)]
fn normalize_backward<S: Simd>(s: S, norm: Norm<'_>, x: &[f32], d_out: &mut [f32], dx: &mut [f32]) {
    let width = norm.weight.len();
    for ((x, d_out), dx) in x.chunks(width).zip(d_out.chunks_mut(width)).zip(dx.chunks_mut(width)) {
        let (scale, inputs) = (inverse_rms(s, x, norm.epsilon), x.chunks(LANES).zip(norm.weight.chunks(LANES)));
        let mut along_x = s.splat(0.0);
        for ((x, weight), d_out) in inputs.clone().zip(d_out.chunks(LANES)) {
            along_x = (s.read(d_out) * s.read(weight)).mul_add(s.read(x), along_x);
        }
        let along_x = along_x.sum() * scale / width as f32;
        for (((x, weight), d_out), dx) in inputs.zip(d_out.chunks_mut(LANES)).zip(dx.chunks_mut(LANES)) {
            let unit = s.read(x) * scale;
            (s.read(dx) + (s.read(d_out) * s.read(weight) - unit * along_x) * scale).write(dx);
            (s.read(d_out) * unit).write(d_out);
        }
    }
}
