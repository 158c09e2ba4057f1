//! The CPU as a device. Its operations run in the caller's rayon pool.
//!
//! This file hands each operation's tensors and matrices to a kernel. The arithmetic is in the modules, where each
//! kernel stands beside its backward pass.

mod activation;
mod adapters;
mod arena;
mod attention;
mod convolution;
mod delta_rule;
mod head;
mod linear;
mod moves;
mod norm;
mod optimizer;
mod rope;
mod rows;
mod sequence_attention;
pub(crate) mod softmax;
mod stash;
mod tables;
mod tensors;
#[cfg(test)]
mod tests;
mod train;
mod weighted_sums;

use std::ops::Range;
use std::path::Path;

use tightfit_lora::internal::AdapterShape;
use tightfit_model::Architecture;
use tightfit_model::internal::{Activation, NormSpec, Slot, WeightSource};
use tightfit_quant_core::internal::SumOrder;
use tightfit_quant_core::ndarray::{ArrayView2, ArrayViewMut2, s};
use tightfit_quant_core::{Isa, Matrix, Output, Product, Scratch, matmul};

pub use adapters::AdapterStore;
pub use arena::CpuBuffer;
pub(crate) use arena::footprint;
pub use stash::Stash;

use crate::{
    AdapterRoom, Attention, Buffers, Cache, Capacity, Convolution, DeltaRule, Destination, Error, Gradients, Head,
    Linear, Lookup, Operand, Ops, Place, Rotation, RowSource, SequencePlaces, StashBytes, Targets,
};
use arena::{Arena, NO_MATRIX};
use attention::CacheMatrices;
use convolution::Taps;
use delta_rule::Rule;
use head::TargetMatrices;
use optimizer::Optimizer;
use tensors::{find_linear, find_norm, find_vectors, tensor, weight_gradient};

type View = crate::View<CpuBuffer>;

/// A model in the host's memory, or streamed through it, and the memory to run it in.
#[derive(Debug)]
pub struct Cpu<W> {
    weights: W,
    adapters: AdapterStore,
    gradients: Option<Gradients>,
    optimizer: Option<Optimizer>,
    arena: Arena,
    stash: Stash,
}

impl<W: WeightSource> Cpu<W> {
    /// A device that runs this model forward.
    pub fn new(weights: W, adapters: impl Into<AdapterStore>) -> Self {
        let adapters = adapters.into();
        Self { weights, adapters, gradients: None, optimizer: None, arena: Arena::default(), stash: Stash::default() }
    }

    /// Lets the stash have a nameless file in `folder`.
    pub fn with_folder(self, folder: &Path) -> Self {
        Self { stash: Stash::with_folder(folder), ..self }
    }

    /// Adds gradients for every adapter and, if `trains_weights`, for every weight.
    pub fn with_gradients(self, architecture: &Architecture, trains_weights: bool) -> Self {
        let gradients = Gradients::zeros(architecture, &self.adapters.in_memory, trains_weights);
        Self { gradients: Some(gradients), ..self }
    }

    /// Goes on with other weights of the same architecture, in the same memory.
    pub fn set_weights(&mut self, weights: W) {
        self.weights = weights;
    }
}

/// Has a product do to `matrix` what `destination` says.
fn output(destination: Destination<CpuBuffer>, matrix: ArrayViewMut2<'_, f32>) -> Output<'_> {
    match destination {
        Destination::Set(_) => Output::Set(matrix),
        Destination::Add(_) => Output::Add(matrix),
    }
}

/// `matrix`, which is what `operand` names, transposed if that says so.
fn oriented(operand: Operand<CpuBuffer>, matrix: ArrayView2<'_, f32>) -> ArrayView2<'_, f32> {
    if matches!(operand, Operand::Transposed(_)) { matrix.reversed_axes() } else { matrix }
}

/// The views of a chunk of the head and of its gradient, which are empty unless it is adapted.
fn head_views(head: Head<CpuBuffer>) -> [View; 2] {
    if let Head::Adapted { rows, gradient } = head { [rows, gradient] } else { [NO_MATRIX; 2] }
}

/// One `chunk` of the head. `adapted` is the matrix of the first of those views.
fn head_rows<'a>(
    weights: &'a mut impl WeightSource,
    head: Head<CpuBuffer>,
    chunk: &Range<usize>,
    adapted: ArrayView2<'a, f32>,
) -> Result<Matrix<'a>, Error> {
    Ok(if let Head::Stored(slot) = head { weights.rows(slot, chunk.clone())? } else { adapted.into() })
}

