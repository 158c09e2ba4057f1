//! Each operation by its definition. It reads its operands out of the buffers, and writes its result back.

use std::ops::Range;

use tightfit_lora::internal::AdapterShape;
use tightfit_model::Architecture;
use tightfit_model::internal::{Activation, NormKind, NormSpec, Slot};
use tightfit_quant_core::half::bf16;
use tightfit_quant_core::internal::SumOrder;
use tightfit_quant_core::ndarray::{Axis, concatenate, s};
use tightfit_transformer::Error;
use tightfit_transformer::internal::{
    AdapterRoom, Attention, Buffers, Cache, Capacity, Convolution, DeltaRule, Destination, Head, Linear, Lookup,
    Operand, Ops, Place, Rotation, RowSource, SequencePlaces, StashBytes, StashFormat, Targets,
};

use super::attention::AttentionInputs;
use super::maths::{
    activate, add_to_rows, cap_slopes, capped, dropout_mask, normalize, one_hot, product, reshape, row_lengths,
    row_means, row_sums, select_rows, slopes, sum_of_rows,
};
use super::memory::{Handle, Memory, View};
use super::model::Key;
use super::{Matrix, Naive};

impl Ops for Naive {
    type Buffer = Handle;
    const ALIGNMENT: usize = 64;
    const HAS_FIXED_PLACES: bool = true;

    fn allocate(
        &mut self,
        _: &Architecture,
        _: &Capacity,
        lengths: Buffers<usize>,
        stash: StashBytes,
    ) -> Result<Buffers<Handle>, Error> {
        self.memory.stash.bytes = stash;
        // Whatever is read before it is written spoils the result.
        Ok(Buffers {
            activations: self.memory.allocate(lengths.activations, f64::NAN),
            caches: self.memory.allocate(lengths.caches, 0.0),
            rotary_tables: self.memory.allocate(lengths.rotary_tables, f64::NAN),
        })
    }

    fn release(&mut self) {
        self.memory = Memory::default();
    }

    /// It sums in one order anyway.
    fn set_sum_order(&mut self, _: SumOrder) {}

    fn upload(&mut self, values: &[f32], to: View) {
        let values = values.iter().map(|&value| value.into()).collect();
        self.memory.write(to, &Matrix::from_shape_vec((to.rows, to.columns), values).unwrap());
    }

    fn download(&mut self, from: View, out: &mut [f32]) -> Result<(), Error> {
        let values: Vec<f32> = self.memory.read(from).iter().map(|&value| value as f32).collect();
        out.copy_from_slice(&values);
        Ok(())
    }

    fn stash(&mut self, from: View, to: Place) -> Result<(), Error> {
        if to.format == StashFormat::Bf16 {
            self.round_to_bf16(from);
        }
        let matrix = self.memory.read(from);
        self.memory.stash.write(to, matrix.into_iter());
        Ok(())
    }

    fn unstash(&mut self, from: Place, to: View) -> Result<(), Error> {
        let values = self.memory.stash.read(from, to.rows * to.columns);
        self.memory.write(to, &Matrix::from_shape_vec((to.rows, to.columns), values).unwrap());
        Ok(())
    }

    fn round_to_bf16(&mut self, matrix: View) {
        self.memory.write(matrix, &self.memory.read(matrix).mapv(|value| bf16::from_f64(value).to_f64()));
    }

    /// This device's backward pass needs nothing but the input.
    fn saved_len(&self, _: Slot, _: usize) -> usize {
        0
    }

    fn fetch_layer(&mut self, index: usize, _next: Option<usize>) -> Result<(), Error> {
        self.model.fetched_layer = Some(index);
        Ok(())
    }

    fn fetch_expert(&mut self, layer: usize, expert: usize, _next: Option<usize>) -> Result<(), Error> {
        self.model.fetched_expert = Some((layer, expert));
        Ok(())
    }

    fn adapter_shape(&self, slot: Slot) -> Option<AdapterShape> {
        self.model.host_adapters.get(slot).map(AdapterShape::from)
    }

    fn is_trained(&self, slot: Slot) -> bool {
        self.model.is_trained(Key::Weight(slot)) || self.model.is_trained(Key::LoraA(slot))
    }

    fn adapter_room(&self) -> AdapterRoom {
        AdapterRoom::of(&self.model.host_adapters)
    }

