//! A layer's backward pass, which takes the steps of the forward pass in reverse.
//!
//! Before each step it brings back the matrices that the forward pass had there: from the tape or, in a layer that has
//! none, by running forward again from the layer's input.

use tightfit_model::internal::{AttentionSpec, FeedForward, Mixer, MlpSpec, NormSpec, QkvSpec};

use super::{Layer, QkvColumns, TokenRows};
use crate::Destination::{Add, Set};
use crate::layout::{Kept, Work};
use crate::{Error, Ops, Outputs, View};

impl<'a, D: Ops> Layer<'a, D> {
    /// Adds to the gradients of what is trained in the layer. If `needs_input_gradient`, it also turns the residual
    /// stream's gradient from that of the layer's output into that of its input.
    pub(crate) fn backward(&mut self, needs_input_gradient: bool) -> Result<(), Error> {
        let Mixer::Attention(attention) = &self.spec.mixer;
        let FeedForward::Dense(mlp) = &self.spec.feed_forward;
        let capacity = &self.memory.capacity;

        self.bring_back_attention(attention)?;
        for slice in self.output_tokens.slices(capacity) {
            self.bring_back_feed_forward(attention, mlp, &slice)?;
            self.feed_forward_backward(mlp, &slice)?;
            self.output_projection_backward(attention, &slice)?;
        }
        self.attention_backward(attention);
        for slice in self.all_tokens.slices(capacity) {
            self.bring_back_projections(attention, &slice)?;
            self.projections_backward(attention, &slice, needs_input_gradient)?;
        }
        Ok(())
    }

    /// Brings back `qkv` and `attended`.
    fn bring_back_attention(&mut self, attention: &AttentionSpec) -> Result<(), Error> {
        let tokens = self.all_tokens;
        if !self.has_tape() {
            self.restore_input(&tokens)?;
            return self.attend(attention);
        }
        let outputs = self.output_tokens;
        self.restore(&tokens, &[Kept::Qkv])?;
        self.restore(&outputs, &[Kept::Attended])?;

        // A later batch of the sweep may have cached the same prefix, rounded in its own way.
        let positions = self.attention_shape(attention).positions_to_cache();
        let prefix = QkvColumns::new(attention, tokens.work.qkv).keys_and_values.slice_rows(0..positions.len());
        self.device.copy(prefix, self.cache.keys_and_values.slice_rows(positions));
        Ok(())
    }

    /// Brings back all that a slice had from attention's output projection on. The residual stream is then the MLP's
    /// input.
    fn bring_back_feed_forward(
        &mut self,
        attention: &AttentionSpec,
        mlp: &MlpSpec,
        slice: &TokenRows<'a, D::Buffer>,
    ) -> Result<(), Error> {
        let work = slice.work;
        let norms = self.spec.feed_forward_norms;
        if self.has_tape() {
            self.restore(slice, &[Kept::AttentionOutput, Kept::MlpInput, Kept::Gate, Kept::Up, Kept::MlpOutput])?;
            self.device.activation(mlp.activation, mlp.gate.map(|_| work.gate), work.up, work.activated);
            return self.device.norm(&norms.before, work.stream, work.normed); // [slice, hidden]
        }
        self.add_attended(attention, slice)?;
        self.activate(mlp, slice)?;
        // The last product is needed only by a norm after it.
        if norms.after.is_none() {
            return self.linear_save(slice, mlp.down, work.activated);
        }
        self.linear(slice, mlp.down, work.activated, Set(work.mlp_output))?; // [slice, hidden]
        self.keep(slice, Kept::MlpOutput)
    }

    fn feed_forward_backward(&mut self, mlp: &MlpSpec, slice: &TokenRows<'a, D::Buffer>) -> Result<(), Error> {
        let work = slice.work;
        let norms = self.spec.feed_forward_norms;
        let d_output = self.output_gradient(&work, norms.after, work.mlp_output)?; // [slice, hidden]
        self.linear_backward(slice, mlp.down, work.activated, d_output, Some(Set(work.d_activated)))?;

        // From here on, `gate` and `up` hold their gradients.
        self.device.activation_backward(mlp.activation, mlp.gate.map(|_| work.gate), work.up, work.d_activated);
        self.linear_backward(slice, mlp.up, work.normed, work.up, Some(Set(work.d_normed)))?;
        if let Some(gate) = mlp.gate {
            self.linear_backward(slice, gate, work.normed, work.gate, Some(Add(work.d_normed)))?;
        }
        self.device.norm_backward(&norms.before, work.stream, work.d_normed)?; // [slice, hidden]
        self.device.add(work.d_normed, work.d_stream);
        Ok(())
    }