impl<W: WeightSource> Ops for Cpu<W> {
    type Buffer = CpuBuffer;
    const ALIGNMENT: usize = arena::ALIGNMENT;
    const HAS_FIXED_PLACES: bool = false;

    fn allocate(
        &mut self,
        architecture: &Architecture,
        capacity: &Capacity,
        lengths: Buffers<usize>,
        stash: StashBytes,
    ) -> Result<Buffers<CpuBuffer>, Error> {
        Isa::current().require(capacity.precision)?;
        self.stash.allocate(stash)?;
        Ok(self.arena.allocate(architecture.dimensions(), capacity, lengths))
    }

    fn release(&mut self) {
        self.arena = Arena::default();
        self.stash.release();
    }

    fn set_sum_order(&mut self, order: SumOrder) {
        let ([], workspace) = self.arena.matrices_and_workspace([]);
        workspace.scratch.set_order(order);
    }

    fn upload(&mut self, values: &[f32], to: View) {
        let [mut to] = self.arena.matrices([to]);
        moves::from_slice(values, &mut to);
    }

    fn download(&mut self, from: View, out: &mut [f32]) -> Result<(), Error> {
        let [from] = self.arena.matrices([from]);
        moves::to_slice(&from, out);
        Ok(())
    }

    fn stash(&mut self, from: View, to: Place) -> Result<(), Error> {
        let [mut from] = self.arena.matrices([from]);
        self.stash.write(rows::flat(&mut from), to)
    }

    fn unstash(&mut self, from: Place, to: View) -> Result<(), Error> {
        let [mut to] = self.arena.matrices([to]);
        self.stash.read(from, rows::flat(&mut to))
    }

    fn read_ahead(&mut self, from: Place, values: usize) {
        self.stash.read_ahead(from, values);
    }

    fn round_to_bf16(&mut self, matrix: View) {
        let [mut matrix] = self.arena.matrices([matrix]);
        stash::round(rows::flat(&mut matrix));
    }

    fn fetch_layer(&mut self, index: usize, next: Option<usize>) -> Result<(), Error> {
        self.weights.layer(index, next)?;
        self.adapters.fetch(index, next)
    }

    fn fetch_expert(&mut self, layer: usize, expert: usize, next: Option<usize>) -> Result<(), Error> {
        Ok(self.weights.fetch_expert(layer, expert, next)?)
    }

    fn adapter_shape(&self, slot: Slot) -> Option<AdapterShape> {
        self.adapters.shape(slot)
    }

    fn is_trained(&self, slot: Slot) -> bool {
        let Some(gradients) = &self.gradients else { return false };
        gradients.of_weight(slot).is_some() || self.adapters.shape(slot).is_some()
    }

    fn adapter_room(&self) -> AdapterRoom {
        self.adapters.room()
    }

    fn saved_len(&self, weight: Slot, tokens: usize) -> usize {
        self.adapters.shape(weight).map_or(0, |adapter| adapter.saved_len(tokens))
    }

    fn cache_dora_lengths(&mut self, architecture: &Architecture) -> Result<(), Error> {
        let mut scratch = None;
        for spec in architecture.tensors() {
            if self.adapters.shape(spec.slot).is_some_and(|adapter| adapter.is_dora) {
                match spec.layer() {
                    Some(layer) => self.fetch_layer(layer, None)?,
                    None => self.adapters.fetch_if_outer(spec.slot)?,
                }
                let weight = tensor(&mut self.weights, spec.slot)?.matrix();
                self.adapters.cache_lengths(spec.slot, weight, scratch.get_or_insert_with(Scratch::default))?;
            }
        }
        Ok(())
    }

