//! A layer's backward pass, which takes the steps of the forward pass in reverse.

use tightfit_model::internal::{AttentionSpec, FeedForward, Mixer, MlpSpec, NormSpec, QkvSpec};

use super::{Layer, QkvColumns, TokenRows};
use crate::Destination::{Add, Set};
use crate::{Error, Ops, Outputs, View};

impl<D: Ops> Layer<'_, D> {
    /// Adds to the gradients of what is trained in the layer. If `needs_input_gradient`, it also turns the residual
    /// stream's gradient from that of the layer's output into that of its input.
    ///
    /// # Errors
    /// If a weight is not loaded.
    pub fn backward(&mut self, needs_input_gradient: bool) -> Result<(), Error> {
        let Mixer::Attention(attention) = &self.spec.mixer;
        let FeedForward::Dense(mlp) = &self.spec.feed_forward;
        self.feed_forward_backward(mlp)?;
        self.attention_backward(attention, needs_input_gradient)
    }

    fn feed_forward_backward(&mut self, mlp: &MlpSpec) -> Result<(), Error> {
        let tokens = self.output_tokens;
        let TokenRows { tape, work, .. } = tokens;
        let norms = self.spec.feed_forward_norms;
        let gate = mlp.gate.map(|_| tape.gate);
        let activated = work.activated.with_width(mlp.width);
        let d_activated = work.d_activated.with_width(mlp.width);

        // The down projection's input was not kept, so it is computed again.
        self.device.activation(mlp.activation, gate, tape.up, activated); // [outputs, intermediate]
        let d_output = self.output_gradient(norms.after, tape.mlp_output)?; // [outputs, hidden]
        self.device.linear_backward(tokens.linear(mlp.down), activated, d_output, Some(Set(d_activated)))?;

        // From here on, `tape.gate` and `tape.up` hold their gradients.
        self.device.activation_backward(mlp.activation, gate, tape.up, d_activated); // [outputs, intermediate]
        self.device.norm(&norms.before, tape.mlp_input, work.normed)?; // [outputs, hidden]
        self.device.linear_backward(tokens.linear(mlp.up), work.normed, tape.up, Some(Set(work.d_normed)))?;
        if let Some(gate) = mlp.gate {
            self.device.linear_backward(tokens.linear(gate), work.normed, tape.gate, Some(Add(work.d_normed)))?;
        }
        self.device.norm_backward(&norms.before, tape.mlp_input, work.d_normed)?; // [outputs, hidden]
        self.device.add(work.d_normed, work.d_stream);
        Ok(())
    }

    fn attention_backward(&mut self, attention: &AttentionSpec, needs_input_gradient: bool) -> Result<(), Error> {
        let norms = self.spec.mixer_norms;
        let TokenRows { tape, work, .. } = self.all_tokens;
        let d_attended = work.d_attended.with_width(attention.query_width());

        let outputs = self.output_tokens;
        let d_output = self.output_gradient(norms.after, outputs.tape.attention_output)?; // [outputs, hidden]
        let d_input = Set(d_attended.slice_rows(0..d_output.rows)); // [outputs, queries]
        self.device.linear_backward(
            outputs.linear(attention.output),
            outputs.tape.attended,
            d_output,
            Some(d_input),
        )?;
        if self.outputs == Outputs::Targets {
            self.device.scatter_rows(&self.batch.targets, work.d_stream); // [tokens, hidden]
            self.device.scatter_rows(&self.batch.targets, d_attended); // [tokens, queries]
        }

        // From here on, `tape.qkv` holds its gradient.
        self.device.attention_backward(self.attention_shape(attention), tape.qkv, self.cache, d_attended);
        if let Some(rotation) = self.rotation(attention) {
            let d_heads = QkvColumns::new(attention, tape.qkv).queries_and_keys; // [tokens, queries + keys]
            self.device.rope_backward(rotation, d_heads);
        }

        // The lowest trained layer skips the products that lead only to frozen weights.
        let needs_normed_gradient = needs_input_gradient || self.is_trained(&norms.before);
        self.device.norm(&norms.before, tape.input, work.normed)?; // [tokens, hidden]
        if !needs_normed_gradient {
            return self.qkv_backward(attention, work.normed, None);
        }
        self.qkv_backward(attention, work.normed, Some(work.d_normed))?; // [tokens, hidden]
        self.device.norm_backward(&norms.before, tape.input, work.d_normed)?; // [tokens, hidden]
        self.device.add(work.d_normed, work.d_stream);
        Ok(())
    }

    /// Goes back from the gradient in `tape.qkv` through the projections that read `normed`.
    fn qkv_backward(
        &mut self,
        attention: &AttentionSpec,
        normed: View<D::Buffer>,
        d_normed: Option<View<D::Buffer>>,
    ) -> Result<(), Error> {
        let tokens = self.all_tokens;
        let d_qkv = tokens.tape.qkv; // [tokens, queries + 2 · keys]
        match attention.qkv {
            QkvSpec::Fused(fused) => {
                self.device.linear_backward(tokens.linear(fused), normed, d_qkv, d_normed.map(Set))
            }
            QkvSpec::Separate { query, key, value, head_norms } => {
                let QkvColumns { queries: d_queries, keys: d_keys, values: d_values, .. } =
                    QkvColumns::new(attention, d_qkv);
                if let Some(norms) = head_norms {
                    self.device.norm_backward(&norms.query, tokens.tape.raw_queries, d_queries)?; // [tokens, queries]
                    self.device.norm_backward(&norms.key, tokens.tape.raw_keys, d_keys)?; // [tokens, keys]
                }
                self.device.linear_backward(tokens.linear(query), normed, d_queries, d_normed.map(Set))?;
                self.device.linear_backward(tokens.linear(key), normed, d_keys, d_normed.map(Add))?;
                self.device.linear_backward(tokens.linear(value), normed, d_values, d_normed.map(Add))
            }
        }
    }

    /// The `[outputs, hidden]` gradient of a projection that adds to the residual stream. It is the stream's own,
    /// unless a `norm` stands between the two.
    fn output_gradient(
        &mut self,
        norm: Option<NormSpec>,
        before_norm: View<D::Buffer>,
    ) -> Result<View<D::Buffer>, Error> {
        let work = self.output_tokens.work;
        let Some(norm) = norm else { return Ok(work.d_stream) };
        self.device.copy(work.d_stream, work.d_normed);
        self.device.norm_backward(&norm, before_norm, work.d_normed)?;
        Ok(work.d_normed)
    }

    fn is_trained(&self, norm: &NormSpec) -> bool {
        self.device.is_trained(norm.weight) || norm.bias.is_some_and(|bias| self.device.is_trained(bias))
    }
}
