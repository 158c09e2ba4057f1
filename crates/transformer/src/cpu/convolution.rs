//! A causal convolution that keeps its channels apart. One vector of channels goes through all tokens at a time.

use tightfit_model::internal::{Activation, ConvolutionSpec, MOST_TAPS};
use tightfit_quant_core::internal::simd::{Floats, LANES, Line, Simd};
use tightfit_quant_core::internal::{dispatch, parallel, recorder};
use tightfit_quant_core::ndarray::{ArrayRef2, Axis};

use super::activation::value_and_slope;
use super::rows::{rows, rows_mut};
use crate::Row;

const PHASE: &str = "Convolutions";

/// One vector for each of the latest tokens, or for each tap, from the oldest on. A shorter convolution has zeros in front.
type Window<S> = [Floats<S>; MOST_TAPS];

/// A convolution with its `[channels, taps]` weights.
#[derive(Clone, Copy)]
pub(super) struct Taps<'a> {
    pub spec: &'a ConvolutionSpec,
    pub weights: &'a [f32],
    pub rows: &'a [Row],
}

impl Taps<'_> {
    /// `states` has no rows unless this is generation.
    pub fn forward(self, x: &ArrayRef2<f32>, states: &mut ArrayRef2<f32>, out: &mut ArrayRef2<f32>) {
        let _phase = recorder::phase(PHASE);
        let inputs = self.by_vector().zip(x.axis_chunks_iter(Axis(1), LANES));
        let outputs = states.axis_chunks_iter_mut(Axis(1), LANES).zip(out.axis_chunks_iter_mut(Axis(1), LANES));
        parallel::for_each(inputs.zip(outputs), |((taps, x), (mut states, mut out))| {
            dispatch!(convolve(taps, &x, &mut states, &mut out));
        });
    }

    /// Replaces `x` with its gradient, and adds to that of the weights if they are trained.
    pub fn backward(self, x: &mut ArrayRef2<f32>, d_out: &mut ArrayRef2<f32>, d_weights: Option<&mut [f32]>) {
        let _phase = recorder::phase(PHASE);
        let mut d_weights = d_weights.map(|all| all.chunks_mut(LANES * self.spec.taps));
        let matrices = x.axis_chunks_iter_mut(Axis(1), LANES).zip(d_out.axis_chunks_iter_mut(Axis(1), LANES));
        let tasks = self.by_vector().zip(matrices).map(|task| (task, d_weights.as_mut().and_then(Iterator::next)));
        parallel::for_each(tasks, |((taps, (mut x, mut d_out)), d_weights)| {
            dispatch!(back_to_sums(taps, &x, &mut d_out, d_weights));
            dispatch!(back_to_inputs(taps, &d_out, &mut x));
        });
    }

    fn by_vector(self) -> impl Iterator<Item = Self> + Send {
        self.weights.chunks(LANES * self.spec.taps).map(move |weights| Self { weights, ..self })
    }

    /// The weights of up to one vector of channels.
    #[inline(always)]
    fn window<S: Simd>(self, s: S) -> Window<S> {
        let mut lines: [Line; MOST_TAPS] = [[0.0; LANES]; MOST_TAPS];
        for (channel, taps) in self.weights.chunks(self.spec.taps).enumerate() {
            for (line, &tap) in lines[MOST_TAPS - taps.len()..].iter_mut().zip(taps) {
                line[channel] = tap;
            }
        }
        let mut window = [s.splat(0.0); MOST_TAPS];
        for (vector, line) in window.iter_mut().zip(&lines) {
            *vector = s.load(line);
        }
        window
    }
}

/// Adds a token to the window, and returns the window's sum with these weights.
#[inline(always)]
fn advance<S: Simd>(window: &mut Window<S>, latest: Floats<S>, weights: &Window<S>) -> Floats<S> {
    let mut sum = latest * weights[MOST_TAPS - 1];
    for tap in 0..MOST_TAPS - 1 {
        window[tap] = window[tap + 1];
        sum = window[tap].mul_add(weights[tap], sum);
    }
    window[MOST_TAPS - 1] = latest;
    sum
}

#[inline(always)]
fn convolve<S: Simd>(s: S, taps: Taps<'_>, x: &ArrayRef2<f32>, states: &mut ArrayRef2<f32>, out: &mut ArrayRef2<f32>) {
    let weights = taps.window(s);
    let function = if taps.spec.is_activated { Activation::Silu } else { Activation::Identity };
    let kept = taps.spec.taps - 1;
    let mut tokens = rows(x).zip(rows_mut(out));
    for row in taps.rows {
        let mut window = [s.splat(0.0); MOST_TAPS];
        if row.past() > 0 {
            for (vector, state) in window[MOST_TAPS - kept..].iter_mut().zip(rows(states).skip(row.sequence() * kept)) {
                *vector = s.read(state);
            }
        }
        for (x, out) in tokens.by_ref().take(row.tokens()) {
            let (value, _) = value_and_slope(s, function, advance(&mut window, s.read(x), &weights));
            value.write(out);
        }
        for (vector, state) in window[MOST_TAPS - kept..].iter().zip(rows_mut(states).skip(row.sequence() * kept)) {
            vector.write(state);
        }
    }
}

/// Takes `d_out` back through any activation, and adds to the gradient of the weights.
#[inline(always)]
fn back_to_sums<S: Simd>(
    s: S,
    taps: Taps<'_>,
    x: &ArrayRef2<f32>,
    d_out: &mut ArrayRef2<f32>,
    d_weights: Option<&mut [f32]>,
) {
    let weights = taps.window(s);
    let function = if taps.spec.is_activated { Activation::Silu } else { Activation::Identity };
    let mut d_taps = [s.splat(0.0); MOST_TAPS];
    let mut tokens = rows(x).zip(rows_mut(d_out));
    for row in taps.rows {
        let mut window = [s.splat(0.0); MOST_TAPS];
        for (x, d_out) in tokens.by_ref().take(row.tokens()) {
            let (_, slope) = value_and_slope(s, function, advance(&mut window, s.read(x), &weights));
            let d_sum = s.read(d_out) * slope;
            d_sum.write(d_out);
            for (d_tap, input) in d_taps.iter_mut().zip(&window) {
                *d_tap = d_sum.mul_add(*input, *d_tap);
            }
        }
    }
    let Some(d_weights) = d_weights else { return };
    for (tap, d_tap) in d_taps[MOST_TAPS - taps.spec.taps..].iter().enumerate() {
        for (d_channel, value) in d_weights.chunks_mut(taps.spec.taps).zip(d_tap.to_array()) {
            d_channel[tap] += value;
        }
    }
}

/// The inputs' gradient is the same convolution of the sums' gradient, from each row's end to its start.
#[inline(always)]
fn back_to_inputs<S: Simd>(s: S, taps: Taps<'_>, d_sums: &ArrayRef2<f32>, d_x: &mut ArrayRef2<f32>) {
    let weights = taps.window(s);
    let mut tokens = rows(d_sums).rev().zip(rows_mut(d_x).rev());
    for row in taps.rows.iter().rev() {
        let mut window = [s.splat(0.0); MOST_TAPS];
        for (d_sum, d_x) in tokens.by_ref().take(row.tokens()) {
            advance(&mut window, s.read(d_sum), &weights).write(d_x);
        }
    }
}