    /// This device works the lengths out in every pass.
    fn cache_dora_lengths(&mut self, _: &Architecture) -> Result<(), Error> {
        Ok(())
    }

    fn fill(&mut self, value: f32, out: View) {
        self.memory.fill(out, value.into());
    }

    fn copy(&mut self, from: View, to: View) {
        self.memory.write(to, &self.memory.read(from));
    }

    fn add(&mut self, from: View, to: View) {
        self.memory.put(Destination::Add(to), &self.memory.read(from));
    }

    fn scale(&mut self, factor: f32, matrix: View) {
        self.memory.write(matrix, &(self.memory.read(matrix) * f64::from(factor)));
    }

    fn scale_by(&mut self, slot: Slot, matrix: View) -> Result<(), Error> {
        self.memory.write(matrix, &(self.memory.read(matrix) * self.model.weight(slot)));
        Ok(())
    }

    fn scale_rows(&mut self, factors: &[f32], matrix: View) {
        let factors = Matrix::from_shape_fn((factors.len(), 1), |(row, _)| factors[row].into());
        self.memory.write(matrix, &(self.memory.read(matrix) * factors));
    }

    fn row_dots(&mut self, left: View, right: View, out: View) {
        self.memory.write(out, &row_sums(&(self.memory.read(left) * self.memory.read(right))));
    }

    fn multiply(&mut self, operands: [Operand<Handle>; 2], scale: f32, out: Destination<Handle>) -> Result<(), Error> {
        let [left, right] = operands.map(|operand| match operand {
            Operand::Plain(view) => self.memory.read(view),
            Operand::Transposed(view) => self.memory.read(view).reversed_axes(),
        });
        self.memory.put(out, &(product(&left, &right) * f64::from(scale)));
        Ok(())
    }

    fn pick_rows(&mut self, indices: &[u32], from: View, to: View) {
        self.memory.write(to, &select_rows(&self.memory.read(from), indices));
    }

    fn add_to_rows(&mut self, indices: &[u32], from: View, to: View) {
        let mut sums = self.memory.read(to);
        add_to_rows(&mut sums, indices, &self.memory.read(from));
        self.memory.write(to, &sums);
    }

    fn gather_rows(&mut self, indices: &[u32], matrix: View) {
        let gathered = select_rows(&self.memory.read(matrix), indices);
        self.memory.spoil(matrix);
        self.memory.write(matrix.slice_rows(0..indices.len()), &gathered);
    }

    fn scatter_rows(&mut self, indices: &[u32], matrix: View) {
        let mut scattered = Matrix::zeros((matrix.rows, matrix.columns));
        add_to_rows(&mut scattered, indices, &self.memory.read(matrix.slice_rows(0..indices.len())));
        self.memory.write(matrix, &scattered);
    }

    fn embed(&mut self, lookup: Lookup<'_>, out: View) -> Result<(), Error> {
        let rows = select_rows(self.model.tensor(key_of(lookup.table)), lookup.indices);
        self.memory.put(Destination::Add(out), &(rows * f64::from(lookup.scale)));
        Ok(())
    }

    fn embed_backward(&mut self, lookup: Lookup<'_>, d_out: View) -> Result<(), Error> {
        let d_table = self.model.gradient_mut(key_of(lookup.table)).unwrap();
        add_to_rows(d_table, lookup.indices, &(self.memory.read(d_out) * f64::from(lookup.scale)));
        Ok(())
    }

    fn norm(&mut self, norm: &NormSpec, x: View, out: View) -> Result<(), Error> {
        let (normalized, _) = normalize(norm, &reshape(&self.memory.read(x), norm.width));
        let mut result = normalized * self.gain(norm);
        if let Some(bias) = norm.bias {
            result += self.model.weight(bias);
        }
        self.memory.write(out, &reshape(&result, out.columns));
        Ok(())
    }

    fn norm_backward(&mut self, norm: &NormSpec, x: View, gradient: View) -> Result<(), Error> {
        let (normalized, deviation) = normalize(norm, &reshape(&self.memory.read(x), norm.width));
        let d_out = reshape(&self.memory.read(gradient), norm.width);
        if let Some(weight) = norm.weight {
            self.model.add_gradient(Key::Weight(weight), &sum_of_rows(&(&d_out * &normalized)));
        }
        if let Some(bias) = norm.bias {
            self.model.add_gradient(Key::Weight(bias), &sum_of_rows(&d_out));
        }
        let d_normalized = d_out * self.gain(norm);
        let mut d_x = &d_normalized - &normalized * row_means(&(&d_normalized * &normalized));
        if norm.kind == NormKind::Layer {
            d_x -= &row_means(&d_normalized);
        }
        self.memory.write(gradient, &reshape(&(d_x / deviation), gradient.columns));
        self.memory.spoil(x);
        Ok(())
    }

