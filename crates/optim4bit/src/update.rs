//! One step on one tensor: decode a span, update it, encode it.

use tightfit_quant_core::simd::{Floats, LANES, Line, Simd};
use tightfit_quant_core::{Random, dispatch, parallel};

use crate::Settings;
use crate::format::{Formats, Moment, SPAN};
use crate::moment::{Codec, Dither, decode, encode};
use crate::values::Values;

const SPANS_PER_TASK: usize = 32;

/// The constants of one step.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    gradient_scale: f32,
    l2_decay: f32,
    weight_decay: f32,
    first_rate: f32,
    second_decay: f32,
    second_rate: f32,
    root_correction: f32,
    epsilon: f32,
    size: f32,
    /// For rounding each moment, and bf16 weights.
    dithers: [Dither; 2],
    random: Random,
}

/// A span of both moments, decoded.
#[repr(align(64))]
struct Moments([[Line; SPAN / LANES]; 2]);

impl Moments {
    fn new() -> Self {
        Self([[[0.0; LANES]; SPAN / LANES]; 2])
    }

    fn lines(&mut self, len: usize) -> [&mut [Line]; 2] {
        self.0.each_mut().map(|lines| &mut lines[..len.div_ceil(LANES)])
    }

    /// A span's state is its first moment, and then its second.
    fn decode(&mut self, formats: Formats, state: &[u8], len: usize) {
        let ([first, second], [first_codec, second_codec]) = (self.lines(len), codecs(formats));
        let (first_bytes, second_bytes) = state.split_at(first_codec.bytes(len));
        decode_span(second_codec, second_bytes, &[], second);
        decode_span(first_codec, first_bytes, second, first);
    }

    fn encode(&mut self, formats: Formats, dithers: [(Dither, usize); 2], state: &mut [u8], len: usize) {
        let ([first, second], [first_codec, second_codec]) = (self.lines(len), codecs(formats));
        let (first_bytes, second_bytes) = state.split_at_mut(first_codec.bytes(len));
        encode_span(second_codec, second, &[], dithers[1], second_bytes);
        if first_codec.is_relative() {
            decode_span(second_codec, second_bytes, &[], second);
        }
        encode_span(first_codec, first, second, dithers[0], first_bytes);
    }
}

fn codecs([first, second]: Formats) -> [Codec; 2] {
    [Codec { format: first, moment: Moment::First }, Codec { format: second, moment: Moment::Second }]
}

fn decode_span(codec: Codec, bytes: &[u8], second: &[Line], out: &mut [Line]) {
    dispatch!(decode(codec, bytes, second, out));
}

fn encode_span(codec: Codec, values: &mut [Line], second: &[Line], dither: (Dither, usize), bytes: &mut [u8]) {
    dispatch!(encode(codec, values, second, dither, bytes));
}

/// Whether the short last span of `len` values has room to be widened, if its format could call for that.
pub(crate) fn can_widen(formats: Formats, len: usize) -> bool {
    let [_, second] = codecs(formats);
    let last = len % SPAN;
    !second.format.double_quant || last == 0 || second.widened(last).is_some()
}

/// Whether a state from a file decodes to moments that a step can use.
pub(crate) fn is_sound(formats: Formats, (state, pitch): (&[u8], usize), len: usize) -> bool {
    let mut moments = Moments::new();
    state.chunks(pitch).zip((0..len).step_by(SPAN)).all(|(state, start)| {
        moments.decode(formats, state, SPAN.min(len - start));
        let [first, second] = moments.lines(SPAN.min(len - start)).map(|lines| lines.as_flattened());
        first.iter().all(|value| value.is_finite()) && second.iter().all(|value| (0.0..=f32::MAX).contains(value))
    })
}

/// Whether a state has a split block or a widened span.
pub(crate) fn has_split(formats: Formats, (state, pitch): (&[u8], usize), len: usize) -> bool {
    let [first, second] = codecs(formats);
    state.chunks(pitch).zip((0..len).step_by(SPAN)).any(|(state, start)| {
        let len = SPAN.min(len - start);
        second.has_split(&state[first.bytes(len)..], len)
    })
}

