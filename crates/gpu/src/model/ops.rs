//! Hands each of the layer loop's operations to its kernels.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use tightfit_lora::internal::AdapterShape;
use tightfit_model::Architecture;
use tightfit_model::internal::{Activation, NormSpec, Slot};
use tightfit_quant_core::internal::SumOrder;
use tightfit_transformer::Error;
use tightfit_transformer::internal::gpu_sizes::{ALIGNMENT, Workspace};
use tightfit_transformer::internal::{
    AdapterPart, AdapterRoom, Attention, Buffers, Cache, Capacity, Convolution, DeltaRule, Destination, Head, Linear,
    Lookup, Ops, Place, Rotation, RowSource, SequencePlaces, StashBytes, Targets,
};

use super::memory::{PassMemory, PassRegions};
use super::{GpuBuffer, GpuModel, linear};
use crate::context::{HeapPlan, Matrix, Region};
use crate::kernels::{AttentionMatrices, ConvolutionMatrices, Direction, Norm, Operand, Product, RuleMatrices, pieces};
use crate::packed::Packed;

type ViewOperand = tightfit_transformer::internal::Operand<GpuBuffer>;
type View = tightfit_transformer::internal::View<GpuBuffer>;

impl GpuModel<'_> {
    fn regions(&self) -> &PassRegions {
        &self.memory.as_ref().expect("views exist only while their buffers do").regions
    }

    fn matrix(&self, view: View) -> Matrix {
        self.regions().matrix(view)
    }

    fn matrices<const N: usize>(&self, views: [View; N]) -> [Matrix; N] {
        views.map(|view| self.matrix(view))
    }

    fn destination(&self, destination: Destination<GpuBuffer>) -> Destination<Region> {
        match destination {
            Destination::Set(view) => Destination::Set(self.matrix(view)),
            Destination::Add(view) => Destination::Add(self.matrix(view)),
        }
    }

    fn find_norm<'s>(&self, spec: &'s NormSpec) -> Result<Norm<'s>, Error> {
        let vector = |slot: Option<Slot>| slot.map(|slot| self.weights.vector(slot)).transpose();
        Ok(Norm { spec, weight: vector(spec.weight)?, bias: vector(spec.bias)? })
    }

    fn find_convolution<'s>(&self, convolution: Convolution<'s, GpuBuffer>) -> Result<ConvolutionMatrices<'s>, Error> {
        let Convolution { spec, rows, states } = convolution;
        let weights = self.weights.vector(spec.weight)?;
        Ok(ConvolutionMatrices { spec, rows, weights, states: states.map(|states| self.matrix(states)) })
    }

    fn find_rule<'s>(&self, rule: DeltaRule<'s, GpuBuffer>) -> Result<RuleMatrices<'s>, Error> {
        let [features, controls, room] = self.matrices([rule.features, rule.controls, rule.room]);
        Ok(RuleMatrices {
            sizes: rule.spec.sizes,
            rows: rule.rows,
            log_rates: self.weights.vector(rule.spec.log_rates)?,
            decay_biases: self.weights.vector(rule.spec.decay_biases)?,
            features,
            controls,
            room,
            states: rule.states.map(|states| self.matrix(states)),
        })
    }

    /// The gradient of the weight in `slot`, if it is trained.
    fn weight_gradient(&self, slot: Option<Slot>) -> Option<Packed> {
        self.training.as_ref()?.weight_gradients.get(slot?).cloned()
    }

    /// Adds the sum of the rows of `terms` to the gradient of a vector, if that is trained.
    fn add_to_vector_gradient(&mut self, slot: Option<Slot>, terms: Matrix) -> Result<(), Error> {
        if let Some(gradient) = self.weight_gradient(slot) {
            self.gpu.add_column_sums(terms, gradient.matrix()?);
        }
        Ok(())
    }

    /// Adds `d_yᵀ·x` to some `rows` of a weight's gradient, which are the columns of `d_y`.
    fn add_to_matrix_gradient(&mut self, gradient: &Packed, rows: Range<usize>, d_y: Matrix, x: Matrix) {
        for (own, piece) in gradient.matrices() {
            let (start, end) = (own.start.max(rows.start), own.end.min(rows.end));
            if start < end {
                let d_y = Operand::Transposed(d_y.slice_columns(start - rows.start..end - rows.start));
                let out = Destination::Add(piece.slice_rows(start - own.start..end - own.start));
                self.gpu.multiply_dense([d_y, Operand::Plain(x)], 1.0, usize::MAX, out);
            }
        }
    }

    /// One matrix of the adapter in `slot`, as `table` says, or its gradient.
    fn adapter_matrix(&self, slot: Slot, table: RowSource, part: AdapterPart) -> Result<Matrix, Error> {
        let matrices = self.adapters.get(slot).ok_or(Error::Missing { what: "adapter", slot })?.matrices(part);
        Ok(if table == RowSource::AdapterA(slot) { matrices.a } else { matrices.b })
    }

    /// Multiplies by one `chunk` of the head.
    fn through_head(
        &mut self,
        direction: Direction,
        left: Matrix,
        (head, chunk): (Head<GpuBuffer>, &Range<usize>),
        out: Destination<Region>,
    ) -> Result<(), Error> {
        let (weight, weight_rows) = match head {
            Head::Stored(slot) => self.weights.chunk(&mut self.gpu, slot, chunk.clone())?,
            Head::Adapted { rows, .. } => {
                let rows = self.matrix(rows);
                let right =
                    if direction == Direction::Forward { Operand::Transposed(rows) } else { Operand::Plain(rows) };
                self.gpu.multiply_dense([Operand::Plain(left), right], 1.0, usize::MAX, out);
                return Ok(());
            }
        };
        self.gpu.multiply(Product { weight_rows, ..Product::new(direction, left, weight) }, out, self.arithmetic);
        Ok(())
    }

    /// Computes the targets' logits for one chunk. Returns those, and the targets' statistics.
    fn chunk_logits(&mut self, targets: &Targets<'_, GpuBuffer>, chunk: &Range<usize>) -> Result<[Matrix; 2], Error> {
        let [hidden, logits, statistics] =
            self.matrices([targets.hidden, targets.logits.with_width(chunk.len()), targets.statistics]);
        self.through_head(Direction::Forward, hidden, (targets.head, chunk), Destination::Set(logits))?;
        Ok([logits, statistics])
    }
}