    fn fill(&mut self, value: f32, out: View) {
        let [mut out] = self.arena.matrices([out]);
        moves::fill(value, &mut out);
    }

    fn copy(&mut self, from: View, to: View) {
        let [from, mut to] = self.arena.matrices([from, to]);
        moves::copy(&from, &mut to);
    }

    fn add(&mut self, from: View, to: View) {
        let [from, mut to] = self.arena.matrices([from, to]);
        moves::add(&from, &mut to);
    }

    fn scale(&mut self, factor: f32, matrix: View) {
        let [mut matrix] = self.arena.matrices([matrix]);
        moves::scale(factor, &mut matrix);
    }

    fn scale_by(&mut self, slot: Slot, matrix: View) -> Result<(), Error> {
        let [factor] = find_vectors(&mut self.weights, [slot])?;
        let [mut matrix] = self.arena.matrices([matrix]);
        moves::scale(factor[0], &mut matrix);
        Ok(())
    }

    fn scale_rows(&mut self, factors: &[f32], matrix: View) {
        let [mut matrix] = self.arena.matrices([matrix]);
        moves::scale_rows(factors, &mut matrix);
    }

    fn row_dots(&mut self, left: View, right: View, out: View) {
        let [left, right, mut out] = self.arena.matrices([left, right, out]);
        moves::row_dots(&left, &right, &mut out);
    }

    fn multiply(
        &mut self,
        [left, right]: [Operand<CpuBuffer>; 2],
        scale: f32,
        out: Destination<CpuBuffer>,
    ) -> Result<(), Error> {
        let ([on_left, on_right, result], workspace) =
            self.arena.matrices_and_workspace([left.stored(), right.stored(), out.view()]);
        let product = Product::new(oriented(left, on_left.view()), oriented(right, on_right.view())).scaled(scale);
        Ok(matmul(&[product], output(out, result), workspace.scratch)?)
    }

    fn pick_rows(&mut self, indices: &[u32], from: View, to: View) {
        let [from, mut to] = self.arena.matrices([from, to]);
        moves::pick_rows(indices, &from, &mut to);
    }

    fn add_to_rows(&mut self, indices: &[u32], from: View, to: View) {
        let [from, mut to] = self.arena.matrices([from, to]);
        moves::add_to_rows(indices, 1.0, &from, &mut to);
    }

    fn gather_rows(&mut self, indices: &[u32], matrix: View) {
        let [mut matrix] = self.arena.matrices([matrix]);
        moves::gather(&mut matrix, indices);
    }

    fn scatter_rows(&mut self, indices: &[u32], matrix: View) {
        let [mut matrix] = self.arena.matrices([matrix]);
        moves::scatter(&mut matrix, indices);
    }

    fn embed(&mut self, lookup: Lookup<'_>, out: View) -> Result<(), Error> {
        let [mut out] = self.arena.matrices([out]);
        match lookup.table {
            RowSource::Weight(slot) => tables::embed_weight(&mut self.weights, slot, lookup, &mut out),
            RowSource::AdapterA(slot) | RowSource::AdapterB(slot) => {
                let adapter = self.adapters.fetched_view(slot)?.ok_or(Error::Missing { what: "adapter", slot })?;
                let [a, b] = adapter.matrices();
                tables::embed(if lookup.table == RowSource::AdapterA(slot) { a } else { b }.into(), lookup, &mut out)
            }
        }
    }

    fn embed_backward(&mut self, lookup: Lookup<'_>, d_out: View) -> Result<(), Error> {
        let d_table = match lookup.table {
            RowSource::Weight(slot) => {
                weight_gradient(&mut self.gradients, Some(slot)).map(|gradient| gradient.view_mut())
            }
            RowSource::AdapterA(slot) | RowSource::AdapterB(slot) => {
                let gradients = self.adapters.view_and_gradients(slot, self.gradients.as_mut())?;
                let matrices = gradients.map(|(_, gradients)| gradients.into_matrices());
                matrices.map(|[a, b]| if lookup.table == RowSource::AdapterA(slot) { a } else { b })
            }
        };
        if let Some(mut d_table) = d_table {
            let [d_out] = self.arena.matrices([d_out]);
            moves::add_to_rows(lookup.indices, lookup.scale, &d_out, &mut d_table);
        }
        Ok(())
    }

