//! The delta rule's backward pass, which keeps no state but the one that it is working on.
//!
//! Call what a token writes `u = strength · (v − Pᵀk)`, and let `H` be the gradient that later tokens give its state. Then
//!
//! ```text
//! du = Hᵀk + (q·k) do              dv = strength · du
//! dq = P·do + (u·do) k             dk = H·u + (u·do) q − P·dv
//! the token before has H = decay · (H + q·doᵀ − k·dvᵀ)
//! ```
//!
//! No term has both `P` and `H`. So `P` is built from the first token on and `H` from the last, once by strips of the values
//! and once, transposed, by strips of the keys. Only the decay's gradient `ΣH∘S` has both. From one token to the next it
//! changes by `(Pᵀq)·do − (Pᵀk)·dv − (Hᵀk)·u`, so it is a running sum of those.

use tightfit_model::internal::{DeltaSizes, LARGEST_DELTA_HEAD};
use tightfit_quant_core::internal::simd::Simd;
use tightfit_quant_core::internal::{dispatch, parallel, recorder};
use tightfit_quant_core::ndarray::{ArrayRef2, Axis};

use super::strip::{StateRow, Strip, dot, look_up, update};
use super::{Head, PHASE, Rule, Vectors, inverse_length, part, part_mut, sigmoid, with_tokens};
use crate::STATE_STRIP;

/// The gradients of the logarithms of the rates, and of the decays' biases.
pub(in crate::cpu) type ParameterGradients<'a> = [&'a mut [f32]; 2];

impl Rule<'_> {
    /// Replaces the features and the controls with their gradients, and adds to those of any trained parameters.
    pub fn backward(self, d_out: &ArrayRef2<f32>, d_parameters: Option<ParameterGradients<'_>>) {
        let _phase = recorder::phase(PHASE);
        let group = self.sizes.group();
        let d_outs = d_out.axis_chunks_iter(Axis(1), group * self.sizes.value_size);
        let mut d_parameters =
            d_parameters.map(|[rates, biases]| rates.chunks_mut(group).zip(biases.chunks_mut(group)));
        let tasks = self.heads().zip(d_outs).map(|task| (task, d_parameters.as_mut().and_then(Iterator::next)));
        parallel::for_each(tasks, |((head, d_out), d_parameters)| {
            dispatch!(head_backward(head, &d_out, d_parameters.map(Into::into)));
        });
    }
}

/// What one key head works in.
struct Work<'a> {
    queries: Vectors<'a>,
    keys: Vectors<'a>,
    d_queries: Vectors<'a>,
    d_keys: Vectors<'a>,
    /// The rest is for one value head at a time. This is first `Pᵀk`, and then `u`.
    written: Vectors<'a>,
    decays: &'a mut [f32],
    strengths: &'a mut [f32],
    d_strengths: &'a mut [f32],
    /// How much the gradient of each token's logarithm of the decay exceeds the next one's.
    d_log_decay_steps: &'a mut [f32],
    state: [StateRow; LARGEST_DELTA_HEAD],
}

#[inline(always)]
fn head_backward<S: Simd>(
    s: S,
    mut head: Head<'_>,
    d_out: &ArrayRef2<f32>,
    mut d_parameters: Option<ParameterGradients<'_>>,
) {
    let DeltaSizes { key_size, value_size, .. } = head.sizes;
    let [queries, keys] = head.normalized(s);
    let [d_queries, d_keys, written] = [key_size, key_size, value_size].map(|width| head.room.take(width));
    let [decays, strengths, d_strengths, d_log_decay_steps] = [(); 4].map(|()| head.room.take(1).values);
    let state = [StateRow::default(); LARGEST_DELTA_HEAD];
    let mut work =
        Work { queries, keys, d_queries, d_keys, written, decays, strengths, d_strengths, d_log_decay_steps, state };
    work.d_queries.values.fill(0.0);
    work.d_keys.values.fill(0.0);

    for value_head in 0..head.sizes.group() {
        head.write_gates(value_head, work.decays, work.strengths);
        work.d_strengths.fill(0.0);
        work.d_log_decay_steps.fill(0.0);
        back_to_values(s, &mut head, &mut work, value_head, d_out);
        back_to_keys(s, &head, &mut work, value_head, d_out);
        let [d_log_rate, d_bias] = back_to_controls(&mut head, &work, value_head);
        if let Some([d_log_rates, d_biases]) = &mut d_parameters {
            d_log_rates[value_head] += d_log_rate;
            d_biases[value_head] += d_bias;
        }
    }
    let query_scale = head.query_scale();
    back_through_lengths(s, &mut head.queries, &work.d_queries, query_scale);
    back_through_lengths(s, &mut head.keys, &work.d_keys, 1.0);
}