    fn linear(&mut self, linear: Linear<'_, Handle>, x: View, y: Destination<Handle>) -> Result<(), Error> {
        let x = self.memory.read(x);
        let weight = self.model.weight(linear.spec.weight());
        let mut result = product(&x, &weight.t());
        if let Some(adapted) = self.adapted(linear, &x) {
            // What the adapter sees goes through the merged weight instead.
            result -= &product(&adapted.input, &weight.t());
            result += &(product(&adapted.input, &adapted.merged.t()) * &adapted.factors);
        }
        if let Some(bias) = linear.spec.bias() {
            result += self.model.weight(bias);
        }
        self.memory.put(y, &result);
        Ok(())
    }

    fn linear_save(&mut self, _: Linear<'_, Handle>, _: View) -> Result<(), Error> {
        Ok(())
    }

    fn linear_backward(
        &mut self,
        linear: Linear<'_, Handle>,
        x: View,
        d_y: View,
        d_x: Option<Destination<Handle>>,
    ) -> Result<(), Error> {
        let slot = linear.spec.weight();
        let x = self.memory.read(x);
        let d_y = self.memory.read(d_y);
        let mut d_input = product(&d_y, self.model.weight(slot));
        if let Some(adapted) = self.adapted(linear, &x) {
            let d_unscaled = &d_y * &adapted.factors;
            d_input = &d_input + (product(&d_unscaled, &adapted.merged) - &d_input) * &adapted.masks;

            let d_update = product(&d_unscaled.t(), &adapted.input) * adapted.scale;
            let d_a = product(&self.model.tensor(Key::LoraB(slot)).t(), &d_update);
            let d_b = product(&d_update, &self.model.tensor(Key::LoraA(slot)).t());
            // As in PEFT, the lengths count as constants.
            let unscaled = product(&adapted.input, &adapted.merged.t());
            let d_magnitudes = sum_of_rows(&(&d_y * unscaled)) / row_lengths(&adapted.merged);
            self.model.add_gradient(Key::LoraA(slot), &d_a);
            self.model.add_gradient(Key::LoraB(slot), &d_b);
            self.model.add_gradient(Key::Magnitudes(slot), &d_magnitudes);
        }
        self.model.add_gradient(Key::Weight(slot), &product(&d_y.t(), &x));
        if let Some(bias) = linear.spec.bias() {
            self.model.add_gradient(Key::Weight(bias), &sum_of_rows(&d_y));
        }
        if let Some(d_x) = d_x {
            self.memory.put(d_x, &d_input);
        }
        Ok(())
    }

    fn rope(&mut self, rotation: Rotation<'_, Handle>, heads: View) {
        self.rotate(rotation, heads, 1.0);
    }

    fn rope_backward(&mut self, rotation: Rotation<'_, Handle>, d_heads: View) {
        self.rotate(rotation, d_heads, -1.0);
    }

    fn attention(&mut self, attention: Attention<'_>, qkv: View, cache: Cache<Handle>, out: View) {
        assert!(qkv.offset.is_multiple_of(Self::ALIGNMENT) && out.offset.is_multiple_of(Self::ALIGNMENT));
        let cached = cache.keys_and_values;
        let new_tokens = qkv.slice_rows(0..attention.tokens_to_cache).slice_columns(out.columns..qkv.columns);
        self.copy(new_tokens, cached.slice_rows(attention.positions_to_cache()));
        let mut first_token = 0;
        for row in attention.rows {
            let tokens = first_token..first_token + row.tokens();
            first_token = tokens.end;
            let inputs = self.attention_inputs(attention, qkv.slice_rows(tokens.clone()), cached, 0..row.past());
            self.memory.write(out.slice_rows(tokens), &inputs.attend());
        }
    }

