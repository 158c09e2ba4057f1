//! One step on one tensor: decode a span, update it, encode it.

use tightfit_quant_core::Random;
use tightfit_quant_core::internal::simd::{Floats, LANES, Line, Simd};
use tightfit_quant_core::internal::{dispatch, parallel, recorder};

use crate::Settings;
use crate::format::{Formats, SPAN};
use crate::moment::{Dither, Encoding};
use crate::span::{MomentLines, Moments};
use crate::values::Values;

const MOST_SPANS_IN_A_TASK: usize = 32;
/// A tensor of no more spans than this does not repay waking another thread.
const MOST_SPANS_FOR_ONE_THREAD: usize = 2;

/// The constants of one step.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    gradient_scale: f32,
    l2_decay: f32,
    /// AdamW multiplies the weights by this, which is `1 − learning_rate·weight_decay`.
    decay_factor: f32,
    one_minus_beta1: f32,
    beta2: f32,
    one_minus_beta2: f32,
    /// The bias correction of the second moment's root, `1 / √(1 − β₂ᵗ)`.
    root_correction: f32,
    epsilon: f32,
    /// The learning rate with the bias correction of the first moment, `learning_rate / (1 − β₁ᵗ)`.
    step_size: f32,
    first_dither: Dither,
    second_dither: Dither,
    /// The stream for rounding weights to bf16.
    weight_rounding: Random,
}

/// One step as plain numbers, for a device that takes it with a kernel of its own. It has no L2 decay.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "they are the fields of `Step`")]
pub struct StepConstants {
    pub gradient_scale: f32,
    pub decay_factor: f32,
    pub one_minus_beta1: f32,
    pub beta2: f32,
    pub one_minus_beta2: f32,
    pub root_correction: f32,
    pub epsilon: f32,
    pub step_size: f32,
    pub first_dither: u32,
    pub second_dither: u32,
    pub weight_rounding_keys: [u32; 2],
}

impl StepConstants {
    /// Those of a first step with the default settings.
    pub fn first() -> Self {
        Step::new(&Settings::default(), 1, 1.0, Random::new(0)).into()
    }
}

impl From<Step> for StepConstants {
    fn from(step: Step) -> Self {
        Self {
            gradient_scale: step.gradient_scale,
            decay_factor: step.decay_factor,
            one_minus_beta1: step.one_minus_beta1,
            beta2: step.beta2,
            one_minus_beta2: step.one_minus_beta2,
            root_correction: step.root_correction,
            epsilon: step.epsilon,
            step_size: step.step_size,
            first_dither: step.first_dither.turns(),
            second_dither: step.second_dither.turns(),
            weight_rounding_keys: step.weight_rounding.lane_keys(),
        }
    }
}

/// A tensor's encoded moments, which a step reads in one pair of formats and may write in another.
pub(crate) struct State<'a> {
    pub bytes: &'a mut [u8],
    /// The number of bytes from one span to the next.
    pub stride: usize,
    pub old_formats: Formats,
    pub new_formats: Formats,
}

impl Step {
    /// The constants of a tensor's step `number`, which counts from 1.
    pub fn new(settings: &Settings, number: u64, gradient_scale: f32, random: Random) -> Self {
        let (beta1, beta2) = settings.betas;
        Self {
            gradient_scale,
            l2_decay: settings.l2_decay as f32,
            decay_factor: (1.0 - settings.learning_rate * settings.weight_decay) as f32,
            one_minus_beta1: (1.0 - beta1) as f32,
            beta2: beta2 as f32,
            one_minus_beta2: (1.0 - beta2) as f32,
            root_correction: (1.0 - beta2.powf(number as f64)).sqrt().recip() as f32,
            epsilon: settings.epsilon as f32,
            step_size: (settings.learning_rate / (1.0 - beta1.powf(number as f64))) as f32,
            first_dither: Dither::new(random.fork(0), number),
            second_dither: Dither::new(random.fork(1), number),
            weight_rounding: random.fork(2).fork(number),
        }
    }