impl Step {
    /// `number` counts from 1.
    pub fn new(settings: &Settings, number: u64, gradient_scale: f32, random: Random) -> Self {
        let (first, second) = settings.betas;
        Self {
            gradient_scale,
            l2_decay: settings.l2_decay as f32,
            weight_decay: (1.0 - settings.learning_rate * settings.weight_decay) as f32,
            first_rate: (1.0 - first) as f32,
            second_decay: second as f32,
            second_rate: (1.0 - second) as f32,
            root_correction: (1.0 - second.powf(number as f64)).sqrt().recip() as f32,
            epsilon: settings.epsilon as f32,
            size: (settings.learning_rate / (1.0 - first.powf(number as f64))) as f32,
            dithers: [0, 1].map(|moment| Dither::new(random.fork(moment), number)),
            random: random.fork(2).fork(number),
        }
    }

    /// Updates the moments, and returns the weights moved by them as they are before rounding.
    #[inline(always)]
    fn advance_line<S: Simd>(
        &self,
        s: S,
        w: Floats<S>,
        g: Floats<S>,
        (first, second): (&mut Line, &mut Line),
    ) -> Floats<S> {
        let g = if self.l2_decay == 0.0 {
            g * self.gradient_scale
        } else {
            w.mul_add(s.splat(self.l2_decay), g * self.gradient_scale)
        };
        let m = (g - s.load(first)).mul_add(s.splat(self.first_rate), s.load(first));
        let v = (g * self.second_rate).mul_add(g, s.load(second) * self.second_decay);
        (*first, *second) = (m.to_array(), v.to_array());
        w * self.weight_decay - m * self.size / v.sqrt().mul_add(s.splat(self.root_correction), s.splat(self.epsilon))
    }

    /// The state is in the `old` formats, and is left in the `new`.
    pub fn apply(
        &self,
        [old, new]: [Formats; 2],
        (state, pitch): (&mut [u8], usize),
        weights: &mut Values<&mut [u8]>,
        gradient: Values<&[u8]>,
    ) {
        const TASK: usize = SPANS_PER_TASK * SPAN;
        let tasks = weights.chunks_mut(TASK).zip(gradient.chunks(TASK)).zip(state.chunks_mut(SPANS_PER_TASK * pitch));
        parallel::for_each(tasks.enumerate(), |(task, ((mut weights, gradient), state))| {
            let mut moments = Moments::new();
            let spans = weights.chunks_mut(SPAN).zip(gradient.chunks(SPAN)).zip(state.chunks_mut(pitch));
            for (position, ((weights, gradient), state)) in (task * TASK..).step_by(SPAN).zip(spans) {
                let len = gradient.len();
                let upcoming = [weights.bytes.as_ptr_range().end.addr(), gradient.bytes.as_ptr_range().end.addr()];
                moments.decode(old, state, len);
                dispatch!(advance(*self, moments.lines(len), weights, gradient, position));
                moments.encode(
                    new,
                    [0, 1].map(|moment| (self.dithers[moment].at(position), upcoming[moment])),
                    state,
                    len,
                );
            }
        });
    }
}

#[inline(always)]
fn advance<S: Simd>(
    s: S,
    step: Step,
    [first, second]: [&mut [Line]; 2],
    mut weights: Values<&mut [u8]>,
    gradient: Values<&[u8]>,
    position: usize,
) {
    // Whole lines of f32 get a loop with no branches.
    let plain = if weights.is_bf16 || gradient.is_bf16 { 0 } else { gradient.len() / LANES };
    let mut moments = first.iter_mut().zip(second.iter_mut());
    let lines = weights.bytes.as_chunks_mut().0[..plain].iter_mut().zip(gradient.bytes.as_chunks().0);
    for ((weights, gradient), moments) in lines.zip(&mut moments) {
        let moved = step.advance_line(s, Floats::from_f32(s, weights), Floats::from_f32(s, gradient), moments);
        *weights = bytemuck::must_cast(moved.to_array());
    }
    for (line, moments) in (plain..).zip(moments) {
        let moved = step.advance_line(s, weights.line(s, line), gradient.line(s, line), moments);
        weights.set_line(s, line, moved, (step.random, position));
    }
    // Lanes past the end must not stretch their block's range.
    let (used, unused) = second.as_flattened_mut().split_at_mut(gradient.len());
    unused.fill(used.last().copied().unwrap_or(0.0));
}