    fn norm(&mut self, spec: &NormSpec, x: View, out: View) -> Result<(), Error> {
        let [x, mut out] = self.arena.matrices([x, out]);
        find_norm(&mut self.weights, spec)?.forward(&x, &mut out);
        Ok(())
    }

    fn norm_backward(&mut self, spec: &NormSpec, x: View, gradient: View) -> Result<(), Error> {
        let norm = find_norm(&mut self.weights, spec)?;
        let ([mut x, mut gradient], workspace) = self.arena.matrices_and_workspace([x, gradient]);
        if let Some(d_bias) = weight_gradient(&mut self.gradients, spec.bias) {
            linear::add_sum_of_rows(&gradient, d_bias, workspace.scratch)?; // [width]
        }
        norm.backward(&mut x, &mut gradient);
        if let Some(d_weight) = weight_gradient(&mut self.gradients, spec.weight) {
            // Each vector of `x` now holds its share of the weight's gradient.
            let vectors = x.len() / spec.width;
            let shares = x.to_shape((vectors, spec.width)).expect("a row is a whole number of vectors");
            linear::add_sum_of_rows(&shares, d_weight, workspace.scratch)?; // [width]
        }
        Ok(())
    }

    fn linear(&mut self, linear: Linear<'_, CpuBuffer>, x: View, y: Destination<CpuBuffer>) -> Result<(), Error> {
        let layer = find_linear(&mut self.weights, self.adapters.fetched_view(linear.spec.weight())?, linear)?;
        let ([x, y_matrix, mut saved], workspace) = self.arena.matrices_and_workspace([x, y.view(), linear.saved]);
        layer.forward(x.view(), output(y, y_matrix), rows::flat(&mut saved), workspace)
    }

    fn linear_save(&mut self, linear: Linear<'_, CpuBuffer>, x: View) -> Result<(), Error> {
        let layer = find_linear(&mut self.weights, self.adapters.fetched_view(linear.spec.weight())?, linear)?;
        let ([x, mut saved], workspace) = self.arena.matrices_and_workspace([x, linear.saved]);
        layer.save(x.view(), rows::flat(&mut saved), workspace)
    }

    fn linear_backward(
        &mut self,
        linear: Linear<'_, CpuBuffer>,
        x: View,
        d_y: View,
        d_x: Option<Destination<CpuBuffer>>,
    ) -> Result<(), Error> {
        let slot = linear.spec.weight();
        let (adapter, d_adapter) = self.adapters.view_and_gradients(slot, self.gradients.as_mut())?.unzip();
        let layer = find_linear(&mut self.weights, adapter, linear)?;
        let views = [x, d_y, d_x.map_or(NO_MATRIX, Destination::view), linear.saved];
        let ([x, d_y, d_x_matrix, mut saved], mut workspace) = self.arena.matrices_and_workspace(views);
        let d_x = d_x.map(|destination| output(destination, d_x_matrix));

        if let Some(d_adapter) = d_adapter {
            layer.adapter_backward(x.view(), d_y.view(), d_x, rows::flat(&mut saved), d_adapter, &mut workspace)?;
        } else if let Some(d_x) = d_x {
            layer.input_backward(d_y.view(), d_x, &mut workspace)?;
        }
        if let Some(d_weight) = weight_gradient(&mut self.gradients, Some(slot)) {
            linear::add_weight_gradient(x.view(), d_y.view(), d_weight, &mut workspace)?; // [outputs, inputs]
        }
        if let Some(d_bias) = weight_gradient(&mut self.gradients, linear.spec.bias()) {
            linear::add_sum_of_rows(&d_y, d_bias, workspace.scratch)?; // [outputs]
        }
        Ok(())
    }

    fn rope(&mut self, rotation: Rotation<'_, CpuBuffer>, heads: View) {
        let [table, mut heads] = self.arena.matrices([rotation.table, heads]);
        rope::forward(&table, rotation.positions, rotation.head_size, &mut heads);
    }

