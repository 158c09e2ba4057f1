//! A layer's forward pass.

use tightfit_model::internal::{AttentionSpec, FeedForward, LinearSpec, Mixer, MlpSpec, NormSpec, Projection, QkvSpec};

use super::{Layer, QkvColumns, TokenRows};
use crate::Destination::{Add, Set};
use crate::error::check_at_most;
use crate::layout::Kept;
use crate::{Error, Ops, Outputs, View};

impl<'a, D: Ops> Layer<'a, D> {
    /// Adds the outputs of the mixer and of the feed-forward part to the residual stream.
    ///
    /// # Errors
    /// If a weight is not loaded.
    pub fn forward(&mut self) -> Result<(), Error> {
        self.mixer()?;
        self.feed_forward()
    }

    /// Adds the mixer's output to the residual stream.
    ///
    /// # Errors
    /// If a weight is not loaded.
    pub fn mixer(&mut self) -> Result<(), Error> {
        let Mixer::Attention(attention) = &self.spec.mixer;
        self.attend(attention)?;
        for slice in self.output_tokens.slices(&self.memory.capacity) {
            self.add_attended(attention, &slice)?;
        }
        Ok(())
    }

    /// Adds the feed-forward part's output to the residual stream.
    ///
    /// # Errors
    /// If a weight is not loaded.
    pub fn feed_forward(&mut self) -> Result<(), Error> {
        let FeedForward::Dense(mlp) = &self.spec.feed_forward;
        for slice in self.output_tokens.slices(&self.memory.capacity) {
            self.activate(mlp, &slice)?;
            let norm = self.spec.feed_forward_norms.after;
            self.add_to_stream(&slice, mlp.down, slice.work.activated, norm, Kept::MlpOutput)?;
        }
        Ok(())
    }

    /// Runs the part of the layer that `projection` is in, up to that projection, and returns its `[tokens, inputs]`
    /// input.
    ///
    /// # Errors
    /// If a weight is not loaded, or the batch is longer than one slice.
    pub fn input_of(&mut self, projection: Projection) -> Result<View<D::Buffer>, Error> {
        check_at_most("the batch's length", self.batch.tokens(), self.memory.capacity.slice)?;
        let Mixer::Attention(attention) = &self.spec.mixer;
        let FeedForward::Dense(mlp) = &self.spec.feed_forward;
        let tokens = self.output_tokens;
        let work = tokens.work;
        let norm = match projection {
            Projection::Output => return self.attend(attention).map(|()| work.attended),
            Projection::Down => return self.activate(mlp, &tokens).map(|()| work.activated),
            Projection::Gate | Projection::Up => &self.spec.feed_forward_norms.before,
            _ => &self.spec.mixer_norms.before,
        };
        self.device.norm(norm, work.stream, work.normed)?;
        Ok(work.normed)
    }

    /// Runs attention up to its output projection, whose input it leaves in `attended`.
    pub(super) fn attend(&mut self, attention: &AttentionSpec) -> Result<(), Error> {
        let tokens = self.all_tokens;
        let work = tokens.work;
        for slice in tokens.slices(&self.memory.capacity) {
            self.project_qkv(attention, &slice)?;
        }
        if let Some(rotation) = self.rotation(attention) {
            self.device.rope(rotation, QkvColumns::new(attention, work.qkv).queries_and_keys); // [tokens, queries + keys]
        }
        self.keep(&tokens, Kept::Qkv)?;

        let shape = self.attention_shape(attention);
        match self.memory.capacity.sequence_places(attention.window) {
            Some(places) => {
                self.device.attention_in_sequences(shape, places, work.qkv, self.cache.keys_and_values, work.attended);
            }
            None => self.device.attention(shape, work.qkv, self.cache, work.attended),
        }
        if self.outputs == Outputs::Targets {
            self.device.gather_rows(&self.batch.targets, work.stream); // [targets, hidden]
            self.device.gather_rows(&self.batch.targets, work.attended); // [targets, queries]
        }
        let outputs = self.output_tokens;
        self.keep(&outputs, Kept::Attended)
    }

