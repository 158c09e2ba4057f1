//! What comes before the first layer, in both directions: each token's vector, and in some models an input for every layer.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use tightfit_model::internal::{LayerInputsSpec, Slot};

use crate::Destination::{Add, Set};
use crate::layout::{EmbeddingWork, Position};
use crate::table::Table;
use crate::{Dropout, Error, Linear, Lookup, Ops, Pass, RowSource, View, pieces};

/// Whether anything before the first layer has a gradient.
pub(crate) fn is_trained_before_layers<D: Ops>(device: &D) -> bool {
    // If the other tensors there are trained, so is the embedding.
    device.is_trained(Slot::Embedding) || device.is_trained(Slot::LayerInputProjection)
}

/// A slice of tokens on its way to the layers' own inputs.
struct InputSlice<'a, B> {
    work: EmbeddingWork<B>,
    position: Position,
    stream: View<B>,
    d_stream: View<B>,
    projection: Linear<'a, B>,
    lookup: Lookup<'a>,
}

impl<'a, D: Ops> Pass<'a, D> {
    /// Writes each token's first vector to the residual stream, and stashes any inputs that the layers have beside it.
    ///
    /// # Errors
    /// If a table is not loaded or cannot be read.
    pub fn embed(&mut self) -> Result<(), Error> {
        self.embed_tokens()?;
        let Some(spec) = self.architecture.layer_inputs() else { return Ok(()) };
        for tokens in pieces(self.batch.tokens(), self.memory.capacity.slice) {
            self.make_layer_inputs(spec, &self.input_slice(spec, tokens))?;
        }
        Ok(())
    }

    /// Takes the gradients that have come back through the layers to whatever is trained before them.
    pub(crate) fn embed_backward(&mut self) -> Result<(), Error> {
        if !is_trained_before_layers(self.device) {
            return Ok(());
        }
        if let Some(spec) = self.architecture.layer_inputs() {
            self.embed_tokens()?;
            for tokens in pieces(self.batch.tokens(), self.memory.capacity.slice) {
                self.layer_inputs_backward(spec, &self.input_slice(spec, tokens))?;
            }
        }
        let d_stream = self.work_before(0).d_stream;
        for (table, indices, scale) in self.lookups() {
            if self.device.is_trained(table.slot) {
                table.add_rows_backward(self.device, indices, scale, d_stream)?; // [tokens, hidden]
            }
        }
        Ok(())
    }

    fn embed_tokens(&mut self) -> Result<(), Error> {
        let stream = self.stream();
        self.device.fill(0.0, stream);
        for (table, indices, scale) in self.lookups() {
            table.add_rows(self.device, indices, scale, stream)?; // [tokens, hidden]
        }
        Ok(())
    }

    /// The rows that a token's first vector is the sum of, each kind with its factor.
    fn lookups(&self) -> impl Iterator<Item = (Table<'a, D::Buffer>, &'a [u32], f32)> + use<'a, D> {
        let maths = self.architecture.maths();
        let table = |slot| {
            Table::new(&*self.device, self.architecture, slot, self.embedding_work().table)
                .within(&self.memory.capacity)
        };
        let tokens = (table(Slot::Embedding), self.batch.tokens.as_slice(), maths.embedding_scale);
        let positions = (table(Slot::Positions), self.batch.positions.as_slice(), 1.0);
        [tokens].into_iter().chain(maths.rope.is_none().then_some(positions))
    }

    fn embedding_work(&self) -> EmbeddingWork<D::Buffer> {
        self.memory.layout.embedding_work(self.memory.buffers.activations)
    }

    fn input_slice(&self, spec: &LayerInputsSpec, tokens: Range<usize>) -> InputSlice<'a, D::Buffer> {
        let batch = self.batch;
        let work = self.embedding_work().of_slice(tokens.len());
        let streams = self.work_before(0).of_tokens(tokens.clone());
        let saved = work.adapter.slice_columns(0..self.device.saved_len(spec.projection.weight(), tokens.len()));
        let dropout = batch.dropout_keys.get(tokens.clone()).map(|keys| Dropout::new(spec.projection, keys));
        let table = RowSource::Weight(Slot::LayerInputs);
        InputSlice {
            work,
            position: self.position.after(tokens.start, &self.memory.capacity),
            stream: streams.stream,
            d_stream: streams.d_stream,
            projection: Linear {
                spec: spec.projection,
                saved,
                dropout,
                bypasses_adapter: self.memory.capacity.bypasses_adapters,
            },
            lookup: Lookup { table, indices: &batch.tokens[tokens], scale: (spec.norm.width as f32).sqrt() },
        }
    }

    fn make_layer_inputs(&mut self, spec: &LayerInputsSpec, slice: &InputSlice<'a, D::Buffer>) -> Result<(), Error> {
        let work = slice.work;
        self.project_tokens(slice)?;
        self.device.norm(&spec.norm, work.projected, work.inputs)?;
        self.device.embed(slice.lookup, work.inputs)?;
        self.device.scale(FRAC_1_SQRT_2, work.inputs);
        for (layer, columns) in pieces(work.inputs.columns, spec.norm.width).enumerate() {
            self.device.copy(work.inputs.slice_columns(columns), work.one_input);
            self.device.stash(work.one_input, self.memory.layout.own_input(layer).at(slice.position))?;
        }
        Ok(())
    }

    fn project_tokens(&mut self, slice: &InputSlice<'a, D::Buffer>) -> Result<(), Error> {
        self.device.linear(slice.projection, slice.stream, Set(slice.work.projected))?; // [slice, layers · input]
        self.device.scale(self.projection_scale(), slice.work.projected);
        Ok(())
    }

    fn projection_scale(&self) -> f32 {
        (self.architecture.dimensions().hidden as f32).sqrt().recip()
    }

    /// Each layer has left the gradient of its input in that input's place.
    fn layer_inputs_backward(
        &mut self,
        spec: &LayerInputsSpec,
        slice: &InputSlice<'a, D::Buffer>,
    ) -> Result<(), Error> {
        let work = slice.work;
        let d_inputs = work.inputs;
        for (layer, columns) in pieces(d_inputs.columns, spec.norm.width).enumerate() {
            self.device.unstash(self.memory.layout.own_input(layer).at(slice.position), work.one_input)?;
            self.device.copy(work.one_input, d_inputs.slice_columns(columns));
        }
        self.device.scale(FRAC_1_SQRT_2, d_inputs);
        if self.device.is_trained(Slot::LayerInputs) {
            self.device.embed_backward(slice.lookup, d_inputs)?;
        }
        self.project_tokens(slice)?;
        self.device.norm_backward(&spec.norm, work.projected, d_inputs)?;
        self.device.scale(self.projection_scale(), d_inputs);
        let d_stream = self.device.is_trained(Slot::Embedding).then_some(Add(slice.d_stream));
        self.device.linear_backward(slice.projection, slice.stream, d_inputs, d_stream)
    }
}
