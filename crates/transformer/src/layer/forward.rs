//! A layer's forward pass.

use tightfit_model::internal::{AttentionSpec, FeedForward, LinearSpec, Mixer, MlpSpec, NormSpec, QkvSpec};

use super::{Layer, QkvColumns, TokenRows};
use crate::Destination::{Add, Set};
use crate::{Error, Ops, Outputs, View};

impl<D: Ops> Layer<'_, D> {
    /// Adds the outputs of the mixer and of the feed-forward part to the residual stream.
    ///
    /// # Errors
    /// If a weight is not loaded.
    pub fn forward(&mut self) -> Result<(), Error> {
        let Mixer::Attention(attention) = &self.spec.mixer;
        let FeedForward::Dense(mlp) = &self.spec.feed_forward;
        self.attention(attention)?;
        self.feed_forward(mlp)
    }

    /// Fills the tape again, from the layer's input in the residual stream. The layer's output is not computed.
    ///
    /// # Errors
    /// If a weight is not loaded.
    pub fn recompute(&mut self) -> Result<(), Error> {
        let Mixer::Attention(attention) = &self.spec.mixer;
        let FeedForward::Dense(mlp) = &self.spec.feed_forward;
        self.attention(attention)?;
        let normed = self.feed_forward_norm()?;
        let activated = self.activate(mlp, normed)?;
        // The last product is needed only by a norm after it.
        let down = self.output_tokens.linear(mlp.down);
        match self.spec.feed_forward_norms.after {
            Some(_) => self.device.linear(down, activated, Set(self.output_tokens.tape.mlp_output)),
            None => self.device.linear_save(down, activated),
        }
    }

    /// Adds attention's output to the residual stream.
    ///
    /// # Errors
    /// If a weight is not loaded.
    pub fn attention(&mut self, attention: &AttentionSpec) -> Result<(), Error> {
        let normed = self.mixer_norm()?; // [tokens, hidden]
        let attended = self.attend(attention, normed)?; // [tokens, queries]
        if self.outputs == Outputs::Targets {
            self.device.gather_rows(&self.batch.targets, self.all_tokens.work.stream); // [targets, hidden]
            self.device.gather_rows(&self.batch.targets, attended); // [targets, queries]
        }
        let tape = self.output_tokens.tape;
        let norm = self.spec.mixer_norms.after;
        self.add_to_stream(attention.output, tape.attended, norm, tape.attention_output) // [outputs, hidden]
    }

    /// Adds the MLP's output to the residual stream.
    ///
    /// # Errors
    /// If a weight is not loaded.
    pub fn feed_forward(&mut self, mlp: &MlpSpec) -> Result<(), Error> {
        let normed = self.feed_forward_norm()?; // [outputs, hidden]
        let activated = self.activate(mlp, normed)?; // [outputs, intermediate]
        let norm = self.spec.feed_forward_norms.after;
        self.add_to_stream(mlp.down, activated, norm, self.output_tokens.tape.mlp_output) // [outputs, hidden]
    }

    /// Normalises the residual stream for the mixer, and returns the `[tokens, hidden]` result.
    ///
    /// # Errors
    /// If the norm's weight is not loaded.
    pub fn mixer_norm(&mut self) -> Result<View<D::Buffer>, Error> {
        let TokenRows { tape, work, .. } = self.all_tokens;
        if self.memory.capacity.is_for_training() {
            self.device.copy(work.stream, tape.input);
        }
        self.device.norm(&self.spec.mixer_norms.before, work.stream, work.normed)?;
        Ok(work.normed)
    }

    /// Runs attention up to its output projection, and returns that projection's `[tokens, queries]` input.
    ///
    /// # Errors
    /// If a weight is not loaded.
    pub fn attend(&mut self, attention: &AttentionSpec, normed: View<D::Buffer>) -> Result<View<D::Buffer>, Error> {
        let tokens = self.all_tokens;
        let tape = tokens.tape;
        let columns = QkvColumns::new(attention, tape.qkv);
        match attention.qkv {
            QkvSpec::Fused(fused) => {
                self.device.linear(tokens.linear(fused), normed, Set(tape.qkv))?; // [tokens, queries + 2 · keys]
            }
            QkvSpec::Separate { query, key, value, head_norms: None } => {
                self.device.linear(tokens.linear(query), normed, Set(columns.queries))?; // [tokens, queries]
                self.device.linear(tokens.linear(key), normed, Set(columns.keys))?; // [tokens, keys]
                self.device.linear(tokens.linear(value), normed, Set(columns.values))?; // [tokens, keys]
            }
            QkvSpec::Separate { query, key, value, head_norms: Some(norms) } => {
                self.device.linear(tokens.linear(query), normed, Set(tape.raw_queries))?; // [tokens, queries]
                self.device.linear(tokens.linear(key), normed, Set(tape.raw_keys))?; // [tokens, keys]
                self.device.linear(tokens.linear(value), normed, Set(columns.values))?; // [tokens, keys]
                self.device.norm(&norms.query, tape.raw_queries, columns.queries)?; // [tokens, queries]
                self.device.norm(&norms.key, tape.raw_keys, columns.keys)?; // [tokens, keys]
            }
        }
        if let Some(rotation) = self.rotation(attention) {
            self.device.rope(rotation, columns.queries_and_keys); // [tokens, queries + keys]
        }
        let shape = self.attention_shape(attention);
        match self.memory.capacity.sequence_places(attention.window) {
            Some(places) => {
                self.device.attention_in_sequences(shape, places, tape.qkv, self.cache.keys_and_values, tape.attended);
            }
            None => self.device.attention(shape, tape.qkv, self.cache, tape.attended),
        }
        Ok(tape.attended) // [tokens, queries]
    }

    /// Normalises the residual stream for the feed-forward part, and returns the `[outputs, hidden]` result.
    ///
    /// # Errors
    /// If the norm's weight is not loaded.
    pub fn feed_forward_norm(&mut self) -> Result<View<D::Buffer>, Error> {
        let TokenRows { tape, work, .. } = self.output_tokens;
        if self.memory.capacity.is_for_training() {
            self.device.copy(work.stream, tape.mlp_input);
        }
        self.device.norm(&self.spec.feed_forward_norms.before, work.stream, work.normed)?;
        Ok(work.normed)
    }

    /// Runs the MLP up to its down projection, and returns that projection's `[outputs, intermediate]` input.
    ///
    /// # Errors
    /// If a weight is not loaded.
    pub fn activate(&mut self, mlp: &MlpSpec, normed: View<D::Buffer>) -> Result<View<D::Buffer>, Error> {
        let tokens = self.output_tokens;
        let tape = tokens.tape;
        if let Some(gate) = mlp.gate {
            self.device.linear(tokens.linear(gate), normed, Set(tape.gate))?; // [outputs, intermediate]
        }
        self.device.linear(tokens.linear(mlp.up), normed, Set(tape.up))?; // [outputs, intermediate]
        let gate = mlp.gate.map(|_| tape.gate);
        let activated = tokens.work.activated.with_width(mlp.width);
        self.device.activation(mlp.activation, gate, tape.up, activated); // [outputs, intermediate]
        Ok(activated)
    }

    /// Adds a projection of `input` to the residual stream. If a `norm` stands between the two, the projection's result
    /// stays in `before_norm` for the backward pass.
    fn add_to_stream(
        &mut self,
        projection: LinearSpec,
        input: View<D::Buffer>,
        norm: Option<NormSpec>,
        before_norm: View<D::Buffer>,
    ) -> Result<(), Error> {
        let linear = self.output_tokens.linear(projection);
        let work = self.output_tokens.work;
        let Some(norm) = norm else {
            return self.device.linear(linear, input, Add(work.stream)); // [outputs, hidden]
        };
        self.device.linear(linear, input, Set(before_norm))?; // [outputs, hidden]
        self.device.norm(&norm, before_norm, work.normed)?;
        self.device.add(work.normed, work.stream);
        Ok(())
    }
}
