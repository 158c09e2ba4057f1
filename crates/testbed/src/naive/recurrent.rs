//! The convolution and the delta rule by their definitions. The backward pass keeps every token's state.

use std::ops::Range;

use tightfit_model::internal::{Activation, DeltaRuleSpec, DeltaSizes};
use tightfit_quant_core::ndarray::{Axis, concatenate, s};
use tightfit_transformer::internal::{Convolution, DeltaRule, Row};

use super::maths::{activate, product, reshape, sigmoid, slopes};
use super::memory::{Handle, View};
use super::model::Key;
use super::{Matrix, Naive};

/// Each row, with its tokens among those of the batch.
fn with_tokens(rows: &[Row]) -> impl Iterator<Item = (Row, Range<usize>)> {
    rows.iter().scan(0, |end, &row| {
        *end += row.tokens();
        Some((row, *end - row.tokens()..*end))
    })
}

fn function(convolution: Convolution<'_, Handle>) -> Activation {
    if convolution.spec.is_activated { Activation::Silu } else { Activation::Identity }
}

/// The convolution of `padded`, which starts with the inputs before a row's first.
fn weighted_sums(padded: &Matrix, weights: &Matrix) -> Matrix {
    let taps = weights.ncols();
    Matrix::from_shape_fn((padded.nrows() + 1 - taps, padded.ncols()), |(token, channel)| {
        (0..taps).map(|tap| weights[[channel, tap]] * padded[[token + tap, channel]]).sum()
    })
}

/// One token in one value head. Vectors are columns.
struct Step {
    query: Matrix,
    key: Matrix,
    strength: f64,
    log_decay: f64,
    /// The state after its decay, and after the token has written to it.
    decayed: Matrix,
    state: Matrix,
    error: Matrix,
}

/// The columns of a value head's query, key and value among the features.
fn columns_of(sizes: DeltaSizes, head: usize) -> [Range<usize>; 3] {
    let query = head / sizes.group() * sizes.key_size;
    let key = sizes.key_width() + query;
    let value = 2 * sizes.key_width() + head * sizes.value_size;
    [query..query + sizes.key_size, key..key + sizes.key_size, value..value + sizes.value_size]
}

fn column(matrix: &Matrix, token: usize, columns: Range<usize>) -> Matrix {
    matrix.slice(s![token..=token, columns]).t().to_owned()
}

fn length(vector: &Matrix) -> f64 {
    (vector.pow2().sum() + f64::from(DeltaRuleSpec::EPSILON)).sqrt()
}

/// The gradient of `raw`, from that of `raw` over its length.
fn through_length(raw: &Matrix, gradient: &Matrix) -> Matrix {
    gradient / length(raw) - raw * (raw * gradient).sum() / length(raw).powi(3)
}

impl Naive {
    pub(super) fn convolve_rows(&mut self, convolution: Convolution<'_, Handle>, x: View, out: View) {
        let kept = convolution.spec.taps - 1;
        let weights = reshape(self.model.weight(convolution.spec.weight), kept + 1);
        for (row, tokens) in with_tokens(convolution.rows) {
            let state =
                convolution.states.map(|states| states.slice_rows(row.sequence() * kept..(row.sequence() + 1) * kept));
            let before =
                if row.past() > 0 { self.memory.read(state.unwrap()) } else { Matrix::zeros((kept, x.columns)) };
            let padded = concatenate![Axis(0), before, self.memory.read(x.slice_rows(tokens.clone()))];
            self.memory
                .write(out.slice_rows(tokens), &activate(function(convolution), &weighted_sums(&padded, &weights)));
            if let Some(state) = state {
                self.memory.write(state, &padded.slice(s![row.tokens().., ..]));
            }
        }
    }

    pub(super) fn convolve_rows_backward(&mut self, convolution: Convolution<'_, Handle>, x: View, d_out: View) {
        let kept = convolution.spec.taps - 1;
        let weights = reshape(self.model.weight(convolution.spec.weight), kept + 1);
        let mut d_weights = Matrix::zeros(weights.dim());
        for (_, tokens) in with_tokens(convolution.rows) {
            let padded =
                concatenate![Axis(0), Matrix::zeros((kept, x.columns)), self.memory.read(x.slice_rows(tokens.clone()))];
            let slopes = slopes(function(convolution), &weighted_sums(&padded, &weights));
            let mut d_padded = Matrix::zeros(padded.dim());
            for ((token, channel), d_sum) in
                (self.memory.read(d_out.slice_rows(tokens.clone())) * slopes).indexed_iter()
            {
                for tap in 0..=kept {
                    d_padded[[token + tap, channel]] += d_sum * weights[[channel, tap]];
                    d_weights[[channel, tap]] += d_sum * padded[[token + tap, channel]];
                }
            }
            self.memory.write(x.slice_rows(tokens), &d_padded.slice(s![kept.., ..]));
        }
        self.model.add_gradient(Key::Weight(convolution.spec.weight), &reshape(&d_weights, d_weights.len()));
    }