    fn attention_in_sequences(
        &mut self,
        attention: Attention<'_>,
        places: SequencePlaces,
        qkv: View,
        cached: View,
        out: View,
    ) {
        let mut first_token = 0;
        for row in attention.rows {
            let tokens = first_token..first_token + row.tokens();
            first_token = tokens.end;
            let place = |position| places.row(row.sequence(), position);
            let past = (0..row.past()).map(place);
            let inputs = self.attention_inputs(attention, qkv.slice_rows(tokens.clone()), cached, past);
            self.memory.write(out.slice_rows(tokens), &inputs.attend());
            for position in row.past()..row.tokens_with_past() {
                let token = inputs.keys_and_values.slice(s![position..=position, ..]);
                self.memory.write(cached.slice_rows(place(position)..place(position) + 1), &token);
            }
        }
    }

    fn attention_backward(&mut self, attention: Attention<'_>, qkv: View, cache: Cache<Handle>, d_out: View) {
        let mut first_token = 0;
        for row in attention.rows {
            let tokens = first_token..first_token + row.tokens();
            first_token = tokens.end;
            let inputs =
                self.attention_inputs(attention, qkv.slice_rows(tokens.clone()), cache.keys_and_values, 0..row.past());
            let d_out = self.memory.read(d_out.slice_rows(tokens.clone()));
            let mut d_queries = Matrix::zeros(inputs.queries.dim());
            let mut d_keys_and_values = Matrix::zeros(inputs.keys_and_values.dim());
            for head in inputs.heads() {
                let queries = inputs.queries.slice(s![.., head.queries.clone()]);
                let keys = inputs.keys_and_values.slice(s![.., head.keys.clone()]);
                let values = inputs.keys_and_values.slice(s![.., head.values.clone()]);
                let d_out = d_out.slice(s![.., head.queries.clone()]);
                let weights = inputs.weights(&head);
                let d_weights = product(&d_out, &values.t());
                let mean = row_sums(&(&d_weights * &weights));
                let slopes = cap_slopes(&inputs.scores(&head), attention.cap);
                let d_scores = (d_weights - mean) * &weights * slopes * f64::from(attention.scale);
                d_queries.slice_mut(s![.., head.queries]).assign(&product(&d_scores, &keys));
                d_keys_and_values.slice_mut(s![.., head.keys]).scaled_add(1.0, &product(&d_scores.t(), &queries));
                d_keys_and_values.slice_mut(s![.., head.values]).scaled_add(1.0, &product(&weights.t(), &d_out));
            }
            let (d_past, d_own) = d_keys_and_values.view().split_at(Axis(0), row.past());
            self.memory.put(Destination::Add(cache.gradient.slice_rows(0..row.past())), &d_past);
            self.memory.write(qkv.slice_rows(tokens), &concatenate![Axis(1), d_queries, d_own]);
        }
        let waiting = cache.gradient.slice_rows(attention.positions_to_cache());
        let d_cached = qkv.slice_rows(0..attention.tokens_to_cache).slice_columns(d_out.columns..qkv.columns);
        self.add(waiting, d_cached);
        self.memory.fill(waiting, 0.0);
    }

    fn convolve(&mut self, convolution: Convolution<'_, Handle>, x: View, out: View) -> Result<(), Error> {
        self.convolve_rows(convolution, x, out);
        Ok(())
    }

    fn convolve_backward(&mut self, convolution: Convolution<'_, Handle>, x: View, d_out: View) -> Result<(), Error> {
        self.convolve_rows_backward(convolution, x, d_out);
        self.memory.spoil(d_out);
        Ok(())
    }

    fn delta_rule(&mut self, rule: DeltaRule<'_, Handle>, out: View) -> Result<(), Error> {
        self.apply_delta_rule(rule, out);
        Ok(())
    }

    fn delta_rule_backward(&mut self, rule: DeltaRule<'_, Handle>, d_out: View) -> Result<(), Error> {
        self.apply_delta_rule_backward(rule, d_out);
        Ok(())
    }

    fn activation(&mut self, function: Activation, gate: Option<View>, up: View, out: View) {
        let up = self.memory.read(up);
        let result = match gate {
            Some(gate) => activate(function, &self.memory.read(gate)) * up,
            None => activate(function, &up),
        };
        self.memory.write(out, &result);
    }