    /// Updates a tensor's moments and weights.
    pub fn apply(&self, state: State<'_>, weights: &mut Values<&mut [u8]>, gradient: Values<&[u8]>) {
        let _phase = recorder::phase("Optimizer");
        let State { bytes, stride, old_formats, new_formats } = state;
        let spans_per_task = spans_per_task(gradient.len().div_ceil(SPAN));
        let values_per_task = spans_per_task * SPAN;
        let tensors = weights.chunks_mut(values_per_task).zip(gradient.chunks(values_per_task));
        let tasks = tensors.zip(bytes.chunks_mut(spans_per_task * stride));
        parallel::for_each(tasks.enumerate(), |(task, ((mut weights, gradient), bytes))| {
            let mut moments = Moments::new();
            let mut position = task * values_per_task;
            let tensors = weights.chunks_mut(SPAN).zip(gradient.chunks(SPAN));
            for ((weights, gradient), bytes) in tensors.zip(bytes.chunks_mut(stride)) {
                let len = gradient.len();
                // Encoding one moment prefetches the next span's weights, and encoding the other its gradient.
                let first = Encoding { dither: self.first_dither.at(position), prefetch: weights.end_address() };
                let second = Encoding { dither: self.second_dither.at(position), prefetch: gradient.end_address() };

                moments.decode(old_formats, bytes, len);
                dispatch!(update_span(*self, moments.lines(len), weights, gradient, position));
                moments.encode(new_formats, first, second, bytes, len);
                position += SPAN;
            }
        });
    }

    /// Adam's formula for the weights `w` with the gradient `g`. It updates the moments, and returns the new weights.
    /// They move by the moments as those are before rounding.
    #[inline(always)]
    fn update_line<S: Simd>(&self, s: S, w: Floats<S>, g: Floats<S>, first: &mut Line, second: &mut Line) -> Floats<S> {
        let g = if self.l2_decay == 0.0 {
            g * self.gradient_scale
        } else {
            w.mul_add(s.splat(self.l2_decay), g * self.gradient_scale)
        };
        // m = β₁·m + (1 − β₁)·g
        let m = (g - s.load(first)).mul_add(s.splat(self.one_minus_beta1), s.load(first));
        // v = β₂·v + (1 − β₂)·g²
        let v = (g * self.one_minus_beta2).mul_add(g, s.load(second) * self.beta2);
        *first = m.to_array();
        *second = v.to_array();
        let denominator = v.sqrt().mul_add(s.splat(self.root_correction), s.splat(self.epsilon));
        w * self.decay_factor - m * self.step_size / denominator
    }
}

fn spans_per_task(spans: usize) -> usize {
    if spans <= MOST_SPANS_FOR_ONE_THREAD {
        return MOST_SPANS_FOR_ONE_THREAD;
    }
    parallel::items_per_task(spans, 1, MOST_SPANS_IN_A_TASK)
}

/// Updates the decoded moments and the weights of the span that starts at `position` of its tensor.
#[inline(always)]
fn update_span<S: Simd>(
    s: S,
    step: Step,
    moments: MomentLines<'_>,
    mut weights: Values<&mut [u8]>,
    gradient: Values<&[u8]>,
    position: usize,
) {
    let MomentLines { first, second } = moments;
    let mut moment_lines = first.iter_mut().zip(second.iter_mut());

    // Whole lines of f32 get a loop with no branches.
    let f32_lines = if weights.is_bf16 || gradient.is_bf16 { 0 } else { gradient.len() / LANES };
    let lines = weights.bytes.as_chunks_mut().0[..f32_lines].iter_mut().zip(gradient.bytes.as_chunks().0);
    for ((weights, gradient), (first, second)) in lines.zip(&mut moment_lines) {
        let updated = step.update_line(s, Floats::from_f32(s, weights), Floats::from_f32(s, gradient), first, second);
        *weights = bytemuck::must_cast(updated.to_array());
    }
    // What is left is in bf16, or is a last line that is not full.
    for (line, (first, second)) in (f32_lines..).zip(moment_lines) {
        let updated = step.update_line(s, weights.line(s, line), gradient.line(s, line), first, second);
        weights.set_line(s, line, updated, step.weight_rounding, position);
    }

    // Lanes past the end must not stretch their block's range.
    let (used, unused) = second.as_flattened_mut().split_at_mut(gradient.len());
    unused.fill(used.last().copied().unwrap_or(0.0));
}
