//! Some columns of one of the delta rule's states. They stay in the fastest cache while all of a row's tokens pass.

use tightfit_quant_core::internal::simd::{Floats, LANES, Line, Simd};

use crate::STATE_STRIP;

const VECTORS: usize = STATE_STRIP / LANES;

/// One row of a strip of a state.
pub(super) type StateRow = [Line; VECTORS];

/// One value for each column of a strip.
#[derive(Clone, Copy)]
pub(super) struct Strip<S: Simd>([Floats<S>; VECTORS]);

impl<S: Simd> Strip<S> {
    /// The values from column `first` on, with zeros past their end.
    #[inline(always)]
    pub fn read(s: S, values: &[f32], first: usize) -> Self {
        let mut strip = Self([s.splat(0.0); VECTORS]);
        for (vector, line) in strip.0.iter_mut().zip(values[first..].chunks(LANES)) {
            *vector = s.read(line);
        }
        strip
    }

    #[inline(always)]
    pub fn write(self, values: &mut [f32], first: usize) {
        for (vector, line) in self.0.into_iter().zip(values[first..].chunks_mut(LANES)) {
            vector.write(line);
        }
    }

    /// `self + factor · other`.
    #[inline(always)]
    pub fn plus(mut self, factor: f32, other: Self) -> Self {
        for (own, other) in self.0.iter_mut().zip(other.0) {
            *own = *own + other * factor;
        }
        self
    }

    #[inline(always)]
    pub fn times(mut self, factor: f32) -> Self {
        for own in &mut self.0 {
            *own = *own * factor;
        }
        self
    }

    #[inline(always)]
    pub fn dot(self, s: S, other: Self) -> f32 {
        let mut sum = s.splat(0.0);
        for (own, other) in self.0.into_iter().zip(other.0) {
            sum = own.mul_add(other, sum);
        }
        sum.sum()
    }
}

/// `decay · stateᵀ · probe`, for each of the `probes`.
#[inline(always)]
pub(super) fn look_up<S: Simd, const N: usize>(
    s: S,
    state: &[StateRow],
    decay: f32,
    probes: [&[f32]; N],
) -> [Strip<S>; N] {
    let mut sums = [Strip([s.splat(0.0); VECTORS]); N];
    for (index, row) in state.iter().enumerate() {
        for (sum, probe) in sums.iter_mut().zip(probes) {
            let factor = s.splat(probe[index]);
            for (sum, line) in sum.0.iter_mut().zip(row) {
                *sum = s.load(line).mul_add(factor, *sum);
            }
        }
    }
    for sum in &mut sums {
        *sum = sum.times(decay);
    }
    sums
}

/// Multiplies the state by `decay`, and adds the outer product of each of the `terms`.
#[inline(always)]
pub(super) fn update<S: Simd, const N: usize>(
    s: S,
    state: &mut [StateRow],
    decay: f32,
    terms: [(&[f32], Strip<S>); N],
) {
    for (index, row) in state.iter_mut().enumerate() {
        for (vector, line) in row.iter_mut().enumerate() {
            let mut value = s.load(line) * decay;
            for (factors, strip) in &terms {
                value = strip.0[vector].mul_add(s.splat(factors[index]), value);
            }
            *line = value.to_array();
        }
    }
}

#[inline(always)]
pub(super) fn dot<S: Simd>(s: S, a: &[f32], b: &[f32]) -> f32 {
    let mut sum = s.splat(0.0);
    for (a, b) in a.chunks(LANES).zip(b.chunks(LANES)) {
        sum = s.read(a).mul_add(s.read(b), sum);
    }
    sum.sum()
}