    fn activation_backward(&mut self, function: Activation, gate: Option<View>, up: View, d_out: View) {
        let up_values = self.memory.read(up);
        let d_out = self.memory.read(d_out);
        match gate {
            Some(gate) => {
                let gate_values = self.memory.read(gate);
                self.memory.write(gate, &(slopes(function, &gate_values) * up_values * &d_out));
                self.memory.write(up, &(activate(function, &gate_values) * d_out));
            }
            None => self.memory.write(up, &(slopes(function, &up_values) * d_out)),
        }
    }

    fn download_logits(
        &mut self,
        head: Head<Handle>,
        chunk: Range<usize>,
        hidden: View,
        room: View,
        out: &mut [f32],
    ) -> Result<(), Error> {
        self.memory.write(room, &self.logits(head, chunk.clone(), hidden));
        let vocabulary = out.len() / hidden.rows;
        for (row, out) in out.chunks_mut(vocabulary).enumerate() {
            self.download(room.slice_rows(row..row + 1), &mut out[chunk.clone()])?;
        }
        Ok(())
    }

    fn softmax_chunk(
        &mut self,
        targets: &Targets<'_, Handle>,
        chunk: Range<usize>,
        weighted_sum: Option<View>,
    ) -> Result<(), Error> {
        let logits = capped(self.logits(targets.head, chunk.clone(), targets.hidden), targets.cap);
        let [largest, sum, label_logit] = self.statistics(targets);
        let largest_in_chunk = logits.map_axis(Axis(1), |row| row.fold(f64::NEG_INFINITY, |most, &x| most.max(x)));
        let new_largest = Matrix::from_shape_fn(largest.dim(), |place| largest[place].max(largest_in_chunk[place.0]));
        let shrink = (largest - &new_largest).exp();
        let exponentials = (&logits - &new_largest).exp();
        if let Some(weighted_sum) = weighted_sum {
            let head_rows = self.head_rows(targets.head, chunk.clone());
            let weights = &exponentials * cap_slopes(&logits, targets.cap);
            let new_sum = self.memory.read(weighted_sum) * &shrink + product(&weights, &head_rows);
            self.memory.write(weighted_sum, &new_sum);
        }
        let sum = sum * shrink + row_sums(&exponentials);
        let label_logit = label_logit + row_sums(&(logits * one_hot(targets.labels, chunk)));
        self.memory.write(targets.statistics, &concatenate![Axis(1), new_largest, sum, label_logit]);
        Ok(())
    }

    fn head_weight_backward(
        &mut self,
        targets: &Targets<'_, Handle>,
        chunk: Range<usize>,
        scale: f32,
    ) -> Result<(), Error> {
        let [largest, sum, _] = self.statistics(targets);
        let logits = capped(self.logits(targets.head, chunk.clone(), targets.hidden), targets.cap);
        let probabilities = (&logits - largest).exp() / sum;
        let d_logits = (probabilities - one_hot(targets.labels, chunk.clone())) * cap_slopes(&logits, targets.cap);
        let d_rows = product(&d_logits.t(), &self.memory.read(targets.hidden));
        match targets.head {
            Head::Stored(slot) => {
                let d_head = self.model.gradient_mut(Key::Weight(slot)).unwrap();
                d_head.slice_mut(s![chunk, ..]).scaled_add(scale.into(), &d_rows);
            }
            Head::Adapted { gradient, .. } => self.memory.put(Destination::Add(gradient), &(d_rows * f64::from(scale))),
        }
        Ok(())
    }

    fn head_input_backward(&mut self, targets: &Targets<'_, Handle>, scale: f32, weighted_sum: View) {
        let [_, sum, label_logit] = self.statistics(targets);
        let label_rows = self.memory.read(targets.hidden) * cap_slopes(&label_logit, targets.cap);
        let d_hidden = (self.memory.read(weighted_sum) / sum - label_rows) * f64::from(scale);
        self.memory.write(weighted_sum, &d_hidden);
    }
}

fn key_of(table: RowSource) -> Key {
    match table {
        RowSource::Weight(slot) => Key::Weight(slot),
        RowSource::AdapterA(slot) => Key::LoraA(slot),
        RowSource::AdapterB(slot) => Key::LoraB(slot),
    }
}