    /// Computes a slice's queries, keys and values from the residual stream.
    fn project_qkv(&mut self, attention: &AttentionSpec, slice: &TokenRows<'a, D::Buffer>) -> Result<(), Error> {
        let work = slice.work;
        let columns = QkvColumns::new(attention, work.qkv);
        self.device.norm(&self.spec.mixer_norms.before, work.stream, work.normed)?; // [slice, hidden]
        match attention.qkv {
            QkvSpec::Fused(fused) => self.linear(slice, fused, work.normed, Set(work.qkv)),
            QkvSpec::Separate { query, key, value, head_norms: None } => {
                self.linear(slice, query, work.normed, Set(columns.queries))?; // [slice, queries]
                self.linear(slice, key, work.normed, Set(columns.keys))?; // [slice, keys]
                self.linear(slice, value, work.normed, Set(columns.values)) // [slice, keys]
            }
            QkvSpec::Separate { query, key, value, head_norms: Some(norms) } => {
                self.project_raw(slice, query, key)?;
                self.device.norm(&norms.query, work.raw_queries, columns.queries)?; // [slice, queries]
                self.device.norm(&norms.key, work.raw_keys, columns.keys)?; // [slice, keys]
                self.linear(slice, value, work.normed, Set(columns.values)) // [slice, keys]
            }
        }
    }

    /// Computes a slice's queries and keys from `normed`, up to their norms.
    pub(super) fn project_raw(
        &mut self,
        slice: &TokenRows<'a, D::Buffer>,
        query: LinearSpec,
        key: LinearSpec,
    ) -> Result<(), Error> {
        let work = slice.work;
        self.linear(slice, query, work.normed, Set(work.raw_queries))?; // [slice, queries]
        self.keep(slice, Kept::RawQueries)?;
        self.linear(slice, key, work.normed, Set(work.raw_keys))?; // [slice, keys]
        self.keep(slice, Kept::RawKeys)
    }

    /// Adds the output projection of a slice of `attended` to the residual stream.
    pub(super) fn add_attended(
        &mut self,
        attention: &AttentionSpec,
        slice: &TokenRows<'a, D::Buffer>,
    ) -> Result<(), Error> {
        let norm = self.spec.mixer_norms.after;
        self.add_to_stream(slice, attention.output, slice.work.attended, norm, Kept::AttentionOutput)
    }

    /// Runs a slice through the MLP up to its down projection, whose input it leaves in `activated`.
    pub(super) fn activate(&mut self, mlp: &MlpSpec, slice: &TokenRows<'a, D::Buffer>) -> Result<(), Error> {
        let work = slice.work;
        self.keep(slice, Kept::MlpInput)?;
        self.device.norm(&self.spec.feed_forward_norms.before, work.stream, work.normed)?; // [slice, hidden]
        if let Some(gate) = mlp.gate {
            self.linear(slice, gate, work.normed, Set(work.gate))?; // [slice, intermediate]
            self.keep(slice, Kept::Gate)?;
        }
        self.linear(slice, mlp.up, work.normed, Set(work.up))?; // [slice, intermediate]
        self.keep(slice, Kept::Up)?;
        self.device.activation(mlp.activation, mlp.gate.map(|_| work.gate), work.up, work.activated);
        Ok(())
    }

    /// Adds a projection of `input` to the residual stream. If a `norm` stands between the two, the projection's result
    /// is the matrix `before_norm`.
    fn add_to_stream(
        &mut self,
        slice: &TokenRows<'a, D::Buffer>,
        projection: LinearSpec,
        input: View<D::Buffer>,
        norm: Option<NormSpec>,
        before_norm: Kept,
    ) -> Result<(), Error> {
        let work = slice.work;
        let Some(norm) = norm else {
            return self.linear(slice, projection, input, Add(work.stream)); // [slice, hidden]
        };
        let output = slice.matrix(before_norm);
        self.linear(slice, projection, input, Set(output))?; // [slice, hidden]
        self.keep(slice, before_norm)?;
        self.device.norm(&norm, output, work.normed)?;
        self.device.add(work.normed, work.stream);
        Ok(())
    }
}
