//! The gated delta rule, which [`DeltaRuleSpec`] defines. A task has one key head with its value heads.

mod backward;
mod strip;

use std::ops::Range;

use tightfit_model::internal::{DeltaRuleSpec, DeltaSizes, LARGEST_DELTA_HEAD};
use tightfit_quant_core::internal::simd::Simd;
use tightfit_quant_core::internal::{dispatch, parallel, recorder};
use tightfit_quant_core::ndarray::{ArrayRef2, ArrayViewMut2, Axis};

use crate::{Row, STATE_STRIP};
use strip::{StateRow, Strip, dot, look_up, update};

const PHASE: &str = "Delta rule";

/// The matrices of a [`DeltaRule`](crate::DeltaRule), with its parameters.
pub(super) struct Rule<'a> {
    pub sizes: DeltaSizes,
    pub rows: &'a [Row],
    pub log_rates: &'a [f32],
    pub decay_biases: &'a [f32],
    pub features: ArrayViewMut2<'a, f32>,
    pub controls: ArrayViewMut2<'a, f32>,
    pub room: ArrayViewMut2<'a, f32>,
}

/// One key head's columns of those matrices, and its part of the room.
struct Head<'a> {
    sizes: DeltaSizes,
    rows: &'a [Row],
    log_rates: &'a [f32],
    decay_biases: &'a [f32],
    queries: ArrayViewMut2<'a, f32>,
    keys: ArrayViewMut2<'a, f32>,
    values: ArrayViewMut2<'a, f32>,
    strengths: ArrayViewMut2<'a, f32>,
    decays: ArrayViewMut2<'a, f32>,
    room: Room<'a>,
}

/// Hands out vectors that have some values for each token of the batch.
struct Room<'a> {
    tokens: usize,
    free: &'a mut [f32],
}

impl<'a> Room<'a> {
    fn take(&mut self, width: usize) -> Vectors<'a> {
        Vectors { width, values: self.free.split_off_mut(..self.tokens * width).expect("the layout has room for it") }
    }
}

/// A vector for each token of the batch.
struct Vectors<'a> {
    width: usize,
    values: &'a mut [f32],
}

impl Vectors<'_> {
    fn of(&self, token: usize) -> &[f32] {
        &self.values[token * self.width..][..self.width]
    }

    fn of_mut(&mut self, token: usize) -> &mut [f32] {
        &mut self.values[token * self.width..][..self.width]
    }
}

impl<'a> Rule<'a> {
    /// Writes the result to `out`. `states` has no rows unless this is generation.
    pub fn forward(self, states: &mut ArrayRef2<f32>, out: &mut ArrayRef2<f32>) {
        let _phase = recorder::phase(PHASE);
        let key_heads = self.sizes.key_heads;
        let outputs = by_head(states.view_mut(), key_heads).zip(by_head(out.view_mut(), key_heads));
        parallel::for_each(self.heads().zip(outputs), |(head, (mut states, mut out))| {
            dispatch!(run_head(head, &mut states, &mut out));
        });
    }

    fn heads(self) -> impl Iterator<Item = Head<'a>> + Send {
        let Self { sizes, rows, log_rates, decay_biases, features, controls, room } = self;
        let tokens = features.nrows();
        let (queries, rest) = features.split_at(Axis(1), sizes.key_width());
        let (keys, values) = rest.split_at(Axis(1), sizes.key_width());
        let (strengths, decays) = controls.split_at(Axis(1), sizes.value_heads);
        let mut columns = [queries, keys, values, strengths, decays].map(|matrix| by_head(matrix, sizes.key_heads));
        let room = room.into_slice().expect("it has no gaps");
        let parameters = log_rates.chunks(sizes.group()).zip(decay_biases.chunks(sizes.group()));
        room.chunks_mut(room.len() / sizes.key_heads).zip(parameters).map(move |(free, (log_rates, decay_biases))| {
            let [queries, keys, values, strengths, decays] =
                columns.each_mut().map(|heads| heads.next().expect("each has every head"));
            Head {
                sizes,
                rows,
                log_rates,
                decay_biases,
                queries,
                keys,
                values,
                strengths,
                decays,
                room: Room { tokens, free },
            }
        })
    }
}

