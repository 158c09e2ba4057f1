//! RMS normalisation and layer normalisation.

use tightfit_model::internal::{NormKind, NormSpec};
use tightfit_quant_core::internal::simd::{Floats, LANES, Simd};
use tightfit_quant_core::internal::{dispatch, parallel, recorder};
use tightfit_quant_core::ndarray::ArrayRef2;

use super::rows::{rows, rows_mut, tasks, tasks_mut};

const PHASE: &str = "Norms";

/// A norm with its tensors. A row may hold several vectors of its width, which are normalised one by one.
#[derive(Clone, Copy)]
pub(super) struct Norm<'a> {
    pub kind: NormKind,
    pub width: usize,
    /// If it is shorter than the width, its one line repeats.
    pub weight: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub epsilon: f32,
}

impl Norm<'_> {
    pub fn without_weight(spec: &NormSpec) -> Self {
        Self { kind: spec.kind, width: spec.width, weight: &[1.0; LANES], bias: None, epsilon: spec.epsilon }
    }

    pub fn forward(self, x: &ArrayRef2<f32>, out: &mut ArrayRef2<f32>) {
        let _phase = recorder::phase(PHASE);
        parallel::for_each(tasks(x).zip(tasks_mut(out)), |(x, mut out)| {
            for (x, out) in rows(&x).zip(rows_mut(&mut out)) {
                dispatch!(normalize(self, x, out));
            }
        });
    }

    /// Turns `gradient` from that of the output into that of `x`, and `x` into its share of the weight's gradient.
    pub fn backward(self, x: &mut ArrayRef2<f32>, gradient: &mut ArrayRef2<f32>) {
        let _phase = recorder::phase(PHASE);
        parallel::for_each(tasks_mut(x).zip(tasks_mut(gradient)), |(mut x, mut gradient)| {
            for (x, gradient) in rows_mut(&mut x).zip(rows_mut(&mut gradient)) {
                dispatch!(normalize_backward(self, x, gradient));
            }
        });
    }

    /// What the normalised values are multiplied by, for one line of the weight.
    #[inline(always)]
    fn gain<S: Simd>(self, s: S, weight: &[f32]) -> Floats<S> {
        let offset = if self.kind == NormKind::RmsPlusOne { 1.0 } else { 0.0 };
        s.read(weight) + offset
    }

    /// The mean that is taken away from `x`, which is zero for an RMS norm, and the factor that normalises the rest.
    #[inline(always)]
    fn mean_and_scale<S: Simd>(self, s: S, x: &[f32]) -> (f32, f32) {
        let mut sum = s.splat(0.0);
        if self.kind == NormKind::Layer {
            for line in x.chunks(LANES) {
                sum = sum + s.read(line);
            }
        }
        let mean = sum.sum() / x.len() as f32;

        let mut squares = s.splat(0.0);
        for line in x.chunks(LANES) {
            let centred = s.load_or(line, mean) - mean;
            squares = centred.mul_add(centred, squares);
        }
        let mean_square = squares.sum() / x.len() as f32;
        (mean, (mean_square + self.epsilon).sqrt().recip())
    }
}

#[inline(always)]
fn normalize<S: Simd>(s: S, norm: Norm<'_>, row: &[f32], out: &mut [f32]) {
    let width = norm.width;
    for (x, out) in row.chunks(width).zip(out.chunks_mut(width)) {
        let (mean, scale) = norm.mean_and_scale(s, x);
        for ((x, weight), out) in x.chunks(LANES).zip(norm.weight.chunks(LANES).cycle()).zip(out.chunks_mut(LANES)) {
            ((s.read(x) - mean) * scale * norm.gain(s, weight)).write(out);
        }
        if let Some(bias) = norm.bias {
            for (out, bias) in out.iter_mut().zip(bias) {
                *out += bias;
            }
        }
    }
}

/// The normalised vector cannot change its length, nor in a layer norm its mean. So its gradient loses the parts that
/// lie along itself and along the vector of ones.
#[inline(always)]
fn normalize_backward<S: Simd>(s: S, norm: Norm<'_>, row: &mut [f32], gradient: &mut [f32]) {
    let width = norm.width;
    for (x, gradient) in row.chunks_mut(width).zip(gradient.chunks_mut(width)) {
        let (mean, scale) = norm.mean_and_scale(s, x);
        let mut along_x = s.splat(0.0);
        let mut along_ones = s.splat(0.0);
        for ((x, weight), d_out) in x.chunks(LANES).zip(norm.weight.chunks(LANES).cycle()).zip(gradient.chunks(LANES)) {
            let d_normalized = s.read(d_out) * norm.gain(s, weight);
            along_x = d_normalized.mul_add(s.read(x) - mean, along_x);
            along_ones = along_ones + d_normalized;
        }
        let along_x = along_x.sum() * scale / width as f32;
        let along_ones = if norm.kind == NormKind::Layer { along_ones.sum() / width as f32 } else { 0.0 };

        let lines = x.chunks_mut(LANES).zip(norm.weight.chunks(LANES).cycle()).zip(gradient.chunks_mut(LANES));
        for ((x, weight), gradient) in lines {
            let normalized = (s.read(x) - mean) * scale;
            let d_out = s.read(gradient);
            ((d_out * norm.gain(s, weight) - along_ones - normalized * along_x) * scale).write(gradient);
            (d_out * normalized).write(x);
        }
    }
}