    fn rope_backward(&mut self, rotation: Rotation<'_, CpuBuffer>, d_heads: View) {
        let [table, mut d_heads] = self.arena.matrices([rotation.table, d_heads]);
        rope::backward(&table, rotation.positions, rotation.head_size, &mut d_heads);
    }

    fn attention(&mut self, attention: Attention<'_>, qkv: View, cache: Cache<CpuBuffer>, out: View) {
        let ([qkv, mut cached, mut out], workspace) =
            self.arena.matrices_and_workspace([qkv, cache.keys_and_values, out]);
        attention::forward(attention, &qkv, &mut cached, &mut out, workspace);
    }

    fn attention_in_sequences(
        &mut self,
        attention: Attention<'_>,
        places: SequencePlaces,
        qkv: View,
        cached: View,
        out: View,
    ) {
        let ([qkv, mut cached, mut out], workspace) = self.arena.matrices_and_workspace([qkv, cached, out]);
        sequence_attention::forward(attention, places, &qkv, &mut cached, &mut out, workspace);
    }

    fn attention_backward(&mut self, attention: Attention<'_>, qkv: View, cache: Cache<CpuBuffer>, d_out: View) {
        let views = [qkv, cache.keys_and_values, cache.gradient, d_out];
        let ([mut qkv, cached, gradient, d_out], workspace) = self.arena.matrices_and_workspace(views);
        let cache = CacheMatrices { keys_and_values: cached.view(), gradient: gradient.reborrow() };
        attention::backward(attention, &mut qkv, cache, &d_out, workspace);
    }

    fn convolve(&mut self, convolution: Convolution<'_, CpuBuffer>, x: View, out: View) -> Result<(), Error> {
        let Convolution { spec, rows, states } = convolution;
        let [weights] = find_vectors(&mut self.weights, [spec.weight])?;
        let [x, mut states, mut out] = self.arena.matrices([x, states.unwrap_or(x.slice_rows(0..0)), out]);
        Taps { spec, weights, rows }.forward(&x, &mut states, &mut out);
        Ok(())
    }

    fn convolve_backward(
        &mut self,
        convolution: Convolution<'_, CpuBuffer>,
        x: View,
        d_out: View,
    ) -> Result<(), Error> {
        let Convolution { spec, rows, .. } = convolution;
        let [weights] = find_vectors(&mut self.weights, [spec.weight])?;
        let d_weights = weight_gradient(&mut self.gradients, Some(spec.weight)).map(|gradient| rows::flat(gradient));
        let [mut x, mut d_out] = self.arena.matrices([x, d_out]);
        Taps { spec, weights, rows }.backward(&mut x, &mut d_out, d_weights);
        Ok(())
    }

    fn delta_rule(&mut self, rule: DeltaRule<'_, CpuBuffer>, out: View) -> Result<(), Error> {
        let DeltaRule { spec, rows, features, controls, room, states } = rule;
        let [log_rates, decay_biases] = find_vectors(&mut self.weights, [spec.log_rates, spec.decay_biases])?;
        let views = [features, controls, room, states.unwrap_or(out.slice_rows(0..0)), out];
        let [features, controls, room, mut states, mut out] = self.arena.matrices(views);
        Rule { sizes: spec.sizes, rows, log_rates, decay_biases, features, controls, room }
            .forward(&mut states, &mut out);
        Ok(())
    }

    fn delta_rule_backward(&mut self, rule: DeltaRule<'_, CpuBuffer>, d_out: View) -> Result<(), Error> {
        let DeltaRule { spec, rows, features, controls, room, .. } = rule;
        let slots = [spec.log_rates, spec.decay_biases];
        let [log_rates, decay_biases] = find_vectors(&mut self.weights, slots)?;
        let d_parameters = self.gradients.as_mut().and_then(|gradients| gradients.weights.get_pair_mut(slots));
        let d_parameters = d_parameters.map(|pair| pair.map(|gradient| rows::flat(gradient)));
        let [features, controls, room, d_out] = self.arena.matrices([features, controls, room, d_out]);
        Rule { sizes: spec.sizes, rows, log_rates, decay_biases, features, controls, room }
            .backward(&d_out, d_parameters);
        Ok(())
    }