/// A matrix, cut into equal columns for this many heads.
fn by_head(matrix: ArrayViewMut2<'_, f32>, heads: usize) -> impl Iterator<Item = ArrayViewMut2<'_, f32>> + Send {
    let width = matrix.ncols() / heads;
    matrix.into_axis_chunks_iter_mut(Axis(1), width)
}

/// Some columns of one row of a matrix.
fn part(matrix: &ArrayRef2<f32>, token: usize, columns: Range<usize>) -> &[f32] {
    &matrix.row(token).to_slice().expect("a row has no gaps")[columns]
}

fn part_mut(matrix: &mut ArrayRef2<f32>, token: usize, columns: Range<usize>) -> &mut [f32] {
    &mut matrix.row_mut(token).into_slice().expect("a row has no gaps")[columns]
}

/// Each row, with its tokens among those of the batch.
fn with_tokens(rows: &[Row]) -> impl Iterator<Item = (Row, Range<usize>)> {
    rows.iter().scan(0, |end, &row| {
        *end += row.tokens();
        Some((row, *end - row.tokens()..*end))
    })
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}

#[inline(always)]
fn inverse_length<S: Simd>(s: S, vector: &[f32]) -> f32 {
    (dot(s, vector, vector) + DeltaRuleSpec::EPSILON).sqrt().recip()
}

impl<'a> Head<'a> {
    /// What the queries are multiplied by, once they are normalised.
    fn query_scale(&self) -> f32 {
        (self.sizes.key_size as f32).sqrt().recip()
    }

    /// The queries and the keys as the rule takes them.
    #[inline(always)]
    fn normalized<S: Simd>(&mut self, s: S) -> [Vectors<'a>; 2] {
        let size = self.sizes.key_size;
        let mut normalized = [self.room.take(size), self.room.take(size)];
        for (out, (raw, scale)) in normalized.iter_mut().zip([(&self.queries, self.query_scale()), (&self.keys, 1.0)]) {
            for token in 0..raw.nrows() {
                let raw = part(raw, token, 0..size);
                let factor = scale * inverse_length(s, raw);
                for (out, raw) in out.of_mut(token).iter_mut().zip(raw) {
                    *out = raw * factor;
                }
            }
        }
        normalized
    }

    /// The logarithm of what one of its value heads' states is multiplied by before a token.
    fn log_decay(&self, token: usize, value_head: usize) -> f32 {
        -self.log_rates[value_head].exp() * softplus(self.decays[[token, value_head]] + self.decay_biases[value_head])
    }

    /// Works out each token's decay and its strength in one of its value heads.
    fn write_gates(&self, value_head: usize, decays: &mut [f32], strengths: &mut [f32]) {
        for (token, (decay, strength)) in decays.iter_mut().zip(strengths).enumerate() {
            *decay = self.log_decay(token, value_head).exp();
            *strength = sigmoid(self.strengths[[token, value_head]]);
        }
    }

    fn value_columns(&self, value_head: usize) -> Range<usize> {
        value_head * self.sizes.value_size..(value_head + 1) * self.sizes.value_size
    }
}

#[inline(always)]
fn run_head<S: Simd>(s: S, mut head: Head<'_>, states: &mut ArrayRef2<f32>, out: &mut ArrayRef2<f32>) {
    let DeltaSizes { key_size, value_size, .. } = head.sizes;
    let [queries, keys] = head.normalized(s);
    let [decays, strengths] = [head.room.take(1).values, head.room.take(1).values];
    let mut passing_state = [StateRow::default(); LARGEST_DELTA_HEAD];
    let strips = value_size.div_ceil(STATE_STRIP);

    for value_head in 0..head.sizes.group() {
        head.write_gates(value_head, decays, strengths);
        let columns = head.value_columns(value_head);
        for (strip, first) in (0..value_size).step_by(STATE_STRIP).enumerate() {
            for (row, tokens) in with_tokens(head.rows) {
                let mut state = &mut passing_state[..key_size];
                if states.nrows() > 0 {
                    let start = (value_head * strips + strip) * key_size * STATE_STRIP;
                    state = bytemuck::cast_slice_mut(part_mut(
                        states,
                        row.sequence(),
                        start..start + key_size * STATE_STRIP,
                    ));
                }
                if row.past() == 0 {
                    state.fill(StateRow::default());
                }
                for token in tokens {
                    let (query, key) = (queries.of(token), keys.of(token));
                    let [predicted, recalled] = look_up(s, state, decays[token], [key, query]);
                    let value = Strip::read(s, part(&head.values, token, columns.clone()), first);
                    let written = value.plus(-1.0, predicted).times(strengths[token]);
                    update(s, state, decays[token], [(key, written)]);
                    recalled.plus(dot(s, query, key), written).write(part_mut(out, token, columns.clone()), first);
                }
            }
        }
    }
}