    pub(super) fn apply_delta_rule(&mut self, rule: DeltaRule<'_, Handle>, out: View) {
        let DeltaSizes { value_heads, key_size, value_size, .. } = rule.spec.sizes;
        let inputs = [rule.features, rule.controls].map(|view| self.memory.read(view));
        for (row, tokens) in with_tokens(rule.rows) {
            for head in 0..value_heads {
                let len = key_size * value_size;
                let kept = rule.states.map(|states| {
                    states.slice_rows(row.sequence()..row.sequence() + 1).slice_columns(head * len..(head + 1) * len)
                });
                let mut state = Matrix::zeros((key_size, value_size));
                if row.past() > 0 {
                    state = reshape(&self.memory.read(kept.unwrap()), value_size);
                }
                for token in tokens.clone() {
                    let step = self.step(rule.spec, &inputs, token, head, &state);
                    let place =
                        out.slice_rows(token..token + 1).slice_columns(head * value_size..(head + 1) * value_size);
                    self.memory.write(place, &product(&step.query.t(), &step.state));
                    state = step.state;
                }
                if let Some(kept) = kept {
                    self.memory.write(kept, &reshape(&state, len));
                }
            }
        }
    }

    pub(super) fn apply_delta_rule_backward(&mut self, rule: DeltaRule<'_, Handle>, d_out: View) {
        let sizes @ DeltaSizes { value_heads, key_size, value_size, .. } = rule.spec.sizes;
        let inputs = [rule.features, rule.controls].map(|view| self.memory.read(view));
        let d_out = self.memory.read(d_out);
        let [mut d_features, mut d_controls] = inputs.each_ref().map(|matrix| Matrix::zeros(matrix.dim()));
        let [mut d_log_rates, mut d_biases] = [(); 2].map(|()| Matrix::zeros((1, value_heads)));
        for (_, tokens) in with_tokens(rule.rows) {
            for head in 0..value_heads {
                let mut d_state = Matrix::zeros((key_size, value_size));
                let mut steps: Vec<Step> = Vec::new();
                for token in tokens.clone() {
                    steps.push(self.step(
                        rule.spec,
                        &inputs,
                        token,
                        head,
                        steps.last().map_or(&d_state, |step| &step.state),
                    ));
                }
                for (token, step) in tokens.clone().zip(steps).rev() {
                    let d_result = column(&d_out, token, head * value_size..(head + 1) * value_size);
                    d_state += &product(&step.query, &d_result.t());
                    let d_query = product(&step.state, &d_result) / (key_size as f64).sqrt();
                    let d_written = product(&d_state.t(), &step.key);
                    let d_value = &d_written * step.strength;
                    let d_key = product(&d_state, &step.error) * step.strength - product(&step.decayed, &d_value);
                    d_state -= &product(&step.key, &d_value.t());
                    let d_log_decay = (&d_state * &step.decayed).sum();
                    d_state *= step.log_decay.exp();

                    let [query, key, value] = columns_of(sizes, head);
                    let d_query = through_length(&column(&inputs[0], token, query.clone()), &d_query);
                    let d_key = through_length(&column(&inputs[0], token, key.clone()), &d_key);
                    for (columns, gradient) in [(query, d_query), (key, d_key), (value, d_value)] {
                        d_features.slice_mut(s![token..=token, columns]).scaled_add(1.0, &gradient.t());
                    }
                    let (rate, shifted) = self.rate_and_shifted(rule.spec, &inputs[1], token, head);
                    d_controls[[token, head]] = (d_written * step.error).sum() * step.strength * (1.0 - step.strength);
                    d_controls[[token, value_heads + head]] = -d_log_decay * rate * sigmoid(shifted);
                    d_biases[[0, head]] += d_controls[[token, value_heads + head]];
                    d_log_rates[[0, head]] += d_log_decay * step.log_decay;
                }
            }
        }
        self.memory.write(rule.features, &d_features);
        self.memory.write(rule.controls, &d_controls);
        self.model.add_gradient(Key::Weight(rule.spec.log_rates), &d_log_rates);
        self.model.add_gradient(Key::Weight(rule.spec.decay_biases), &d_biases);
    }

    fn step(
        &self,
        spec: &DeltaRuleSpec,
        [features, controls]: &[Matrix; 2],
        token: usize,
        head: usize,
        state: &Matrix,
    ) -> Step {
        let [query, key, value] = columns_of(spec.sizes, head).map(|columns| column(features, token, columns));
        let query = &query / length(&query) / (spec.sizes.key_size as f64).sqrt();
        let key = &key / length(&key);
        let strength = sigmoid(controls[[token, head]]);
        let (rate, shifted) = self.rate_and_shifted(spec, controls, token, head);
        let log_decay = -rate * shifted.exp().ln_1p();
        let decayed = state * log_decay.exp();
        let error = value - product(&decayed.t(), &key);
        let state = &decayed + product(&key, &error.t()) * strength;
        Step { query, key, strength, log_decay, decayed, state, error }
    }

    /// A head's rate of decay, and a token's `a` with the head's bias.
    fn rate_and_shifted(&self, spec: &DeltaRuleSpec, controls: &Matrix, token: usize, head: usize) -> (f64, f64) {
        let bias = self.model.weight(spec.decay_biases)[[0, head]];
        (self.model.weight(spec.log_rates)[[0, head]].exp(), controls[[token, spec.sizes.value_heads + head]] + bias)
    }
}