    fn activation(&mut self, function: Activation, gate: Option<View>, up: View, out: View) {
        let [gate_matrix, up, mut out] = self.arena.matrices([gate.unwrap_or(NO_MATRIX), up, out]);
        match gate {
            Some(_) => activation::gated(function, &gate_matrix, &up, &mut out),
            None => activation::plain(function, &up, &mut out),
        }
    }

    fn activation_backward(&mut self, function: Activation, gate: Option<View>, up: View, d_out: View) {
        let [mut gate_matrix, mut up, d_out] = self.arena.matrices([gate.unwrap_or(NO_MATRIX), up, d_out]);
        match gate {
            Some(_) => activation::gated_backward(function, &mut gate_matrix, &mut up, &d_out),
            None => activation::plain_backward(function, &mut up, &d_out),
        }
    }

    fn download_logits(
        &mut self,
        head: Head<CpuBuffer>,
        chunk: Range<usize>,
        hidden: View,
        _room: View,
        out: &mut [f32],
    ) -> Result<(), Error> {
        let [adapted, _] = head_views(head);
        let ([hidden, adapted], mut workspace) = self.arena.matrices_and_workspace([hidden, adapted]);
        let head_rows = head_rows(&mut self.weights, head, &chunk, adapted.view())?;
        let vocabulary = out.len() / hidden.nrows();
        let out = ArrayViewMut2::from_shape((hidden.nrows(), vocabulary), out).expect("it has these rows");
        head::logits(hidden.view(), head_rows, out.slice_move(s![.., chunk]), &mut workspace)
    }

    fn softmax_chunk(
        &mut self,
        targets: &Targets<'_, CpuBuffer>,
        chunk: Range<usize>,
        weighted_sum: Option<View>,
    ) -> Result<(), Error> {
        let [adapted, _] = head_views(targets.head);
        let logits = targets.logits.with_width(chunk.len());
        let views = [adapted, targets.hidden, logits, targets.statistics, weighted_sum.unwrap_or(NO_MATRIX)];
        let ([adapted, hidden, logits, statistics, sum_matrix], workspace) = self.arena.matrices_and_workspace(views);
        let head_rows = head_rows(&mut self.weights, targets.head, &chunk, adapted.view())?;
        let weighted_sum = if weighted_sum.is_some() { Some(sum_matrix) } else { None };
        let targets = TargetMatrices { labels: targets.labels, cap: targets.cap, hidden, logits, statistics };
        targets.softmax_chunk(head_rows, chunk, weighted_sum, workspace)
    }

    fn head_weight_backward(
        &mut self,
        targets: &Targets<'_, CpuBuffer>,
        chunk: Range<usize>,
        scale: f32,
    ) -> Result<(), Error> {
        let [adapted, d_adapted] = head_views(targets.head);
        let views = [adapted, d_adapted, targets.hidden, targets.logits.with_width(chunk.len()), targets.statistics];
        let ([adapted, mut d_adapted, hidden, logits, statistics], workspace) =
            self.arena.matrices_and_workspace(views);
        let d_head_rows = match targets.head {
            Head::Adapted { .. } => d_adapted.view_mut(),
            Head::Stored(slot) => {
                let Some(d_head) = weight_gradient(&mut self.gradients, Some(slot)) else { return Ok(()) };
                d_head.slice_mut(s![chunk.clone(), ..])
            }
        };
        let head_rows = head_rows(&mut self.weights, targets.head, &chunk, adapted.view())?;
        let targets = TargetMatrices { labels: targets.labels, cap: targets.cap, hidden, logits, statistics };
        targets.weight_backward(head_rows, chunk, scale, d_head_rows, workspace)
    }

    fn head_input_backward(&mut self, targets: &Targets<'_, CpuBuffer>, scale: f32, weighted_sum: View) {
        let [statistics, label_rows, mut weighted_sum] =
            self.arena.matrices([targets.statistics, targets.hidden, weighted_sum]);
        head::input_backward(&statistics, &label_rows, targets.cap, scale, &mut weighted_sum);
    }
}
