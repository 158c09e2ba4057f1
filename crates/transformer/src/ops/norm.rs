//! RMS and layer normalisation.

use tightfit_model::NormKind;
use tightfit_quant_core::ndarray::ArrayRef2;
use tightfit_quant_core::simd::{Floats, LANES, Simd};
use tightfit_quant_core::{dispatch, parallel};

use super::{bands, bands_mut, rows, rows_mut};

/// A row may hold several vectors of the weight's length, which are normalised one by one.
#[derive(Clone, Copy)]
pub(crate) struct Norm<'a> {
    pub kind: NormKind,
    pub weight: &'a [f32],
    pub bias: Option<&'a [f32]>,
    pub epsilon: f32,
}

impl Norm<'_> {
    pub fn forward(self, x: &ArrayRef2<f32>, out: &mut ArrayRef2<f32>) {
        parallel::for_each(bands(x).zip(bands_mut(out)), |(x, mut out)| {
            rows(&x).zip(rows_mut(&mut out)).for_each(|(x, out)| dispatch!(normalize(self, x, out)));
        });
    }

    /// Turns `gradient` from that of the output into that of `x`, and `x` into its share of the weight's gradient.
    pub fn backward(self, x: &mut ArrayRef2<f32>, gradient: &mut ArrayRef2<f32>) {
        parallel::for_each(bands_mut(x).zip(bands_mut(gradient)), |(mut x, mut gradient)| {
            rows_mut(&mut x).zip(rows_mut(&mut gradient)).for_each(|(x, d)| dispatch!(normalize_backward(self, x, d)));
        });
    }

    #[inline(always)]
    fn gain<S: Simd>(self, s: S, weight: &[f32]) -> Floats<S> {
        s.read(weight) + if self.kind == NormKind::RmsPlusOne { 1.0 } else { 0.0 }
    }

    /// What is taken from `x`, and what the rest is multiplied by.
    #[inline(always)]
    fn centre_and_scale<S: Simd>(self, s: S, x: &[f32]) -> (f32, f32) {
        let (mut sum, mut squares) = (s.splat(0.0), s.splat(0.0));
        if self.kind == NormKind::Layer {
            for line in x.chunks(LANES) {
                sum = sum + s.read(line);
            }
        }
        let centre = sum.sum() / x.len() as f32;
        for line in x.chunks(LANES) {
            let centred = s.load_or(line, centre) - centre;
            squares = centred.mul_add(centred, squares);
        }
        (centre, (squares.sum() / x.len() as f32 + self.epsilon).sqrt().recip())
    }
}

#[inline(always)]
fn normalize<S: Simd>(s: S, norm: Norm<'_>, x: &[f32], out: &mut [f32]) {
    for (x, out) in x.chunks(norm.weight.len()).zip(out.chunks_mut(norm.weight.len())) {
        let (centre, scale) = norm.centre_and_scale(s, x);
        for ((x, weight), out) in x.chunks(LANES).zip(norm.weight.chunks(LANES)).zip(out.chunks_mut(LANES)) {
            ((s.read(x) - centre) * scale * norm.gain(s, weight)).write(out);
        }
        out.iter_mut().zip(norm.bias.unwrap_or_default()).for_each(|(out, bias)| *out += bias);
    }
}

#[inline(always)]
fn normalize_backward<S: Simd>(s: S, norm: Norm<'_>, x: &mut [f32], gradient: &mut [f32]) {
    let (width, weights) = (norm.weight.len(), norm.weight.chunks(LANES));
    for (x, gradient) in x.chunks_mut(width).zip(gradient.chunks_mut(width)) {
        let (centre, scale) = norm.centre_and_scale(s, x);
        let (mut along_x, mut along_ones) = (s.splat(0.0), s.splat(0.0));
        for ((x, weight), d) in x.chunks(LANES).zip(weights.clone()).zip(gradient.chunks(LANES)) {
            let d_unit = s.read(d) * norm.gain(s, weight);
            (along_x, along_ones) = (d_unit.mul_add(s.read(x) - centre, along_x), along_ones + d_unit);
        }
        let along_x = along_x.sum() * scale / width as f32;
        let along_ones = if norm.kind == NormKind::Layer { along_ones.sum() / width as f32 } else { 0.0 };
        for ((x, weight), d) in x.chunks_mut(LANES).zip(weights.clone()).zip(gradient.chunks_mut(LANES)) {
            let (unit, d_out) = ((s.read(x) - centre) * scale, s.read(d));
            ((d_out * norm.gain(s, weight) - along_ones - unit * along_x) * scale).write(d);
            (d_out * unit).write(x);
        }
    }
}