/// A linear layer's adapter, for one input.
struct Adapted {
    /// `[tokens, inputs]`: what dropout multiplies the input by.
    masks: Matrix,
    /// `[tokens, inputs]`: the input after dropout.
    input: Matrix,
    /// `α/r`.
    scale: f64,
    /// `[outputs, inputs]`: `W + (α/r)·B·A`.
    merged: Matrix,
    /// `[1, outputs]`: what DoRA multiplies each output by. For LoRA, these are ones.
    factors: Matrix,
}

impl Naive {
    /// What a norm multiplies its normalised vectors by.
    fn gain(&self, norm: &NormSpec) -> Matrix {
        let offset = if norm.kind == NormKind::RmsPlusOne { 1.0 } else { 0.0 };
        norm.weight.map_or(Matrix::ones((1, norm.width)), |weight| self.model.weight(weight) + offset)
    }

    fn adapted(&self, linear: Linear<'_, Handle>, x: &Matrix) -> Option<Adapted> {
        let slot = linear.spec.weight();
        let adapter = self.model.host_adapters.get(slot).filter(|_| !linear.bypasses_adapter)?;
        let mut masks = Matrix::ones(x.dim());
        if let Some(dropout) = linear.dropout {
            assert_eq!(dropout.keys.len(), x.nrows());
            for (mut mask, &key) in masks.outer_iter_mut().zip(dropout.keys) {
                mask.assign(&dropout_mask(dropout.random.fork(key), adapter.dropout(), x.ncols()));
            }
        }
        let scale = f64::from(adapter.scale());
        let update = product(self.model.tensor(Key::LoraB(slot)), self.model.tensor(Key::LoraA(slot)));
        let merged = self.model.weight(slot) + update * scale;
        let factors = match adapter.magnitudes() {
            Some(_) => self.model.tensor(Key::Magnitudes(slot)) / row_lengths(&merged),
            None => Matrix::ones((1, merged.nrows())),
        };
        Some(Adapted { input: x * &masks, masks, scale, merged, factors })
    }

    fn rotate(&mut self, rotation: Rotation<'_, Handle>, heads: View, direction: f64) {
        let angles = select_rows(&self.memory.read(rotation.table), rotation.positions);
        let pairs = angles.ncols() / 2;
        let x = self.memory.read(heads);
        let rotated = Matrix::from_shape_fn(x.dim(), |(token, column)| {
            let place = column % rotation.head_size;
            if place >= 2 * pairs {
                return x[[token, column]];
            }
            let cos = angles[[token, place % pairs]];
            let sin = angles[[token, pairs + place % pairs]] * direction;
            let partner = if place < pairs { -x[[token, column + pairs]] } else { x[[token, column - pairs]] };
            x[[token, column]] * cos + partner * sin
        });
        self.memory.write(heads, &rotated);
    }

    /// `qkv` holds one row's tokens, and `past` gives the row of `cached` for each position before them. Positions that a
    /// ring no longer has are outside the window, and get no weight.
    fn attention_inputs<'a>(
        &self,
        attention: Attention<'a>,
        qkv: View,
        cached: View,
        past: impl Iterator<Item = usize>,
    ) -> AttentionInputs<'a> {
        let query_width = qkv.columns - cached.columns;
        let mut tokens: Vec<View> = past.map(|row| cached.slice_rows(row..row + 1)).collect();
        tokens.push(qkv.slice_columns(query_width..qkv.columns));
        let mut keys_and_values = Matrix::zeros((0, cached.columns));
        for view in tokens {
            keys_and_values.append(Axis(0), self.memory.read(view).view()).unwrap();
        }
        AttentionInputs { attention, queries: self.memory.read(qkv.slice_columns(0..query_width)), keys_and_values }
    }

    /// The `[tokens, chunk]` logits.
    fn logits(&self, head: Head<Handle>, chunk: Range<usize>, hidden: View) -> Matrix {
        product(&self.memory.read(hidden), &self.head_rows(head, chunk).t())
    }

    fn head_rows(&self, head: Head<Handle>, chunk: Range<usize>) -> Matrix {
        match head {
            Head::Stored(slot) => self.model.weight(slot).slice(s![chunk, ..]).to_owned(),
            Head::Adapted { rows, .. } => self.memory.read(rows),
        }
    }

    /// The columns of the targets' statistics.
    fn statistics(&self, targets: &Targets<'_, Handle>) -> [Matrix; 3] {
        [0, 1, 2].map(|column| self.memory.read(targets.statistics.slice_columns(column..column + 1)))
    }
}
