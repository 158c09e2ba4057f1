//! One step on one tensor: decode a span, update it, encode it.

use tightfit_quant_core::simd::{LANES, Line, Simd};
use tightfit_quant_core::{Random, dispatch, parallel};

use crate::Settings;
use crate::format::SPAN;
use crate::moment::{Codec, Dither, decode, encode};

const SPANS_PER_TASK: usize = 16;

/// The constants of one step.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    gradient_scale: f32,
    weight_scale: f32,
    first_rate: f32,
    second_decay: f32,
    second_rate: f32,
    root_correction: f32,
    epsilon: f32,
    size: f32,
    random: Random,
    number: u64,
}

impl Step {
    /// `number` counts from 1.
    pub fn new(settings: &Settings, number: u64, gradient_scale: f32, random: Random) -> Self {
        let (first, second) = settings.betas;
        Self {
            gradient_scale,
            weight_scale: (1.0 - settings.learning_rate * settings.weight_decay) as f32,
            first_rate: (1.0 - first) as f32,
            second_decay: second as f32,
            second_rate: (1.0 - second) as f32,
            root_correction: (1.0 - second.powf(number as f64)).sqrt().recip() as f32,
            epsilon: settings.epsilon as f32,
            size: (settings.learning_rate / (1.0 - first.powf(number as f64))) as f32,
            random,
            number,
        }
    }

    pub fn apply(&self, codecs: [Codec; 2], [first, second]: &mut [Vec<u8>; 2], weights: &mut [f32], gradient: &[f32]) {
        const TASK: usize = SPANS_PER_TASK * SPAN;
        let pitch = codecs.map(|codec| codec.format.span_bytes(codec.moment, SPAN));
        let states = first.chunks_mut(SPANS_PER_TASK * pitch[0]).zip(second.chunks_mut(SPANS_PER_TASK * pitch[1]));
        let tasks = weights.chunks_mut(TASK).zip(gradient.chunks(TASK)).zip(states).enumerate();
        parallel::for_each(tasks, |(task, ((weights, gradient), (first, second)))| {
            let mut buffers = Buffers([[[0.0; LANES]; SPAN / LANES]; 2]);
            let states = first.chunks_mut(pitch[0]).zip(second.chunks_mut(pitch[1]));
            let spans = weights.chunks_mut(SPAN).zip(gradient.chunks(SPAN)).zip(states);
            for (span, ((weights, gradient), (first_bytes, second_bytes))) in spans.enumerate() {
                let [first, second] = buffers.0.each_mut().map(|lines| &mut lines[..weights.len().div_ceil(LANES)]);
                let dither = |moment| Dither::new(self.random.fork(moment), self.number, task * TASK + span * SPAN);
                decode_span(codecs[1], second_bytes, &[], second);
                decode_span(codecs[0], first_bytes, second, first);
                dispatch!(advance(self, first, second, weights, gradient));
                encode_span(codecs[1], second, &[], dither(1), second_bytes);
                if codecs[0].is_relative() {
                    decode_span(codecs[1], second_bytes, &[], second);
                }
                encode_span(codecs[0], first, second, dither(0), first_bytes);
            }
        });
    }
}

#[repr(align(64))]
struct Buffers([[Line; SPAN / LANES]; 2]);

fn decode_span(codec: Codec, bytes: &[u8], second: &[Line], out: &mut [Line]) {
    dispatch!(decode(codec, bytes, second, out));
}

fn encode_span(codec: Codec, values: &mut [Line], second: &[Line], dither: Dither, bytes: &mut [u8]) {
    dispatch!(encode(codec, values, second, dither, bytes));
}

/// The weights move by the new moments as they are before rounding.
#[inline(always)]
fn advance<S: Simd>(s: S, step: &Step, first: &mut [Line], second: &mut [Line], weights: &mut [f32], gradient: &[f32]) {
    let (step, tail) = (*step, weights.len() % LANES);
    let lines = weights.chunks_mut(LANES).zip(gradient.chunks(LANES));
    for ((weights, gradient), (first, second)) in lines.zip(first.iter_mut().zip(second.iter_mut())) {
        let g = s.read(gradient) * step.gradient_scale;
        let m = (g - s.load(first)).mul_add(s.splat(step.first_rate), s.load(first));
        let v = (g * step.second_rate).mul_add(g, s.load(second) * step.second_decay);
        let divisor = v.sqrt().mul_add(s.splat(step.root_correction), s.splat(step.epsilon));
        (s.read(weights) * step.weight_scale - m * step.size / divisor).write(weights);
        (*first, *second) = (m.to_array(), v.to_array());
    }
    // Lanes past the end must not stretch their block's range.
    if let (Some(last), 1..) = (second.last_mut(), tail) {
        last[tail..].fill(0.0);
    }
}