/// The rows of a matrix, or all of it at once if it has no gaps.
fn runs(matrix: Matrix) -> impl Iterator<Item = Region> {
    let run_rows = if matrix.stride == matrix.columns { matrix.rows } else { 1 };
    pieces(matrix.rows, run_rows).map(move |rows| Region::of(matrix.slice_rows(rows)))
}

impl Ops for GpuModel<'_> {
    type Buffer = GpuBuffer;
    const ALIGNMENT: usize = ALIGNMENT;
    const HAS_FIXED_PLACES: bool = true;

    fn allocate(
        &mut self,
        architecture: &Architecture,
        capacity: &Capacity,
        lengths: Buffers<usize>,
        stash: StashBytes,
    ) -> Result<Buffers<GpuBuffer>, Error> {
        self.gpu.ready(capacity.precision())?;
        self.arithmetic = capacity.precision().into();
        let mut plan = HeapPlan::default();
        let regions = PassRegions::place(lengths, stash, &Workspace::of(architecture, capacity), &mut plan);
        self.memory = Some(PassMemory { regions, _heap: self.gpu.allocate(plan, "the activations")? });
        self.stash.allocate(stash.disk)?;
        Ok(Buffers {
            activations: GpuBuffer::Activations,
            caches: GpuBuffer::Caches,
            rotary_tables: GpuBuffer::RotaryTables,
        })
    }

    fn release(&mut self) {
        self.memory = None;
        self.stash.release();
        // The next operation that copies something to the host reports any failure.
        let _ = self.gpu.free_dropped();
    }

    fn set_sum_order(&mut self, order: SumOrder) {
        self.arithmetic.order = order;
    }

    fn upload(&mut self, values: &[f32], to: View) {
        let mut bytes: &[u8] = cast_slice(values);
        for run in runs(self.matrix(to)) {
            self.gpu.write(bytes.split_off(..run.len).expect("there is a value for each place"), run);
        }
    }

    fn download(&mut self, from: View, out: &mut [f32]) -> Result<(), Error> {
        let mut bytes: &mut [u8] = cast_slice_mut(out);
        for run in runs(self.matrix(from)) {
            self.gpu.read(run, bytes.split_off_mut(..run.len).expect("there is a place for each value"))?;
        }
        Ok(())
    }

    fn stash(&mut self, from: View, to: Place) -> Result<(), Error> {
        let regions = &self.memory.as_ref().expect("places exist only while their stash does").regions;
        self.stash.write(&mut self.gpu, &regions.stash, regions.matrix(from), to)
    }

    fn unstash(&mut self, from: Place, to: View) -> Result<(), Error> {
        let regions = &self.memory.as_ref().expect("places exist only while their stash does").regions;
        self.stash.read(&mut self.gpu, &regions.stash, from, regions.matrix(to))
    }

    fn read_ahead(&mut self, from: Place, values: usize) {
        self.stash.read_ahead(from, values);
    }

    fn round_to_bf16(&mut self, matrix: View) {
        self.gpu.round_to_bf16(self.matrix(matrix));
    }

    fn fetch_layer(&mut self, index: usize, next: Option<usize>) -> Result<(), Error> {
        self.gpu.check()?;
        self.weights.fetch_layer(&mut self.gpu, index, next)
    }

    fn fetch_expert(&mut self, layer: usize, expert: usize, next: Option<usize>) -> Result<(), Error> {
        self.weights.fetch_expert(&mut self.gpu, layer, expert, next)
    }

    fn adapter_shape(&self, slot: Slot) -> Option<AdapterShape> {
        Some(self.adapters.get(slot)?.shape)
    }

    fn is_trained(&self, slot: Slot) -> bool {
        let Some(training) = &self.training else { return false };
        training.weight_gradients.get(slot).is_some() || self.adapters.get(slot).is_some()
    }

    fn adapter_room(&self) -> AdapterRoom {
        self.adapters.room()
    }

    fn saved_len(&self, weight: Slot, tokens: usize) -> usize {
        self.adapters.get(weight).map_or(0, |adapter| linear::saved_len(&adapter.shape, tokens))
    }

    /// This device always keeps the lengths, from their first use until the adapters change.
    fn cache_dora_lengths(&mut self, _: &Architecture) -> Result<(), Error> {
        Ok(())
    }

    fn fill(&mut self, value: f32, out: View) {
        self.gpu.fill(value, self.matrix(out));
    }

    fn copy(&mut self, from: View, to: View) {
        self.gpu.copy(self.matrix(from), self.matrix(to));
    }

    fn add(&mut self, from: View, to: View) {
        self.gpu.add(self.matrix(from), self.matrix(to));
    }

    fn scale(&mut self, factor: f32, matrix: View) {
        self.gpu.scale(factor, self.matrix(matrix));
    }

    fn scale_by(&mut self, slot: Slot, matrix: View) -> Result<(), Error> {
        self.gpu.scale_by(self.weights.vector(slot)?, self.matrix(matrix));
        Ok(())
    }

    fn scale_rows(&mut self, factors: &[f32], matrix: View) {
        self.gpu.scale_rows(factors, self.matrix(matrix));
    }

    fn row_dots(&mut self, left: View, right: View, out: View) {
        self.gpu.row_dots(self.matrix(left), self.matrix(right), self.matrix(out));
    }

    fn multiply(&mut self, operands: [ViewOperand; 2], scale: f32, out: Destination<GpuBuffer>) -> Result<(), Error> {
        let operands = operands.map(|operand| match operand {
            ViewOperand::Plain(view) => Operand::Plain(self.matrix(view)),
            ViewOperand::Transposed(view) => Operand::Transposed(self.matrix(view)),
        });
        self.gpu.multiply_dense(operands, scale, usize::MAX, self.destination(out));
        Ok(())
    }

    fn pick_rows(&mut self, indices: &[u32], from: View, to: View) {
        let pairs = indices.iter().map(|&index| index as usize).enumerate();
        self.gpu.route_rows(pairs, self.matrix(from), self.matrix(to), None);
    }

    fn add_to_rows(&mut self, indices: &[u32], from: View, to: View) {
        let pairs = indices.iter().map(|&index| index as usize).zip(0..);
        self.gpu.route_rows(pairs, self.matrix(from), self.matrix(to), Some(1.0));
    }

    fn gather_rows(&mut self, indices: &[u32], matrix: View) {
        self.gpu.gather_rows(indices, self.matrix(matrix));
    }

    fn scatter_rows(&mut self, indices: &[u32], matrix: View) {
        self.gpu.scatter_rows(indices, self.matrix(matrix));
    }

    fn embed(&mut self, lookup: Lookup<'_>, out: View) -> Result<(), Error> {
        let out = self.matrix(out);
        match lookup.table {
            RowSource::Weight(slot) => self.weights.add_rows(&mut self.gpu, slot, lookup.indices, lookup.scale, out)?,
            RowSource::AdapterA(slot) | RowSource::AdapterB(slot) => {
                let table = self.adapter_matrix(slot, lookup.table, AdapterPart::Values)?;
                let pairs = lookup.indices.iter().map(|&index| index as usize).enumerate();
                self.gpu.route_rows(pairs, table, out, Some(lookup.scale));
            }
        }
        Ok(())
    }

    fn embed_backward(&mut self, lookup: Lookup<'_>, d_out: View) -> Result<(), Error> {
        let d_out = self.matrix(d_out);
        match lookup.table {
            RowSource::Weight(slot) => {
                for (rows, piece) in self.weight_gradient(Some(slot)).iter().flat_map(Packed::matrices) {
                    self.gpu.add_to_rows(lookup.indices, lookup.scale, d_out, (rows.start, piece));
                }
            }
            RowSource::AdapterA(slot) | RowSource::AdapterB(slot) => {
                let gradient = self.adapter_matrix(slot, lookup.table, AdapterPart::Gradients)?;
                self.gpu.add_to_rows(lookup.indices, lookup.scale, d_out, (0, gradient));
            }
        }
        Ok(())
    }

    fn norm(&mut self, spec: &NormSpec, x: View, out: View) -> Result<(), Error> {
        self.gpu.norm(self.find_norm(spec)?, self.matrix(x), self.matrix(out));
        Ok(())
    }

    fn norm_backward(&mut self, spec: &NormSpec, x: View, gradient: View) -> Result<(), Error> {
        let [x, gradient] = self.matrices([x, gradient]);
        self.add_to_vector_gradient(spec.bias, gradient)?;
        self.gpu.norm_backward(self.find_norm(spec)?, x, gradient);
        // Each vector of `x` now holds its share of the weight's gradient.
        let shares = Region::of(x).matrix(x.rows * x.columns / spec.width, spec.width);
        self.add_to_vector_gradient(spec.weight, shares)
    }

    fn linear(&mut self, linear: Linear<'_, GpuBuffer>, x: View, y: Destination<GpuBuffer>) -> Result<(), Error> {
        let (x, y) = (self.matrix(x), self.destination(y));
        self.linear_layer(linear, x.rows)?.forward(x, y);
        self.weights.send_ahead(&mut self.gpu)
    }

    fn linear_save(&mut self, linear: Linear<'_, GpuBuffer>, x: View) -> Result<(), Error> {
        let x = self.matrix(x);
        self.linear_layer(linear, x.rows)?.save(x);
        Ok(())
    }

    fn linear_backward(
        &mut self,
        linear: Linear<'_, GpuBuffer>,
        x: View,
        d_y: View,
        d_x: Option<Destination<GpuBuffer>>,
    ) -> Result<(), Error> {
        let [x, d_y] = self.matrices([x, d_y]);
        let d_x = d_x.map(|d_x| self.destination(d_x));
        self.linear_layer(linear, x.rows)?.backward(x, d_y, d_x);
        if let Some(gradient) = self.weight_gradient(Some(linear.spec.weight())) {
            self.add_to_matrix_gradient(&gradient, 0..gradient.rows, d_y, x);
        }
        self.add_to_vector_gradient(linear.spec.bias(), d_y)?;
        self.weights.send_ahead(&mut self.gpu)
    }

    fn rope(&mut self, rotation: Rotation<'_, GpuBuffer>, heads: View) {
        self.gpu.rope(self.matrix(rotation.table), rotation.positions, rotation.head_size, self.matrix(heads), 1.0);
    }

    fn rope_backward(&mut self, rotation: Rotation<'_, GpuBuffer>, d_heads: View) {
        self.gpu.rope(self.matrix(rotation.table), rotation.positions, rotation.head_size, self.matrix(d_heads), -1.0);
    }

    fn attention(&mut self, attention: Attention<'_>, qkv: View, cache: Cache<GpuBuffer>, out: View) {
        let [qkv, cached, out] = self.matrices([qkv, cache.keys_and_values, out]);
        let new_tokens = qkv.slice_rows(0..attention.tokens_to_cache).slice_columns(out.columns..qkv.columns);
        self.gpu.copy(new_tokens, cached.slice_rows(attention.positions_to_cache()));
        self.gpu.attend(attention, None, [qkv, cached, out]);
    }

    fn attention_in_sequences(
        &mut self,
        attention: Attention<'_>,
        places: SequencePlaces,
        qkv: View,
        cached: View,
        out: View,
    ) {
        let [qkv, cached, out] = self.matrices([qkv, cached, out]);
        self.gpu.attend(attention, Some(places), [qkv, cached, out]);
        let rows_in_cache = attention.rows.iter().flat_map(|row| {
            (row.past()..row.tokens_with_past()).map(move |position| places.row(row.sequence(), position))
        });
        self.gpu.copy_rows(rows_in_cache.zip(0..), qkv.slice_columns(out.columns..qkv.columns), cached, None);
    }

    fn attention_backward(&mut self, attention: Attention<'_>, qkv: View, cache: Cache<GpuBuffer>, d_out: View) {
        let [qkv, cache, d_cache, d_out] = self.matrices([qkv, cache.keys_and_values, cache.gradient, d_out]);
        let out = self.regions().d_qkv.matrix(qkv.rows, qkv.columns);
        let statistics = self.regions().query_statistics.matrix(qkv.rows, 2 * d_out.columns / attention.head_size);
        self.gpu.attend_backward(attention, AttentionMatrices { qkv, cache, d_cache, d_out, statistics, out });
        self.gpu.copy(out, qkv);

        let waiting = d_cache.slice_rows(attention.positions_to_cache());
        self.gpu.add(waiting, qkv.slice_rows(0..attention.tokens_to_cache).slice_columns(d_out.columns..qkv.columns));
        self.gpu.fill(0.0, waiting);
    }

    fn convolve(&mut self, convolution: Convolution<'_, GpuBuffer>, x: View, out: View) -> Result<(), Error> {
        self.gpu.convolve(self.find_convolution(convolution)?, self.matrix(x), self.matrix(out));
        Ok(())
    }

    fn convolve_backward(
        &mut self,
        convolution: Convolution<'_, GpuBuffer>,
        x: View,
        d_out: View,
    ) -> Result<(), Error> {
        let d_weights =
            self.weight_gradient(Some(convolution.spec.weight)).map(|gradient| gradient.matrix()).transpose()?;
        self.gpu.convolve_backward(self.find_convolution(convolution)?, self.matrix(x), self.matrix(d_out), d_weights);
        Ok(())
    }

    fn delta_rule(&mut self, rule: DeltaRule<'_, GpuBuffer>, out: View) -> Result<(), Error> {
        self.gpu.delta_rule(self.find_rule(rule)?, self.matrix(out));
        Ok(())
    }

    fn delta_rule_backward(&mut self, rule: DeltaRule<'_, GpuBuffer>, d_out: View) -> Result<(), Error> {
        let [of_log_rates, of_biases] = self.gpu.delta_rule_backward(self.find_rule(rule)?, self.matrix(d_out));
        self.add_to_vector_gradient(Some(rule.spec.log_rates), of_log_rates)?;
        self.add_to_vector_gradient(Some(rule.spec.decay_biases), of_biases)
    }

    fn activation(&mut self, function: Activation, gate: Option<View>, up: View, out: View) {
        self.gpu.activate(function, gate.map(|gate| self.matrix(gate)), self.matrix(up), self.matrix(out), false);
    }

    fn activation_backward(&mut self, function: Activation, gate: Option<View>, up: View, d_out: View) {
        self.gpu.activate(function, gate.map(|gate| self.matrix(gate)), self.matrix(up), self.matrix(d_out), true);
    }

    fn download_logits(
        &mut self,
        head: Head<GpuBuffer>,
        chunk: Range<usize>,
        hidden: View,
        room: View,
        out: &mut [f32],
    ) -> Result<(), Error> {
        let [hidden, room] = self.matrices([hidden, room]);
        let vocabulary = out.len() / hidden.rows;
        let whole_rows = self.regions().logits;
        if size_of_val(out) <= whole_rows.len {
            let columns = whole_rows.matrix(hidden.rows, vocabulary).slice_columns(chunk.clone());
            self.through_head(Direction::Forward, hidden, (head, &chunk), Destination::Set(columns))?;
            if chunk.end == vocabulary {
                self.gpu.read(whole_rows, cast_slice_mut(out))?;
            }
            return Ok(());
        }
        self.through_head(Direction::Forward, hidden, (head, &chunk), Destination::Set(room))?;
        for (row, out) in out.chunks_mut(vocabulary).enumerate() {
            self.gpu.read(Region::of(room.slice_rows(row..row + 1)), cast_slice_mut(&mut out[chunk.clone()]))?;
        }
        Ok(())
    }

    fn softmax_chunk(
        &mut self,
        targets: &Targets<'_, GpuBuffer>,
        chunk: Range<usize>,
        weighted_sum: Option<View>,
    ) -> Result<(), Error> {
        let weighted_sum = weighted_sum.map(|sum| self.matrix(sum));
        let [logits, statistics] = self.chunk_logits(targets, &chunk)?;
        self.gpu.softmax(targets.labels, &chunk, [logits, statistics], weighted_sum, targets.cap);
        let Some(weighted_sum) = weighted_sum else { return Ok(()) };
        self.through_head(Direction::Backward, logits, (targets.head, &chunk), Destination::Add(weighted_sum))
    }

    fn defer_cross_entropy(&mut self, statistics: View) -> bool {
        let statistics = self.matrix(statistics);
        self.training.as_mut().map(|training| training.add_cross_entropy(&mut self.gpu, statistics)).is_some()
    }

    fn take_cross_entropy(&mut self) -> Result<f64, Error> {
        let Some(training) = &mut self.training else { return Ok(0.0) };
        Ok(training.take_cross_entropy(&mut self.gpu)?)
    }

    fn head_weight_backward(
        &mut self,
        targets: &Targets<'_, GpuBuffer>,
        chunk: Range<usize>,
        scale: f32,
    ) -> Result<(), Error> {
        let [logits, statistics] = self.chunk_logits(targets, &chunk)?;
        self.gpu.logit_gradients(targets.labels, &chunk, [logits, statistics], scale, targets.cap);
        let hidden = self.matrix(targets.hidden);
        match targets.head {
            Head::Stored(slot) => {
                let gradient = self.weight_gradient(Some(slot)).ok_or(Error::Missing { what: "gradient", slot })?;
                self.add_to_matrix_gradient(&gradient, chunk, logits, hidden);
            }
            Head::Adapted { gradient, .. } => {
                let out = Destination::Add(self.matrix(gradient));
                self.gpu.multiply_dense([Operand::Transposed(logits), Operand::Plain(hidden)], 1.0, usize::MAX, out);
            }
        }
        Ok(())
    }

    fn head_input_backward(&mut self, targets: &Targets<'_, GpuBuffer>, scale: f32, weighted_sum: View) {
        // Every backward pass starts here.
        if let Some(training) = &mut self.training {
            training.forget_norm();
        }
        self.gpu.hidden_gradients(
            self.matrices([targets.statistics, targets.hidden, weighted_sum]),
            scale,
            targets.cap,
        );
    }
}