/// Replaces a value head's values with their gradient, and leaves `u` in `written`.
#[inline(always)]
fn back_to_values<S: Simd>(s: S, head: &mut Head<'_>, work: &mut Work<'_>, value_head: usize, d_out: &ArrayRef2<f32>) {
    let columns = head.value_columns(value_head);
    let state = &mut work.state[..head.sizes.key_size];
    for first in (0..columns.len()).step_by(STATE_STRIP) {
        for (_, tokens) in with_tokens(head.rows) {
            state.fill(StateRow::default());
            for token in tokens.clone() {
                let key = work.keys.of(token);
                let [predicted, recalled] = look_up(s, state, work.decays[token], [key, work.queries.of(token)]);
                let value = Strip::read(s, part(&head.values, token, columns.clone()), first);
                update(s, state, work.decays[token], [(key, value.plus(-1.0, predicted).times(work.strengths[token]))]);
                predicted.write(work.written.of_mut(token), first);
                work.d_log_decay_steps[token] +=
                    recalled.dot(s, Strip::read(s, part(d_out, token, columns.clone()), first));
            }

            state.fill(StateRow::default());
            let mut next_decay = 0.0;
            for token in tokens.rev() {
                let (query, key, strength) = (work.queries.of(token), work.keys.of(token), work.strengths[token]);
                let d_out = Strip::read(s, part(d_out, token, columns.clone()), first);
                let [from_later] = look_up(s, state, next_decay, [key]);
                let d_written = from_later.plus(dot(s, query, key), d_out);
                let d_value = d_written.times(strength);
                update(s, state, next_decay, [(query, d_out), (key, d_value.times(-1.0))]);
                next_decay = work.decays[token];

                let value = part_mut(&mut head.values, token, columns.clone());
                let predicted = Strip::read(s, work.written.of(token), first);
                let error = Strip::read(s, value, first).plus(-1.0, predicted);
                let written = error.times(strength);
                work.d_strengths[token] += d_written.dot(s, error);
                work.d_log_decay_steps[token] -= predicted.dot(s, d_value) + from_later.dot(s, written);
                written.write(work.written.of_mut(token), first);
                d_value.write(value, first);
            }
        }
    }
}

/// Adds a value head's share to the gradients of the normalised queries and keys.
#[inline(always)]
fn back_to_keys<S: Simd>(s: S, head: &Head<'_>, work: &mut Work<'_>, value_head: usize, d_out: &ArrayRef2<f32>) {
    let columns = head.value_columns(value_head);
    let state = &mut work.state[..columns.len()];
    for first in (0..head.sizes.key_size).step_by(STATE_STRIP) {
        for (_, tokens) in with_tokens(head.rows) {
            state.fill(StateRow::default());
            for token in tokens.clone() {
                let (d_value, d_out) =
                    (part(&head.values, token, columns.clone()), part(d_out, token, columns.clone()));
                let (written, key) = (work.written.of(token), Strip::read(s, work.keys.of(token), first));
                let [through_prediction, through_result] = look_up(s, state, work.decays[token], [d_value, d_out]);
                update(s, state, work.decays[token], [(written, key)]);
                add(s, work.d_keys.of_mut(token), first, through_prediction.times(-1.0));
                add(s, work.d_queries.of_mut(token), first, through_result.plus(dot(s, written, d_out), key));
            }

            state.fill(StateRow::default());
            let mut next_decay = 0.0;
            for token in tokens.rev() {
                let (d_value, d_out) =
                    (part(&head.values, token, columns.clone()), part(d_out, token, columns.clone()));
                let query = Strip::read(s, work.queries.of(token), first);
                let key = Strip::read(s, work.keys.of(token), first);
                let written = work.written.of(token);
                let [from_later] = look_up(s, state, next_decay, [written]);
                update(s, state, next_decay, [(d_out, query), (d_value, key.times(-1.0))]);
                next_decay = work.decays[token];
                add(s, work.d_keys.of_mut(token), first, from_later.plus(dot(s, written, d_out), query));
            }
        }
    }
}

#[inline(always)]
fn add<S: Simd>(s: S, sums: &mut [f32], first: usize, terms: Strip<S>) {
    Strip::read(s, sums, first).plus(1.0, terms).write(sums, first);
}

/// Replaces a value head's controls with their gradients. Returns those of its rate's logarithm and of its bias.
fn back_to_controls(head: &mut Head<'_>, work: &Work<'_>, value_head: usize) -> [f32; 2] {
    let rate = head.log_rates[value_head].exp();
    let [mut d_log_rate, mut d_bias] = [0.0; 2];
    for (_, tokens) in with_tokens(head.rows) {
        let mut d_log_decay = 0.0;
        for token in tokens.rev() {
            let strength = work.strengths[token];
            head.strengths[[token, value_head]] = work.d_strengths[token] * strength * (1.0 - strength);

            d_log_decay += f64::from(work.d_log_decay_steps[token]);
            d_log_rate += d_log_decay as f32 * head.log_decay(token, value_head);
            let control = &mut head.decays[[token, value_head]];
            *control = -(d_log_decay as f32) * rate * sigmoid(*control + head.decay_biases[value_head]);
            d_bias += *control;
        }
    }
    [d_log_rate, d_bias]
}

/// Replaces `raw` with its gradient, from that of `scale` times its normalised rows.
#[inline(always)]
fn back_through_lengths<S: Simd>(s: S, raw: &mut ArrayRef2<f32>, d_normalized: &Vectors<'_>, scale: f32) {
    for token in 0..raw.nrows() {
        let gradient = d_normalized.of(token);
        let raw = part_mut(raw, token, 0..gradient.len());
        let inverse = inverse_length(s, raw);
        let along = dot(s, raw, gradient) * inverse * inverse;
        for (raw, gradient) in raw.iter_mut().zip(gradient) {
            *raw = (gradient - *raw * along) * inverse * scale;
        }
    }
}