    /// Replaces a slice of `attended` with its gradient.
    fn output_projection_backward(
        &mut self,
        attention: &AttentionSpec,
        slice: &TokenRows<'a, D::Buffer>,
    ) -> Result<(), Error> {
        let work = slice.work;
        let d_output = self.output_gradient(&work, self.spec.mixer_norms.after, work.attention_output)?;
        self.linear_backward(slice, attention.output, work.attended, d_output, Some(Set(work.d_attended)))?;
        self.device.copy(work.d_attended, work.attended); // [slice, queries]
        Ok(())
    }

    /// Replaces `qkv` with its gradient, from the gradient in `attended`.
    fn attention_backward(&mut self, attention: &AttentionSpec) {
        let work = self.all_tokens.work;
        if self.outputs == Outputs::Targets {
            self.device.scatter_rows(&self.batch.targets, work.d_stream); // [tokens, hidden]
            self.device.scatter_rows(&self.batch.targets, work.attended); // [tokens, queries]
        }
        self.device.attention_backward(self.attention_shape(attention), work.qkv, self.cache, work.attended);
        if let Some(rotation) = self.rotation(attention) {
            let d_heads = QkvColumns::new(attention, work.qkv).queries_and_keys; // [tokens, queries + keys]
            self.device.rope_backward(rotation, d_heads);
        }
    }

    /// Brings back all that a slice had before attention. The residual stream is then the layer's input.
    fn bring_back_projections(
        &mut self,
        attention: &AttentionSpec,
        slice: &TokenRows<'a, D::Buffer>,
    ) -> Result<(), Error> {
        let work = slice.work;
        self.restore_input(slice)?;
        self.device.norm(&self.spec.mixer_norms.before, work.stream, work.normed)?; // [slice, hidden]
        if self.has_tape() {
            return self.restore(slice, &[Kept::RawQueries, Kept::RawKeys]);
        }
        // What a batch's only slice had is still there from bringing back attention.
        if work.stream.rows == self.batch.tokens() {
            return Ok(());
        }
        match attention.qkv {
            QkvSpec::Fused(fused) => self.linear_save(slice, fused, work.normed),
            QkvSpec::Separate { query, key, value, head_norms } => {
                if head_norms.is_some() {
                    self.project_raw(slice, query, key)?;
                } else {
                    self.linear_save(slice, query, work.normed)?;
                    self.linear_save(slice, key, work.normed)?;
                }
                self.linear_save(slice, value, work.normed)
            }
        }
    }

    /// Goes back from the gradient in a slice of `qkv` through the projections and their norm.
    fn projections_backward(
        &mut self,
        attention: &AttentionSpec,
        slice: &TokenRows<'a, D::Buffer>,
        needs_input_gradient: bool,
    ) -> Result<(), Error> {
        let work = slice.work;
        let norm = self.spec.mixer_norms.before;
        // The lowest trained layer skips the products that lead only to frozen weights.
        let d_normed = (needs_input_gradient || self.is_trained(&norm)).then_some(work.d_normed);
        match attention.qkv {
            QkvSpec::Fused(fused) => self.linear_backward(slice, fused, work.normed, work.qkv, d_normed.map(Set))?,
            QkvSpec::Separate { query, key, value, head_norms } => {
                let QkvColumns { queries: d_queries, keys: d_keys, values: d_values, .. } =
                    QkvColumns::new(attention, work.qkv);
                if let Some(norms) = head_norms {
                    self.device.norm_backward(&norms.query, work.raw_queries, d_queries)?; // [slice, queries]
                    self.device.norm_backward(&norms.key, work.raw_keys, d_keys)?; // [slice, keys]
                }
                self.linear_backward(slice, query, work.normed, d_queries, d_normed.map(Set))?;
                self.linear_backward(slice, key, work.normed, d_keys, d_normed.map(Add))?;
                self.linear_backward(slice, value, work.normed, d_values, d_normed.map(Add))?;
            }
        }
        let Some(d_normed) = d_normed else { return Ok(()) };
        self.device.norm_backward(&norm, work.stream, d_normed)?; // [slice, hidden]
        self.device.add(d_normed, work.d_stream);
        Ok(())
    }

    /// The `[slice, hidden]` gradient of a projection that adds to the residual stream. It is the stream's own,
    /// unless a `norm` stands between the two.
    fn output_gradient(
        &mut self,
        work: &Work<D::Buffer>,
        norm: Option<NormSpec>,
        before_norm: View<D::Buffer>,
    ) -> Result<View<D::Buffer>, Error> {
        let Some(norm) = norm else { return Ok(work.d_stream) };
        self.device.copy(work.d_stream, work.d_normed);
        self.device.norm_backward(&norm, before_norm, work.d_normed)?;
        Ok(work.d_normed)
    }

    fn is_trained(&self, norm: &NormSpec) -> bool {
        self.device.is_trained(norm.weight) || norm.bias.is_some_and(|bias| self.device.is_trained(bias))
    }
}
